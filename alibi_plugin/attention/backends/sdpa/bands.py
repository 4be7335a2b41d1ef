"""Each tile's additive mask: the bias inside a head's span, and −∞ outside it."""

import math
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.backends.sdpa.plan import Tile
from alibi_plugin.attention.bias import DistanceBias
from alibi_plugin.attention.memo import memoized


class Bands:
    def __init__(self, bias: DistanceBias | None, spans: tuple[int, ...], tiles: list[Tile], q: Tensor) -> None:
        self._bias, self._spans, self._device = bias, spans, q.device
        self._keys = max(tile.keys for tile in tiles)
        self._rows = max(tile.rows for tile in tiles)
        # The CPU kernel takes a float32 mask with any input; CUDA's want the input's own dtype.
        self._dtype = torch.promote_types(q.dtype, torch.float32) if q.device.type == "cpu" else q.dtype

    def upside_down(self, tile: Tile) -> Tensor:
        """(1, heads, rows, keys) for the queries in reverse order, as a view that takes no memory.

        In that order the distance depends on row + column alone, so each row is the previous one, shifted.
        """
        start = self._keys - tile.keys
        return self._strip[None, tile.heads, start : self._keys + tile.rows - 1].unfold(-1, tile.keys, 1)

    def upright(self, tile: Tile) -> Tensor:
        """(1, heads, rows, keys), shared by all layers and steps when the bias is constant."""

        def build() -> Tensor:
            return self.upside_down(tile).flip(-2).contiguous()

        bias = self._bias
        if bias is not None and (bias.slopes is None or bias.table.requires_grad):
            return build()
        slopes = bias.slopes[tile.heads] if bias and bias.slopes else None
        spans = tuple(min(span, tile.keys) for span in self._spans[tile.heads])
        return memoized(("band", slopes, spans, tile.rows, tile.keys, self._device, self._dtype), build)

    @cached_property
    def _strip(self) -> Tensor:
        """(H, keys + rows − 1): the mask at distances keys − 1, …, 1, 0, −1, …, 1 − rows."""
        if self._bias is None:
            table = torch.zeros(len(self._spans), self._keys, device=self._device)
        else:
            table = self._bias.table[:, : self._keys]
        strip = F.pad(table.flip(-1).to(self._dtype), (0, self._rows - 1), value=-math.inf)
        for head, span in enumerate(self._spans):
            if span < self._keys:
                strip[head, : self._keys - span] = -math.inf
        return strip
