"""What per-token losses say beyond their mean: intervals, and loss by position."""

import math
from typing import Any

import numpy as np

_LARGEST_EXPONENT = 709  # of a float
# Losses are alike within an article or a chapter, and those alike in turn. Stretches must be this long to count as
# independent: with an eighth of it, "95%" intervals hold a whole corpus's loss only about 85 times in 100.
_STRETCH = 2**15
_FEWEST_STRETCHES, _MOST_STRETCHES = 3, 12
FEWEST_FOR_AN_INTERVAL = _FEWEST_STRETCHES * _STRETCH
# Student's t at 97.5%, for 1 to 10 degrees of freedom. Beyond them, 1.96 + 2.6/df is within 1%.
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

Interval = tuple[float, float]


def perplexity(nats: float, count: int | None) -> float | None:
    """None where that is not finite."""
    return math.exp(nats / count) if count and nats / count < _LARGEST_EXPONENT else None


def bits_per_byte(nats: float, size: int | None) -> float | None:
    return nats / size / math.log(2) if size else None


def quarter_of(places: np.ndarray, tokens: int) -> np.ndarray:
    """In which quarter of a stretch each place of a text lies. All are in one, if it is too short for an interval."""
    count = 4 * min(_MOST_STRETCHES, tokens // _STRETCH) if tokens >= FEWEST_FOR_AN_INTERVAL else 1
    return places * count // tokens


def text_interval(values: np.ndarray, quarters: np.ndarray) -> Interval | None:
    """The widest 95% interval over quarters, halves and whole stretches, since a few stretches may agree by chance."""
    found = filter(None, (grouped_interval(values, quarters // joined) for joined in (1, 2, 4)))
    return max(found, key=lambda bounds: bounds[1], default=None)


def exp_mean_interval(values: np.ndarray, quarters: np.ndarray | None = None) -> Interval | None:
    """A 95% interval for exp(mean), or None for too short a text. By default the values are those of a whole text.

    Of losses that is the perplexity. Of two models' differences in loss, it is their paired ratio.
    """
    bounds = text_interval(values, quarter_of(np.arange(len(values)), len(values)) if quarters is None else quarters)
    return None if bounds is None or bounds[1] > _LARGEST_EXPONENT else (math.exp(bounds[0]), math.exp(bounds[1]))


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
        groups = quarter_of(np.arange(len(losses)), len(losses))
    return [
        {
            "first": 2**index // 2 + 1,
            "last": min(most, 2**index),
            "tokens": int(chosen.sum()),
            "nll": float(losses[chosen].mean(dtype=np.float64)),
            "interval": list(text_interval(losses[chosen], groups[chosen]) or ()) or None,
        }
        for index in range(int(bins.max()) + 1)
        if (chosen := bins == index).any()
    ]
