"""Cuts the band of scores that matter into rectangles, each of them one call of a fused kernel."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple, TypeVar

from torch import Tensor

Value = TypeVar("Value")

ALIGNMENT = 32  # kernels are fastest on key counts that are multiples of this


class Tile(NamedTuple):
    """`stack` consecutive blocks of `rows` queries. Each sees the `keys` keys that end at its last query.

    A tile has several heads or several blocks, never both: they share the kernel's second axis.
    """

    heads: slice
    first_query: int
    first_key: int
    rows: int
    keys: int
    stack: int = 1

    def queries_of(self, x: Tensor) -> Tensor:
        """(B, H, T, D) → a view (B, heads or stack, rows, D)."""
        return self._windows(x, self.first_query, self.rows)

    def keys_of(self, x: Tensor) -> Tensor:
        """(B, H, S, D) → a view (B, heads or stack, keys, D), whose blocks overlap."""
        return self._windows(x, self.first_key, self.keys)

    def _windows(self, x: Tensor, start: int, size: int) -> Tensor:
        if self.stack == 1:
            return x[:, self.heads, start : start + size]
        stop = start + size + (self.stack - 1) * self.rows
        return x[:, self.heads.start, start:stop].unfold(1, size, self.rows).mT

    @property
    def scores(self) -> int:
        return (self.heads.stop - self.heads.start) * self.stack * self.rows * self.keys


@dataclass(frozen=True)
class Tuning:
    """Small blocks waste few scores on the band's edges; large ones run the kernel faster."""

    rows: int  # queries in a block
    narrow_rows: int  # the same, for heads that look back less than `narrow_band`
    narrow_band: int
    call_cost: int  # the overhead of one call, in scores
    stack_keys: int  # the most keys in one stack, over the batch; bounds the backward pass's memory


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


def plan(batch: int, queries: int, keys: int, spans: tuple[int, ...], tuning: Tuning) -> list[Tile]:
    """Tiles that cover every query once, with at least its head's last `span` keys."""
    past = keys - queries
    lookbacks = _level([round_up(span - 1, ALIGNMENT) for span in spans], tuning.call_cost // (batch * queries))
    # Until a head has `lookback` keys behind it, its blocks all start at key 0, as other heads' do.
    ramps = [min(queries, round_up(max(0, lookback - past), tuning.rows)) for lookback in lookbacks]
    tiles = []
    for first in range(0, max(ramps), tuning.rows):
        rows = min(tuning.rows, queries - first)
        for heads, on_ramp in _runs(first < ramp for ramp in ramps):
            if on_ramp:
                tiles.append(Tile(heads, first, 0, rows, past + first + rows))
    for heads, (lookback, ramp) in _runs(zip(lookbacks, ramps, strict=True)):
        tiles += _band(heads, range(ramp, queries), past, lookback, batch, tuning)
    return tiles


def _band(heads: slice, queries: range, past: int, lookback: int, batch: int, tuning: Tuning) -> Iterator[Tile]:
    """Tiles for queries that all have `lookback` keys behind them, so that their blocks are alike."""
    rows = tuning.narrow_rows if lookback < tuning.narrow_band else tuning.rows
    whole_blocks = len(queries) // rows
    stacked = whole_blocks if whole_blocks > heads.stop - heads.start else 0
    limit = 2 * max(1, tuning.stack_keys // (2 * batch * (lookback + rows)))  # even, to share out over threads
    for block in range(0, stacked, limit):
        first, stack = queries[block * rows], min(limit, stacked - block)
        for head in range(heads.start, heads.stop):
            yield Tile(slice(head, head + 1), first, past + first - lookback, rows, lookback + rows, stack)
    for first in queries[stacked * rows :: rows]:
        height = min(rows, queries.stop - first)
        yield Tile(heads, first, past + first - lookback, height, lookback + height)


def _level(lookbacks: list[int], slack: int) -> list[int]:
    """Lets a head look as far as its neighbour, where the extra keys cost less than a call of its own."""
    levelled = list(lookbacks)
    for head in reversed(range(len(levelled) - 1)):
        if 0 < levelled[head + 1] - levelled[head] <= slack:
            levelled[head] = levelled[head + 1]
    return levelled


def _runs(values: Iterable[Value]) -> Iterator[tuple[slice, Value]]:
    start = 0
    for value, run in groupby(values):
        stop = start + sum(1 for _ in run)
        yield slice(start, stop), value
        start = stop
