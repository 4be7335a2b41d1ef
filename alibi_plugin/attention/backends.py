"""The public attention functions, and the choice of back end."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention.bias import DistanceBias, Slopes, geometric_slopes, linear_bias
from alibi_plugin.attention.flex import BLOCK, flex_attention, flex_obstacle
from alibi_plugin.attention.reach import head_reach, largest_key_norm
from alibi_plugin.attention.reference import reference_attention
from alibi_plugin.attention.tiled import tiled_attention
from alibi_plugin.attention.tiles import ALIGNMENT, round_up
from alibi_plugin.attention.trial import Setting, distrust_flex, flex_is_trusted
from alibi_plugin.errors import UserError

BACKENDS = ("auto", "reference", "sdpa", "flex")

# Up to these many keys, finding the reach costs more than it saves. On CUDA it makes the host wait.
REACH_ABOVE_CPU = 512
REACH_ABOVE_CPU_TRAINING = 256
REACH_ABOVE_CUDA = 4096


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
        k, v: (B, H, S, D).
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
    bias: DistanceBias | None,
    *,
    window: int | None = None,
    padding: Tensor | None = None,
    dropout: float = 0.0,
    backend: str = "auto",
    key_norm: Callable[[], Tensor] | None = None,
) -> Tensor:
    """Causal attention with any bias by distance, or none. Padded keys and values must be finite.

    A cache passes its running `key_norm`, so that a step of generation needn't read every key.
    """
    _check_options(window, dropout, backend)
    if q.numel() == 0:
        return q.clone()
    if padding is not None:
        padded_queries = padding[:, None, -q.size(2) :, None]
        q = q.masked_fill(padded_queries, 0)  # also keeps them out of the reach
    if backend == "reference":
        out = reference_attention(q, k, v, bias, window, padding, dropout)
    else:
        span = min(window or k.size(2), k.size(2))
        spans = (span,) * q.size(1)
        if backend != "sdpa" and bias and bias.slopes and span > _reach_threshold(q, dropout):
            norm = key_norm() if key_norm else largest_key_norm(k, v)
            reaches = head_reach(q, k, norm, bias.slopes, sees_neighbours=padding is None)
            spans = tuple(min(span, round_up(math.ceil(min(reach, span)), ALIGNMENT)) for reach in reaches)
        out = _fused_attention(q, k, v, bias, spans, padding, dropout, backend)
    return out if padding is None else out.masked_fill(padded_queries, 0)


def _reach_threshold(q: Tensor, dropout: float) -> int:
    if q.device.type != "cpu":
        return REACH_ABOVE_CUDA
    # Dropout masks follow the tiles, which must be the same when a checkpointed layer is run again with gradients.
    return REACH_ABOVE_CPU_TRAINING if q.requires_grad or dropout else REACH_ABOVE_CPU


def _fused_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: DistanceBias | None,
    spans: tuple[int, ...],
    padding: Tensor | None,
    dropout: float,
    backend: str,
) -> Tensor:
    learns_bias = bias is not None and bias.table.requires_grad
    training = torch.is_grad_enabled() and (learns_bias or any(x.requires_grad for x in (q, k, v)))
    obstacle = flex_obstacle(q, dropout, training)
    if backend == "flex":
        if obstacle:
            raise UserError(f"the flex attention back end can't run this: {obstacle}; use auto or sdpa")
        return flex_attention(q, k, v, bias, spans, padding)
    if q.is_cuda and bias is None and padding is None and q.size(2) == k.size(2) == min(spans):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
    if backend == "auto" and not (obstacle or learns_bias) and _flex_pays(q):
        setting = Setting(q.device, q.dtype, q.size(1), q.size(3), bool(bias), padding is not None, training)
        try:
            if flex_is_trusted(setting):
                return flex_attention(q, k, v, bias, spans, padding)
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # a new shape is compiled anew, and that can fail too
            distrust_flex(setting, failure)
    return tiled_attention(q, k, v, bias, spans, padding, dropout)


def _flex_pays(q: Tensor) -> bool:
    return q.is_cuda and q.dtype in (torch.float16, torch.bfloat16) and q.size(2) > BLOCK


def _check_shapes(q: Tensor, k: Tensor, v: Tensor, padding: Tensor | None) -> None:
    same_but_time = q.dim() == k.dim() == 4 and q.shape[:2] == k.shape[:2] and q.size(3) == k.size(3)
    if not (same_but_time and k.shape == v.shape and q.size(2) <= k.size(2)):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise UserError(f"q, k and v must be (batch, heads, time, dim), with q no longer than k; got {shapes}")
    if padding is not None and (padding.dtype != torch.bool or padding.shape != (k.size(0), k.size(2))):
        raise UserError(f"key_padding_mask must be a bool tensor of shape {(k.size(0), k.size(2))}")


def _check_options(window: int | None, dropout: float, backend: str) -> None:
    if backend not in BACKENDS:
        raise UserError(f"unknown attention back end {backend!r}; choose from {', '.join(BACKENDS)}")
    if window is not None and window < 1:
        raise UserError(f"the attention window must be at least 1, not {window}")
    if not 0 <= dropout < 1:
        raise UserError(f"attention dropout must be at least 0 and below 1, not {dropout}")
