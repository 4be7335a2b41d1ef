"""NAPE (Vasylenko et al., arXiv 2506.16640): half of the heads have steep slopes, and the others no positions at all.

Those others would spread ever thinner over a long input, so their queries grow with the logarithm of its length.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias, linear_bias
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import LayerPosition, Position, PositionSettings, TokenPositions


class Nape(Position):
    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if settings.heads < 2:
            raise UserError("nape has two kinds of head, so it needs at least 2; add heads, or choose another method")

    def for_layer(self, index: int) -> LayerPosition:
        return NearAndFarHeads(self.settings.heads)


class NearAndFarHeads(LayerPosition):
    def __init__(self, heads: int) -> None:
        super().__init__()
        self.near = heads // 2
        self.slopes = [1 / (head + 1) if head < self.near else 0.0 for head in range(heads)]
        self.growth = nn.Parameter(torch.randn(heads - self.near) * 0.01)  # less 1, to which weight decay then pulls

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions) -> tuple[Tensor, Tensor, DistanceBias]:
        dtype = torch.promote_types(x.dtype, torch.float32)
        far = (1 + self.growth.to(dtype))[:, None] * place.visible.to(dtype).log1p()[:, None]  # (B, far heads, T)
        factor = F.pad(far, (0, 0, self.near, 0), value=1)
        return q * factor[..., None], k, linear_bias(self.slopes, place.keys, x.device, x.dtype)
