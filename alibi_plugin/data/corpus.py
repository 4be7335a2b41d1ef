"""Reading a prepared corpus: its manifest, its shards and its splits."""

import json
from collections.abc import Iterator
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data.index import check_index, line_sizes
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.files import sha256
from alibi_plugin.names import short_data_name
from alibi_plugin.options import EOS, PAD, UNK
from alibi_plugin.text.codec import TextCodec, TokenStream, documents_within
from alibi_plugin.text.hf_tokenizer import WholeTextCodec, codec_for
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES, Vocabulary

MANIFEST = "manifest.json"
FORMAT_VERSION = 1
OWN_IDS_FORMAT_VERSION = 2  # only with a pretrained model's ids, which release 0.1 would take for fairseq's

_DECODED_AT_ONCE = 2**16
_OLDER_INDEXES = (b"TNTIDX\0", b"HUFFIDX")  # how those of --dataset-impl lazy, cached and huffman start

Data = str | PathLike[str]  # a folder, or shards with colons between them


def decoded_blocks(codec: TextCodec, ids: np.ndarray) -> Iterator[str]:
    """Some whole lines at a time, since the reader may want only the start of a large split."""
    begun = ids[:0]
    for start in range(0, len(ids), _DECODED_AT_ONCE):
        block = np.concatenate([begun, ids[start : start + _DECODED_AT_ONCE]])
        lines, begun = np.split(block, [np.flatnonzero(block == EOS).max(initial=-1) + 1])
        yield codec.decode(lines.tolist())
    yield codec.decode(begun.tolist())


def shards(data: Data) -> list[Path]:
    if not Path(data).exists():
        return [Path(folder) for folder in str(data).split(":")]
    inner = [Path(data, name) for name in read_manifest(Path(data)).get("shards", [])]
    return [Path(data), *(inner if any(map(Path.is_dir, inner)) else [])]  # each shard has a copy of the manifest


def first_shard(data: Data) -> Path:
    """Where fairseq looks for the dictionary."""
    return Path(data) if Path(data).exists() else shards(data)[0]


def corpus_files(data: Data) -> list[Path]:
    patterns = ("*.bin", "*.idx", MANIFEST, *FILE_NAMES)
    return [path for folder in shards(data) for pattern in patterns for path in sorted(folder.glob(pattern))]


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a corpus from `fairseq-preprocess`."""
    if not (folder / MANIFEST).is_file():
        return {}
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        is_newer = manifest["format_version"] > OWN_IDS_FORMAT_VERSION
        is_sound = is_newer or _is_sound(manifest)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        is_sound = False
    if not is_sound:
        raise UserError(f"{folder / MANIFEST} is damaged; prepare the corpus again")
    if is_newer:
        raise UserError(f"{folder} has format {manifest['format_version']}, from a later release; upgrade this one")
    return manifest


def _is_sound(manifest: dict[str, Any]) -> bool:
    """In the fields that are read again."""
    counts = [split[name] for split in manifest.get("splits", {}).values() for name in ("tokens", "words", "bytes")]
    sources = [each[name] for each in manifest.get("sources", []) for name in ("split", "sha256")]
    names = manifest.get("shards", []) + manifest.get("earlier_train", []) + sources
    has_names = all(isinstance(name, str) for name in names)
    return has_names and all(isinstance(count, int) and count > 0 for count in counts)


def read_split(folder: Data, split: str, first_tokens: int | None = None) -> TokenStream:
    """From every shard in turn. A split that shards only repeat, as they do valid, counts once."""
    codec = codec_for(Vocabulary.from_folder(first_shard(folder)))
    name = f"the {split} split of {short_data_name(folder)}"
    folders = _shards_with(folder, split, codec.vocabulary)
    parts = [read_ids(shard, split, codec.vocabulary)[:first_tokens] for shard in folders]
    ids = parts[0] if len(parts) == 1 else np.concatenate(parts)[:first_tokens]
    if ids.max() >= len(codec.symbols):
        raise UserError(f"{name} has ids beyond its dictionary; prepare the corpus again")
    if isinstance(codec, WholeTextCodec):
        return _whole_documents(codec, name, ids, np.concatenate([line_sizes(shard / split) for shard in folders]))
    if (ids == PAD).any():
        raise UserError(f"{name} has the word <pad>, which would never be scored; replace it and prepare it again")
    counts = read_manifest(first_shard(folder)).get("splits", {}).get(split, {})
    if counts.get("tokens") == len(ids) and not codec.tokenizer.pretokenized:
        is_lossless = _is_lossless(codec, ids, counts["bytes"])
        stream = TokenStream(name, ids, words=counts["words"], size=counts["bytes"], is_lossless=is_lossless)
    else:
        stream = codec.part(name, ids)
    if not codec.tokenizer.marks_documents:
        return stream
    ends = sorted({*(np.flatnonzero((ids[:-1] == EOS) & (ids[1:] == EOS)) + 2).tolist(), len(ids)})
    return replace(stream, documents=tuple(("", end) for end in ends), marks_documents=True)


def _whole_documents(codec: WholeTextCodec, name: str, ids: np.ndarray, sizes: np.ndarray) -> TokenStream:
    """The tokens that end each document are scored, and stand for no text."""
    ends = sizes.cumsum(dtype=np.int64)
    markers = (ends[:, None] - np.arange(len(codec.document_end)) - 1).ravel()
    text = codec.part(name, np.delete(ids, markers[markers < len(ids)]))
    documents = documents_within((("", end) for end in ends.tolist()), len(ids))
    return replace(text, ids=ids, documents=documents, start_id=codec.start_id)


def _is_lossless(codec: TextCodec, ids: np.ndarray, size: int) -> bool:
    """A SentencePiece model that normalises loses nothing of a text that was in that form already."""
    if (ids == UNK).any() or not (codec.tokenizer.lossless or codec.tokenizer.name == "sentencepiece"):
        return False
    return codec.tokenizer.lossless or sum(len(text.encode()) for text in decoded_blocks(codec, ids)) == size


def _shards_with(data: Data, split: str, vocabulary: Vocabulary) -> list[Path]:
    found: dict[str, Path] = {}  # by content, since shards often share one held-out split
    for folder in shards(data):
        if not folder.is_dir():
            raise UserError(f"the shard {str(folder)!r} does not exist; check the list {data}")
        if not ((folder / f"{split}.idx").is_file() or (folder / split).is_file()):
            continue
        if found and (folder / DICTIONARY).is_file():
            vocabulary.check_same_as(Vocabulary.from_folder(folder))
        tokens = folder / f"{split}.bin"
        found.setdefault(sha256(tokens) if tokens.is_file() else str(folder), folder)
    if not found:
        present = ", ".join(sorted({path.stem for path in corpus_files(data) if path.suffix == ".idx"})) or "none"
        raise UserError(f"{data} has no split {split!r}; its splits are: {present}")
    return list(found.values())


def read_ids(folder: Path, split: str, vocabulary: Vocabulary) -> np.ndarray:
    prefix = folder / split
    if not prefix.is_file():  # which is how --dataset-impl raw stores a split
        if not Path(f"{prefix}.bin").is_file():
            raise UserError(f"{prefix}.bin is missing; prepare the corpus again")
        with Path(f"{prefix}.idx").open("rb") as index:
            if not index.read(8).startswith(_OLDER_INDEXES):
                return np.memmap(f"{prefix}.bin", check_index(prefix), "r")
    check_fairseq(f"{prefix} is in an older format, so it")
    from fairseq.data.data_utils import load_indexed_dataset

    dataset = load_indexed_dataset(str(prefix), vocabulary.dictionary)
    return np.concatenate([dataset[line].numpy() for line in range(len(dataset))])
