"""Finding held-out text in training text.

Two kinds of fingerprint are compared. Whole lines find rows that come in another order. Passages, which ignore white
space, find copies that have short lines, very long ones, or other line breaks.
"""

import logging
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

logger = logging.getLogger(__name__)

BLOCK_BYTES = 2**18
LINE_BYTES = 40  # shorter lines, such as headings, recur in any text without being copies
PASSAGE_BYTES = 128
MOST_PASSAGE_COPIES = 10  # a passage that the training text has more often is boilerplate

_PASSAGE_SPACING = 64  # on average. The text decides where passages start, so that a copy has the same ones.
_SPACES = bytes(range(33))
_FACTORS = np.cumprod(np.full(PASSAGE_BYTES // 8, 0x9E3779B97F4A7C15, np.uint64))
_REACH = 500  # at most this many bytes go with a copied passage on either side


class Overlap(NamedTuple):
    """Shares of the held-out text, in which a line or passage that recurs counts once."""

    lines: float
    passages: float

    @property
    def is_large(self) -> bool:
        return self.lines > 0.05 or self.passages > 0.1

    def report(self, held_out: str, train: str) -> None:
        if max(self) >= 0.001:
            logger.info("%.1f%% of %s also occurs in %s", 100 * max(self), held_out, train)


class Copies:
    """What a training text has of each held-out split. Memory grows only with the held-out text."""

    def __init__(self, held_out: Mapping[str, Iterable[bytes]], train: Iterable[bytes]) -> None:
        self._splits = {split: _Distinct.of(blocks) for split, blocks in held_out.items()}
        lines = np.unique(np.concatenate([each.lines for each in self._splits.values()]))
        passages = np.unique(np.concatenate([each.passages for each in self._splits.values()]))
        line_counts, passage_counts = np.zeros(len(lines), np.int64), np.zeros(len(passages), np.int64)
        for block in train:
            _count(_lines(block).hashes, lines, line_counts)
            _count(_passages(block).hashes, passages, passage_counts)
        self._lines = lines[line_counts > 0]
        self._passages = passages[(passage_counts > 0) & (passage_counts <= MOST_PASSAGE_COPIES)]

    def __bool__(self) -> bool:
        return bool(len(self._lines) or len(self._passages))

    def overlap(self, split: str) -> Overlap:
        held = self._splits[split]
        line_bytes = held.line_sizes[_among(held.lines, self._lines)].sum()
        passages = _among(held.passages, self._passages).sum()
        return Overlap(float(line_bytes / held.size), float(passages / max(1, len(held.passages))))

    def mask(self, block: bytes) -> np.ndarray:
        """True for each byte of a training block that is in a copied line, or in the lines around a copied passage."""
        text, copied = np.frombuffer(block, np.uint8), np.zeros(len(block), bool)
        lines, passages = _lines(block), _passages(block)
        edges = np.r_[0, np.flatnonzero(text == ord("\n")) + 1, len(block)]
        for number in lines.numbers[_among(lines.hashes, self._lines)]:
            copied[edges[number] : edges[number + 1]] = True
        if len(found := np.flatnonzero(_among(passages.hashes, self._passages))):
            offsets, starts = np.flatnonzero(text >= len(_SPACES)), passages.starts[found]
            firsts, lasts = offsets[starts], offsets[starts + PASSAGE_BYTES - 1]
            # The gap between two passages of one copy is copied too.
            is_apart = (np.diff(found) > 1) | (firsts[1:] - lasts[:-1] > _REACH)
            for first, last in zip(firsts[np.r_[True, is_apart]], lasts[np.r_[is_apart, True]], strict=True):
                copied[_lines_around(block, int(first), int(last))] = True
        return copied


class _Lines(NamedTuple):
    hashes: np.ndarray
    numbers: np.ndarray
    sizes: np.ndarray


class _Passages(NamedTuple):
    hashes: np.ndarray
    starts: np.ndarray  # among the bytes that are not white space


class _Distinct(NamedTuple):
    lines: np.ndarray
    line_sizes: np.ndarray
    passages: np.ndarray
    size: int  # of the text, less the repeats of its long lines

    @classmethod
    def of(cls, blocks: Iterable[bytes]) -> "_Distinct":
        lines, passages, size = [], [], 0
        for block in blocks:
            lines.append(_lines(block))
            passages.append(_passages(block).hashes)
            size += len(block)
        sizes = np.concatenate([each.sizes for each in lines])
        hashes, firsts = np.unique(np.concatenate([each.hashes for each in lines]), return_index=True)
        repeated = int(sizes.sum() - sizes[firsts].sum())
        return cls(hashes, sizes[firsts], np.unique(np.concatenate(passages)), size - repeated)


def _lines(block: bytes) -> _Lines:
    lines = list(map(bytes.strip, block.split(b"\n")))
    sizes = np.fromiter(map(len, lines), np.int64, len(lines))
    long = np.flatnonzero(sizes >= LINE_BYTES)
    return _Lines(np.fromiter(map(hash, lines), np.int64, len(lines))[long], long, sizes[long])


def _passages(block: bytes) -> _Passages:
    letters = block.translate(None, _SPACES)
    eights = np.ndarray(max(0, len(letters) - 7), "<u8", letters, strides=(1,))  # the 8 bytes from each position
    may_start = eights[: max(0, len(letters) - PASSAGE_BYTES + 1)]
    starts = np.flatnonzero(may_start * _FACTORS[0] < np.uint64(2**64 // _PASSAGE_SPACING))
    hashes = eights[starts[:, None] + np.arange(0, PASSAGE_BYTES, 8)] @ _FACTORS
    return _Passages(hashes, starts)


def _among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin` would sort `known` again for each block."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known.take(np.searchsorted(known, hashes), mode="clip") == hashes


def _count(hashes: np.ndarray, known: np.ndarray, counts: np.ndarray) -> None:
    hashes = np.sort(hashes)  # which makes the search several times as fast
    np.add.at(counts, np.searchsorted(known, hashes[_among(hashes, known)]), 1)


def _lines_around(block: bytes, first: int, last: int) -> slice:
    start = max(block.rfind(b"\n", 0, first), block.rfind(b" ", 0, max(0, first - _REACH))) + 1
    stops = (block.find(b"\n", last), block.find(b" ", last + _REACH))
    return slice(start, min((stop + 1 for stop in stops if stop >= 0), default=len(block)))
