"""The formula, written out with a full T × S matrix. The other back ends are tested against it."""

import math

import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.bias import Bias
from alibi_plugin.attention.call import Call


def attention_weights(
    q: Tensor,
    k: Tensor,
    bias: Bias | None,
    window: int | None = None,
    padding: Tensor | None = None,
    prefix: int = 0,
) -> Tensor:
    """(B, H, T, S) in at least float32: softmax(q·kᵀ/√D + bias) over the keys that each query may see.

    Every query also sees the first `prefix` keys, even those that come after it.
    """
    return weights_of(Call(q, k, k, bias, window, padding, prefix=prefix))


def weights_of(call: Call) -> Tensor:
    keys = call.k.size(2)
    q, added = call.block(slice(keys - call.q.size(2), keys), slice(0, keys))
    scores = q.to(added.dtype) @ call.for_each_head(call.k).to(added.dtype).mT
    scores = scores / math.sqrt(q.size(-1)) if call.scale is None else scores * call.scale
    return (scores + added).masked_fill(added == -math.inf, -math.inf).softmax(-1)  # a hidden NaN stays hidden


def reference_attention(call: Call) -> Tensor:
    weights = F.dropout(weights_of(call), call.dropout)
    return (weights @ call.for_each_head(call.v).to(weights.dtype)).to(call.q.dtype)
