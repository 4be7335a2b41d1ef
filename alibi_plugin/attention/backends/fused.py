"""The back ends that run our own kernels: `native` in C++ on a CPU, and `triton` on a GPU."""

import importlib.util
import math
import os

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.bias import DecayBias
from alibi_plugin.attention.call import Call
from alibi_plugin.kernels.common import gpu_generation
from alibi_plugin.kernels.native import library
from alibi_plugin.kernels.operators import DTYPES, Inputs, Results, run_operator

LARGEST_HEAD = 256  # a larger one's blocks don't fit a GPU's shared memory

_ASK_CACHE_ABOVE = 256  # keys; a kernel measures fewer faster than the KV cache can
_INSTALLED = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def native_attention(call: Call) -> Tensor:
    return _attention(call, "native")


def native_obstacle(call: Call) -> str | None:
    if not call.q.is_cpu:
        return "it runs on a CPU alone"
    return fused_obstacle(call) if library.BUILDS else library.NOT_BUILT


def native_pays(call: Call) -> bool:
    return call.q.is_cpu and library.is_built()


def triton_attention(call: Call) -> Tensor:
    return _attention(call, "triton")


def triton_obstacle(call: Call) -> str | None:
    if not _INSTALLED:
        return "Triton is not installed"
    if not (call.q.is_cuda or _INTERPRETED):
        return "it runs on a GPU alone"
    if call.q.size(3) > LARGEST_HEAD:
        return f"it takes head sizes up to {LARGEST_HEAD}"
    if call.kind == "table" and call.learns_bias and torch.are_deterministic_algorithms_enabled():
        return "it adds up a table's gradient in no fixed order"
    return fused_obstacle(call)


def triton_pays(call: Call) -> bool:
    """FlashAttention was tuned for a plain call, and before the A100 Triton's products can't use tensor cores."""
    return call.q.is_cuda and gpu_generation(call.q.device) >= 8 and not call.is_plain


def fused_obstacle(call: Call) -> str | None:
    if call.prefix:
        return "it is strictly causal"
    if call.dropout and not call.causal:
        return "it has no dropout for bidirectional attention"
    if call.q.dtype not in DTYPES:
        return f"it has no kernel for {call.q.dtype}"
    if not (call.q.dtype == call.k.dtype == call.v.dtype or torch.is_autocast_enabled(call.q.device.type)):
        return "q, k and v differ in dtype"
    return None


def fused_attention(call: Call, kernel: str) -> Results:
    out, *others = run_operator(kernel_inputs(call, kernel))
    return Results(out.to(working_dtype(call)), *others)


def _attention(call: Call, kernel: str) -> Tensor:
    results = fused_attention(call, kernel)
    return _with_sink(call, results) if call.causal else _with_later_keys(call, results, kernel)


def _with_later_keys(call: Call, earlier: Results, kernel: str) -> Tensor:
    """A second causal call reads the input backwards. Both count a query's own key, so that is taken out once.

    Its term is at most either part's denominator, so the subtraction cancels no digits.
    """
    q, k, v = (x.to(earlier.out.dtype) for x in call[:3])
    padding = None if call.padding is None else call.padding.flip(1)
    documents = None if call.documents is None else -call.documents.long().flip(1)
    later = fused_attention(
        call._replace(q=q.flip(2), k=k.flip(2), v=v.flip(2), padding=padding, documents=documents), kernel
    )
    sums = math.log(2) * torch.stack([earlier.log_sums, later.log_sums.flip(2)])  # (2, B, H, T)
    sums = sums if call.padding is None else sums.masked_fill(call.padding[:, None], 0)  # where they are infinite
    scale = q.size(3) ** -0.5 if call.scale is None else call.scale
    own = scale * (q.to(sums.dtype) * call.for_each_head(k)).sum(-1)
    terms = (torch.cat([sums, own.clamp(max=sums.amin(0))[None]]) - sums.detach().amax(0)).exp()[..., None]
    of_earlier, of_later, of_own = terms / (terms[0] + terms[1] - terms[2])
    out = (of_earlier * earlier.out).addcmul_(of_later, later.out.flip(2))
    return out.addcmul_(of_own, call.for_each_head(v), value=-1).to(q.dtype)


def _with_sink(call: Call, results: Results) -> Tensor:
    """Attention over disjoint keys merges exactly, with each part weighted by its share of the denominator."""
    if call.sink is None:
        return results.out
    lead = (math.log(2) * results.log_sums - call.sink.scores)[..., None]
    of_sink = F.dropout((-lead).sigmoid(), call.dropout) * call.for_each_head(call.sink.value)
    return torch.addcmul(of_sink, lead.sigmoid(), results.out).to(results.out.dtype)


def kernel_inputs(call: Call, kernel: str) -> Inputs:
    q, k, v = call[:3]
    (batch, heads, time, size), multiplier = q.shape, call.multiplier
    # A bias's gradient sums terms that nearly cancel, and would suffer from a rounded output.
    dtype = torch.float32 if kernel == "native" and call.learns_bias else working_dtype(call)
    if multiplier is not None:
        q, multiplier = q * multiplier[..., None], multiplier.float().expand(batch, heads, time)
    q, k, v = (x.to(dtype) for x in (q, k, v))
    kind, bias = call.kind, _bias(call)
    starts = padding = key_norm = seed = None
    if call.documents is not None:
        documents = call.documents.contiguous()
        starts = torch.searchsorted(documents, documents[:, -time:].contiguous(), out_int32=True)
        starts = starts[:, None].expand(-1, heads, -1)
    if call.padding is not None:
        padding = call.padding[:, None].expand(-1, heads, -1)
    if call.key_norm and kind in ("slope", "decay") and call.span > _ASK_CACHE_ABOVE:
        key_norm = call.key_norm().to(q.device, torch.float32)[..., None]
    if call.dropout:
        seed = torch.randint(2**32, (1, 1, 2), device=q.device)
    bias = None if bias is None else bias.expand(batch, heads, -1)
    scale = size**-0.5 if call.scale is None else call.scale
    tensors = (q, k, v, bias, multiplier, starts, padding, key_norm, seed)
    return Inputs(*tensors, kind, call.span, float(scale), float(call.dropout), kernel)


def working_dtype(call: Call) -> torch.dtype:
    device = call.q.device.type
    autocasts = device in ("cpu", "cuda") and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if autocasts else call.q.dtype


def _bias(call: Call) -> Tensor | None:
    if call.bias is None or isinstance(call.bias, DecayBias):
        return None if call.bias is None else call.bias.levels.double()
    # Slopes are read off the table, which is on the right device and leads back to any learned ones.
    return (-call.bias.table[:, 1:2] if call.kind == "slope" else call.bias.table[:, : call.k.size(2)]).float()
