"""What the kernels are given, in a form that needs no new compilation for another length or batch size.

Triton compiles anew when an integer becomes 1 or a multiple of 16, or stops being one. `do_not_specialize` can't reach
into a tuple. So a number that changes from call to call travels as 2n + 3, which is never either.
"""

from typing import Any, NamedTuple

import triton
from torch import Tensor


class Rows(NamedTuple):
    """(B, H, T, D) vectors. Their strides travel as they are, so that Triton can see that loads are aligned."""

    data: Tensor
    batch: int
    head: int
    row: int


class Line(NamedTuple):
    """(B, H, T) numbers that lie side by side along T, with encoded strides."""

    data: Tensor
    batch: int
    head: int


class Arguments(NamedTuple):
    """The first five are encoded. Those in capitals, and which tensors are None, are compiled into a kernel."""

    batch: int
    queries: int
    keys: int
    window: int
    drop_below: int  # in its low 32 bits
    heads: int
    group: int  # heads to a key head
    scale: float
    boost: float  # of the weights that dropout keeps
    q: Rows
    k: Rows
    v: Rows
    bias: Line | None
    multiplier: Line | None
    starts: Line | None
    padding: Line | None
    seed: Line | None
    KIND: Any
    SIZE: Any
    WIDTH: Any  # the size as a power of two
    NARROWED: Any  # by a window or documents
    PRECISION: Any


def encoded(number: int) -> int:
    return 2 * number + 3


@triton.jit
def decoded(number):
    return (number >> 1) - 1


@triton.jit
def query_count(call):
    return decoded(call.queries)


@triton.jit
def key_count(call):
    return decoded(call.keys)
