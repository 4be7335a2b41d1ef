"""Hands tensors to the Triton kernels. Nothing here reads a tensor's values, so the host never waits."""

import functools
from collections import namedtuple
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from alibi_plugin.kernels.common import largest_key_norm, retried
from alibi_plugin.kernels.operators import KINDS, Gradients, Inputs, Results
from alibi_plugin.kernels.triton.backward import differentiate_keys, differentiate_queries
from alibi_plugin.kernels.triton.forward import attend

REACH_ABOVE = 512  # keys; up to here, measuring them would take longer than reading them all


class View(NamedTuple):
    data: Tensor
    batch: int
    head: int
    row: int


class Arguments(NamedTuple):
    """Those in capitals, and which views are None, are fixed when a kernel is compiled."""

    q: View
    k: View
    v: View
    bias: View | None
    multiplier: View | None
    starts: View | None
    padding: View | None
    key_norm: View | None
    seed: View | None
    batch: int
    heads: int
    group: int  # heads to a key head
    queries: int
    keys: int
    window: int
    scale: float
    boost: float  # of the weights that dropout keeps
    drop_below: int
    KIND: Any
    SIZE: Any
    WIDTH: Any  # the size as a power of two
    NARROWED: Any  # by a window or documents
    PRECISION: Any


def forward(inputs: Inputs, results: Results) -> None:
    key_norm = lowest_levels = None
    if inputs.kind in ("slope", "decay") and inputs.window > REACH_ABOVE:
        key_norm = largest_key_norm(inputs.k, inputs.v)[..., None] if inputs.key_norm is None else inputs.key_norm
    if key_norm is not None and inputs.kind == "decay" and inputs.bias is not None:
        lowest_levels = inputs.bias.cummin(2).values
    blocks = _blocks(inputs)
    call = _arguments(inputs._replace(key_norm=key_norm))
    _launch(attend, inputs.q, blocks["QUERIES"], call, _views(results), _view(lowest_levels), **blocks)


def backward(inputs: Inputs, results: Results, grad_out: Tensor, grads: Gradients) -> None:
    blocks, means = _blocks(inputs), torch.empty_like(results.log_sums)
    shared = (_arguments(inputs._replace(key_norm=None)), _views(results), _view(grad_out), _views(grads), _view(means))
    retried(lambda: _launch(differentiate_queries, inputs.q, blocks["QUERIES"], *shared, **blocks))
    ends = _ends_of_use(results.firsts, inputs.k.size(2), blocks["KEYS"])
    retried(lambda: _launch(differentiate_keys, grads.grad_k, blocks["KEYS"], *shared, _view(ends), **blocks))


def _launch(kernel: Any, like: Tensor, rows: int, *arguments: Any, **blocks: int) -> None:
    """One program for each `rows` rows of each head."""
    with torch.cuda.device_of(like):
        kernel[(like.size(0) * like.size(1) * triton.cdiv(like.size(2), rows),)](*arguments, **blocks)


def _blocks(inputs: Inputs) -> dict[str, int]:
    """Sizes that fit the registers, and the 99 KB of shared memory that the smallest current GPUs have."""
    extras = inputs.kind in ("decay", "table") or inputs.padding is not None or inputs.dropout > 0
    load = _width(inputs) * (1 + extras) * (1 + (inputs.multiplier is not None))
    if inputs.q.dtype == torch.float32:
        queries, keys, warps = 16, 16, 4 if _width(inputs) <= 64 else 8
    else:
        queries, keys, warps = (64, 32, 4) if load <= 128 else (32, 32, 8)
    queries = 16 if inputs.q.size(2) <= 16 else queries
    stages = 1 if _width(inputs) * inputs.q.element_size() > 512 else 2
    return {"QUERIES": queries, "KEYS": keys, "num_warps": warps, "num_stages": stages}


def _ends_of_use(firsts: Tensor, keys: int, block: int) -> Tensor:
    """(B, H, key blocks): for each, the first query from which on all begin after it."""
    earliest_from_here = firsts.flip(2).cummin(2).values.flip(2)
    block_ends = torch.arange(block, keys + block, block, dtype=torch.int32, device=firsts.device)
    return torch.searchsorted(earliest_from_here, block_ends.repeat(*firsts.shape[:2], 1), out_int32=True)


def _arguments(inputs: Inputs) -> Arguments:
    (batch, heads, queries, size), (_, key_heads, keys, _) = inputs.q.shape, inputs.k.shape
    views: list[Any] = [_view(getattr(inputs, name)) for name in Arguments._fields[: Arguments._fields.index("batch")]]
    numbers = [batch, heads, heads // key_heads, queries, keys, inputs.window, inputs.scale]
    dropout = [1 / (1 - inputs.dropout), int(inputs.dropout * 2**32)]
    narrowed = inputs.window < keys or inputs.starts is not None
    precision = "tf32x3" if inputs.q.dtype == torch.float32 else "tf32"  # three products give float32's precision
    fixed = map(tl.constexpr, (KINDS.index(inputs.kind), size, _width(inputs), narrowed, precision))
    return Arguments._make([*views, *numbers, *dropout, *fixed])


def _width(inputs: Inputs) -> int:
    return max(16, triton.next_power_of_2(inputs.q.size(3)))


def _view(x: Tensor | None) -> View | None:
    return None if x is None else View(x.view(torch.uint8) if x.dtype == torch.bool else x, *x.stride()[:3])


def _views(tensors: Any) -> Any:
    """Triton 3.6 forgets a stride of 1 inside a tuple's tuple, unless the outer one ends in a constant too."""
    return _with_last_field(tensors._fields)(*map(_view, tensors), tl.constexpr(0))


@functools.cache
def _with_last_field(fields: tuple[str, ...]) -> Any:
    return namedtuple("Views", [*fields, "LAST"])
