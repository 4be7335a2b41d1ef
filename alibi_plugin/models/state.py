"""What a model remembers between the steps of generation or streaming."""

import torch
from torch import Tensor

from alibi_plugin.attention import KeyValueCache

_ALL = torch.iinfo(torch.int64).max


class DecodingState:
    def __init__(self, layers: int, batch: int, window: int | None = None) -> None:
        self.caches = [KeyValueCache() for _ in range(layers)]
        self.window = window  # narrows the model's own attention window
        self.length = 0  # tokens so far, padding included
        self.padding: Tensor | None = None  # (B, length), if there was any
        self._padded: Tensor | int = 0  # (B, 1): its count
        # (B, B): how many first tokens two rows are known to share. Beams share all but their last few.
        self._shared = torch.zeros(batch, batch, dtype=torch.int64).fill_diagonal_(_ALL)

    def advance(self, padding: Tensor) -> Tensor | int:
        """Notes a step's (B, T) tokens, true at padding. Returns how many real tokens came before them."""
        before = self.length - self._padded
        if self.padding is not None or padding.any():
            past = padding.new_zeros(len(padding), self.length) if self.padding is None else self.padding
            self.padding = torch.cat([past, padding], dim=1)
            self._padded = self._padded + padding.sum(1, keepdim=True)
        self.length += padding.size(1)
        return before

    def reorder(self, order: Tensor) -> None:
        """Row i continues old row order[i]. Only the tokens in which the two differ are copied."""
        rows = order.cpu()
        same_size = len(rows) == len(self._shared)
        shared = int(self._shared[torch.arange(len(rows)), rows].min()) if same_size else 0
        for cache in self.caches:
            cache.reorder(order, differing=self.length - min(shared, self.length))
        self._shared = self._shared[rows][:, rows].clamp_(max=self.length).fill_diagonal_(_ALL)
        if self.padding is not None and isinstance(self._padded, Tensor):
            self.padding, self._padded = self.padding[order], self._padded[order]
