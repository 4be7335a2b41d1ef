"""T5's bias (Raffel et al., arXiv 1910.10683): a learned number for each head and bucket of distances."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings


class T5(Position):
    @dataclass(frozen=True)
    class Options:
        buckets: int = 32
        max_distance: int = 128  # from here on, all distances share the last bucket

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if not 1 <= self.options.buckets // 2 < self.options.max_distance:
            raise UserError("t5 needs 2 or more buckets, and a max_distance above half their number")
        self.weight = nn.Parameter(torch.randn(self.options.buckets, settings.heads) * settings.width**-0.5)

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias:
        rows = buckets(torch.arange(length, device=device), self.options.buckets, self.options.max_distance)
        return DistanceBias(F.embedding(rows, self.weight).T)


def buckets(distance: Tensor, count: int = T5.Options.buckets, max_distance: int = T5.Options.max_distance) -> Tensor:
    """Half of the buckets hold one distance each. The others widen geometrically, and the last is open."""
    exact = count // 2
    share = torch.log(distance.clamp(min=exact) / exact) / math.log(max_distance / exact)
    return (distance.clamp(max=exact) + (share * (count - exact)).long()).clamp(max=count - 1)
