"""Bayesian attention (Bianchessi et al., arXiv 2505.22842): −eᵃ × distanceᵇ, learned for each head and layer.

A head with b = 1 is ALiBi's. One with b below 0 shuns the nearest keys and treats the far ones alike, so it retrieves.
"""

import math

import torch
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.positions.base import LayerPosition, Position, TokenPositions

_EPSILON = 1e-5
# A key this far down has no weight. Further down, float16 would overflow, and rounding would swamp b's gradient.
_DEEPEST = math.log(1e3)


class Bam(Position):
    def for_layer(self, index: int) -> LayerPosition:
        return PowerLaw(self.settings.heads)


class PowerLaw(LayerPosition):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.log_scale = nn.Parameter(torch.zeros(heads))  # a
        self.exponent = nn.Parameter(torch.zeros(heads))  # b

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions) -> tuple[Tensor, Tensor, DistanceBias]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        log_distance = (torch.arange(place.keys, device=x.device, dtype=dtype) + _EPSILON).log()
        log_depth = self.log_scale.to(dtype)[:, None] + self.exponent.to(dtype)[:, None] * log_distance  # (H, S)
        return q, k, DistanceBias(-log_depth.clamp(max=_DEEPEST).exp())
