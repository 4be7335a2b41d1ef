"""ALiBi (Press, Smith and Lewis, arXiv 2108.12409): each head subtracts slope × distance from its scores."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from alibi_plugin.attention.bias import DistanceBias, Slopes, geometric_slopes, linear_bias
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import LayerPosition, Position, PositionSettings, TokenPositions

LEAST_SLOPE = 2.0**-8  # that a layer can learn: the paper's smallest, which keeps every head's reach short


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

    def for_layer(self, index: int) -> LayerPosition | None:
        return LayerSlopes(self.settings) if self.settings.layer_slopes else None

    def interpolate(self, stretch: float) -> None:
        """Slope interpolation (arXiv 2310.13017)."""
        self.stretch = stretch


class LayerSlopes(LayerPosition, Alibi):
    """One layer's own slopes, learned in logarithms."""

    log_factor: nn.Parameter

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(replace(settings, trainable_slopes=True, layer_slopes=False))
        self.gain = math.sqrt(settings.width)  # a step is then as large for these as for a matrix's small entries

    def current_slopes(self, dtype: torch.dtype) -> Tensor:
        steps = self.gain * self.log_factor.to(torch.promote_types(dtype, torch.float32))
        slopes = torch.tensor(self.initial_slopes, dtype=steps.dtype).to(steps.device, non_blocking=True)
        room = (slopes / LEAST_SLOPE).clamp(min=1).log()
        # Reflected at the least slope rather than clamped, so that a head that gets there can come back.
        return slopes * torch.where(steps >= -room, steps, -2 * room - steps).exp() / self.stretch

    @torch.no_grad()
    def set_slopes(self, slopes: Tensor) -> None:
        self.log_factor.copy_((slopes / torch.tensor(self.initial_slopes)).log() / self.gain)

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions) -> tuple[Tensor, Tensor, DistanceBias]:
        return q, k, self.bias(place.keys, x.device, x.dtype)
