"""How an epoch's text becomes samples and batches, and how a run goes on in an epoch that was cut otherwise."""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from fairseq.data import TokenBlockDataset, data_utils, iterators, plasma_utils

from alibi_plugin.checkpoints.record import settings
from alibi_plugin.compat.patching import expect
from alibi_plugin.errors import UserError

expect(iterators.EpochBatchIterator, "ordered_batches", "shuffle_batches(list(self.frozen_batches), self.seed + epoch)")
expect(iterators.EpochBatchIterator, "_get_iterator_for_epoch", "torch.utils.data.DataLoader(")
expect(TokenBlockDataset, "__init__", "self._block_to_dataset_index = plasma_utils.PlasmaArray(")


class Layout(NamedTuple):
    """The settings that decide which text is in which update."""

    length: int
    mode: str
    longest: int | None  # samples are cut to this; None if they are not cut
    shortened: str
    max_tokens: int | None
    batch_size: int | None
    multiple: int
    seed: int
    reseeds: bool
    curriculum: int
    grouped: bool
    processes: int
    update_freq: list[int]

    @classmethod
    def of(cls, cfg: Any, cuts: bool = True) -> "Layout":
        task, batches = settings(cfg, "task"), settings(cfg, "dataset")
        return cls(
            length=task.get("tokens_per_sample") or 1,
            mode=str(task.get("sample_break_mode") or "none"),
            longest=longest_sample(task, batches.get("max_tokens")) if cuts else None,
            shortened=str(task.get("shorten_method") or "none"),
            max_tokens=batches.get("max_tokens"),
            batch_size=batches.get("batch_size"),
            multiple=batches.get("required_batch_size_multiple", 8),
            seed=settings(cfg, "common").get("seed", 1),
            reseeds=bool(batches.get("update_ordered_indices_seed")),
            curriculum=batches.get("curriculum", 0),
            grouped=bool(batches.get("grouped_shuffling")),
            processes=settings(cfg, "distributed_training").get("distributed_world_size", 1),
            update_freq=list(settings(cfg, "optimization").get("update_freq", [1])),
        )


Stretch = tuple[Layout, int]  # a part of an epoch: its layout, and the batches that each rank took


def longest_sample(task: Any, max_tokens: int | None) -> int | None:
    """Where samples end with lines, longer lines are cut to this."""
    if str(task.get("sample_break_mode") or "none") == "none":
        return None
    return min(filter(None, [task.get("max_target_positions") or task["tokens_per_sample"], max_tokens]))


def recut(samples: Any, lines: Any, length: int, mode: str, longest: int | None) -> Any:
    """Samples like these, from those lines."""
    blocks = samples.dataset
    blocks = TokenBlockDataset(lines, lines.sizes, length, blocks.pad, blocks.eos, mode, include_targets=True)
    if longest is not None and blocks.sizes.max() > longest:
        _cut(blocks, longest)
    samples = copy.copy(samples)
    samples.dataset, samples.sizes = blocks, blocks.sizes
    return samples


def _cut(blocks: Any, longest: int) -> None:
    starts, stops = blocks.slice_indices.astype(np.int64).T
    pieces = -((starts - stops) // longest)
    nth = np.arange(pieces.sum()) - np.repeat(pieces.cumsum() - pieces, pieces)
    starts = np.repeat(starts, pieces) + nth * longest
    stops = np.minimum(starts + longest, np.repeat(stops, pieces))
    line_stops = np.cumsum(blocks.dataset.sizes, dtype=np.int64)
    first, last = (np.searchsorted(line_stops, each, "right") for each in (starts, stops - 1))
    offsets = starts - (line_stops - blocks.dataset.sizes)[first]
    blocks._slice_indices = plasma_utils.PlasmaArray(np.stack([starts, stops], 1))
    blocks._sizes = plasma_utils.PlasmaArray(stops - starts)
    blocks._block_to_dataset_index = plasma_utils.PlasmaArray(np.stack([first, offsets, last], 1))


class Batches(iterators.EpochBatchIterator):
    """fairseq's iterator, which can also be saved before its first batch, and as the rest of an epoch."""

    earlier: Sequence[Stretch] = ()

    def end_of_epoch(self) -> bool:
        return self._cur_epoch_itr is not None and super().end_of_epoch()

    def state_dict(self) -> dict[str, Any]:
        earlier = [] if self.end_of_epoch() else [(layout._asdict(), taken) for layout, taken in self.earlier]
        return super().state_dict() | ({"earlier": earlier} if earlier else {})

    def _get_iterator_for_epoch(self, *args: Any, **kwargs: Any) -> Any:
        """On resuming, fairseq's --skip-remainder-batch would also skip as many batches as were taken."""
        skips, self.skip_remainder_batch = self.skip_remainder_batch, False  # type: ignore[has-type]
        batches = super()._get_iterator_for_epoch(*args, **kwargs)
        self.skip_remainder_batch = skips
        return batches.take(len(self) - 1) if skips and batches else batches

    def release(self) -> None:
        """Ends the loader's workers now. It is in a cycle, and would wait for the garbage collector."""
        self.dataloader = self._cur_epoch_itr = None


def go_on(batches: Batches, place: dict[str, Any], before: Layout, now: Layout) -> Batches:
    """The iterator that continues from a saved place, with all the text that the epoch has yet to train on."""
    earlier = [(Layout(**layout), taken) for layout, taken in place.get("earlier", [])]
    if before != now and place.get("iterations_in_epoch"):
        earlier.append((before, place["iterations_in_epoch"]))
        place = place | {"iterations_in_epoch": 0}
    if earlier:
        batches = copy.copy(batches)  # fairseq keeps the whole one for the next epoch
        batches.earlier, batches.disable_shuffling, batches.skip_remainder_batch = earlier, True, False
        batches._frozen_batches = _rest_of_epoch(batches.dataset, place["epoch"], earlier, now)
        place = place | {"shuffle": False}
    if place.get("iterations_in_epoch", 0) >= len(batches) and place.get("version", 1) > 1:
        raise UserError("the saved place is beyond this epoch's end, so it had other text; add --reset-dataloader")
    batches.load_state_dict(place)
    return batches


def _rest_of_epoch(samples: Any, epoch: int, earlier: list[Stretch], now: Layout) -> list[np.ndarray]:
    done = np.zeros((0, 2), np.int64)  # the start and stop of each sample that was trained on
    for layout, taken in earlier:
        then = recut(samples, samples.dataset.dataset, layout.length, layout.mode, layout.longest)
        if _can_be_replayed(layout, now, then):
            trained = _batches_left(then, layout, epoch, done)[: taken * layout.processes]
            done = np.concatenate([done, *(then.dataset.slice_indices[batch].astype(np.int64) for batch in trained)])
    return _batches_left(samples, now, epoch, done) or _batches_left(samples, now, epoch, done[:0])


def _can_be_replayed(layout: Layout, now: Layout, samples: Any) -> bool:
    """Where the order is unknown, none of that stretch counts as done, so that text is repeated and not skipped."""
    room = min(layout.length, layout.max_tokens or layout.length)
    left_some_out = layout.longest is None and samples.sizes.max() > room
    return not (left_some_out or layout.grouped or layout.shortened != now.shortened)


def _batches_left(samples: Any, layout: Layout, epoch: int, done: np.ndarray) -> list[np.ndarray]:
    """In fairseq's order, as far as its batches are either done or untouched."""

    def in_batches(indices: np.ndarray) -> list[np.ndarray]:
        batches = list(samples.batch_by_size(indices, layout.max_tokens, layout.batch_size, layout.multiple))
        if epoch > layout.curriculum:
            with data_utils.numpy_seed(seed + epoch):
                np.random.shuffle(batches)
        return batches

    seed = layout.seed + epoch if layout.reseeds else layout.seed
    is_left = ~_is_covered(samples.dataset.slice_indices, done)
    with data_utils.numpy_seed(seed):
        indices = samples.ordered_indices()
    touched = [batch for batch in in_batches(indices) if is_left[batch].any()]
    return touched if all(is_left[batch].all() for batch in touched) else in_batches(indices[is_left[indices]])


def _is_covered(spans: np.ndarray, done: np.ndarray) -> np.ndarray:
    """Whether each of the (N, 2) spans lies within the union of those that are done."""
    if not len(done):
        return np.zeros(len(spans), bool)
    starts, stops = done[done[:, 0].argsort()].T
    reached = np.maximum.accumulate(stops)
    opens = np.concatenate([[True], starts[1:] > reached[:-1]])  # after a gap
    starts, stops = starts[opens], reached[np.roll(opens, -1)]
    around = np.searchsorted(starts, spans[:, 0], "right") - 1
    return (around >= 0) & (spans[:, 1] <= stops[around])
