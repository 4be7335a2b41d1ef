"""Attention through torch's fused kernel, a piece at a time, with no T × S matrix."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.backends.sdpa.tiled import tiled_attention
from alibi_plugin.attention.bias import DecayBias
from alibi_plugin.attention.call import Call
from alibi_plugin.attention.reach import head_spans

_MOST_ROWS = 256
_BLOCK_SCORES = 2**23


def sdpa_attention(call: Call) -> Tensor:
    q, k, v, bias = call[:4]
    spans = head_spans(call)
    if isinstance(bias, DecayBias) or call.multiplier is not None or call.prefix:
        return _in_rows(call, k.size(2) if call.prefix else max(spans))
    if q.is_cuda and bias is None and call.padding is None and q.size(2) == k.size(2) == call.span:
        grouped = k.size(1) < q.size(1)
        return F.scaled_dot_product_attention(q, k, v, dropout_p=call.dropout, is_causal=True, enable_gqa=grouped)
    padding = call.padding
    if k.size(1) < q.size(1):  # each head gets a copy of the keys that some query reads
        read = slice(-(q.size(2) + max(spans) - 1), None)
        k, v = call.for_each_head(k[:, :, read]), call.for_each_head(v[:, :, read])
        padding = None if padding is None else padding[:, read]
    return tiled_attention(q, k, v, bias, spans, padding, call.dropout)


def _in_rows(call: Call, span: int) -> Tensor:
    """For any bias: blocks of queries, each with a mask of its own that the backward pass builds again."""
    batch, heads, time, _ = call.q.shape
    keys = call.k.size(2)
    rows = max(1, min(_MOST_ROWS, _BLOCK_SCORES // (batch * heads * span)))
    pieces = []
    for first in range(keys - time, keys, rows):
        queries = slice(first, min(keys, first + rows))
        block = (call, queries, slice(max(0, first - span + 1), max(queries.stop, min(keys, call.prefix))))
        recompute = call.trains and rows < time
        pieces.append(checkpoint(_rows, *block, use_reentrant=False) if recompute else _rows(*block))
    return torch.cat(pieces, dim=2)


def _rows(call: Call, queries: slice, keys: slice) -> Tensor:
    q, added = call.block(queries, keys)
    k, v = call.for_each_head(call.k[:, :, keys]), call.for_each_head(call.v[:, :, keys])
    # CUDA's kernels want the mask in the inputs' own dtype.
    return F.scaled_dot_product_attention(q, k, v, added.to(q.dtype) if q.is_cuda else added, call.dropout)
