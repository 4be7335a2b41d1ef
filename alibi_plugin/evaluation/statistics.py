"""What per-token losses say beyond their mean: intervals, and loss by position."""

import math

import numpy as np

_LARGEST_EXPONENT = 709  # of a float
_RESAMPLES = 2000
_MAX_BLOCK = 4096  # about one WikiText article: losses are alike within one, so tokens aren't independent
_MIN_BLOCK = 16
_MIN_BLOCKS = 30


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


def loss_by_position(losses: np.ndarray, context: np.ndarray) -> list[dict[str, float]]:
    """Mean loss of the tokens with 1, 2, 3–4, 5–8… tokens of context."""
    bins = np.frexp(context - 1)[1]  # the bit length
    counts, sums = np.bincount(bins), np.bincount(bins, weights=losses)
    most = int(context.max())
    return [
        {"first": 2**index // 2 + 1, "last": min(most, 2**index), "tokens": count, "nll": total / count}
        for index, (count, total) in enumerate(zip(counts.tolist(), sums.tolist(), strict=True))
        if count
    ]
