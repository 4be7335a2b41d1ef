"""Where attention goes: sinks and rollout (Wu et al., arXiv 2502.01951)."""

from collections.abc import Sequence

from torch import Tensor

SINK_WEIGHT = 0.2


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
