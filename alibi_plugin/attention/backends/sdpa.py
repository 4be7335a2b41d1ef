"""The fallback for any call and device: torch's own kernel on a few queries at a time, in linear memory."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.call import Call
from alibi_plugin.attention.reach import head_spans

# The most queries, and the most scores, in one call of the kernel.
_CPU_LIMITS = (128, 2**23)
_GPU_LIMITS = (1024, 2**26)
# Not cuDNN, which plans anew for each shape, and so for each generated token.
_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def sdpa_attention(call: Call) -> Tensor:
    if call.scale is not None and call.scale <= 0:  # torch takes its square root
        call = call._replace(q=call.q * call.scale, scale=1.0)
    q, k, v = call[:3]
    if call.is_plain and _has_linear_kernel(call):
        # Not `enable_gqa`, which on a GPU builds every score unless FlashAttention can take the call.
        return _kernel(call, q, call.for_each_head(k), call.for_each_head(v), None, is_causal=True)
    (batch, heads, time, _), keys = q.shape, k.size(2)
    span = keys if call.prefix else max(head_spans(call))
    ahead = 0 if call.causal else span - 1
    most_rows, most_scores = _CPU_LIMITS if q.is_cpu else _GPU_LIMITS
    rows = max(1, min(most_rows, most_scores // (batch * heads * (span + ahead))))
    # The backward pass builds each mask again, except under torch.func, which has no way to.
    recompute = call.trains and rows < time and not torch._C._are_functorch_transforms_active()
    pieces, shared = [], _shared_mask(call, rows, span) if rows < time and call.causal else None
    for first in range(keys - time, keys, rows):
        queries = slice(first, min(keys, first + rows))
        stop = min(keys, max(queries.stop + ahead, call.prefix))
        block = (call, queries, slice(max(0, first - span + 1), stop), shared)
        pieces.append(checkpoint(_rows, *block, use_reentrant=False) if recompute else _rows(*block))
    return torch.cat(pieces, dim=2)


def _has_linear_kernel(call: Call) -> bool:
    """Whether torch would do the call without building every score."""
    if call.q.is_cpu:
        return not call.dropout
    return call.q.dtype != torch.float64 and call.q.size(3) % 8 == 0


def _shared_mask(call: Call, rows: int, span: int) -> Tensor | None:
    """Where a mask depends on distance alone, every block's is the lower right corner of the last one's."""
    if (
        call.kind == "decay"
        or call.prefix
        or any(x is not None for x in (call.multiplier, call.padding, call.documents))
    ):
        return None
    keys = call.k.size(2)
    return call.block(slice(keys - rows, keys), slice(max(0, keys - rows - span + 1), keys))[1]


def _rows(call: Call, queries: slice, keys: slice, shared: Tensor | None) -> Tensor:
    k, v = call.for_each_head(call.k[:, :, keys]), call.for_each_head(call.v[:, :, keys])
    past = call.k.size(2) - call.q.size(2)
    rows = slice(queries.start - past, queries.stop - past)
    if shared is None:
        q, added = call.block(queries, keys)
    else:
        q, added = call.q[:, :, rows], shared[..., rows.start - rows.stop :, -k.size(2) :]
    if call.sink is not None:  # a key of zeros, whose score is all in the mask
        value = call.for_each_head(call.sink.value).expand(len(v), -1, -1, -1)
        k, v = F.pad(k, (0, 0, 0, 1)), torch.cat([v, value.to(v.dtype)], dim=2)
        added = torch.cat([added.expand(*q.shape[:3], -1), call.sink.scores[:, :, rows, None]], dim=3)
    # CUDA's kernels want the inputs' own dtype, and an aligned start, which a copy has.
    return _kernel(call, q, k, v, added if q.is_cpu else added.to(q.dtype, copy=True))


def _kernel(call: Call, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: bool) -> Tensor:
    """The choice is made here, so that a block that is computed again gets the same kernel and so the same dropout."""
    learns_mask_alone = mask is not None and mask.requires_grad and not any(x.requires_grad for x in (q, k, v))
    with sdpa_kernel([SDPBackend.MATH] if learns_mask_alone else _KERNELS):  # the efficient kernel crashes on that
        return F.scaled_dot_product_attention(q, k, v, mask, call.dropout, scale=call.scale, **options)
