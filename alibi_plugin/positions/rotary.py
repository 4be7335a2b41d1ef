"""Rotary positions (Su et al., arXiv 2104.09864): adjacent pairs in queries and keys turn with position.

For windows longer than in training, the pairs can be slowed down: all alike (linear; Chen et al., arXiv 2306.15595),
by a larger base (ntk), or only those that made few turns in training (yarn; Peng et al., arXiv 2309.00071).
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import Position, PositionSettings

_YARN_TURNS = (32, 1)  # a pair with more turns than the first in training keeps its speed; under the second, none of it


@dataclass(frozen=True)
class Scaling:
    kind: str  # one of ROPE_SCALINGS
    factor: float
    train_length: int

    @property
    def gain(self) -> float:
        """Of the queries, and of the keys."""
        return 1 + 0.1 * math.log(self.factor) if self.kind == "yarn" else 1.0

    def slowed(self, speeds: Tensor, base: float) -> Tensor:
        pairs = torch.arange(len(speeds), dtype=speeds.dtype, device=speeds.device)
        if self.kind == "linear":
            return speeds / self.factor
        if self.kind == "ntk":
            return speeds / self.factor ** (pairs / max(1, len(speeds) - 1))
        fast, slow = (len(speeds) * math.log(self.train_length / (math.tau * turns), base) for turns in _YARN_TURNS)
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), 2 * len(speeds) - 1)
        return speeds.lerp(speeds / self.factor, ((pairs - first) / (last - first or 0.001)).clamp(0, 1))


class Rotary(Position):
    @dataclass(frozen=True)
    class Options:
        base: float = 10_000.0  # about the slowest pair's wavelength ÷ 2π

    def __init__(self, settings: PositionSettings) -> None:
        super().__init__(settings)
        if (size := settings.head_size or settings.width // settings.heads) % 2:
            raise UserError(f"rotary positions need an even head size, not {size}; change the width or heads")
        if self.options.base <= 1:
            raise UserError(f"the position option base must be above 1, not {self.options.base}")
        self.scaling: Scaling | None = None

    def rotate(self, x: Tensor, start: int) -> Tensor:
        real = x.to(torch.promote_types(x.dtype, torch.float32))
        pairs = torch.view_as_complex(real.unflatten(-1, (-1, 2)))  # (B, H, T, D/2)
        turns = self._turns(start, x.size(2), x.size(3), x.device).to(pairs.dtype)
        return torch.view_as_real(pairs * turns).flatten(-2).to(x.dtype)

    def _turns(self, start: int, time: int, size: int, device: torch.device) -> Tensor:
        """(T, D/2) complex numbers. Angles are float64: a stream's positions outgrow float32's precision."""
        speeds, gain = self.options.base ** -(torch.arange(0, size, 2, dtype=torch.float64, device=device) / size), 1.0
        if self.scaling is not None:
            speeds, gain = self.scaling.slowed(speeds, self.options.base), self.scaling.gain
        angles = torch.arange(start, start + time, dtype=torch.float64, device=device)[:, None] * speeds
        return torch.complex(gain * angles.cos(), gain * angles.sin())
