"""What one layer keeps of earlier tokens during generation and streaming."""

from collections import defaultdict

import torch
from torch import Tensor

from alibi_plugin.kernels.common import has_values, largest_key_norm

_LEAST_ROOM = 64  # tokens


class History:
    """(B, heads, time, …) values. Appends in place, and is copied only when full: O(1) a token on average."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0)
        self._start = self._stop = 0

    def __len__(self) -> int:
        return self._stop - self._start

    def latest(self, tokens: int) -> Tensor:
        """A view of up to that many."""
        return self._buffer[:, :, max(self._start, self._stop - tokens) : self._stop]

    def extend(self, new: Tensor, window: int | None) -> Tensor:
        """The new tokens' values, after those of the earlier tokens that are still in their window."""
        time = new.size(2)
        if window is not None:
            self._start = max(self._start, self._stop - (window - 1))
        if not self._suits(time):
            self._move_to_new_buffer(new)
        self._buffer.narrow(2, self._stop, time).copy_(new)
        self._stop += time
        return self._buffer.narrow(2, self._start, len(self))

    def reorder(self, order: Tensor, differing: int) -> None:
        if not self._buffer.numel():
            return
        if len(order) != len(self._buffer) or self._is_frozen():
            self._buffer = self._buffer[order]
        elif differing > 0:
            tail = self.latest(differing)
            tail.copy_(tail[order])

    def _suits(self, time: int) -> bool:
        """Whether the buffer has room for that many more tokens, and is not left over from a far longer prompt."""
        if not self._buffer.numel() or self._is_frozen():
            return False
        return self._stop + time <= self._buffer.size(2) <= 2 * (len(self) + time + _LEAST_ROOM)

    def _is_frozen(self) -> bool:
        """A tensor from inference mode can't be written outside it."""
        return has_values(self._buffer) and self._buffer.is_inference() and not torch.is_inference_mode_enabled()

    def _move_to_new_buffer(self, new: Tensor) -> None:
        batch, heads, time, *rest = new.shape
        held = len(self)
        # A backward pass through the prompt needs its buffer unchanged, so the next tokens must go to another.
        room = 0 if torch.is_grad_enabled() and not held else max(_LEAST_ROOM, (held + time) // 4)
        buffer = new.new_empty(batch, heads, held + time + room, *rest)
        if held:
            buffer[:, :, :held] = self.latest(held)
        self._buffer, self._start, self._stop = buffer, 0, held


class KeyValueCache:
    """Keys and values, and `slots` by name for whatever else a layer needs of each token."""

    def __init__(self) -> None:
        self._keys, self._values = History(), History()
        self.slots: dict[str, History] = defaultdict(History)
        self.reach: int | None = None  # if it is known that no query will need keys at this distance or more
        self._key_norm: Tensor | None = None
        self._unmeasured = 0  # the latest keys, which `_key_norm` does not cover yet

    def __len__(self) -> int:
        return len(self._keys)

    def extend(self, k: Tensor, v: Tensor, window: int | None) -> tuple[Tensor, Tensor]:
        """Adds (B, G, T, D) keys and values, and returns all those that their queries can see."""
        self._unmeasured += k.size(2)
        return self._keys.extend(k, window), self._values.extend(v, window)

    def key_norm(self) -> Tensor:
        """(B, G): at least the largest norm of the keys held. Each key is measured once."""
        if self._key_norm is None or self._unmeasured:
            norm = largest_key_norm(self._keys.latest(self._unmeasured), self._values.latest(self._unmeasured))
            self._key_norm = norm if self._key_norm is None else torch.maximum(self._key_norm, norm)
            self._unmeasured = 0
        return self._key_norm

    def reorder(self, order: Tensor, differing: int) -> None:
        """Row i becomes old row order[i]. The two differ in their last `differing` tokens at most."""
        for history in (self._keys, self._values, *self.slots.values()):
            history.reorder(order, differing)
        if self._key_norm is not None:
            self._key_norm = self._key_norm[order]
