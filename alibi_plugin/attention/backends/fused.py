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
    return _with_sink(call, fused_attention(call, "native"))


def native_obstacle(call: Call) -> str | None:
    if not call.q.is_cpu:
        return "it runs on a CPU alone"
    return fused_obstacle(call) if library.BUILDS else library.NOT_BUILT


def native_pays(call: Call) -> bool:
    return call.q.is_cpu and library.is_built()


def triton_attention(call: Call) -> Tensor:
    return _with_sink(call, fused_attention(call, "triton"))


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
    if call.q.dtype not in DTYPES:
        return f"it has no kernel for {call.q.dtype}"
    if not (call.q.dtype == call.k.dtype == call.v.dtype or torch.is_autocast_enabled(call.q.device.type)):
        return "q, k and v differ in dtype"
    return None


def fused_attention(call: Call, kernel: str) -> Results:
    out, *others = run_operator(kernel_inputs(call, kernel))
    return Results(out.to(working_dtype(call)), *others)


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
