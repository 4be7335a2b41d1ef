"""ALiBi (Press, Smith and Lewis, arXiv 2108.12409): each head subtracts slope × distance from its scores."""

import torch
from torch import nn

from alibi_plugin.attention.bias import DistanceBias, Slopes, geometric_slopes, linear_bias
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings


class Alibi(Position):
    has_slopes = True

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        # Plain floats, so that `model.half()` can't round them and the state dict equals upstream fairseq's.
        self.initial_slopes = settings.slopes or geometric_slopes(settings.heads)
        if len(self.initial_slopes) != settings.heads:
            raise UserError(f"got {len(self.initial_slopes)} slopes for {settings.heads} heads; give one for each head")
        # Slopes span orders of magnitude, so each learns a factor: steps suit all heads, and signs are kept.
        self.log_factor = nn.Parameter(torch.zeros(settings.heads)) if settings.trainable_slopes else None
        self.stretch = 1.0

    def current_slopes(self, dtype: torch.dtype) -> Slopes:
        slopes = [slope / self.stretch for slope in self.initial_slopes]
        if self.log_factor is None:
            return slopes
        factor = self.log_factor.to(torch.promote_types(dtype, torch.float32)).exp()
        return torch.tensor(slopes, dtype=factor.dtype).to(factor.device, non_blocking=True) * factor

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias:
        return linear_bias(self.current_slopes(dtype), length, device, dtype)

    def interpolate(self, stretch: float) -> None:
        """Slope interpolation (arXiv 2310.13017)."""
        self.stretch = stretch
