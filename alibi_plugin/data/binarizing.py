"""Tokenized chunks to fairseq's dictionary and binary files, in memory that does not grow with the corpus.

Final ids follow frequency, which is known only at the end. So text is tokenized once into draft ids, in order
of first appearance, and one table lookup then turns those into final ones.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset, best_fitting_int_dtype

from alibi_plugin.errors import UserError
from alibi_plugin.text.codec import Tokenized, symbol_ids
from alibi_plugin.text.tokenizers import LINE_END
from alibi_plugin.text.vocabulary import Vocabulary

_BLOCK_ITEMS = 2**22
_STEP_ITEMS = 2**12
_DRAFT_LINE_END = 0


@dataclass
class Draft:
    """One split in draft ids."""

    path: Path
    counts: np.ndarray  # by draft id
    words: int = 0
    size: int = 0

    @property
    def tokens(self) -> int:
        return int(self.counts.sum())

    @property
    def lines(self) -> int:
        return int(self.counts[_DRAFT_LINE_END])


class Drafts:
    def __init__(self) -> None:
        self._ids: dict[str, int] = defaultdict(count(1).__next__, {LINE_END: _DRAFT_LINE_END})

    def write(self, chunks: Iterable[Tokenized], path: Path) -> Draft:
        draft = Draft(path, np.zeros(1, np.int64))
        with path.open("wb") as file:
            for chunk in chunks:
                table = np.fromiter(map(self._ids.__getitem__, chunk.symbols), np.uint32, len(chunk.symbols))
                file.write(table[chunk.ids].data)
                draft.counts = np.pad(draft.counts, (0, len(self._ids) - len(draft.counts)))
                draft.counts[table] += np.bincount(chunk.ids, minlength=len(table))
                draft.words, draft.size = draft.words + chunk.words, draft.size + chunk.size
        return draft

    def counts(self, draft: Draft) -> dict[str, int]:
        """How often each symbol occurs in it, apart from the line end."""
        pairs = zip(self._ids, draft.counts.tolist(), strict=False)
        return {symbol: occurrences for symbol, occurrences in pairs if occurrences and symbol != LINE_END}

    def dictionary(self, train: Draft, known_symbols: list[str], size: int | None) -> Dictionary:
        """What `fairseq-preprocess` would build from the training split, plus the tokenizer's unused symbols."""
        dictionary = Dictionary()
        for symbol, occurrences in self.counts(train).items():
            dictionary.add_symbol(symbol, occurrences)
        for symbol in known_symbols:
            dictionary.add_symbol(symbol, 0)
        dictionary.finalize(nwords=size or -1)
        return dictionary

    def final_ids(self, vocabulary: Vocabulary) -> np.ndarray:
        """By draft id."""
        return symbol_ids(list(self._ids), vocabulary).astype(best_fitting_int_dtype(len(vocabulary.symbols)))


def write_split(draft: Draft, final_ids: np.ndarray, prefixes: list[Path]) -> None:
    """Writes PREFIX.bin and PREFIX.idx. Several prefixes get about equal shares, cut at line ends."""
    start, tokens = 0, draft.tokens
    for number, prefix in enumerate(prefixes, start=1):
        if start == tokens:
            raise UserError(f"the training text has too few lines for {len(prefixes)} shards; lower --shards")
        stop = _line_end_from(draft, max(start, tokens * number // len(prefixes) - 1))
        _write_shard(draft, start, stop, final_ids, prefix)
        start = stop


def _blocks(path: Path, dtype: type, start: int = 0, stop: int | None = None) -> Iterator[np.ndarray]:
    width = np.dtype(dtype).itemsize
    stop = path.stat().st_size // width if stop is None else stop
    for first in range(start, stop, _BLOCK_ITEMS):
        yield np.fromfile(path, dtype, min(_BLOCK_ITEMS, stop - first), offset=first * width)


def _line_end_from(draft: Draft, position: int) -> int:
    """In small steps, since this runs for each shard."""
    while len(block := np.fromfile(draft.path, np.uint32, _STEP_ITEMS, offset=4 * position)):
        if len(ends := np.flatnonzero(block == _DRAFT_LINE_END)):
            return position + int(ends[0]) + 1
        position += len(block)
    return position


def _write_shard(draft: Draft, start: int, stop: int, final_ids: np.ndarray, prefix: Path) -> None:
    ends_path, position = draft.path.with_suffix(".ends"), 0
    prefix.parent.mkdir(exist_ok=True)
    with prefix.with_suffix(".bin").open("wb") as tokens, ends_path.open("wb") as ends:
        for block in _blocks(draft.path, np.uint32, start, stop):
            tokens.write(final_ids[block].data)
            ends.write((np.flatnonzero(block == _DRAFT_LINE_END) + position + 1).data)
            position += len(block)
    _write_index(prefix.with_suffix(".idx"), ends_path, final_ids.dtype)


def _write_index(path: Path, ends_path: Path, dtype: np.dtype) -> None:
    """fairseq writes the header. Its `write` holds every line in Python lists, so the two arrays are streamed."""
    lines = partial(_line_starts_and_sizes, ends_path)
    with MMapIndexedDataset.Index.writer(str(path), dtype.type) as index:
        index._file.write(np.uint64(ends_path.stat().st_size // 8).tobytes())
        for _, sizes in lines():
            if sizes.max() >= 2**31:
                raise UserError("a line has over 2 billion tokens, which fairseq can't index; break it up")
            index._file.write(sizes.astype(np.int32).data)
        for starts, _ in lines():
            index._file.write((starts * dtype.itemsize).data)


def _line_starts_and_sizes(ends_path: Path) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    previous_end = 0
    for ends in _blocks(ends_path, np.int64):
        sizes = np.diff(ends, prepend=previous_end)
        yield ends - sizes, sizes
        previous_end = ends[-1]
