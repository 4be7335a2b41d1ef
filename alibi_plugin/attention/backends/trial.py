"""`auto` uses an unproven back end only where it has just matched the reference on this machine."""

import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError, _StopRecomputationError

from alibi_plugin.attention.backends.fused import working_dtype
from alibi_plugin.attention.backends.reference import reference_attention
from alibi_plugin.attention.bias import Bias, DecayBias, DistanceBias, geometric_slopes, linear_bias
from alibi_plugin.attention.call import Call, Sink
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.kernels.common import constant_when_compiled, retried

_LENGTH = 709
_WINDOW = 579  # so that skipped, partial and full blocks all occur, and the reach is used
_FEW_QUERIES = 16
_LONGER_CACHE = 4  # times as many keys for few queries, so that several programs share them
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
    has_sink: bool
    causal: bool
    trains: bool
    learns_bias: bool

    @classmethod
    def of(cls, backend: str, call: Call) -> "Setting":
        q, masks = call.q, (call.multiplier is not None, call.padding is not None, call.documents is not None)
        sizes = int(q.size(1)), int(call.k.size(1)), int(q.size(3))
        variant = bool(call.span < call.k.size(2)), bool(q.size(2) <= _FEW_QUERIES), call.dropout > 0
        others = call.sink is not None, call.causal, call.trains, call.learns_bias
        return cls(backend, q.device, working_dtype(call), *sizes, call.kind, *masks, *variant, *others)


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
    generator, stretch = torch.Generator().manual_seed(0), _LONGER_CACHE if setting.decodes and setting.causal else 1
    length, window = _LENGTH * stretch, _WINDOW * stretch if setting.windowed else None
    q, k, v = (
        torch.randn(2, heads, length, setting.head_size, generator=generator).to(setting.device, setting.dtype)
        for heads in (setting.heads, setting.key_heads, setting.key_heads)
    )
    q = q[:, :, -_FEW_QUERIES:] if setting.decodes and setting.causal else q
    q, k, v = (x.requires_grad_(setting.trains) for x in (q, k, v))
    places = torch.arange(length, device=q.device).expand(2, -1)
    padding, documents = places % 7 == 3 if setting.padded else None, (places > 70).long() if setting.packed else None
    bias, learned = _small_bias(setting, places, q.size(2))
    sink = Sink(q[..., 0].float(), v[:1, :, :1]) if setting.has_sink else None
    call = Call(
        q, k, v, bias, window, padding, _DROPOUT * setting.drops, documents=documents, sink=sink, causal=setting.causal
    )
    return call, [x for x in (q, k, v, *learned) if x.requires_grad]


def _small_bias(setting: Setting, places: Tensor, queries: int) -> tuple[Bias | None, list[Tensor]]:
    """With the tensors that it may learn."""
    linear = linear_bias(geometric_slopes(setting.heads), places.size(1), places.device, setting.dtype)
    factors = linear.table.new_ones(setting.heads, 1, requires_grad=setting.learns_bias)
    multiplier = (0.5 + places[:, None, -queries:] / places.size(1)).repeat(1, setting.heads, 1)
    table, given = (
        linear.table * factors,
        multiplier.requires_grad_(setting.learns_bias) if setting.multiplied else None,
    )
    biases: dict[str, Bias] = {
        "slope": DistanceBias(table, linear.slopes, given),
        "table": DistanceBias(table, None, given),
        "decay": DecayBias(table.double().expand(2, -1, -1), given),
    }
    return biases.get(setting.kind), [factors] if given is None else [factors, given]


def _compare_with_reference(run: Callable[[Call], Tensor], call: Call, leaves: list[Tensor]) -> None:
    def outcomes(out: Tensor, keep: bool) -> list[Tensor]:
        out = out if call.padding is None else out.masked_fill(call.padding[:, None, -out.size(2) :, None], 0)
        return [out, *torch.autograd.grad(out, leaves, call.q.detach().flip(2), retain_graph=keep)] if leaves else [out]

    # Autograd has one thread for each GPU, and under a reentrant checkpoint that thread is waiting for this check.
    with torch.autograd.set_multithreading_enabled(False):
        reference = outcomes(reference_attention(call._replace(dropout=0)), keep=True)  # the bias's graph is shared
        ours = outcomes(run(call), keep=False)  # a compiled backward pass refuses to keep its graph
    for got, wanted in zip(ours, reference, strict=True):
        if not (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise ArithmeticError("its result differs from the reference")
