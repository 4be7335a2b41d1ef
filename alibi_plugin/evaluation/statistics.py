"""What per-token losses say beyond their mean: intervals, and loss by position."""

import math
from typing import Any

import numpy as np

_LARGEST_EXPONENT = 709  # of a float
_RESAMPLES = 2000
_MAX_BLOCK = 4096  # about one WikiText article: losses are alike within one, so tokens aren't independent
_MIN_BLOCK = 16
_MIN_BLOCKS = 30
# Student's t at 97.5%, for 1 to 10 degrees of freedom. Beyond them, 1.96 + 2.6/df is within 1%.
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

Interval = tuple[float, float]


def perplexity(nats: float, count: int | None) -> float | None:
    """None where that is not finite."""
    return math.exp(nats / count) if count and nats / count < _LARGEST_EXPONENT else None


def bits_per_byte(nats: float, size: int | None) -> float | None:
    return nats / size / math.log(2) if size else None


def exp_mean_interval(values: np.ndarray) -> tuple[float, float] | None:
    """A 95% block-bootstrap interval for exp(mean), or None for too few tokens.

    Of losses that is the perplexity. Of two models' differences in loss, it is their paired ratio.
    """
    block = min(_MAX_BLOCK, len(values) // _MIN_BLOCKS)
    if block < _MIN_BLOCK:
        return None
    starts = np.arange(0, len(values), block)
    sums, sizes = np.add.reduceat(values, starts, dtype=np.float64), np.diff(starts, append=len(values))
    random = np.random.default_rng(0)
    draws = (random.integers(len(starts), size=len(starts)) for _ in range(_RESAMPLES))
    low, high = np.exp(np.percentile([sums[drawn].sum() / sizes[drawn].sum() for drawn in draws], [2.5, 97.5]))
    return float(low), float(high)


def t_quantile(freedom: int) -> float:
    return _T_QUANTILES[freedom - 1] if freedom <= len(_T_QUANTILES) else 1.96 + 2.6 / freedom


def grouped_interval(values: np.ndarray, groups: np.ndarray) -> Interval | None:
    """A 95% interval for the mean, where only the groups are independent. None for fewer than two.

    It is the jackknife's, with Student's t, which unlike a bootstrap's holds for a few groups of unequal size.
    """
    counts, sums = np.bincount(groups.ravel()), np.bincount(groups.ravel(), weights=values.ravel())
    counts, sums = counts[counts > 0], sums[counts > 0]
    if len(counts) < 2:
        return None
    without_each, mean = (sums.sum() - sums) / (counts.sum() - counts), float(sums.sum() / counts.sum())
    margin = t_quantile(len(counts) - 1) * math.sqrt((len(counts) - 1) * without_each.var())
    return mean - margin, mean + margin


def loss_by_position(losses: np.ndarray, context: np.ndarray, groups: np.ndarray | None = None) -> list[dict[str, Any]]:
    """Mean loss of the tokens with 1, 2, 3–4, 5–8… tokens of context. By default, groups are stretches of the text."""
    bins, most = np.frexp(context - 1)[1], int(context.max())  # the bit length
    if groups is None:
        groups = np.arange(len(losses)) // max(most, min(_MAX_BLOCK, len(losses) // _MIN_BLOCKS))
    return [
        {
            "first": 2**index // 2 + 1,
            "last": min(most, 2**index),
            "tokens": int(chosen.sum()),
            "nll": float(losses[chosen].mean(dtype=np.float64)),
            "interval": list(grouped_interval(losses[chosen], groups[chosen]) or ()) or None,
        }
        for index in range(int(bins.max()) + 1)
        if (chosen := bins == index).any()
    ]
