"""Drawing held-out text from the training text, and keeping its copies out of that."""

import logging
import random
from bisect import bisect_right
from collections.abc import Iterator

import numpy as np

from alibi_plugin.data.options import DEFAULT_SHARE, MOST_HELD_OUT_BYTES
from alibi_plugin.data.spool import Span, Spool, joined
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_MOST_OF_THE_TEXT = 0.21  # that a held-out split may take for the sake of one whole document
_BLOCKS = 100  # units of a text that has no documents of a fitting size
_SURELY_HAS_WORDS = 2**12


def hold_out(units: list[Span], splits: list[str], share: float | None, seed: int) -> dict[str, list[Span]]:
    """Takes a seeded `share` of the bytes for each of `splits`, and leaves the rest as "train"."""
    size = sum(unit.size for unit in units)
    wanted = size * share if share else min(size * DEFAULT_SHARE, MOST_HELD_OUT_BYTES)
    held = _drawn(units, splits, wanted, seed)
    most = max(1.25 * wanted, _MOST_OF_THE_TEXT * size)
    if not all(wanted / 2 <= sum(unit.size for unit in each) <= most for each in held.values()):
        units = [part for run in joined(units) for part in run.cut(max(1, int(min(size / _BLOCKS, wanted / 2))))]
        held = _drawn(units, splits, wanted, seed)
    train = sorted(set(units).difference(*held.values()))
    if not all([*held.values(), train]):
        if max(unit.size for unit in units) > _SURELY_HAS_WORDS:
            raise UserError("the text has no line ends or spaces to cut it at; break it into lines, or pass --valid")
        raise UserError("the text is too short to hold out a share of it; add text, or pass --valid and --test")
    return {"train": train, **held}


def _drawn(units: list[Span], splits: list[str], wanted: float, seed: int) -> dict[str, list[Span]]:
    """For each split, units in random order while they bring it closer to `wanted` bytes, and at least one."""
    left = random.Random(seed).sample(units, len(units))
    left = [unit for unit in left if unit.size > _SURELY_HAS_WORDS or unit.read_bytes().strip()]
    held = {}
    for split in splits:
        taken, size = set(), 0
        for unit in left:
            if size < 0.9 * wanted and size + unit.size / 2 <= wanted:
                taken.add(unit)
                size += unit.size
        if size < wanted / 2 and (rest := [unit for unit in left if unit not in taken]):
            least = min(unit.size for unit in rest)
            taken.add(next(unit for unit in rest if unit.size <= 1.25 * least))
        held[split], left = sorted(taken), [unit for unit in left if unit not in taken]
    return held


def without_copies(spool: Spool, texts: dict[str, list[Span]]) -> list[Span]:
    """The train split, less its files and documents that have the same text as held-out ones."""
    held = joined(span for split, spans in texts.items() if split != "train" for span in spans)
    hashes = np.concatenate([each[:, 2] for each in _fingerprints_within(spool, held)])
    found = (each[np.isin(each[:, 2], hashes)] for each in _fingerprints_within(spool, joined(texts["train"])))
    copies = joined(Span(spool.path, start, stop) for each in found for start, stop, _ in each.tolist())
    kept = [part for unit in texts["train"] for part in _outside(unit, copies)]
    if not kept:
        logger.warning("the training text is also the valid or test text, so perplexities will flatter the model")
    elif copies:
        size, first = sum(span.size for span in copies), spool.files_behind(copies[:1])[0].name
        logger.warning("%s bytes of copies of held-out text were left out of train, first in %s", f"{size:,}", first)
    return kept or texts["train"]


def _fingerprints_within(spool: Spool, spans: list[Span]) -> Iterator[np.ndarray]:
    starts, stops = np.array([(-1, -1), *(span[1:] for span in spans)]).T
    for block in spool.fingerprints():
        yield block[block[:, 1] <= stops[np.searchsorted(starts, block[:, 0], "right") - 1]]


def _outside(span: Span, holes: list[Span]) -> Iterator[Span]:
    index, start = bisect_right(holes, span.start, key=lambda hole: hole.stop), span.start
    while index < len(holes) and holes[index].start < span.stop:
        if start < holes[index].start:
            yield Span(span.path, start, holes[index].start)
        index, start = index + 1, holes[index].stop
    if start < span.stop:
        yield span._replace(start=start)
