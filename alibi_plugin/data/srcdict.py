"""What preparing text with an existing model's dictionary must not do: hold out its training text, or garble text."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data.corpus import read_ids, read_manifest, shards
from alibi_plugin.data.overlap import Copies
from alibi_plugin.data.spool import Span, tokenize_spans
from alibi_plugin.errors import UserError
from alibi_plugin.options import EOS
from alibi_plugin.text.codec import symbol_ids
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary

_BLOCK_TOKENS = 2**16
# As SentencePiece, byte-level BPE, WordPiece and subword-nmt mark them.
_SUBWORD = re.compile(r"<0x..>|[▁Ġ].*|##\w+|\w+@@")


def check_unseen(srcdict: Path, tokenizer: Tokenizer, texts: dict[str, Span], drawn: list[str]) -> None:
    """Compares held-out text with the train split beside the dictionary, however that split was chosen."""
    folders = _train_folders(srcdict)
    if drawn and not folders:
        raise UserError(
            f"no train split lies beside {srcdict}, so text that its model was trained on might be held out; "
            f"pass the {DICTIONARY} in the folder of that model's corpus, or name unseen text with --valid"
        )
    if not folders or texts.keys() == {"train"}:
        return
    vocabulary = Vocabulary.from_folder(srcdict.parent)
    spellings = _spellings(vocabulary, tokenizer)
    held_out = {
        split: _spelt(_ids(text, tokenizer, vocabulary), spellings) for split, text in texts.items() if split != "train"
    }
    copies = Copies(held_out, _spelt((read_ids(folder, "train", vocabulary) for folder in folders), spellings))
    for split in held_out:
        if (overlap := copies.overlap(split)).is_large:
            raise UserError(
                f"{max(overlap):.0%} of the {split} split is in the train split beside {srcdict}, so it is not "
                "held out from that model; give only the new text, or name unseen text with --valid and --test"
            )


def earlier_train(srcdict: Path, sources: list[dict[str, Any]]) -> list[str]:
    """The SHA-256 of files that the corpora behind the dictionary wholly trained on. None may now be held out."""
    manifest = read_manifest(_corpus_of(srcdict))
    theirs, further_back = manifest.get("sources", []), set(manifest.get("earlier_train", []))
    held_out = {each["sha256"] for each in theirs if each["split"] != "train"}
    for each in sources:
        if each["split"] != "train" and each["sha256"] in further_back - held_out:
            raise UserError(
                f"{each['path']} was training text of a corpus before that of {srcdict}, so it can't be in the "
                f"{each['split']} split; give only the new text, or name unseen text with --valid and --test"
            )
    return sorted((further_back | {each["sha256"] for each in theirs}) - held_out)


def _corpus_of(srcdict: Path) -> Path:
    folder = srcdict.absolute().parent
    return folder.parent if folder.name in read_manifest(folder).get("shards", []) else folder


def _train_folders(srcdict: Path) -> list[Path]:
    folders = shards(_corpus_of(srcdict))
    return [shard for shard in folders if srcdict.name == DICTIONARY and (shard / "train.idx").is_file()]


def _ids(text: Span, tokenizer: Tokenizer, vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    return (symbol_ids(chunk.symbols, vocabulary)[chunk.ids] for chunk in tokenize_spans(tokenizer, text, workers=1))


def _spellings(vocabulary: Vocabulary, tokenizer: Tokenizer) -> np.ndarray:
    """By id. Both sides are spelt alike, so this need only come near the length of the real text."""
    texts = [re.sub("[▁Ġ]", " ", each) if tokenizer.subwords else f"{each} " for each in vocabulary.symbols]
    texts[EOS] = "\n"
    return np.array([text.encode() for text in texts], object)


def _spelt(parts: Iterable[np.ndarray], spellings: np.ndarray) -> Iterator[bytes]:
    for ids in parts:
        for start in range(0, len(ids), _BLOCK_TOKENS):
            yield b"".join(spellings.take(ids[start : start + _BLOCK_TOKENS], mode="clip").tolist())


def check_fits(srcdict: Path, vocabulary: Vocabulary, tokenizer: Tokenizer, counts: dict[str, int], split: str) -> None:
    """`counts` are those of the split's symbols. A model predicts <unk> easily, so much of it would flatter one."""
    unknown = sum(count for symbol, count in counts.items() if symbol not in vocabulary.ids)
    if (
        unknown
        and not tokenizer.subwords
        and _has_subwords(vocabulary.symbols, 0.05)
        and not _has_subwords(counts, 0.01)
    ):
        raise UserError(
            f"{srcdict} lists subwords, but has no tokenizer beside it; pass the {DICTIONARY} that lies beside its "
            f"{TOKENIZER_SETTINGS}, or give the tokenizer as --tokenizer-model"
        )
    if unknown > (total := sum(counts.values())) / 2:
        raise UserError(
            f"{unknown / total:.0%} of the {split} split is unknown to {srcdict} under the tokenizer {tokenizer.name}; "
            "use the tokenizer that this dictionary was made with, or drop --srcdict"
        )


def _has_subwords(symbols: Collection[str], share: float) -> bool:
    return sum(1 for symbol in symbols if _SUBWORD.fullmatch(symbol)) > share * len(symbols)
