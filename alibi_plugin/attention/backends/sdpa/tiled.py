"""The fast path for a bias by distance: tiles that follow each head's span, with masks that are views."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.backends.sdpa.bands import Bands
from alibi_plugin.attention.backends.sdpa.plan import Tile, Tuning, plan
from alibi_plugin.attention.backends.sdpa.views import put, take
from alibi_plugin.attention.bias import DistanceBias
from alibi_plugin.attention.dropout import drop

# Found by measurement. The CPU kernel is about a fifth faster from 192 rows up.
_CPU_SHORT = Tuning(rows=128, narrow_rows=64, narrow_band=256, call_cost=2**15, stack_keys=2**15)
_CPU_LONG = Tuning(rows=256, narrow_rows=64, narrow_band=512, call_cost=2**15, stack_keys=2**15)
_CPU_EXPLICIT = Tuning(rows=64, narrow_rows=64, narrow_band=0, call_cost=2**15, stack_keys=2**14)
_CUDA = Tuning(rows=1024, narrow_rows=1024, narrow_band=0, call_cost=2**23, stack_keys=2**19)

# Beyond this many elements, the backward pass recomputes scores and masks instead of holding them.
MAX_HELD_CPU = 2**24
MAX_HELD_CUDA = 2**27


def tiled_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: DistanceBias | None,
    spans: tuple[int, ...],
    padding: Tensor | None,
    dropout: float,
) -> Tensor:
    """Each head attends to its last `span` keys."""
    on_cpu = q.device.type == "cpu"
    learns_bias = torch.is_grad_enabled() and bias is not None and bias.table.requires_grad
    training = learns_bias or (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v)))
    explicit = on_cpu and (dropout > 0 or learns_bias)  # the fused CPU kernel does neither
    tiles = plan(q.size(0), q.size(2), k.size(2), spans, _tuning(q, explicit))
    kernel = _Kernel(Bands(bias, spans, tiles, q), _padding_scores(padding, q), dropout, explicit)
    if len(tiles) == 1 and tiles[0].stack == 1:
        return kernel(tiles[0], q, tiles[0].keys_of(k), tiles[0].keys_of(v))

    holds_scores = explicit or learns_bias or padding is not None
    held = sum(tile.scores for tile in tiles) * (q.size(0) if holds_scores else int(not on_cpu))
    recompute = training and held > (MAX_HELD_CPU if on_cpu else MAX_HELD_CUDA)
    whole, out = (q, k, v), torch.empty_like(q)
    for tile in tiles:
        views, whole = take(tile, whole)
        piece = checkpoint(kernel, tile, *views, use_reentrant=False) if recompute else kernel(tile, *views)
        out = put(tile, piece, out)
    return out


def _tuning(q: Tensor, explicit: bool) -> Tuning:
    if q.device.type != "cpu":
        return _CUDA
    if explicit:
        return _CPU_EXPLICIT
    return _CPU_SHORT if q.size(2) <= 1024 else _CPU_LONG


def _padding_scores(padding: Tensor | None, q: Tensor) -> Tensor | None:
    """(B, H, S, 1). Finite, so that a padded query, which may see padding alone, gives no NaN."""
    if padding is None:
        return None
    scores = padding.to(q.dtype) * (torch.finfo(q.dtype).min / 2)
    return scores[:, None, :, None].expand(-1, q.size(1), -1, -1)


@dataclass(frozen=True)
class _Kernel:
    bands: Bands
    padding_scores: Tensor | None
    dropout: float
    explicit: bool

    def __call__(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if tile.rows == 1 and q.device.type == "cpu":
            return self._attend(tile, q, k, v, self.bands.upside_down(tile))
        # Either the mask or the queries and the result must be turned over: copy whichever is smaller.
        if q.device.type == "cpu" and tile.keys > 2 * q.size(0) * tile.stack * q.size(3):
            return self._attend(tile, q.flip(-2), k, v, self.bands.upside_down(tile)).flip(-2)
        return self._attend(tile, q, k, v, self.bands.upright(tile))

    def _attend(self, tile: Tile, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        if self.padding_scores is not None:
            mask = mask + tile.keys_of(self.padding_scores).mT
        if not self.explicit:
            return F.scaled_dot_product_attention(q, k, v, mask, self.dropout)
        scores = (q / math.sqrt(q.size(-1))) @ k.mT + mask
        return drop(scores.softmax(-1).to(v.dtype), self.dropout) @ v
