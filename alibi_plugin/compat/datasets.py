"""Loading binarized data."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from fairseq.data import TokenBlockDataset, token_block_dataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.tasks.language_modeling import LanguageModelingTask

from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.errors import UserError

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


@mend(LanguageModelingTask, "load_dataset", expects="Dataset not found")
def _name_missing_split(original: Function, self: Any, split: str, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(self, split, *args, **kwargs)
    except FileNotFoundError:
        folder = Path(self.args.data.split(":")[0])
        sharded = split == "train" and (folder / "shard0").is_dir()
        remedy = f"list its shards, as in {folder}/shard0:{folder}/shard1" if sharded else "prepare it with one"
        raise UserError(f"{self.args.data} has no split {split!r}; {remedy}") from None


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
