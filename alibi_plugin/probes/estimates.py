"""Means with 95% intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.evaluation.statistics import t_quantile


class Estimate(NamedTuple):
    mean: float
    margin: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin

    def text(self, digits: int, sign: str = "") -> str:
        return f"{self.mean:{sign}.{digits}f} ± {self.margin:.{digits}f}"


def estimate(by_seed: Sequence[Tensor]) -> Estimate:
    """Each seed has one value for each test sequence. The interval is over seeds, or over sequences for one seed."""
    values = by_seed[0].double() if len(by_seed) == 1 else torch.stack([each.double().mean() for each in by_seed])
    return Estimate(values.mean().item(), t_quantile(len(values) - 1) * values.std().item() / math.sqrt(len(values)))


def estimate_curve(by_seed: Sequence[Tensor]) -> list[Estimate]:
    """From each seed's (sequences, points) values."""
    return [estimate(at) for at in zip(*(each.T for each in by_seed), strict=True)]


def interval_over(seeds: Sequence[int]) -> str:
    return f"{len(seeds)} seeds" if len(seeds) > 1 else "test sequences"
