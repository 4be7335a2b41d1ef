"""The formula, written out with a full T × S matrix. The other back ends are tested against it."""

import math

import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.call import Call


def attention_weights(call: Call) -> Tensor:
    keys = call.k.size(2)
    q, added = call.block(slice(keys - call.q.size(2), keys), slice(0, keys))
    scores = q.to(added.dtype) @ call.for_each_head(call.k).to(added.dtype).mT
    scores = scores / math.sqrt(q.size(-1)) if call.scale is None else scores * call.scale
    return (scores + added).masked_fill(added == -math.inf, -math.inf).softmax(-1)  # a hidden NaN stays hidden


def reference_attention(call: Call) -> Tensor:
    weights = F.dropout(attention_weights(call), call.dropout)
    return (weights @ call.for_each_head(call.v).to(weights.dtype)).to(call.q.dtype)
