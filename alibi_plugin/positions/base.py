"""The interface of a position method."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from alibi_plugin.attention import Bias, DistanceBias
from alibi_plugin.attention.cache import KeyValueCache
from alibi_plugin.errors import UserError

_READERS: dict[type, tuple[str, Callable[[str], Any]]] = {
    bool: ("true or false", lambda text: ["false", "true"].index(text.lower()) == 1),
    int: ("a whole number", int),
    float: ("a finite number", float),
    str: ("text", str),
}


def parse_options(kind: Any, text: str | None) -> Any:
    """An instance of the dataclass `kind`. Each value is read as the type of its default."""
    defaults = {} if kind is None else {each.name: each.default for each in fields(kind)}
    given: dict[str, Any] = {}
    for pair in filter(str.strip, (text or "").split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        key = key.replace("-", "_")
        if not equals or key in given:
            raise UserError(f"position options are key=value,… with each key once, not {text!r}")
        if key not in defaults:
            known = f"choose from {', '.join(defaults)}" if defaults else "it has none"
            raise UserError(f"this position method has no option {key!r}; {known}")
        given[key] = _read(key, value, type(defaults[key]))
    return None if kind is None else kind(**given)


def with_options(text: str | None, more: dict[str, Any]) -> str | None:
    """Adds options that the text does not set."""
    given = {pair.partition("=")[0].strip().replace("-", "_") for pair in (text or "").split(",")}
    added = [f"{key}={value}" for key, value in more.items() if key not in given]
    return ",".join(filter(None, [text, *added])) or None


def _read(key: str, text: str, kind: type) -> Any:
    if kind not in _READERS:
        raise UserError(f"the position option {key} needs a default that is a bool, int, float or str")
    wanted, read = _READERS[kind]
    try:
        value = read(text)
    except ValueError:
        value = math.nan
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"the position option {key} must be {wanted}, not {text!r}")
    return value


@dataclass(frozen=True)
class PositionSettings:
    heads: int
    width: int
    length: int  # the longest input in training
    slopes: tuple[float, ...] | None = None  # this and the next are only for methods that set `has_slopes`
    trainable_slopes: bool = False
    options: str | None = None  # key=value,… for the fields of the method's `Options`
    layers: int = 1
    head_size: int | None = None  # where it is not width ÷ heads
    layer_slopes: bool = False  # only for alibi


@dataclass(frozen=True)
class TokenPositions:
    """Where one layer's T tokens stand, and what it may remember of earlier ones."""

    positions: Tensor  # (B, T): how many real tokens precede each, in its own document if those are masked
    keys: int  # S: these tokens, and the earlier ones that they can see
    kv_cache: KeyValueCache | None = None
    window: int | None = None

    @property
    def visible(self) -> Tensor:
        """(B, T): how many keys each token sees, its own included."""
        return self.positions + 1 if self.window is None else (self.positions + 1).clamp(max=self.window)

    def with_earlier(self, values: Tensor, slot: str = "values") -> Tensor:
        """(B, heads, T, …) values of these tokens → (B, heads, S, …), with those that earlier calls gave."""
        return values if self.kv_cache is None else self.kv_cache.slots[slot].extend(values, self.window)

    def running_sum(self, steps: Tensor, slot: str = "sums") -> Tensor:
        """(B, heads, T) → (B, heads, S) in float64: the sum of the steps up to each key, as `DecayBias` takes it."""
        sums = steps.double().cumsum(2)
        if self.kv_cache is not None and self.kv_cache.slots[slot]:
            sums = sums + self.kv_cache.slots[slot].latest(1)
        return self.with_earlier(sums, slot)


class LayerPosition(nn.Module):
    """A method's part in one layer, which owns its weights. It replaces the method's `rotate` and `bias` there."""

    def forward(self, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions) -> tuple[Tensor, Tensor, Bias | None]:
        """From the layer's normalised (B, T, C) input, (B, H, T, D) queries and (B, G, T, D) keys."""
        raise NotImplementedError


class Position(nn.Module):
    """The places where a method can act. This class uses none of them, and is `--position none`."""

    absolute: ClassVar[bool] = False  # it tells tokens their place in the window, so it can't stream
    learns_embeddings: ClassVar[bool] = False  # it is what upstream's --decoder-learned-pos asks for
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

    def for_layer(self, index: int) -> "LayerPosition | Position | None":
        """A new part for that layer, or a method of its own. Layers that get none share `rotate` and `bias`."""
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
