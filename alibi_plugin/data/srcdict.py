"""What preparing text with an existing model's dictionary must not do: mix up that model's splits, or garble text."""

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
from alibi_plugin.text.codec import TextCodec, symbol_ids
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary

_BLOCK_TOKENS = 2**16
# As SentencePiece, byte-level BPE, WordPiece and subword-nmt mark them.
_SUBWORD = re.compile(r"<0x..>|[▁Ġ].*|##\w+|\w+@@")


def check_unseen(srcdict: Path, tokenizer: Tokenizer, texts: dict[str, Span], drawn: list[str]) -> None:
    """Compares the new splits with those beside the dictionary, however either were chosen."""
    folders = _train_folders(srcdict)
    if drawn and not folders:
        raise UserError(
            f"no train split lies beside {srcdict}, so text that its model was trained on might be held out; "
            f"pass the {DICTIONARY} in the folder of that model's corpus, or name unseen text with --valid"
        )
    if not folders:
        return
    vocabulary = Vocabulary.from_folder(srcdict.parent)
    spellings = _spellings(vocabulary, tokenizer)

    def new(split: str) -> Iterator[bytes]:
        return _spelt(_ids(texts[split], tokenizer, vocabulary), spellings)

    def old(split: str, within: list[Path]) -> Iterator[bytes]:
        return _spelt((read_ids(folder, split, vocabulary) for folder in within), spellings)

    if held_out := {split: new(split) for split in texts if split != "train"}:
        copies = Copies(held_out, old("train", folders))
        for split in held_out:
            if (overlap := copies.overlap(split)).is_large:
                raise UserError(
                    f"{max(overlap):.0%} of the {split} split is in the train split beside {srcdict}, so it is not "
                    "held out from that model; give only the new text, or name unseen text with --valid and --test"
                )
            overlap.report(f"the {split} split", f"the train split beside {srcdict}")
    if "train" in texts and (held_out := {split: old(split, [srcdict.parent]) for split in _held_out(srcdict)}):
        copies = Copies(held_out, new("train"))
        for split in held_out:
            if (overlap := copies.overlap(split)).is_large:
                raise UserError(
                    f"the training text has {max(overlap):.0%} of the {split} split beside {srcdict}, which is held "
                    "out from that model; give only the new text, or pass this text as --valid too, only to score it"
                )


def earlier_held_out(srcdict: Path, scratch: Path) -> dict[str, Span]:
    """The valid and test splits beside the dictionary, as text."""
    texts = {}
    for split in _held_out(srcdict):
        codec = TextCodec(Vocabulary.from_folder(srcdict.parent))
        path = scratch / f"{split}.earlier"
        size = path.write_bytes(codec.decode(read_ids(srcdict.parent, split, codec.vocabulary).tolist()).encode())
        texts[split] = Span(path, 0, size)
    return texts


def _held_out(srcdict: Path) -> list[str]:
    present = [split for split in ("valid", "test") if srcdict.with_name(f"{split}.idx").is_file()]
    return present if srcdict.name == DICTIONARY else []


def earlier_train(srcdict: Path, sources: list[dict[str, Any]]) -> list[str]:
    """The SHA-256 of files that the corpora behind the dictionary trained on. None may now be held out."""
    manifest = read_manifest(_corpus_of(srcdict))
    theirs, further_back = manifest.get("sources", []), set(manifest.get("earlier_train", []))
    held_out = {each["sha256"] for each in theirs if each["split"] != "train"}
    for each in sources:
        if each["split"] != "train" and each["sha256"] in further_back - held_out:
            raise UserError(
                f"{each['path']} was training text of a corpus before that of {srcdict}, so it can't be in the "
                f"{each['split']} split; give only the new text, or name unseen text with --valid and --test"
            )
    return sorted(further_back | {each["sha256"] for each in theirs if each["split"] == "train"})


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
