"""Linear layers in float32 on a CPU, each by its fastest route. No route is chosen by timing, so runs repeat exactly.

- A few tokens, as in generation, take our C++ kernel, which is bound by the memory's speed.
- On an AMD processor with AVX-512, large products take oneDNN. torch's default, MKL, runs at half its speed there.
- All else is left to torch.
"""

from ctypes import Structure, c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from alibi_plugin.kernels.common import is_free_to_read
from alibi_plugin.kernels.native import library

_FEW_TOKENS = 8
_LEAST_WEIGHTS = 2**16  # for our kernel. Fewer stay in the cache, where torch's call is the cheaper.
_LEAST_MULTIPLICATIONS = 2**24  # for oneDNN
ROUND_TOKENS = 128  # it takes only multiples, since it generates code for each new shape and keeps a megabyte of that


def _onednn_is_faster() -> bool:
    processors = Path("/proc/cpuinfo")
    is_amd = processors.exists() and b"AuthenticAMD" in processors.read_bytes()
    return is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkldnn.is_available()


PREFERS_ONEDNN = _onednn_is_faster()


def project(layer: Any, x: Tensor) -> Tensor:
    """`layer(x)`, to rounding."""
    if not (is_free_to_read(x) and _is_bare(layer)):
        return layer(x)
    weight, bias, tokens = layer.weight, layer.bias, x.shape[:-1].numel()
    if not _are_plain(x, weight, bias):
        return layer(x)
    if tokens <= _FEW_TOKENS and weight.numel() >= _LEAST_WEIGHTS:
        if torch.is_inference_mode_enabled() and library.has_fast_products(weight):
            return few_products(x, weight, bias)
    elif _suits_onednn(tokens, weight):
        out = _OneDnn.apply(x.reshape(tokens, -1), weight, bias)
        return out if x.dim() == 2 else out.view(*x.shape[:-1], -1)
    return layer(x)


def _suits_onednn(tokens: int, weight: Tensor) -> bool:
    is_large = tokens * weight.numel() >= _LEAST_MULTIPLICATIONS
    return PREFERS_ONEDNN and is_large and tokens % ROUND_TOKENS == 0 and bool(torch.backends.mkldnn.enabled)


def _is_bare(layer: nn.Module) -> bool:
    """Adapters, quantisers and offloading replace a layer or its `forward`, or add hooks. Those must run.

    So must whatever watches all modules or all operators, as a counter of FLOPs does.
    """
    if nn.modules.module._global_forward_hooks or torch._C._len_torch_dispatch_stack():
        return False
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return type(layer) is nn.Linear and not hooks and "forward" not in vars(layer)


def _are_plain(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    for each in (weight, weight if bias is None else bias):
        if type(each) is not nn.Parameter or each.dtype != torch.float32 or not (each.is_cpu and each.is_contiguous()):
            return False
    fits = x.shape[-1:] == weight.shape[1:] and (bias is None or bias.shape == weight.shape[:1])
    return fits and x.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")


class _FewProducts(Structure):
    _fields_ = (
        ("threads", library.Threads),
        *((name, c_int64) for name in ("tokens", "outputs", "inputs")),
        *((name, c_void_p) for name in ("x", "weight", "bias", "out")),
    )


def few_products(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """x·weightᵀ + bias, without gradients."""
    x, tokens = x.contiguous(), x.shape[:-1].numel()
    out = x.new_empty(*x.shape[:-1], weight.size(0))
    threads = library.threads(16 * weight.numel())  # reading a weight takes as long as that many multiplications
    pointers = x.data_ptr(), weight.data_ptr(), None if bias is None else bias.data_ptr(), out.data_ptr()
    library.run("few_products", _FewProducts(threads, tokens, *weight.shape, *pointers))
    return out


class _OneDnn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (for_x, for_weight, for_bias) = ctx.saved_tensors, ctx.needs_input_grad
        grad = grad.contiguous()
        return (
            _OneDnn.apply(grad, weight.T, None) if for_x else None,
            _OneDnn.apply(grad.T, x.contiguous().T, None) if for_weight else None,
            grad.sum(0) if for_bias else None,
        )
