"""Rotary positions (Su et al., arXiv 2104.09864): adjacent pairs in queries and keys turn with position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings


class Rotary(Position):
    @dataclass(frozen=True)
    class Options:
        base: float = 10_000.0  # about the slowest pair's wavelength ÷ 2π

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if (size := settings.width // settings.heads) % 2:
            raise UserError(f"rotary positions need an even head size, not {size}; change the width or heads")
        if self.options.base <= 1:
            raise UserError(f"the position option base must be above 1, not {self.options.base}")

    def rotate(self, x: Tensor, start: int) -> Tensor:
        real = x.to(torch.promote_types(x.dtype, torch.float32))
        pairs = torch.view_as_complex(real.unflatten(-1, (-1, 2)))  # (B, H, T, D/2)
        turns = _turns(start, x.size(2), x.size(3), self.options.base, x.device).to(pairs.dtype)
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)


def _turns(start: int, time: int, size: int, base: float, device: torch.device) -> Tensor:
    """(T, D/2) unit complex numbers. Angles are float64: a stream's positions outgrow float32's precision."""
    speeds = base ** -(torch.arange(0, size, 2, dtype=torch.float64, device=device) / size)
    angles = torch.arange(start, start + time, dtype=torch.float64, device=device)[:, None] * speeds
    return torch.complex(angles.cos(), angles.sin())
