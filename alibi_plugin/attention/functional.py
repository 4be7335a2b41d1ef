"""The public attention functions."""

import math

import torch
from torch import Tensor

from alibi_plugin.attention.backends import backend_names, run_backend
from alibi_plugin.attention.bias import Bias, DecayBias, DistanceBias, Slopes, geometric_slopes, linear_bias
from alibi_plugin.attention.call import Call
from alibi_plugin.errors import UserError
from alibi_plugin.kernels.common import is_free_to_read


def alibi_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Slopes | None = None,
    *,
    window: int | None = None,
    key_padding_mask: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    scale: float | None = None,
    documents: Tensor | None = None,
    causal: bool = True,
) -> Tensor:
    """softmax(scale × q·kᵀ − slope × distance)·v over each query's own and earlier keys.

    Args:
        q: (B, H, T, D). With fewer queries than keys, the queries are the last T positions.
        k, v: (B, G, S, D). With fewer heads than q, each serves H / G consecutive heads.
        slopes: (H,), by default the paper's. They get a gradient if they require one.
        window: each query sees itself and the `window` − 1 keys before it.
        key_padding_mask: (B, S), true at padding. Padded queries give zeros.
        dropout: the share of attention weights to drop; pass 0 outside training.
        backend: auto, reference, sdpa, flex, native, triton, or a registered one.
        scale: by default 1/√D. It does not apply to the bias.
        documents: (B, S) integers that never fall. A query sees only the keys of its own document.
        causal: if false, a query sees both sides, as far ahead as back, with the bias −slope × |distance|.
    """
    _check_shapes(q, k, v, key_padding_mask)
    if not causal and q.size(2) != k.size(2):
        raise UserError(f"causal=False needs as many queries as keys, not {q.size(2)} and {k.size(2)}")
    bias = linear_bias(geometric_slopes(q.size(1)) if slopes is None else slopes, k.size(2), q.device, q.dtype)
    if bias.table.size(0) != q.size(1):
        raise UserError(f"got {bias.table.size(0)} slopes for {q.size(1)} heads; give one for each head")
    if key_padding_mask is not None:
        # Whatever padding holds, even NaN, must not reach the real tokens.
        k, v = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (k, v))
    call = Call(q, k, v, bias, window, key_padding_mask, dropout, scale=scale, documents=documents, causal=causal)
    return _checked_attention(call, backend)


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Bias | None,
    *,
    window: int | None = None,
    padding: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    scale: float | None = None,
    documents: Tensor | None = None,
) -> Tensor:
    """Causal attention with either kind of bias, or none. `Call` describes the arguments."""
    _check_shapes(q, k, v, padding)
    bias = bias.without_false_slopes() if isinstance(bias, DistanceBias) and bias.table.dim() == 2 else bias
    return _checked_attention(Call(q, k, v, bias, window, padding, dropout, scale=scale, documents=documents), backend)


def _checked_attention(call: Call, backend: str) -> Tensor:
    if backend not in backend_names():
        raise UserError(f"unknown attention back end {backend!r}; choose from {', '.join(backend_names())}")
    if call.window is not None and call.window < 1:
        raise UserError(f"the attention window must be at least 1, not {call.window}")
    if not 0 <= call.dropout < 1:
        raise UserError(f"attention dropout must be at least 0 and below 1, not {call.dropout}")
    if call.scale is not None and (isinstance(call.scale, Tensor) or not abs(call.scale) < math.inf):
        raise UserError(f"the scale must be a finite number, not {call.scale!r}; to learn one, multiply q by it")
    for name, x in _checked_tensors(call).items():
        if x is not None and x.device != call.q.device:
            raise UserError(f"q is on {call.q.device} and {name} on {x.device}; move them to one device")
    if call.documents is not None:
        _check_documents(call.documents, (call.k.size(0), call.k.size(2)))
    return run_attention(call, backend)


def run_attention(call: Call, backend: str) -> Tensor:
    """(B, H, T, D), with zeros for padded queries. The arguments are taken to be sound."""
    if call.q.numel() == 0:
        return call.q.clone()
    if call.padding is None:
        return run_backend(call, backend)
    padded_queries = call.padding[:, None, -call.q.size(2) :, None]
    blanked = call._replace(q=call.q.masked_fill(padded_queries, 0))  # which also keeps them out of the reach
    return run_backend(blanked, backend).masked_fill(padded_queries, 0)


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
    alike = q.dim() == k.dim() == 4 and k.shape == v.shape and (q.size(0), q.size(3)) == (k.size(0), k.size(3))
    if not alike or q.size(2) > k.size(2) or (q.size(1) % k.size(1) if k.size(1) else q.size(1)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise UserError(
            "q, k and v must be (batch, heads, time, dim), with q no longer than k and its heads a multiple of k's; "
            f"got {shapes}"
        )
    if padding is not None and (padding.dtype != torch.bool or padding.shape != (k.size(0), k.size(2))):
        raise UserError(f"the padding mask must be a bool tensor of shape {(k.size(0), k.size(2))}")


def _checked_tensors(call: Call) -> dict[str, Tensor | None]:
    """All but q. The kernels read memory by these shapes, so a bias must have them."""
    (batch, heads, time, _), keys, bias = call.q.shape, call.k.size(2), call.bias
    values = None if bias is None else bias.levels if isinstance(bias, DecayBias) else bias.table
    if isinstance(bias, DecayBias):
        _check_broadcast("a decay's levels", bias.levels.shape, (batch, heads, keys))
    elif bias is not None:
        _check_broadcast("a table", (*bias.table.shape[:-1], min(bias.table.size(-1), keys)), (heads, keys))
    if call.multiplier is not None:
        _check_broadcast("a multiplier", call.multiplier.shape, (batch, heads, time))
    masks = {"the padding": call.padding, "the documents": call.documents}
    return {"k": call.k, "v": call.v, "the bias": values, "the multiplier": call.multiplier, **masks}


def _check_broadcast(name: str, shape: tuple[int, ...], wanted: tuple[int, ...]) -> None:
    alike = len(shape) == len(wanted) and shape[-1] == wanted[-1]
    if not alike or any(size != 1 and size != full for size, full in zip(shape, wanted, strict=True)):
        raise UserError(f"{name} must have the shape {wanted} here, not {tuple(shape)}")


def _check_documents(documents: Tensor, shape: tuple[int, int]) -> None:
    if documents.is_floating_point() or documents.dtype == torch.bool or documents.shape != shape:
        raise UserError(f"documents must be an integer tensor of shape {shape}")
    ordered, problem = (documents[:, 1:] >= documents[:, :-1]).all(), "documents must never fall; number them in order"
    if not is_free_to_read(documents):
        torch.ops.aten._assert_async.msg(ordered, problem)
    elif not ordered:
        raise UserError(problem)
