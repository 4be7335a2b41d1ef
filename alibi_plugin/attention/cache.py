"""One layer's keys and values during generation and streaming."""

import torch
from torch import Tensor

from alibi_plugin.attention.reach import largest_key_norm

_MIN_CAPACITY = 64


class KeyValueCache:
    """Appends in place. Its buffer is copied only when full, which costs O(1) a token on average."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)  # (2, B, H, capacity, D)
        self._start = self._stop = 0
        self.key_norm: Tensor | None = None  # (B, H), over all the keys so far

    def __len__(self) -> int:
        return self._stop - self._start

    def extend(self, k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Adds (B, H, T, D) keys and values, and returns all those that their queries can see."""
        if window is not None:
            self._start = max(self._start, self._stop - (window - 1))
        if self.key_norm is None or self._stop + k.size(2) > self._buffer.size(3):
            self._move_to_larger_buffer(k)
        added = slice(self._stop, self._stop + k.size(2))
        self._buffer[0, :, :, added], self._buffer[1, :, :, added] = k, v
        self._stop = added.stop
        norm = largest_key_norm(k, v)
        self.key_norm = norm if self.key_norm is None else torch.maximum(self.key_norm, norm)
        held = self._buffer[:, :, :, self._start : self._stop]
        return held[0], held[1]

    def reorder(self, order: Tensor, differing: int) -> None:
        """Row i becomes old row order[i]. The two differ in their last `differing` tokens at most."""
        if self.key_norm is None:
            return
        if len(order) != self._buffer.size(1):
            self._buffer = self._buffer[:, order]
        elif differing > 0:
            tail = self._buffer[:, :, :, max(self._start, self._stop - differing) : self._stop]
            tail.copy_(tail[:, order])
        self.key_norm = self.key_norm[order]

    def _move_to_larger_buffer(self, k: Tensor) -> None:
        batch, heads, time, size = k.shape
        held = len(self)
        buffer = k.new_empty(2, batch, heads, max(_MIN_CAPACITY, 2 * held + time), size)
        if held:
            buffer[:, :, :, :held] = self._buffer[:, :, :, self._start : self._stop]
        self._buffer, self._start, self._stop = buffer, 0, held
