"""What per-token losses say beyond their mean: intervals, and loss by position."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

_LARGEST_EXPONENT = 709  # of a float
# Losses are alike within an article or a chapter, and a shorter text has too few of those to tell how others differ.
FEWEST_FOR_AN_INTERVAL = 3 * 2**15
_PARTS = (3, 6, 12, 24, 48)
# Student's t at 97.5%, for 1 to 10 degrees of freedom. Beyond them, 1.96 + 2.6/df is within 1%.
_T_QUANTILES = (12.706, 4.303, 3.182, 2.776, 2.571, 2.447, 2.365, 2.306, 2.262, 2.228)

Interval = tuple[float, float]


def perplexity(nats: float, count: int | None) -> float | None:
    """None where that is not finite."""
    return math.exp(nats / count) if count and nats / count < _LARGEST_EXPONENT else None


def bits_per_byte(nats: float, size: int | None) -> float | None:
    return nats / size / math.log(2) if size else None


@dataclass(frozen=True)
class Sample:
    """Where in a text some values come from. Values from nearby places, or from one document, are not independent."""

    places: np.ndarray  # one for each value, or for each row of values
    tokens: int  # of the whole text
    document_ends: Sequence[int] = ()  # where they are known

    @classmethod
    def of_every_token(cls, tokens: int, document_ends: Sequence[int] = ()) -> "Sample":
        return cls(np.arange(tokens), tokens, document_ends)

    def __getitem__(self, chosen: np.ndarray) -> "Sample":
        return replace(self, places=self.places[chosen])

    def interval(self, values: np.ndarray) -> Interval | None:
        """A 95% interval for the mean, or None for too short a text.

        No size of part is known to be independent, so it is the widest over several sizes, and over the documents.
        """
        if self.tokens < FEWEST_FOR_AN_INTERVAL or not values.size:
            return None
        places = self.places.repeat(values.size // len(self.places))
        by_part = (grouped_interval(values, places * count // self.tokens) for count in _PARTS)
        by_document = grouped_interval(values, np.searchsorted(self.document_ends, places, "right"))
        return max(filter(None, [*by_part, by_document]), key=lambda bounds: bounds[1], default=None)


def exp_mean_interval(values: np.ndarray, sample: Sample | None = None) -> Interval | None:
    """The interval of exp(mean): of a perplexity or, for two models' differences in loss, of their paired ratio."""
    bounds = (sample or Sample.of_every_token(len(values))).interval(values)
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


def loss_by_position(losses: np.ndarray, context: np.ndarray, sample: Sample) -> list[dict[str, Any]]:
    """Mean loss of the tokens with 1, 2, 3–4, 5–8… tokens of context."""
    bins, most = np.frexp(context - 1)[1], int(context.max())  # the bit length
    return [
        {
            "first": 2**index // 2 + 1,
            "last": min(most, 2**index),
            "tokens": int(chosen.sum()),
            "nll": float(losses[chosen].mean(dtype=np.float64)),
            "interval": list(sample[chosen].interval(losses[chosen]) or ()) or None,
        }
        for index in range(int(bins.max()) + 1)
        if (chosen := bins == index).any()
    ]
