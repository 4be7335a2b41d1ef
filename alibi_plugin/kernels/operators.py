"""The two attention kernels as torch operators: what they are given, what they return, and their derivatives."""

import importlib
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.kernels.common import define_operator, tracks_tangents

KINDS = ("none", "slope", "decay", "table")  # of bias; the kernels go by this order
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class Inputs(NamedTuple):
    """Query i gives key j the score scale × qᵢ·kⱼ + multiplierᵢ × bias."""

    q: Tensor  # (B, H, T, D)
    k: Tensor  # (B, G, S, D)
    v: Tensor  # (B, G, S, D)
    bias: Tensor | None  # (B, H, 1) slopes, (B, H, S) levels in float64, or a (B, H, S) table
    multiplier: Tensor | None  # (B, H, T)
    starts: Tensor | None  # (B, H, T) in int32: the first key of each query's document
    padding: Tensor | None  # (B, H, S)
    key_norm: Tensor | None  # (B, G, 1), if it is known already
    seed: Tensor | None  # (1, 1, 2): two 32-bit numbers for dropout
    kind: str
    window: int
    scale: float
    dropout: float
    kernel: str  # the folder beside this file whose `forward` and `backward` fill in the results


class Results(NamedTuple):
    out: Tensor  # (B, H, T, D)
    log_sums: Tensor  # (B, H, T): log₂ of each softmax's denominator
    firsts: Tensor  # (B, H, T) in int32: the first key that the backward pass has to read


class Upstream(NamedTuple):
    """The gradients of the results."""

    grad_out: Tensor
    grad_log_sums: Tensor | None = None  # if the output was merged with attention over other keys


class Gradients(NamedTuple):
    """All but the first three start as zeros in float64, and are None unless they are wanted."""

    grad_q: Tensor
    grad_k: Tensor  # (B, H, S, D), like the next: each head has its own, so that no two tasks write to one place
    grad_v: Tensor
    grad_bias: Tensor | None  # (B, H, S): of a table, or of the keys' levels
    grad_by_query: Tensor | None  # (B, H, T): of each query's own level, or its share of the slope's
    grad_multiplier: Tensor | None


def run_operator(inputs: Inputs) -> tuple[Tensor, ...]:
    directly = torch.compiler.is_compiling() or torch.is_inference_mode_enabled()
    return (torch.ops.alibi.attention if directly else _Attention.apply)(*inputs)


def _with_whole_rows(arguments: tuple[Any, ...]) -> list[Any]:
    """The kernels follow any stride but that within a head's vector."""
    return [x.contiguous() if isinstance(x, Tensor) and x.dim() == 4 and x.stride(3) != 1 else x for x in arguments]


def _laid_out_like(x: Tensor, heads: int, dtype: torch.dtype) -> Tensor:
    """Heads that were cut from one projection can then be joined again without a copy."""
    order = (0, 2, 1, 3) if x.stride(1) < x.stride(2) else (0, 1, 2, 3)
    return torch.empty_permuted((x.size(0), heads, *x.shape[2:]), order, dtype=dtype, device=x.device)


def _kernel(inputs: Inputs) -> Any:
    return importlib.import_module(f"{__package__}.{inputs.kernel}.launch")


def _written_dtype(inputs: Inputs) -> torch.dtype:
    return torch.float32 if inputs.kernel == "native" else inputs.q.dtype


def _forward(*arguments: Any, fill: bool = True) -> tuple[Tensor, ...]:
    if tracks_tangents():  # a compiled or exported program calls the operator itself, which would drop them
        _Attention.jvp(None)
    inputs = Inputs(*_with_whole_rows(arguments))
    q = inputs.q
    by_query = (q.new_empty(q.shape[:3], dtype=dtype) for dtype in (torch.float32, torch.int32))
    results = Results(_laid_out_like(q, q.size(1), _written_dtype(inputs)), *by_query)
    if fill:
        _kernel(inputs).forward(inputs, results)
    return results.out.to(q.dtype), *results[1:]


def _backward(*arguments: Any, fill: bool = True) -> tuple[Tensor, ...]:
    arguments, given = tuple(_with_whole_rows(arguments)), len(Inputs._fields)
    inputs, results = Inputs(*arguments[:given]), Results(*arguments[given : given + 3])
    grad_out, learns_bias, learns_multiplier, *optional = arguments[given + 3 :]  # torch leaves out a default
    (q, k, v), kind = inputs[:3], inputs.kind

    def sums(like: Tensor, wanted: bool) -> Tensor | None:
        return like.new_zeros(*q.shape[:2], like.size(2), dtype=torch.float64) if wanted else None

    grad_q, grad_k, grad_v = (_laid_out_like(x, q.size(1), _written_dtype(inputs)) for x in (q, k, v))
    by_key, by_query = sums(k, learns_bias and kind != "slope"), sums(q, learns_bias and kind != "table")
    grads = Gradients(grad_q, grad_k, grad_v, by_key, by_query, sums(q, learns_multiplier))
    if fill:
        _kernel(inputs).backward(inputs, results, Upstream(grad_out, *optional), grads)
    grouped = (x if k.size(1) == q.size(1) else x.unflatten(1, (k.size(1), -1)).sum(2) for x in grads[1:3])
    grad_multiplier = q.new_empty(0) if grads.grad_multiplier is None else grads.grad_multiplier.float()
    return *(x.to(q.dtype) for x in (grads.grad_q, *grouped)), _bias_gradient(grads), grad_multiplier


def _bias_gradient(grads: Gradients) -> Tensor:
    by_key, by_query = grads.grad_bias, grads.grad_by_query
    if by_query is None:
        return grads.grad_q.new_empty(0) if by_key is None else by_key.float()
    if by_key is None:
        return by_query.sum(2, keepdim=True).float()
    by_key[:, :, -by_query.size(2) :] += by_query
    return by_key


_TENSORS = Inputs._fields.index("kind")


class _Attention(torch.autograd.Function):
    """The operator has the same derivative, but torch.func can use only this form of it."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*inputs: Any) -> tuple[Tensor, ...]:
        return torch.ops.alibi.attention(*inputs)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.save_for_backward(*inputs[:_TENSORS], *output)
        ctx.settings = inputs[_TENSORS:]
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, grad_log_sums: Tensor | None, _: Any) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors  # an activation checkpoint gives them only once
        tensors, results = saved[:_TENSORS], saved[_TENSORS:]
        grad_out = torch.zeros_like(results[0]) if grad_out is None else grad_out
        learned = ctx.needs_input_grad[3:5]
        grads = _AttentionGradients.apply(*tensors, *ctx.settings, *results, grad_out, *learned, grad_log_sums)
        return tuple(grads[index] if wanted else None for index, wanted in enumerate(ctx.needs_input_grad))

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> NoReturn:
        raise UserError("this attention back end has no forward-mode derivative; pass backend='reference'")


class _AttentionGradients(torch.autograd.Function):
    """Stands in the graph, so that a second derivative is refused rather than taken to be zero."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*arguments: Any) -> tuple[Tensor, ...]:
        return torch.ops.alibi.attention_backward(*arguments)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> NoReturn:
        raise UserError("this attention back end has no second derivative; pass backend='reference'")

    jvp = backward


def _define(name: str, schema: str, run: Callable[..., tuple[Tensor, ...]]) -> None:
    def one_at_a_time(info: Any, axes: tuple[int | None, ...], *arguments: Any) -> tuple[tuple[Tensor, ...], int]:
        pairs = list(zip(arguments, axes, strict=True))
        calls = ([x if axis is None else x.select(axis, at) for x, axis in pairs] for at in range(info.batch_size))
        results = [getattr(torch.ops.alibi, name)(*each) for each in calls]
        return tuple(map(torch.stack, zip(*results, strict=True))), 0

    define_operator(name, schema, run, lambda *arguments: run(*arguments, fill=False))
    torch.library.register_vmap(f"alibi::{name}", one_at_a_time)


_INPUTS = (
    "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? multiplier, Tensor? starts, Tensor? padding, "
    "Tensor? key_norm, Tensor? seed, str kind, SymInt window, float scale, float dropout, str kernel"
)
_SAVED = (
    "Tensor out, Tensor log_sums, Tensor firsts, Tensor grad_out, bool learns_bias, bool learns_multiplier, "
    "Tensor? grad_log_sums=None"
)
_define("attention", f"({_INPUTS}) -> (Tensor, Tensor, Tensor)", _forward)
_define("attention_backward", f"({_INPUTS}, {_SAVED}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)", _backward)
torch.library.register_autograd("alibi::attention", _Attention.backward, setup_context=_Attention.setup_context)
