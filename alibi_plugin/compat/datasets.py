"""Loading binarized data."""

import logging
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq.data import MonolingualDataset, TokenBlockDataset, data_utils, token_block_dataset
from fairseq.data.indexed_dataset import IndexedCachedDataset, IndexedDataset, MMapIndexedDataset, infer_dataset_impl
from fairseq.tasks.language_modeling import LanguageModelingTask

from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_REMEDY = "raise --max-tokens and any --max-tokens-valid, or cut long lines with --sample-break-mode none"

# NumPy 2 has no `compat`, which fairseq-interactive, the hub and `--sample-break-mode eos` all reach.
substitute(token_block_dataset, "np", Overlay(np, compat=SimpleNamespace(long=int)), expects="np.compat.long")


@mend(MMapIndexedDataset, "_do_init", expects="data_file_path(self._path)")
def _check_data_against_index(original: Function, self: Any, path: str) -> None:
    """A killed `fairseq-preprocess` leaves a new .bin under an old .idx, which reads as garbage."""
    data = Path(f"{path}.bin")
    try:
        index = MMapIndexedDataset.Index(f"{path}.idx")
        expected = int(index.sizes.sum(dtype=np.int64)) * index.dtype().itemsize
    except Exception:  # a cut index fails in struct, in NumPy or in an assertion
        expected = None
    if expected != data.stat().st_size or not expected:
        cause = "has no tokens" if expected == 0 else "does not match its index"
        raise UserError(f"{data} {cause}; prepare the corpus again")
    original(self, path)


@mend(MMapIndexedDataset, "__del__", expects="self._bin_buffer_mmap")
def _close_only_what_was_opened(original: Function, self: Any) -> None:
    if hasattr(self, "_bin_buffer_mmap"):
        original(self)


mend(MMapIndexedDataset.Index, "__del__", expects="self._bin_buffer_mmap")(_close_only_what_was_opened)


@mend(IndexedCachedDataset, "__getitem__", expects="self.cache_index[i]")
def _read_what_is_not_cached(original: Function, self: Any, index: int) -> Any:
    """Training looks at its first batch before it has cached any."""
    return (original if index in self.cache_index else IndexedDataset.__getitem__)(self, index)


@mend(LanguageModelingTask, "load_dataset", expects="Dataset not found")
def _name_missing_split(original: Function, self: Any, split: str, *args: Any, **kwargs: Any) -> Any:
    folder = Path(self.args.data.split(":")[0])
    _check_format(folder / split, self.args.dataset_impl)
    try:
        return original(self, split, *args, **kwargs)
    except FileNotFoundError:
        if (misnamed := folder / f"{split}.None-None").is_file():
            raise UserError(f"--dataset-impl raw misnamed {misnamed}; rename it to {split}") from None
        sharded = split == "train" and (folder / "shard0").is_dir()
        remedy = f"list its shards, as in {folder}/shard0:{folder}/shard1" if sharded else "prepare it with one"
        raise UserError(f"{self.args.data} has no split {split!r}; {remedy}") from None


def _check_format(prefix: Path, asked: Any) -> None:
    found = asked and infer_dataset_impl(str(prefix))
    readers = {"cached": ("cached", "lazy")}.get(found, (found,))
    if found and str(asked) not in readers and not (found == "raw" and Path(f"{prefix}.idx").is_file()):
        raise UserError(f"{prefix} is in the {found} format; remove --dataset-impl {asked}")


@mend(TokenBlockDataset, "__getitem__", expects="buffer = torch.cat(")
def _read_only_the_block(original: Function, self: Any, index: int) -> Any:
    """fairseq copies every line that a block touches, and one line may be the whole corpus."""
    if type(self.dataset) is not MMapIndexedDataset or not self.include_targets:
        return original(self, index)
    first_line, offset, _ = map(int, self.block_to_dataset_index[index])
    start, stop = map(int, self.slice_indices[index])
    earlier = min(2, offset)  # fairseq looks two tokens back, but never into the line before
    lines = self.dataset._index
    byte = int(lines[first_line][0]) + (offset - earlier) * lines.dtype().itemsize
    read = np.frombuffer(self.dataset._bin_buffer, lines.dtype, stop - start + earlier, byte)
    tokens = torch.from_numpy(np.concatenate([[self.pad, self.eos][earlier:], read]).astype(np.int64))
    return tokens[1:-1], tokens[2:], tokens[:-2]


@mend(MonolingualDataset, "_filter_vocab", expects="target[mask] = self.tgt_vocab.unk()")
def _keep_rare_words_in_the_input(original: Function, self: Any, target: Any) -> Any:
    """--output-dictionary-size writes <unk> into the targets, and they share their memory with the input."""
    limited = len(self.tgt_vocab) != len(self.vocab) and torch.is_tensor(target)
    return original(self, target.clone() if limited else target)


@mend(LanguageModelingTask, "filter_indices_by_size", expects="samples have invalid sizes")
def _name_the_length_limit(
    original: Function,
    self: Any,
    indices: Any,
    dataset: Any,
    max_positions: Any = None,
    ignore_invalid_inputs: bool = False,
) -> Any:
    """Training may skip its few long lines. Of equal blocks it would skip all but the last."""
    kept, too_long = dataset.filter_indices_by_size(indices, max_positions)
    if not len(too_long):
        return kept
    if not isinstance(dataset, MonolingualDataset):
        if not ignore_invalid_inputs:
            raise UserError(f"the prompt is longer than this model's {max_positions} positions; shorten it")
    elif not ignore_invalid_inputs or not len(kept) or str(self.args.sample_break_mode) == "none":
        raise UserError(
            f"samples have up to {dataset.sizes.max()} tokens, and only {max_positions} fit; raise --max-tokens and "
            "--max-target-positions, or lower --tokens-per-sample and add --shorten-method truncate"
        )
    else:
        share = dataset.sizes[too_long].sum() / dataset.sizes.sum()
        logger.warning("%.1f%% of the tokens are skipped, in samples over %s; %s", 100 * share, max_positions, _REMEDY)
    return original(self, indices, dataset, max_positions, ignore_invalid_inputs)


@mend(LanguageModelingTask, "get_batch_iterator", expects="dataset.batch_by_size(")
def _name_the_batch_limit(original: Function, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except AssertionError as error:
        if "max_tokens" not in str(error):
            raise
        raise UserError(f"a sample is longer than a whole batch; {_REMEDY}") from None


@mend(data_utils, "raise_if_valid_subsets_unintentionally_ignored", expects="raise ValueError(msg)")
def _name_unused_splits(original: Function, train_cfg: Any) -> None:
    try:
        original(train_cfg)
    except ValueError as error:
        raise UserError(str(error)) from None
