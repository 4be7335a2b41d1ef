"""Forget gates (Lin et al., "Forgetting Transformer", arXiv 2503.02130): each token sets each head's slope there."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention.bias import DecayBias, geometric_slopes
from alibi_plugin.positions.base import LayerPosition, Position, TokenPositions


class Fox(Position):
    @dataclass(frozen=True)
    class Options:
        from_alibi: bool = False  # the gates start at ALiBi's slopes, and not all at ln 2

    def for_layer(self, index: int) -> LayerPosition:
        heads = self.settings.heads
        slopes = geometric_slopes(heads) if self.options.from_alibi else (math.log(2),) * heads
        return ForgetGates(self.settings.width, slopes)


class ForgetGates(LayerPosition):
    def __init__(self, width: int, slopes: tuple[float, ...]) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(len(slopes), width) * 0.02)
        self.bias = nn.Parameter(torch.zeros(len(slopes)))
        # Apart from the bias, so that weight decay pulls the gates back to these slopes.
        self.start = [-math.log(math.expm1(slope)) for slope in slopes]

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions) -> tuple[Tensor, Tensor, DecayBias]:
        opening = F.linear(x, self.weight, self.bias).to(torch.promote_types(x.dtype, torch.float32))  # (B, T, H)
        kept = F.logsigmoid(opening + torch.tensor(self.start, dtype=opening.dtype).to(x.device, non_blocking=True))
        return q, k, DecayBias(place.running_sum(kept.mT))
