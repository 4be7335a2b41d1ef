"""The interface of a position method."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from alibi_plugin.attention import DistanceBias
from alibi_plugin.errors import UserError


@dataclass(frozen=True)
class PositionSettings:
    heads: int
    width: int
    length: int  # the longest input in training
    slopes: tuple[float, ...] | None = None
    trainable_slopes: bool = False


class Position(nn.Module):
    """Three places where a method can act. This class uses none of them, and is `--position none`.

    One instance serves all layers.
    """

    absolute: ClassVar[bool] = False  # it tells tokens their place in the window, so it can't stream
    learns_embeddings: ClassVar[bool] = False  # it is what stock's --decoder-learned-pos asks for
    has_slopes: ClassVar[bool] = False  # it honours the settings about slopes
    max_length: int | None = None

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__()
        self.settings = settings
        if not self.has_slopes and (settings.slopes is not None or settings.trainable_slopes):
            raise UserError("--alibi-slopes and --alibi-trainable-slopes need --position alibi")

    def embed(self, positions: Tensor) -> Tensor | None:
        """(B, T) positions counted from 0 → (B, T, C) to add to the token embeddings."""
        return None

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Transforms one layer's (B, H, T, D) queries or keys, of which the first is at position `start`."""
        return x

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias | None:
        """What to add to attention scores at distances 0 to `length` − 1. `dtype` is the model's."""
        return None

    def interpolate(self, stretch: float) -> None:
        """Adapts the method to windows `stretch` times the training length. 1 undoes it."""
        if stretch != 1:
            raise UserError("only ALiBi models have slopes to interpolate; drop --interpolate-slopes")
