"""Reads and writes tiles with a backward pass that stays linear in the length.

Autograd's own slicing allocates a full-size gradient for every slice. Here each step hands the whole tensors
on to the next, so that one gradient buffer travels back through all the tiles.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from alibi_plugin.attention.backends.sdpa.plan import Tile

Triple = tuple[Tensor, Tensor, Tensor]


def take(tile: Tile, whole: Triple) -> tuple[Triple, Triple]:
    """The tile's views of (q, k, v), and the (q, k, v) to take the next tile from."""
    if not (torch.is_grad_enabled() and any(x.requires_grad for x in whole)):
        return _views(tile, *whole), whole
    taken = _Take.apply(tile, *whole)
    return taken[:3], taken[3:]


def put(tile: Tile, piece: Tensor, out: Tensor) -> Tensor:
    """Writes the tile's result into `out`, and returns the `out` to write the next one into."""
    if piece.requires_grad:
        return _Put.apply(out, piece, tile)
    tile.queries_of(out).copy_(piece)
    return out


def _views(tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> Triple:
    return tile.queries_of(q), tile.keys_of(k), tile.keys_of(v)


class _Take(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tile: Tile, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        ctx.tile = tile
        return *_views(tile, q, k, v), q, k, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        for piece, total in zip(grads[:3], _views(ctx.tile, *grads[3:]), strict=True):
            _add_overlapping(total, piece, ctx.tile)
        return None, *grads[3:]


def _add_overlapping(total: Tensor, piece: Tensor, tile: Tile) -> None:
    """total += piece, in the fewest parts whose blocks don't overlap in memory."""
    if tile.stack * tile.rows < piece.size(2) and tile.stack > 1:
        parts = zip(total.split(1, dim=1), piece.split(1, dim=1), strict=True)
    else:
        width = tile.rows if tile.stack > 1 else piece.size(2)
        parts = zip(total.split(width, dim=2), piece.split(width, dim=2), strict=True)
    for total_part, piece_part in parts:
        total_part.add_(piece_part)


class _Put(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, out: Tensor, piece: Tensor, tile: Tile) -> Tensor:
        ctx.tile = tile
        ctx.mark_dirty(out)
        tile.queries_of(out).copy_(piece)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        # Tiles never overwrite each other, so the gradient passes on unchanged.
        return grad, ctx.tile.queries_of(grad), None
