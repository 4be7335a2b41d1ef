"""T5's bias (Raffel et al., arXiv 1910.10683): a learned number for each head and bucket of distances."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.positions.base import Position, PositionSettings

BUCKETS = 32
MAX_DISTANCE = 128


class T5(Position):
    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        self.weight = nn.Parameter(torch.randn(BUCKETS, settings.heads) * settings.width**-0.5)

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias:
        return DistanceBias(F.embedding(buckets(torch.arange(length, device=device)), self.weight).T)


def buckets(distance: Tensor) -> Tensor:
    """Half of the buckets hold one distance each. The others widen geometrically, and the last is open."""
    exact = BUCKETS // 2
    share = torch.log(distance.clamp(min=exact) / exact) / math.log(MAX_DISTANCE / exact)
    return (distance.clamp(max=exact) + (share * (BUCKETS - exact)).long()).clamp(max=BUCKETS - 1)
