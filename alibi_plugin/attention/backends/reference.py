"""The formula, written out with a full T × S matrix. The other back ends are tested against it."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.call import Call


def attention_weights(call: Call) -> Tensor:
    """(B, H, T, S). What a row lacks of 1 goes to the sink."""
    return _all_weights(call)[..., : call.k.size(2)]


def reference_attention(call: Call) -> Tensor:
    weights, v = F.dropout(_all_weights(call), call.dropout), call.v
    if call.sink is not None:
        v = torch.cat([v, call.sink.value.expand(len(v), -1, -1, -1)], dim=2)
    return (weights @ call.for_each_head(v).to(weights.dtype)).to(call.q.dtype)


def _all_weights(call: Call) -> Tensor:
    keys = call.k.size(2)
    q, added = call.block(slice(keys - call.q.size(2), keys), slice(0, keys))
    scores = q.to(added.dtype) @ call.for_each_head(call.k).to(added.dtype).mT
    scores = scores / math.sqrt(q.size(-1)) if call.scale is None else scores * call.scale
    scores = (scores + added).masked_fill(added == -math.inf, -math.inf)  # a hidden NaN stays hidden
    return (scores if call.sink is None else torch.cat([scores, call.sink.scores[..., None]], dim=3)).softmax(-1)
