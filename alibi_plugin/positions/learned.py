"""One learned embedding a position, stored as upstream `--decoder-learned-pos` stores it."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.positions.base import Position, PositionSettings
from alibi_plugin.positions.sinusoidal import FIRST_POSITION


class Learned(Position):
    absolute = True
    learns_embeddings = True

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        self.max_length = settings.length
        rows = FIRST_POSITION + settings.length
        self.weight = nn.Parameter(torch.randn(rows, settings.width) * settings.width**-0.5)

    def embed(self, positions: Tensor) -> Tensor:
        return F.embedding(positions + FIRST_POSITION, self.weight)
