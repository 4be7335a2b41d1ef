"""What preparing text with an existing model's dictionary must not do: mix up that model's splits, or garble text."""

import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data.binarizing import tokenized_chunks
from alibi_plugin.data.corpus import read_ids, read_manifest, shards
from alibi_plugin.data.overlap import check_apart
from alibi_plugin.data.scratch import Span
from alibi_plugin.errors import UserError
from alibi_plugin.options import EOS
from alibi_plugin.text.hf_tokenizer import codec_for
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary

_BLOCK_TOKENS = 2**16
_SUBWORD = re.compile(r"<0x..>|[▁Ġ].*|##\w+|\w+@@")  # of SentencePiece, byte-level BPE, WordPiece and subword-nmt
_GIVE_UNSEEN_TEXT = "give only the new text, or name unseen text with --valid and --test"


def check_unseen(srcdict: Path, tokenizer: Tokenizer, texts: dict[str, Span], drawn: list[str]) -> None:
    """Compares the new splits with those beside the dictionary, however either were chosen."""
    folders = [shard for shard in shards(_corpus_of(srcdict)) if _has_split(shard / srcdict.name, "train")]
    if drawn and not folders:
        raise UserError(
            f"no train split lies beside {srcdict}, so text that its model was trained on might be held out; "
            f"pass the {DICTIONARY} in the folder of that model's corpus, or name unseen text with --valid"
        )
    if not folders:
        return
    vocabulary = Vocabulary.from_folder(srcdict.parent)
    # Both sides go from ids to text in this one quick way, so it need only come near the length of the real text.
    words = [
        re.sub("[▁Ġ]", " ", each).replace("Ċ", "\n") if tokenizer.subwords else f"{each} "
        for each in vocabulary.symbols
    ]
    words[vocabulary.special_ids.get("eos_id", EOS)] = "\n"
    text_by_id = np.array([word.encode() for word in words], object)

    def as_text(parts: Iterable[np.ndarray]) -> Iterator[bytes]:
        for ids in parts:
            for start in range(0, len(ids), _BLOCK_TOKENS):
                yield b"".join(text_by_id.take(ids[start : start + _BLOCK_TOKENS], mode="clip").tolist())

    def new(split: str) -> Iterator[bytes]:
        return as_text(chunk.ids(vocabulary) for chunk in tokenized_chunks(texts[split], tokenizer))

    def old(split: str, within: list[Path]) -> Iterator[bytes]:
        return as_text(read_ids(folder, split, vocabulary) for folder in within)

    held_out = {f"the {split} split": new(split) for split in texts if split != "train"}
    check_apart(held_out, old("train", folders), f"the train split beside {srcdict}", _GIVE_UNSEEN_TEXT)
    if "train" in texts:
        held_out = {f"the {split} split beside {srcdict}": old(split, [srcdict.parent]) for split in _held_out(srcdict)}
        remedy = "that is held out from that model, so give only the new text, or pass this as --valid too, to score it"
        check_apart(held_out, new("train"), "the training text", remedy)


def earlier_held_out(srcdict: Path, scratch: Path) -> Iterator[Span]:
    """The valid and test splits beside the dictionary, as text."""
    for split in _held_out(srcdict):
        codec = codec_for(Vocabulary.from_folder(srcdict.parent))
        path = scratch / f"{split}.earlier"
        size = path.write_bytes(codec.decode(read_ids(srcdict.parent, split, codec.vocabulary).tolist()).encode())
        yield Span(path, 0, size)


def earlier_train(srcdict: Path, sources: list[dict[str, Any]]) -> list[str]:
    """The SHA-256 of files that the corpora behind the dictionary trained on. None may now be held out."""
    manifest = read_manifest(_corpus_of(srcdict))
    theirs = manifest.get("sources", [])
    further_back = set(manifest.get("earlier_train", []))
    only_trained_on = further_back - {each["sha256"] for each in theirs if each["split"] != "train"}
    for each in sources:
        if each["split"] != "train" and each["sha256"] in only_trained_on:
            raise UserError(
                f"{each['path']} was training text of a corpus before that of {srcdict}, so it can't be in the "
                f"{each['split']} split; {_GIVE_UNSEEN_TEXT}"
            )
    return sorted(further_back | {each["sha256"] for each in theirs if each["split"] == "train"})


def check_fits(srcdict: Path, vocabulary: Vocabulary, tokenizer: Tokenizer, counts: dict[str, int], split: str) -> None:
    """`counts` are those of the split's symbols. A model predicts <unk> easily, so much of it would flatter one."""
    unknown = sum(count for symbol, count in counts.items() if symbol not in vocabulary.ids)
    has_unknown_words = unknown and not tokenizer.subwords
    if has_unknown_words and _subword_share(vocabulary.symbols) > 0.05 and _subword_share(counts) <= 0.01:
        raise UserError(
            f"{srcdict} lists subwords, but has no tokenizer beside it; pass the {DICTIONARY} that lies beside its "
            f"{TOKENIZER_SETTINGS}, or give the tokenizer as --tokenizer-model"
        )
    if unknown > (total := sum(counts.values())) / 2:
        raise UserError(
            f"{unknown / total:.0%} of the {split} split is unknown to {srcdict} under the tokenizer {tokenizer.name}; "
            "use the tokenizer that this dictionary was made with, or drop --srcdict"
        )


def _subword_share(symbols: Collection[str]) -> float:
    return sum(1 for symbol in symbols if _SUBWORD.fullmatch(symbol)) / len(symbols)


def _corpus_of(srcdict: Path) -> Path:
    folder = srcdict.absolute().parent
    return folder.parent if folder.name in read_manifest(folder).get("shards", []) else folder


def _has_split(dictionary: Path, split: str) -> bool:
    return dictionary.name == DICTIONARY and dictionary.with_name(f"{split}.idx").is_file()


def _held_out(srcdict: Path) -> list[str]:
    return [split for split in ("valid", "test") if _has_split(srcdict, split)]
