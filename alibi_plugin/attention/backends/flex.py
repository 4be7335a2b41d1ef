"""The FlexAttention back end: one compiled kernel that skips the blocks outside each head's span."""

import functools
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as flex

from alibi_plugin.attention.bias import DecayBias, DistanceBias
from alibi_plugin.attention.call import Call
from alibi_plugin.attention.reach import head_spans
from alibi_plugin.kernels.common import gpu_generation, has_values

BLOCK = 128
_COMPILATIONS = 64  # each dtype, mask and head size takes one, and torch allows 8


def flex_obstacle(call: Call) -> str | None:
    if call.dropout > 0:
        return "it has no attention dropout"
    if isinstance(call.bias, DecayBias) or call.multiplier is not None or call.prefix:
        return "it takes only a bias by distance"
    if call.q.size(-1) < 16:
        return f"it needs a head size of at least 16, not {call.q.size(-1)}"
    if call.q.dtype == torch.float64:
        return "it has no float64 kernel"
    if call.trains and call.q.device.type == "cpu":
        return "it has no backward pass on a CPU"
    return None


def flex_pays(call: Call) -> bool:
    q = call.q
    has_tensor_cores = q.is_cuda and gpu_generation(q.device) >= 8  # for Triton, which this is compiled to
    suits = has_tensor_cores and q.dtype in (torch.float16, torch.bfloat16) and q.size(2) > BLOCK
    return suits and has_values(q) and not call.learns_bias and not call.is_plain


def flex_attention(call: Call) -> Tensor:
    q, k, v, bias, padding = call.q, call.for_each_head(call.k), call.for_each_head(call.v), call.bias, call.padding
    if not torch.is_grad_enabled():  # torch goes by requires_grad alone
        q, k, v = q.detach(), k.detach(), v.detach()
    keys, past = k.size(2), k.size(2) - q.size(2)
    table = bias.table[:, :keys].float().contiguous() if isinstance(bias, DistanceBias) else None
    lowest = -math.ldexp(1, 100)  # finite, so that a padded query gives no NaN
    padding_scores = None if padding is None else padding.float() * lowest
    offset = torch.full((), past, device=q.device)  # a tensor, or every new length would compile anew
    documents = call.documents

    def add_bias(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        if table is not None:
            score = score + table[head, (query + offset - key).abs()]
        if padding_scores is not None:
            score = score + padding_scores[batch, key]
        if documents is not None:
            score = torch.where(documents[batch, query + offset] == documents[batch, key], score, -math.inf)
        return score

    # A mask that was made while torch traces must not be kept for later calls.
    mask = (_kept_block_mask if has_values(q) else block_mask)(q.size(2), keys, head_spans(call), q.device, call.causal)
    # With more stages, the loads from the table overflow an H100's shared memory.
    compiled, options = _compiled(), {"num_stages": 2} if q.is_cuda else None
    with nullcontext() if torch.compiler.is_compiling() else torch._dynamo.config.patch(recompile_limit=_COMPILATIONS):
        return compiled(q, k, v, add_bias, mask, call.scale, kernel_options=options)


def block_mask(
    queries: int, keys: int, spans: tuple[int, ...], device: torch.device, causal: bool = True
) -> flex.BlockMask:
    """Worked out from the blocks' corners: torch's `create_block_mask` would build all T × S entries."""
    span, offset = torch.tensor(spans, device=device), torch.full((), keys - queries, device=device)
    first_query = torch.arange(keys - queries, keys, BLOCK, device=device)[:, None]
    first_key = torch.arange(0, keys, BLOCK, device=device)
    nearest = first_query - (first_key + BLOCK - 1)
    farthest = (first_query + BLOCK - 1) - first_key
    least = torch.zeros_like(span) if causal else 1 - span  # of the distances that are seen
    touched = (farthest >= least[:, None, None]) & (nearest < span[:, None, None])  # (H, query blocks, key blocks)
    full = (nearest >= least[:, None, None]) & (farthest < span[:, None, None])

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        distance = query + offset - key
        return (distance >= least[head]) & (distance < span[head])

    return flex.BlockMask.from_kv_blocks(
        *_listed(touched & ~full), *_listed(full), BLOCK, visible, seq_lengths=(queries, keys)
    )


@functools.lru_cache(maxsize=8)
@torch.inference_mode(False)
def _kept_block_mask(*arguments: Any) -> flex.BlockMask:
    return block_mask(*arguments)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many key blocks each query block has, and their numbers."""
    chosen = blocks[None].int()
    return chosen.sum(-1).int(), chosen.argsort(dim=-1, descending=True, stable=True).int()


@functools.cache
def _compiled() -> Callable[..., Tensor]:
    # Without fullgraph, a failed compilation would quietly run the version that builds every score.
    # With dynamic shapes from the start, the kernel that is checked on first use is the one that later calls get.
    return torch.compile(flex.flex_attention, fullgraph=True, dynamic=True)
