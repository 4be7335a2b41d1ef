"""Reading a prepared corpus, or a text as that corpus's tokenizer would give it."""

import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data.data_utils import load_indexed_dataset
from fairseq.data.indexed_dataset import MMapIndexedDataset

from alibi_plugin.data.binarizing import symbol_ids
from alibi_plugin.data.containers import files_in
from alibi_plugin.data.documents import Reader
from alibi_plugin.data.tokenizers import Tokenizer, recorded_tokenizer
from alibi_plugin.data.tokenizing import tokenize
from alibi_plugin.errors import UserError
from alibi_plugin.vocabulary import TOKENIZER_SETTINGS, Vocabulary

logger = logging.getLogger(__name__)

MANIFEST = "manifest.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class TokenStream:
    name: str
    ids: np.ndarray
    words: int | None = None  # of the text behind it, where that is known and its words were split
    size: int | None = None  # the same, in bytes

    def head(self, tokens: int | None) -> "TokenStream":
        return self if tokens is None or tokens >= len(self.ids) else TokenStream(self.name, self.ids[:tokens])


def first_shard(data: str | Path) -> Path:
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


class TextCodec:
    """Ordinary text to a model's token ids, and back."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.dictionary = vocabulary.dictionary
        self.tokenizer: Tokenizer = recorded_tokenizer(vocabulary.files, vocabulary.origin)
        self._recorded = TOKENIZER_SETTINGS in vocabulary.files

    def read_file(self, path: Path, encoding: str | None = None, column: str = "text") -> TokenStream:
        """Anything that `prepare` reads, treated as `prepare` treated the training text."""
        reader = self._reader(encoding=encoding, column=column)
        chunks = (chunk for file in files_in(path) for document in reader.documents(file) for chunk in document)
        stream = self._stream(chunks, str(path))
        reader.report()
        return stream

    def read_text(self, text: str) -> TokenStream:
        return self._stream(self._reader().text(text, "the text"), "the text")

    def prompt_ids(self, prompt: str) -> list[int]:
        """Without an end of line, unless the prompt has one."""
        text = "".join(Reader(pretokenized=self.tokenizer.pretokenized).text(prompt, "the prompt"))
        tokenized = tokenize(self.tokenizer, text if prompt.endswith(("\n", "\r")) else text.removesuffix("\n"))
        return symbol_ids(tokenized.symbols, self.dictionary)[tokenized.ids].tolist()

    def decode(self, ids: list[int]) -> str:
        lines: list[list[str]] = [[]]
        for token in ids:
            if token == self.dictionary.eos():
                lines.append([])
            else:
                lines[-1].append(self.dictionary[token])
        return "\n".join(map(self.tokenizer.detokenize, lines))

    def _reader(self, **options: Any) -> Reader:
        return Reader(unwrap=self.tokenizer.unwrap, pretokenized=self.tokenizer.pretokenized, **options)

    def _stream(self, chunks: Iterable[str], name: str) -> TokenStream:
        parts, words, size = [np.zeros(0, np.int64)], 0, 0
        for chunk in chunks:
            tokenized = tokenize(self.tokenizer, chunk)
            parts.append(symbol_ids(tokenized.symbols, self.dictionary)[tokenized.ids])
            words, size = words + tokenized.words, size + tokenized.size
        ids = np.concatenate(parts)
        if (ids == self.dictionary.eos()).all():
            raise UserError(f"{name} is empty; give some text to score")
        if not self._recorded:
            logger.info("no tokenizer is recorded with this model, so %s is only split at white space", name)
        return TokenStream(name, ids) if self.tokenizer.pretokenized else TokenStream(name, ids, words, size)
