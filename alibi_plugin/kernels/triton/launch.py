"""Hands tensors to the Triton kernels. Nothing here reads a tensor's values, so the host never waits."""

import functools
from collections import namedtuple
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from alibi_plugin.kernels.common import retried
from alibi_plugin.kernels.operators import KINDS, Gradients, Inputs, Results, Upstream
from alibi_plugin.kernels.triton.arguments import Arguments, Line, Rows, encoded
from alibi_plugin.kernels.triton.backward import STRETCH, differentiate_keys, differentiate_queries
from alibi_plugin.kernels.triton.blocks import FEW_QUERIES, Blocks, count_parts, padded_size, plan_for
from alibi_plugin.kernels.triton.forward import REACH_ABOVE, attend, measure_keys, merge_parts

_MEASURED_AT_ONCE = 2**13  # numbers of the keys, by one program


class Parts(NamedTuple):
    """Unnormalised results over some of the keys, in float32. Each part has FEW_QUERIES rows."""

    out: Any
    peaks: Any
    totals: Any
    number: int  # of parts, encoded
    LAST: Any  # see `_views`


def forward(inputs: Inputs, results: Results) -> None:
    q, call, views, blocks = inputs.q, _arguments(inputs), _views(results), plan_for(inputs).forward
    reach = map(_view, _for_the_reach(inputs, call))
    if q.size(2) > FEW_QUERIES:
        _launch(attend, q, triton.cdiv(q.size(2), blocks.rows), call, views, *reach, None, **_options(blocks))
        return
    count = count_parts(inputs)
    parts = _parts(q, count)
    _launch(attend, q, count, call, views, *reach, parts, **_options(blocks))
    if count > 1:
        _launch(merge_parts, q, 1, call, views, parts, QUERIES=blocks.rows)


def backward(inputs: Inputs, results: Results, upstream: Upstream, grads: Gradients) -> None:
    plan, q, keys = plan_for(inputs), inputs.q, inputs.k.size(2)
    means = torch.empty_like(results.log_sums)
    ends = results.firsts.new_zeros(*q.shape[:2], triton.cdiv(keys, STRETCH.value))
    given = (_arguments(inputs), _views(results), _views(upstream), _views(grads), _view(means), _view(ends))
    for kernel, rows, blocks, options in (
        (differentiate_queries, q.size(2), plan.grad_queries, _options(plan.grad_queries)),
        (differentiate_keys, keys, plan.grad_keys, _options(plan.grad_keys, turned=True)),
    ):
        retried(functools.partial(_launch, kernel, q, triton.cdiv(rows, blocks.rows), *given, **options))


def _options(blocks: Blocks, turned: bool = False) -> dict[str, int]:
    queries, keys = (blocks.columns, blocks.rows) if turned else (blocks.rows, blocks.columns)
    return {"QUERIES": queries, "KEYS": keys, "num_warps": blocks.num_warps, "num_stages": blocks.num_stages}


def _launch(kernel: Any, like: Tensor, programs: int, *arguments: Any, **options: int) -> None:
    """That many programs for each head of `like`."""
    with torch.cuda.device_of(like):
        kernel[(like.size(0) * like.size(1) * programs,)](*arguments, **options)


def _for_the_reach(inputs: Inputs, call: Arguments) -> tuple[Tensor | None, Tensor | None]:
    """(B, G, 1) largest norms of keys and, for a decay, its (B, H, S) lowest levels so far."""
    if inputs.bias is None or inputs.kind == "table":
        return None, None
    k, levels = inputs.k, inputs.bias if inputs.kind == "decay" else None
    if inputs.window <= REACH_ABOVE.value:  # they are not read, but None would need another compilation
        return k.new_empty(1, 1, 1, dtype=torch.float32), levels
    if (key_norm := inputs.key_norm) is None:
        key_norm, rows = k.new_zeros(*k.shape[:2], 1, dtype=torch.float32), _MEASURED_AT_ONCE // padded_size(k)
        _launch(measure_keys, k, triton.cdiv(k.size(2), rows), call, _view(key_norm), KEYS=rows)
    return key_norm, None if levels is None else levels.cummin(2).values


def _parts(q: Tensor, count: int) -> Parts:
    rows = (*q.shape[:2], count * FEW_QUERIES)
    out, peaks, totals = (q.new_empty(shape, dtype=torch.float32) for shape in ((*rows, q.size(3)), rows, rows))
    return Parts(_view(out), _view(peaks), _view(totals), encoded(count), tl.constexpr(0))


def _arguments(inputs: Inputs) -> Arguments:
    (batch, heads, queries, size), (_, key_heads, keys, _) = inputs.q.shape, inputs.k.shape
    drop_below = 2**32 + int(inputs.dropout * 2**32)  # so that every rate gives a 64-bit number
    changing = map(encoded, (batch, queries, keys, inputs.window, drop_below))
    numbers = heads, heads // key_heads, inputs.scale, 1 / (1 - inputs.dropout)
    # Only numbers of 4 bytes or more can be loaded ahead of their use.
    padding = None if inputs.padding is None else inputs.padding[:, :1].int().expand(-1, heads, -1)
    tensors = inputs.q, inputs.k, inputs.v, inputs.bias, inputs.multiplier, inputs.starts, padding, inputs.seed
    narrowed = inputs.window < keys or inputs.starts is not None
    fixed = KINDS.index(inputs.kind), size, padded_size(inputs.q), narrowed, _precision(inputs.q.dtype)
    return Arguments._make([*changing, *numbers, *map(_view, tensors), *map(tl.constexpr, fixed)])


def _precision(dtype: torch.dtype) -> str:
    """Three products on tensor cores give float32's precision, but AMD's have no such mode. Half types ignore it."""
    return "tf32x3" if dtype == torch.float32 and not torch.version.hip else "ieee"


def _view(x: Tensor | None) -> Rows | Line | None:
    if x is None or x.dim() == 4:
        return None if x is None else Rows(x, *x.stride()[:3])
    x = x if x.stride(2) == 1 or x.size(2) == 1 else x.contiguous()  # never a result, which is made so
    return Line(x, encoded(x.stride(0)), encoded(x.stride(1)))


def _views(tensors: Any) -> Any:
    """Triton 3.6 forgets a stride of 1 inside a tuple's tuple, unless the outer one ends in a constant too."""
    return _with_last_field(tensors._fields)(*map(_view, tensors), tl.constexpr(0))


@functools.cache
def _with_last_field(fields: tuple[str, ...]) -> Any:
    return namedtuple("Views", [*fields, "LAST"])
