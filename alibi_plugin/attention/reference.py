"""The formula, written out with a full T × S matrix. The other back ends are tested against it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.bias import DistanceBias, distances


def attention_weights(
    q: Tensor,
    k: Tensor,
    bias: DistanceBias | None,
    window: int | None = None,
    padding: Tensor | None = None,
    prefix: int = 0,
) -> Tensor:
    """(B, H, T, S) in at least float32: softmax(q·kᵀ/√D + bias) over the keys that each query may see.

    Every query also sees the first `prefix` keys, even those that come after it.
    """
    dtype = torch.promote_types(q.dtype, torch.float32)
    distance = distances(q.size(2), k.size(2), q.device)
    scores = q.to(dtype) @ k.to(dtype).mT / math.sqrt(q.size(-1))
    if bias is not None:
        scores = scores + bias.table[:, distance.abs()]
    hidden = (distance < 0) | (distance >= (window or k.size(2)))
    hidden[:, :prefix] = False
    if padding is not None:
        # A padded query still sees itself, or its softmax would be 0/0.
        hidden = hidden | (padding[:, None, None, :] & (distance != 0))
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


def reference_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: DistanceBias | None,
    window: int | None,
    padding: Tensor | None,
    dropout: float,
) -> Tensor:
    weights = F.dropout(attention_weights(q, k, bias, window, padding), dropout)
    return (weights @ v.to(weights.dtype)).to(q.dtype)
