"""Loading binarized data."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq.data import MonolingualDataset, TokenBlockDataset, token_block_dataset
from fairseq.data.indexed_dataset import IndexedCachedDataset, IndexedDataset, MMapIndexedDataset

from alibi_plugin.compat.patching import Function, Overlay, patch, substitute
from alibi_plugin.data.index import check_index

# NumPy 2 has no `compat`, which fairseq-interactive, the hub and `--sample-break-mode eos` all reach.
substitute(token_block_dataset, "np", Overlay(np, compat=SimpleNamespace(long=int)), expects="np.compat.long")


@patch(MMapIndexedDataset, "_do_init", expects="data_file_path(self._path)")
def _check_data_against_index(original: Function, self: Any, path: str) -> None:
    check_index(path)
    original(self, path)


@patch(MMapIndexedDataset, "__del__", expects="self._bin_buffer_mmap")
def _close_only_what_was_opened(original: Function, self: Any) -> None:
    if hasattr(self, "_bin_buffer_mmap"):
        original(self)


patch(MMapIndexedDataset.Index, "__del__", expects="self._bin_buffer_mmap")(_close_only_what_was_opened)


@patch(IndexedCachedDataset, "__getitem__", expects="self.cache_index[i]")
def _read_what_is_not_cached(original: Function, self: Any, index: int) -> Any:
    """Training looks at its first batch before it has cached any."""
    return (original if index in self.cache_index else IndexedDataset.__getitem__)(self, index)


@patch(TokenBlockDataset, "_build_slice_indices", expects="_sizes.astype(size_dtype)")
def _keep_long_sizes(original: Function, *args: Any, **kwargs: Any) -> Any:
    """fairseq keeps sizes in 16 bits, where a line of 65,541 tokens counts as 5."""
    sizes, lines, slices = original(*args, **kwargs)
    exact = slices[:, 1].astype(np.int64) - slices[:, 0]
    return sizes if np.array_equal(sizes, exact) else exact, lines, slices


@patch(TokenBlockDataset, "__getitem__", expects="buffer = torch.cat(")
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


@patch(MonolingualDataset, "_filter_vocab", expects="target[mask] = self.tgt_vocab.unk()")
def _keep_rare_words_in_the_input(original: Function, self: Any, target: Any) -> Any:
    """--output-dictionary-size writes <unk> into the targets, and they share their memory with the input."""
    limited = len(self.tgt_vocab) != len(self.vocab) and torch.is_tensor(target)
    return original(self, target.clone() if limited else target)
