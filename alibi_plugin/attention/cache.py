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
        self._key_norm: Tensor | None = None
        self._unmeasured = 0  # the latest keys, which `_key_norm` does not cover yet

    def __len__(self) -> int:
        return self._stop - self._start

    def extend(self, k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Adds (B, H, T, D) keys and values, and returns all those that their queries can see."""
        if window is not None:
            self._start = max(self._start, self._stop - (window - 1))
        if not self._buffer.numel() or self._stop + k.size(2) > self._buffer.size(3):
            self._move_to_larger_buffer(k)
        added = slice(self._stop, self._stop + k.size(2))
        self._buffer[0, :, :, added], self._buffer[1, :, :, added] = k, v
        self._stop = added.stop
        self._unmeasured += k.size(2)
        held = self._buffer[:, :, :, self._start : self._stop]
        return held[0], held[1]

    def key_norm(self) -> Tensor:
        """(B, H): at least the largest norm of the keys held. Each key is measured once."""
        if self._key_norm is None or self._unmeasured:
            new = self._buffer[:, :, :, max(self._start, self._stop - self._unmeasured) : self._stop]
            norm = largest_key_norm(new[0], new[1])
            self._key_norm = norm if self._key_norm is None else torch.maximum(self._key_norm, norm)
            self._unmeasured = 0
        return self._key_norm

    def reorder(self, order: Tensor, differing: int) -> None:
        """Row i becomes old row order[i]. The two differ in their last `differing` tokens at most."""
        if not self._buffer.numel():
            return
        if len(order) != self._buffer.size(1):
            self._buffer = self._buffer[:, order]
        elif differing > 0:
            tail = self._buffer[:, :, :, max(self._start, self._stop - differing) : self._stop]
            tail.copy_(tail[:, order])
        if self._key_norm is not None:
            self._key_norm = self._key_norm[order]

    def _move_to_larger_buffer(self, k: Tensor) -> None:
        batch, heads, time, size = k.shape
        held = len(self)
        buffer = k.new_empty(2, batch, heads, max(_MIN_CAPACITY, 2 * held + time), size)
        if held:
            buffer[:, :, :, :held] = self._buffer[:, :, :, self._start : self._stop]
        self._buffer, self._start, self._stop = buffer, 0, held
