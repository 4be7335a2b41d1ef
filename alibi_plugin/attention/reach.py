"""How far back each head can matter, proved from the actual tensors in O(S·D).

This is the reach that `sdpa`, `flex` and `inspect` use. Our own kernels find a shorter one as they go.

No score exceeds ‖q‖·max‖k‖/√D. Let G be the most by which that exceeds the log of a query's softmax
denominator. Then its keys at distance R or more together weigh at most exp(G − m·R) / (1 − e^(−m)) for slope m.
Skipping a total weight below ε moves the output by at most 2ε·max‖v‖.

The denominator is at least the term of the query's own key. It is also at least n·exp(mean score) over any n
visible keys (Jensen's inequality), which is the better bound for flat heads.
"""

import math

import torch
from torch import Tensor

from alibi_plugin.attention.bias import DecayBias
from alibi_plugin.attention.call import Call
from alibi_plugin.attention.tracing import has_values

EPSILON = 2.0**-24
_EPSILON_FLOAT64 = 2.0**-53

# Up to these many keys, finding the reach costs more than it saves. On CUDA it makes the host wait.
REACH_ABOVE_CPU = 512
REACH_ABOVE_CUDA = 4096

_SPAN_STEP = 32  # kernels are fastest on key counts that are multiples of this
_BLOCK = 64  # n
_MIN_QUERIES_FOR_BLOCKS = 8192  # below, the second bound costs what it saves
_PRODUCT_ELEMENTS = 2**17  # a larger temporary costs more in page faults than in arithmetic


def head_spans(call: Call) -> tuple[int, ...]:
    """How many keys each head has to read: its window, or its reach where that is worth finding and shorter."""
    if (span := call.span) <= (REACH_ABOVE_CPU if call.q.is_cpu else REACH_ABOVE_CUDA) or not has_values(call.q):
        return (span,) * call.q.size(1)
    return tuple(min(span, math.ceil(min(reach, span) / _SPAN_STEP) * _SPAN_STEP) for reach in call_reach(call))


@torch.no_grad()
def call_reach(call: Call) -> list[float]:
    """`head_reach` for any call. A table has none."""
    q, bias = call.q, call.bias
    slopes = None if bias is None or isinstance(bias, DecayBias) or bias.multiplier is not None else bias.slopes
    if slopes is None and not isinstance(bias, DecayBias):
        return [math.inf] * q.size(1)
    if call.scale is not None:
        q = q.to(torch.promote_types(q.dtype, torch.float32)) * (call.scale * math.sqrt(q.size(3)))
    norm = call.for_each_head(call.key_norm() if call.key_norm else largest_key_norm(call.k, call.v))
    own_keys = call.for_each_head(call.k[:, :, -q.size(2) :])
    if isinstance(bias, DecayBias):
        return _decay_reach(q, own_keys, norm, bias)
    unmasked = call.padding is None and call.documents is None and q.size(2) == call.k.size(2)
    return head_reach(
        q, own_keys, norm, tuple(slopes.tolist()) if isinstance(slopes, Tensor) else slopes or (), unmasked
    )


def _decay_reach(q: Tensor, own_keys: Tensor, key_norm: Tensor, bias: DecayBias) -> list[float]:
    """Each of the S keys that is left out weighs at most ε / S of the query's own."""
    q, keys = q.to(key_norm.dtype), bias.levels.size(2)
    gaps = torch.linalg.vector_norm(q, dim=-1) * key_norm[..., None] - _dot(q, own_keys.to(q.dtype))  # (B, H, T)
    multiplier = q.new_ones(()) if bias.multiplier is None else bias.multiplier.clamp(min=0)
    margin = gaps / math.sqrt(q.size(-1)) + math.log(keys / _epsilon(q)) / multiplier
    lowest_so_far = (
        bias.levels.expand(*q.shape[:2], -1).cummin(2).values
    )  # so that the bound holds for levels that rise, too
    enough = (bias.levels[:, :, -q.size(2) :] + margin).nan_to_num(math.inf, math.inf, math.inf)
    skipped = torch.searchsorted(-lowest_so_far, -enough, right=True) * lowest_so_far[:, :, -1:].isfinite()
    return (torch.arange(keys - q.size(2) + 1, keys + 1, device=q.device) - skipped).amax((0, 2)).float().tolist()


@torch.no_grad()
def largest_key_norm(k: Tensor, v: Tensor) -> Tensor:
    """(B, G): the largest ‖k‖. Not finite if any key or value isn't, so that such a head skips nothing."""
    dtype = torch.promote_types(k.dtype, torch.float32)
    norm = torch.linalg.vector_norm(k, dim=-1, dtype=dtype).amax(-1)
    return norm + 0 * v.sum((-2, -1), dtype=dtype)


@torch.no_grad()
def head_reach(
    q: Tensor, k: Tensor, key_norm: Tensor, slopes: tuple[float, ...], sees_neighbours: bool = False
) -> list[float]:
    """For each head, the distance from which keys can be skipped; infinite where nothing can be proved.

    `sees_neighbours` promises that no padding or window hides any query's last 128 keys.
    """
    q, own_keys = q.to(key_norm.dtype), k[:, :, -q.size(2) :].to(key_norm.dtype)
    epsilon = _epsilon(q)
    best = torch.linalg.vector_norm(q, dim=-1) * key_norm[..., None]  # (B, H, T)
    gaps = _largest(best - _dot(q, own_keys), q)
    reaches = [_reach(gap, slope, epsilon) for gap, slope in zip(gaps, slopes, strict=True)]
    if not sees_neighbours or not _MIN_QUERIES_FOR_BLOCKS <= q.size(2) == k.size(2):
        return reaches
    for head, (gap, slope) in enumerate(zip(_gaps_to_previous_block(q, own_keys, best), slopes, strict=True)):
        gap += 1.5 * _BLOCK * slope - math.log(_BLOCK)  # the block's mean distance is below 1.5n
        if math.isfinite(reaches[head]):
            reaches[head] = min(reaches[head], max(2 * _BLOCK, _reach(gap, slope, epsilon)))
    return reaches


def _gaps_to_previous_block(q: Tensor, k: Tensor, best: Tensor) -> list[float]:
    """Leaves out the first queries, which have no whole block before them and no key 2n away."""
    start = q.size(2) % _BLOCK
    q, k, best = (x[:, :, start:].unflatten(2, (-1, _BLOCK)) for x in (q, k, best))
    mean_scores = _dot(q[:, :, 1:], k[:, :, :-1].mean(3, keepdim=True))
    return _largest((best[:, :, 1:] - mean_scores).flatten(2), q)


def _epsilon(q: Tensor) -> float:
    return _EPSILON_FLOAT64 if q.dtype == torch.float64 else EPSILON


def _dot(a: Tensor, b: Tensor) -> Tensor:
    step = a.size(2) if a.is_cuda else max(1, _PRODUCT_ELEMENTS * a.size(2) // a.numel())
    return torch.cat([(x * y).sum(-1) for x, y in zip(a.split(step, 2), b.split(step, 2), strict=True)], dim=2)


def _largest(gaps: Tensor, q: Tensor) -> list[float]:
    return (gaps.amax((0, 2)) / math.sqrt(q.size(-1))).tolist()


def _reach(gap: float, slope: float, epsilon: float) -> float:
    if slope <= 0 or not math.isfinite(gap):
        return math.inf
    return max(1.0, (gap - math.log(epsilon) - math.log(-math.expm1(-slope))) / slope)
