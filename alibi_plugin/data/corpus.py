"""Reading a prepared corpus, or a text as that corpus's tokenizer would give it."""

import json
import logging
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.text.codec import TextCodec, TokenStream
from alibi_plugin.text.encoding import check_encoding
from alibi_plugin.text.tokenizers import recorded_tokenizer
from alibi_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


def first_shard(data: str | PathLike[str]) -> Path:
    """Where fairseq looks for the dictionary and the valid and test splits."""
    return Path(data) if Path(data).exists() else Path(str(data).split(":")[0])


def read_manifest(folder: Path) -> dict[str, Any]:
    """Empty for a corpus from `fairseq-preprocess`."""
    if not (folder / MANIFEST).is_file():
        return {}
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = manifest["format_version"]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{folder / MANIFEST} is damaged; prepare the corpus again") from None
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade it")
    return manifest


def read_split(folder: Path, split: str) -> TokenStream:
    from fairseq.data.data_utils import load_indexed_dataset
    from fairseq.data.indexed_dataset import MMapIndexedDataset

    vocabulary = Vocabulary.from_folder(folder)
    dataset = load_indexed_dataset(str(folder / split), vocabulary.dictionary)
    if dataset is None:
        present = ", ".join(sorted(path.stem for path in folder.glob("*.idx"))) or "none"
        raise UserError(f"{folder} has no split {split!r}; its splits are: {present}")
    if isinstance(dataset, MMapIndexedDataset):
        ids: np.ndarray = np.memmap(folder / f"{split}.bin", dataset._index.dtype, "r")
    else:
        ids = np.concatenate([dataset[line].numpy() for line in range(len(dataset))])
    name = f"the {split} split of {folder}"
    if ids.max() >= len(vocabulary.dictionary):
        raise UserError(f"{name} has ids beyond its dictionary; prepare the corpus again")
    if (ids == vocabulary.dictionary.pad()).any():
        raise UserError(f"{name} has the word <pad>, which would never be scored; replace it and prepare it again")
    counts = read_manifest(folder).get("splits", {}).get(split, {})
    if counts.get("tokens") != len(ids) or recorded_tokenizer(vocabulary.files, str(folder)).pretokenized:
        return TokenStream(name, ids)
    return TokenStream(name, ids, counts["words"], counts["bytes"])


@dataclass(frozen=True)
class Source:
    """A split of a prepared corpus, or a text file."""

    data: str | PathLike[str] | None
    split: str = "valid"
    text: Path | None = None
    encoding: str | None = None
    column: str = "text"
    first_tokens: int | None = None

    def vocabulary(self) -> Vocabulary | None:
        return None if self.data is None else Vocabulary.from_folder(first_shard(self.data))

    def tokens(self, vocabulary: Vocabulary) -> TokenStream:
        if self.text is None:
            return read_split(first_shard(self.data or ""), self.split).head(self.first_tokens)
        if self.encoding is not None:
            check_encoding(self.encoding)
        return TextCodec(vocabulary).read_file(self.text, self.encoding, self.column).head(self.first_tokens)
