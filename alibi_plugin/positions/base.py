"""The interface of a position method."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from alibi_plugin.attention import Bias, DistanceBias, KeyValueCache
from alibi_plugin.errors import UserError
from alibi_plugin.positions.options import parse_options


@dataclass(frozen=True)
class PositionSettings:
    heads: int
    width: int
    length: int  # the longest input in training
    slopes: tuple[float, ...] | None = None  # this and the next are only for methods that set `has_slopes`
    trainable_slopes: bool = False
    options: str | None = None  # key=value,… for the fields of the method's `Options`


@dataclass(frozen=True)
class Place:
    """Where one layer's T tokens stand, and what it may remember of earlier ones."""

    positions: Tensor  # (B, T): how many real tokens precede each, in its own document if those are masked
    keys: int  # S: these tokens, and the earlier ones that they can see
    cache: KeyValueCache | None = None
    window: int | None = None

    @property
    def visible(self) -> Tensor:
        """(B, T): how many keys each token sees, its own included."""
        return self.positions + 1 if self.window is None else (self.positions + 1).clamp(max=self.window)

    def with_earlier(self, values: Tensor, slot: str = "values") -> Tensor:
        """(B, heads, T, …) values of these tokens → (B, heads, S, …), with those that earlier calls gave."""
        return values if self.cache is None else self.cache.slots[slot].extend(values, self.window)

    def running_sum(self, steps: Tensor, slot: str = "sums") -> Tensor:
        """(B, heads, T) → (B, heads, S) in float64: the sum of the steps up to each key, as `DecayBias` takes it."""
        sums = steps.double().cumsum(2)
        if self.cache is not None and self.cache.slots[slot]:
            sums = sums + self.cache.slots[slot].latest(1)
        return self.with_earlier(sums, slot)


class LayerPosition(nn.Module):
    """A method's part in one layer, which owns its weights. It replaces the method's `rotate` and `bias` there."""

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: Place) -> tuple[Tensor, Tensor, Bias | None]:
        """From the layer's normalised (B, T, C) input, (B, H, T, D) queries and (B, G, T, D) keys."""
        raise NotImplementedError


class Position(nn.Module):
    """The places where a method can act. This class uses none of them, and is `--position none`."""

    absolute: ClassVar[bool] = False  # it tells tokens their place in the window, so it can't stream
    learns_embeddings: ClassVar[bool] = False  # it is what stock's --decoder-learned-pos asks for
    has_slopes: ClassVar[bool] = False  # it honours the settings about slopes
    Options: ClassVar[Any] = None  # a dataclass of its own settings, each with a default
    max_length: int | None = None

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__()
        self.settings = settings
        self.options: Any = parse_options(self.Options, settings.options)
        if not self.has_slopes and (settings.slopes is not None or settings.trainable_slopes):
            raise UserError(f"{type(self).__name__} has no slopes to set or train; use alibi, or drop those settings")

    def embed(self, positions: Tensor) -> Tensor | None:
        """(B, T) positions counted from 0 → (B, T, C) to add to the token embeddings."""
        return None

    def for_layer(self, index: int) -> LayerPosition | None:
        """A new part for that layer. Layers that get none share `rotate` and `bias`."""
        return None

    def rotate(self, x: Tensor, start: int) -> Tensor:
        """Transforms one layer's (B, H, T, D) queries or keys, of which the first is at position `start`."""
        return x

    def bias(self, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias | Tensor | None:
        """The (H, length) table to add to scores at distances 0 to `length` − 1. `dtype` is the model's."""
        return None

    def interpolate(self, stretch: float) -> None:
        """Adapts the method to windows `stretch` times the training length. 1 undoes it."""
        if stretch != 1:
            raise UserError(f"{type(self).__name__} has no slopes to interpolate; only alibi does")
