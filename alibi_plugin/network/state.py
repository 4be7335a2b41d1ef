"""What a model remembers between the steps of generation or streaming."""

from collections import defaultdict

import torch
from torch import Tensor

from alibi_plugin.attention.bias import DistanceBias
from alibi_plugin.attention.cache import History, KeyValueCache
from alibi_plugin.network.packing import Packing


class DecodingState:
    def __init__(self, layers: int, batch: int, window: int | None = None) -> None:
        self.kv_caches = [KeyValueCache() for _ in range(layers)]
        self.copying: dict[str, History] = defaultdict(History)  # what a pointer or a neural cache keeps
        self.window = window  # narrows the model's own attention window
        self.length = 0  # tokens so far, padding included
        self.bias: DistanceBias | None = None  # ALiBi's, with room for more keys
        self.stretch = 1.0  # by which its slopes were interpolated
        self.packing: Packing | None = None  # of the latest tokens, if documents are masked
        self._skipped = 0
        self._padding = History()  # empty until there is any
        self._padded: Tensor | int = 0  # (B, 1): its count
        # The tokens between two reorders are one segment. Rows with the same source of a segment share its tokens.
        self._source_rows = torch.arange(batch, dtype=torch.int32)[:, None]  # (B, segments)
        self._starts = [0]

    @property
    def padding(self) -> Tensor | None:
        """(B, length), if there was any."""
        return self._padding.latest(self.length)[:, 0] if self._padding else None

    @property
    def reach(self) -> int | None:
        reaches = [kv_cache.reach or 0 for kv_cache in self.kv_caches]
        return max(reaches) if all(reaches) else None

    def skip(self, tokens: Tensor, eos_id: int) -> None:
        """Notes (B, T) tokens from before the first that the layers see, so that later ones get true positions."""
        self._skipped += tokens.size(1)
        self.packing = Packing.of(tokens == eos_id, self.packing)

    def advance(self, padding: Tensor) -> Tensor | int:
        """Notes a step's (B, T) tokens, true at padding. Returns how many real tokens came before them."""
        before = self._skipped + self.length - self._padded
        if self._padding or padding.any():
            earlier = padding.new_zeros(len(padding), self.length - len(self._padding))
            self._padding.extend(torch.cat([earlier, padding], dim=1)[:, None], window=None)
            self._padded = self._padded + padding.sum(1, keepdim=True)
        self.length += padding.size(1)
        return before

    def reorder(self, order: Tensor) -> None:
        """Row i continues old row order[i]. Beams share all but their last few tokens, and only those are copied."""
        sources, first_difference = self._source_rows[order.cpu()], 0
        if len(sources) == len(self._source_rows):
            differing = (sources != self._source_rows).any(0).nonzero()
            first_difference = self._starts[int(differing[0])] if len(differing) else self.length
        held: list[KeyValueCache | History] = [*self.kv_caches, *self.copying.values(), self._padding]
        for cache in held:
            cache.reorder(order, differing=self.length - first_difference)
        self._source_rows = torch.cat([sources, torch.arange(len(sources), dtype=torch.int32)[:, None]], dim=1)
        self._starts.append(self.length)
        self.packing = self.packing and self.packing.reordered(order)
        if isinstance(self._padded, Tensor):
            self._padded = self._padded[order]
