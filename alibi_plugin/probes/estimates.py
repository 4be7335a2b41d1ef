"""Means with 95% intervals."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

# Student's t at 97.5%, for 1 to 10 degrees of freedom. Beyond them, 1.96 + 2.6/df is within 1%.
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)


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
    freedom = len(values) - 1
    quantile = _T_QUANTILES[freedom - 1] if freedom <= len(_T_QUANTILES) else 1.96 + 2.6 / freedom
    return Estimate(values.mean().item(), quantile * values.std().item() / math.sqrt(len(values)))


def interval_over(seeds: Sequence[int]) -> str:
    return f"{len(seeds)} seeds" if len(seeds) > 1 else "test sequences"
