"""Sinusoidal embeddings (Vaswani et al., arXiv 1706.03762), laid out as upstream `transformer_lm` has them."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings

FIRST_POSITION = 2  # fairseq counts from the padding id + 1


class Sinusoidal(Position):
    absolute = True

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if settings.width < 4:
            raise UserError(f"sinusoidal positions need a width of 4 or more, not {settings.width}")

    def embed(self, positions: Tensor) -> Tensor:
        # float32 angles, as upstream fairseq has, so that its checkpoints score the same at any length.
        pairs = self.settings.width // 2
        steps = torch.arange(pairs, device=positions.device, dtype=torch.float32)
        angles = (positions[..., None] + FIRST_POSITION) * torch.exp(steps * -(math.log(10_000) / (pairs - 1)))
        return F.pad(torch.cat([angles.sin(), angles.cos()], dim=-1), (0, self.settings.width % 2))
