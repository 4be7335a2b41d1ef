"""The public attention functions."""

from collections.abc import Callable

import torch
from torch import Tensor

from alibi_plugin.attention.backends import backend_names, run_backend
from alibi_plugin.attention.bias import Bias, Slopes, geometric_slopes, linear_bias
from alibi_plugin.attention.call import Call
from alibi_plugin.errors import UserError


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
) -> Tensor:
    """softmax(q·kᵀ/√D − slope × distance)·v over each query's own and earlier keys.

    Args:
        q: (B, H, T, D). With fewer queries than keys, the queries are the last T positions.
        k, v: (B, G, S, D). With fewer heads than q, each serves H / G consecutive heads.
        slopes: (H,), by default the paper's. They get a gradient if they require one.
        window: each query sees itself and the `window` − 1 keys before it.
        key_padding_mask: (B, S), true at padding. Padded queries give zeros.
        dropout: the share of attention weights to drop; pass 0 outside training.
        backend: one of `BACKENDS`.
    """
    _check_shapes(q, k, v, key_padding_mask)
    bias = linear_bias(geometric_slopes(q.size(1)) if slopes is None else slopes, k.size(2), q.device, q.dtype)
    if bias.table.size(0) != q.size(1):
        raise UserError(f"got {bias.table.size(0)} slopes for {q.size(1)} heads; give one for each head")
    if key_padding_mask is not None:
        # Whatever padding holds, even NaN, must not reach the real tokens.
        k, v = (x.masked_fill(key_padding_mask[:, None, :, None], 0) for x in (k, v))
    return attend(q, k, v, bias, window=window, padding=key_padding_mask, dropout=dropout, backend=backend)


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
    key_norm: Callable[[], Tensor] | None = None,
) -> Tensor:
    """Causal attention with either kind of bias, or none. `Call` describes the arguments."""
    _check_shapes(q, k, v, padding)
    if backend not in backend_names():
        raise UserError(f"unknown attention back end {backend!r}; choose from {', '.join(backend_names())}")
    if window is not None and window < 1:
        raise UserError(f"the attention window must be at least 1, not {window}")
    if not 0 <= dropout < 1:
        raise UserError(f"attention dropout must be at least 0 and below 1, not {dropout}")
    return run_attention(Call(q, k, v, bias, window, padding, dropout, key_norm), backend)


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
    if not alike or q.size(2) > k.size(2) or q.size(1) % max(1, k.size(1)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise UserError(
            "q, k and v must be (batch, heads, time, dim), with q no longer than k and its heads a multiple of k's; "
            f"got {shapes}"
        )
    if padding is not None and (padding.dtype != torch.bool or padding.shape != (k.size(0), k.size(2))):
        raise UserError(f"the padding mask must be a bool tensor of shape {(k.size(0), k.size(2))}")
