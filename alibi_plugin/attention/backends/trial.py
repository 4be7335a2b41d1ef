"""`auto` uses an unproven back end only where it has just matched the reference on this machine."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError, _StopRecomputationError

from alibi_plugin.attention.backends.reference import reference_attention
from alibi_plugin.attention.bias import Bias, DecayBias, DistanceBias, geometric_slopes, linear_bias
from alibi_plugin.attention.call import Call
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.kernels.common import constant_when_compiled, retried

_LENGTH = 709
_WINDOW = 579  # so that skipped, partial and full blocks all occur, and the reach is used
_FEW_QUERIES = 16
_DROPOUT = 1e-12  # its code runs, and drops nothing
_TOLERANCE = 0.03  # of the largest value; a misplaced bias or block is far beyond it

# These say nothing about the kernel. An activation checkpoint ends its recomputation by raising one.
NOT_THE_KERNELS_FAULT = (torch.OutOfMemoryError, MemoryError, UserError, CheckpointError, _StopRecomputationError)


class Setting(NamedTuple):
    """What decides which code a kernel is compiled from."""

    backend: str
    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    head_size: int
    kind: str
    multiplied: bool
    padded: bool
    packed: bool
    windowed: bool
    decodes: bool
    drops: bool
    trains: bool
    learns_bias: bool

    @classmethod
    def of(cls, backend: str, call: Call) -> "Setting":
        q, masks = call.q, (call.multiplier is not None, call.padding is not None, call.documents is not None)
        sizes = int(q.size(1)), int(call.k.size(1)), int(q.size(3))
        variant = bool(call.span < call.k.size(2)), bool(q.size(2) <= _FEW_QUERIES), call.dropout > 0
        return cls(backend, q.device, q.dtype, *sizes, call.kind, *masks, *variant, call.trains, call.learns_bias)


_verdicts: dict[Setting, bool] = {}


@constant_when_compiled
def is_trusted(run: Callable[[Call], Tensor], *fields: Any) -> bool:
    """Takes a `Setting`'s fields one by one, as the compiler can pass them."""
    setting = Setting(*fields)
    if setting not in _verdicts:
        try:
            # A new thread is outside the caller's tracing, autocast, inference mode and activation checkpoints.
            with _own_random_numbers(setting.device), ThreadPoolExecutor(1) as elsewhere:
                elsewhere.submit(retried, lambda: _compare_with_reference(run, *_small_call(setting))).result()
            _verdicts[setting] = True
        except NOT_THE_KERNELS_FAULT:
            raise
        except Exception as failure:  # a compiler raises many types, and any of them means "don't use it"
            distrust(setting, failure)
    return _verdicts[setting]


def distrust(setting: Setting, failure: Exception) -> None:
    _verdicts[setting] = False
    problem = f"the {setting.backend} attention back end failed on {setting.device} ({first_line(failure)})"
    warnings.warn(f"{problem}; using a slower one instead", stacklevel=2)


def _own_random_numbers(device: torch.device) -> AbstractContextManager[None]:
    return torch.random.fork_rng([device] if device.type == "cuda" else [])


def _small_call(setting: Setting) -> tuple[Call, list[Tensor]]:
    """With the tensors that need a gradient."""
    generator = torch.Generator().manual_seed(0)
    q, k, v = (
        torch.randn(2, heads, _LENGTH, setting.head_size, generator=generator).to(setting.device, setting.dtype)
        for heads in (setting.heads, setting.key_heads, setting.key_heads)
    )
    q = q[:, :, -_FEW_QUERIES:] if setting.decodes else q
    places = torch.arange(_LENGTH, device=q.device).expand(2, -1)
    linear = linear_bias(geometric_slopes(setting.heads), _LENGTH, q.device, q.dtype)
    factors = torch.ones(setting.heads, 1, device=q.device, requires_grad=setting.learns_bias)
    table = linear.table * factors
    multiplier = (0.5 + places[:, None, -q.size(2) :] / _LENGTH).expand(q.shape[:3]) if setting.multiplied else None
    biases: dict[str, Bias] = {
        "slope": DistanceBias(table, linear.slopes, multiplier),
        "table": DistanceBias(table, None, multiplier),
        "decay": DecayBias(table.double().expand(2, -1, -1), multiplier),
    }
    q, k, v = (x.requires_grad_(setting.trains) for x in (q, k, v))
    padding, documents = places % 7 == 3 if setting.padded else None, (places > 70).long() if setting.packed else None
    window, dropout = _WINDOW if setting.windowed else None, _DROPOUT * setting.drops
    call = Call(q, k, v, biases.get(setting.kind), window, padding, dropout, documents=documents)
    return call, [x for x in (q, k, v, factors) if x.requires_grad]


def _compare_with_reference(run: Callable[[Call], Tensor], call: Call, leaves: list[Tensor]) -> None:
    def outcomes(out: Tensor) -> list[Tensor]:
        out = out if call.padding is None else out.masked_fill(call.padding[:, None, -out.size(2) :, None], 0)
        return [out, *torch.autograd.grad(out, leaves, call.q.detach().flip(2), retain_graph=True)] if leaves else [out]

    # Autograd has one thread for each GPU, and under a reentrant checkpoint that thread is waiting for this check.
    with torch.autograd.set_multithreading_enabled(False):
        ours, reference = outcomes(run(call)), outcomes(reference_attention(call._replace(dropout=0)))
    for got, wanted in zip(ours, reference, strict=True):
        if not (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise ArithmeticError("its result differs from the reference")
