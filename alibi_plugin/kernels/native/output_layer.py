"""Hands the output layer to the C++ kernel: (N, C) features, (V, C) weights and (N,) targets."""

import math
from ctypes import Structure, c_int64, c_void_p

import torch
from torch import Tensor

from alibi_plugin.kernels.common import is_free_to_read
from alibi_plugin.kernels.native import library

_BLOCK = 64
_LOGITS_AT_ONCE = 2**24


class _OutputLayer(Structure):
    _fields_ = (
        ("threads", library.Threads),
        *((name, c_int64) for name in ("tokens", "words", "width")),
        *(
            (name, c_void_p)
            for name in ("x", "weight", "out", "target", "kept", "grad_x", "grad_weight", "copy_log_prob")
        ),
    )


def takes(x: Tensor, weight: Tensor) -> bool:
    plain = all(is_free_to_read(each) and each.dtype == torch.float32 and each.numel() for each in (x, weight))
    fits = x.size(-1) == weight.size(1) and library.has_fast_products(weight)
    return plain and fits and not torch.is_autocast_enabled("cpu")


def nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """(N,)."""
    out, rows = x.new_empty(len(x)), 4 * _rows_at_once(weight)
    for part, targets, losses in zip(*(each.split(rows) for each in (*_checked(x, weight, target), out)), strict=True):
        _run(part, weight, losses, targets)
    return out


def nll_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None = None, for_weight: bool = True
) -> tuple[Tensor, Tensor, Tensor]:
    """`nll`, and for x and the weights the gradients of the sum of −log(e^−nll + e^copy_log_prob)."""
    out, grad_x, grad_weight = x.new_empty(len(x)), x.new_empty(x.shape), x.new_zeros(weight.shape if for_weight else 0)
    rows = min(_rows_at_once(weight), _BLOCK * math.ceil(len(x) / _BLOCK))
    kept, by_token = x.new_empty(rows, len(weight)), [*_checked(x, weight, target), out, grad_x]
    by_token += [] if copy_log_prob is None else [copy_log_prob.to(x).expand(len(x)).contiguous()]
    for part, targets, losses, grad_part, *copy_log_probs in zip(*(each.split(rows) for each in by_token), strict=True):
        _run(part, weight, losses, targets, kept, grad_part, grad_weight, *copy_log_probs)
    return out, grad_x, grad_weight


def _rows_at_once(weight: Tensor) -> int:
    return 2 * _BLOCK * math.ceil(_LOGITS_AT_ONCE / (2 * _BLOCK * len(weight)))


def _checked(x: Tensor, weight: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    if target.shape != x.shape[:1] or not 0 <= int(target.min()) <= int(target.max()) < len(weight):
        raise IndexError(f"there must be {len(x)} targets, from 0 to {len(weight) - 1}")
    return x.contiguous(), target.to(x.device, torch.int64).contiguous()


def _run(x: Tensor, weight: Tensor, *others: Tensor) -> None:
    pointers = (each.data_ptr() if each.numel() else None for each in (x, weight, *others))
    library.run("output_loss", _OutputLayer(library.threads(len(x) * weight.numel()), len(x), *weight.shape, *pointers))
