"""Finding held-out text in training text.

Two kinds of fingerprint are compared. Whole lines find rows that come in another order. Passages, which ignore white
space, find copies that have short lines, very long ones, or other line breaks.
"""

import logging
from collections.abc import Iterable, Mapping

import numpy as np

from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

LINE_BYTES = 40  # shorter lines, such as headings, recur in any text without being copies
PASSAGE_BYTES = 128
MOST_PASSAGE_COPIES = 10  # a passage that the training text has more often is boilerplate

_PASSAGE_SPACING = 64  # on average. The text decides where passages start, so that a copy has the same ones.
_SPACES = bytes(range(33))
_FACTORS = np.cumprod(np.full(PASSAGE_BYTES // 8, 0x9E3779B97F4A7C15, np.uint64))
_MARGIN = 500  # at most this many bytes go with a copied passage on either side


def check_apart(held_out: Mapping[str, Iterable[bytes]], train: Iterable[bytes], train_name: str, remedy: str) -> None:
    """Refuses a large overlap, and reports a small one. `held_out` has each text under its name."""
    if not held_out:
        return
    copies = Copies(held_out.values(), train)
    for name, (of_lines, of_passages) in zip(held_out, copies.shares(), strict=True):
        share = max(of_lines, of_passages)
        if of_lines > 0.05 or of_passages > 0.1:
            raise UserError(f"{train_name} has copies of {share:.0%} of {name}; {remedy}")
        if share >= 0.001:
            logger.info("%.1f%% of %s also occurs in %s", 100 * share, name, train_name)


class Copies:
    """What a training text has of some held-out texts. Memory grows only with those."""

    def __init__(self, held_out: Iterable[Iterable[bytes]], train: Iterable[bytes]) -> None:
        self._held_out = [list(map(_Fingerprints, blocks)) for blocks in held_out]
        lines = np.unique(np.concatenate([block.lines for text in self._held_out for block in text]))
        passages = np.unique(np.concatenate([block.passages for text in self._held_out for block in text]))
        line_counts = np.zeros(len(lines), np.int64)
        passage_counts = np.zeros(len(passages), np.int64)
        for block in map(_Fingerprints, train):
            _count(block.lines, lines, line_counts)
            _count(block.passages, passages, passage_counts)
        self._lines = lines[line_counts > 0]
        self._passages = passages[(passage_counts > 0) & (passage_counts <= MOST_PASSAGE_COPIES)]

    def __bool__(self) -> bool:
        return bool(len(self._lines) or len(self._passages))

    def shares(self) -> Iterable[tuple[float, float]]:
        """Of each held-out text, the copied share by lines and by passages. One that recurs counts once."""
        for blocks in self._held_out:
            sizes = np.concatenate([block.line_sizes for block in blocks])
            lines, firsts = np.unique(np.concatenate([block.lines for block in blocks]), return_index=True)
            passages = np.unique(np.concatenate([block.passages for block in blocks]))
            size = sum(block.size for block in blocks) - sizes.sum() + sizes[firsts].sum()
            copied_bytes = sizes[firsts][_among(lines, self._lines)].sum()
            yield copied_bytes / size, _among(passages, self._passages).sum() / max(1, len(passages))

    def mask(self, block: bytes) -> np.ndarray:
        """True for each byte of a training block that is in a copied line, or in the lines around a copied passage."""
        text = np.frombuffer(block, np.uint8)
        prints = _Fingerprints(block)
        copied = np.zeros(len(block), bool)
        edges = np.r_[0, np.flatnonzero(text == ord("\n")) + 1, len(block)]
        for number in prints.line_numbers[_among(prints.lines, self._lines)]:
            copied[edges[number] : edges[number + 1]] = True
        if len(found := np.flatnonzero(_among(prints.passages, self._passages))):
            offsets = np.flatnonzero(text >= len(_SPACES))
            firsts = offsets[prints.passage_starts[found]]
            lasts = offsets[prints.passage_starts[found] + PASSAGE_BYTES - 1]
            # The gap between two passages of one copy is copied too.
            is_apart = (np.diff(found) > 1) | (firsts[1:] - lasts[:-1] > _MARGIN)
            for first, last in zip(firsts[np.r_[True, is_apart]], lasts[np.r_[is_apart, True]], strict=True):
                copied[_lines_around(block, int(first), int(last))] = True
        return copied


class _Fingerprints:
    """The hashes of a block's long lines and of its passages, and where those are."""

    def __init__(self, block: bytes) -> None:
        self.size = len(block)
        lines = list(map(bytes.strip, block.split(b"\n")))
        sizes = np.fromiter(map(len, lines), np.int64, len(lines))
        self.line_numbers = np.flatnonzero(sizes >= LINE_BYTES)
        self.line_sizes = sizes[self.line_numbers]
        self.lines = np.fromiter(map(hash, lines), np.int64, len(lines))[self.line_numbers]

        letters = block.translate(None, _SPACES)  # passages start at positions among these
        eights = np.ndarray(max(0, len(letters) - 7), "<u8", letters, strides=(1,))  # the 8 bytes from each position
        may_start = eights[: max(0, len(letters) - PASSAGE_BYTES + 1)]
        self.passage_starts = np.flatnonzero(may_start * _FACTORS[0] < np.uint64(2**64 // _PASSAGE_SPACING))
        self.passages = eights[self.passage_starts[:, None] + np.arange(0, PASSAGE_BYTES, 8)] @ _FACTORS


def _among(hashes: np.ndarray, known: np.ndarray) -> np.ndarray:
    """`np.isin` would sort `known` again for each block."""
    if not len(known):
        return np.zeros(len(hashes), bool)
    return known.take(np.searchsorted(known, hashes), mode="clip") == hashes


def _count(hashes: np.ndarray, known: np.ndarray, counts: np.ndarray) -> None:
    hashes = np.sort(hashes)  # which makes the search several times as fast
    np.add.at(counts, np.searchsorted(known, hashes[_among(hashes, known)]), 1)


def _lines_around(block: bytes, first: int, last: int) -> slice:
    start = max(block.rfind(b"\n", 0, first), block.rfind(b" ", 0, max(0, first - _MARGIN))) + 1
    stops = (block.find(b"\n", last), block.find(b" ", last + _MARGIN))
    return slice(start, min((stop + 1 for stop in stops if stop >= 0), default=len(block)))
