"""Rotary positions (Su et al., arXiv 2104.09864): adjacent pairs in queries and keys turn with position."""

import torch
from torch import Tensor

from alibi_plugin.attention.memo import memoized
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings

BASE = 10_000


class Rotary(Position):
    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if (size := settings.width // settings.heads) % 2:
            raise UserError(f"rotary positions need an even head size, not {size}; change the width or heads")

    def rotate(self, x: Tensor, start: int) -> Tensor:
        real = x.to(torch.promote_types(x.dtype, torch.float32))
        pairs = torch.view_as_complex(real.unflatten(-1, (-1, 2)))  # (B, H, T, D/2)

        def build() -> Tensor:
            return _turns(start, x.size(2), x.size(3)).to(x.device, pairs.dtype)

        # A stream never comes back to a position, so only windows are worth caching.
        turns = build() if start else memoized(("rotary", *x.shape[2:], x.device, pairs.dtype), build)
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _turns(start: int, time: int, size: int) -> Tensor:
    """(T, D/2) unit complex numbers. Angles are float64: a stream's positions outgrow float32's precision."""
    speeds = BASE ** -(torch.arange(0, size, 2, dtype=torch.float64) / size)
    angles = torch.arange(start, start + time, dtype=torch.float64)[:, None] * speeds
    return torch.complex(angles.cos(), angles.sin())
