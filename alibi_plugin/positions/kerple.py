"""KERPLE's logarithmic form (Chi et al., arXiv 2205.09921): −r₁·log(1 + r₂ × distance), learned per head."""

import torch
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.positions.base import Position, PositionSettings


class Kerple(Position):
    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        self.r1 = nn.Parameter(2 * torch.rand(settings.heads))
        self.r2 = nn.Parameter(torch.rand(settings.heads))

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias:
        dtype = torch.promote_types(dtype, torch.float32)
        distance = torch.arange(length, device=device, dtype=dtype)
        return DistanceBias(-_positive(self.r1, dtype) * torch.log1p(_positive(self.r2, dtype) * distance))


def _positive(rate: Tensor, dtype: torch.dtype) -> Tensor:
    """(H, 1). Reflected at zero rather than clamped, so that a rate that gets there can come back."""
    return rate.to(dtype).abs()[:, None]
