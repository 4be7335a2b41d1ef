"""Means with 95% intervals, and where attention goes: sinks and rollout (Wu et al., arXiv 2502.01951)."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.attention import Call
from alibi_plugin.evaluation.statistics import t_quantile

SINK_WEIGHT = 0.2


class Estimate(NamedTuple):
    mean: float
    margin: float

    @property
    def interval(self) -> tuple[float, float]:
        return self.mean - self.margin, self.mean + self.margin


def estimate(by_seed: Sequence[Tensor]) -> Estimate:
    """Each seed has one value for each test sequence. The interval is over seeds, or over sequences for one seed."""
    values = by_seed[0].double() if len(by_seed) == 1 else torch.stack([each.double().mean() for each in by_seed])
    return Estimate(values.mean().item(), t_quantile(len(values) - 1) * values.std().item() / math.sqrt(len(values)))


def estimate_curve(by_seed: Sequence[Tensor]) -> list[Estimate]:
    """From each seed's (sequences, points) values."""
    return [estimate(at) for at in zip(*(each.T for each in by_seed), strict=True)]


def curve_points(means: Sequence[float], margins: Sequence[float], start: int) -> list[tuple]:
    """For `charts.draw_curve`, of a measure that is never below 0."""
    curve = enumerate(zip(means, margins, strict=True), start)
    return [(x, mean, (max(0, mean - margin), mean + margin)) for x, (mean, margin) in curve]


def visibility(call: Call) -> Tensor:
    """(T, T): which keys each query may see, where that is the same for the whole batch."""
    everything = slice(0, call.k.size(2))
    _, added = call._replace(bias=None).block(everything, everything)
    return added.isfinite().view(added.shape[-2:])


def sink_scores(weights: Tensor, visible: Tensor) -> Tensor:
    """(…, T, S) weights → (…, S): the share of the queries that may see a key which give it over SINK_WEIGHT."""
    return (weights > SINK_WEIGHT).sum(-2) / visible.sum(-2)


def uniform_sink_scores(visible: Tensor) -> Tensor:
    """Even uniform attention scores on the first keys, since the first queries have few to choose from."""
    # In integers, since a fifth must not come out above 0.2.
    concentrated = visible.sum(-1, keepdim=True) < round(1 / SINK_WEIGHT)
    return (visible & concentrated).sum(-2) / visible.sum(-2)


def rollout(layers: Sequence[Tensor], residual: bool = False) -> Tensor:
    """(…, T, T) weights of each layer → (…, T): the last row of their product, top layer first.

    That is how much of the last position comes from each input. With `residual`, half of each layer passes by.
    """
    row = layers[0].new_zeros(layers[0].shape[:-1]).unsqueeze(-2)
    row[..., -1] = 1
    for weights in reversed(layers):
        row = (row + row @ weights) / 2 if residual else row @ weights
    return row.squeeze(-2)
