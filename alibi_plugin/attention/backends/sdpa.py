"""The fallback for any call and device: torch's own kernel on a few queries at a time, in linear memory."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.call import Call
from alibi_plugin.attention.reach import head_spans

# The most queries, and the most scores, in one call of the kernel.
_CPU_LIMITS = (128, 2**23)
_GPU_LIMITS = (1024, 2**26)


def sdpa_attention(call: Call) -> Tensor:
    q, k, v = call[:3]
    if call.is_plain and not (call.dropout and q.is_cpu):  # for which the CPU's kernel builds every score
        grouped = k.size(1) < q.size(1)
        return F.scaled_dot_product_attention(q, k, v, None, call.dropout, True, scale=call.scale, enable_gqa=grouped)
    (batch, heads, time, _), keys = q.shape, k.size(2)
    span = keys if call.prefix else max(head_spans(call))
    most_rows, most_scores = _CPU_LIMITS if q.is_cpu else _GPU_LIMITS
    rows = max(1, min(most_rows, most_scores // (batch * heads * span)))
    # The backward pass builds each mask again, except under torch.func, which has no way to.
    recompute = call.trains and rows < time and not torch._C._are_functorch_transforms_active()
    pieces = []
    for first in range(keys - time, keys, rows):
        queries = slice(first, min(keys, first + rows))
        block = (call, queries, slice(max(0, first - span + 1), max(queries.stop, min(keys, call.prefix))))
        pieces.append(checkpoint(_rows, *block, use_reentrant=False) if recompute else _rows(*block))
    return torch.cat(pieces, dim=2)


def _rows(call: Call, queries: slice, keys: slice) -> Tensor:
    q, added = call.block(queries, keys)
    k, v = call.for_each_head(call.k[:, :, keys]), call.for_each_head(call.v[:, :, keys])
    mask = added if q.is_cpu else added.to(q.dtype)  # CUDA's kernels want the inputs' own dtype
    return F.scaled_dot_product_attention(q, k, v, mask, call.dropout, scale=call.scale)
