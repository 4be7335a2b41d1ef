"""Hands tensors to the C++ kernel. The structures mirror those of call.h."""

from ctypes import Structure, c_double, c_int64, c_void_p

from torch import Tensor

from alibi_plugin.kernels.native import library
from alibi_plugin.kernels.operators import DTYPES, KINDS, Gradients, Inputs, Results, Upstream

_INPUT_TENSORS = Inputs._fields[: Inputs._fields.index("kind")]


class _View(Structure):
    _fields_ = (("data", c_void_p), ("batch", c_int64), ("head", c_int64), ("row", c_int64))


class _Call(Structure):
    _fields_ = (
        ("threads", library.Threads),
        *((name, c_int64) for name in ("batch", "heads", "key_heads", "queries", "keys", "size", "window")),
        *((name, c_int64) for name in ("kind", "dtype")),
        *((name, c_double) for name in ("scale", "dropout")),
        *((name, _View) for name in (*_INPUT_TENSORS, *Results._fields, *Upstream._fields, *Gradients._fields)),
    )


def forward(inputs: Inputs, results: Results) -> None:
    library.run("attention_forward", _call(inputs, *results))


def backward(inputs: Inputs, results: Results, upstream: Upstream, grads: Gradients) -> None:
    library.run("attention_backward", _call(inputs, *results, *upstream, *grads))


def _call(inputs: Inputs, *others: Tensor | None) -> _Call:
    (batch, heads, queries, size), (_, key_heads, keys, _) = inputs.q.shape, inputs.k.shape
    tensors = (*(getattr(inputs, name) for name in _INPUT_TENSORS), *others)
    return _Call(
        library.threads(batch * heads * max(16, queries) * inputs.window * size),  # one query costs a vector of them
        *(batch, heads, key_heads, queries, keys, size, inputs.window),
        *(KINDS.index(inputs.kind), DTYPES.index(inputs.q.dtype), inputs.scale, inputs.dropout),
        *(() if x is None else (x.data_ptr(), *x.stride()[:3]) for x in tensors),
    )
