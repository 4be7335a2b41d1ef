"""How far back each head can matter, proved from the actual tensors in O(S·D).

This is the reach that `sdpa`, `flex` and `inspect` use. Our own kernels find a shorter one as they go.

No score exceeds ‖q‖·max‖k‖/√D. Let G be the most by which that exceeds the log of a query's softmax
denominator. Then its keys at distance R or more together weigh at most exp(G − m·R) / (1 − e^(−m)) for slope m.
Skipping a total weight below ε moves the output by at most 2ε·max‖v‖.
The denominator is at least the term of the query's own key.
"""

import math

import torch
from torch import Tensor

from alibi_plugin.attention.bias import DecayBias, Slopes
from alibi_plugin.attention.call import Call
from alibi_plugin.kernels.common import has_values, largest_key_norm

EPSILON = 2.0**-24
_EPSILON_FLOAT64 = 2.0**-53

# Up to these many keys, finding the reach costs more than it saves. On CUDA it makes the host wait.
REACH_ABOVE_CPU = 512
REACH_ABOVE_CUDA = 4096

_ROUNDED_UP = 1.05  # half precision can round a normalised vector to a few percent over its length
_SPAN_STEP = 32  # kernels are fastest on key counts that are multiples of this
_PRODUCT_ELEMENTS = 2**17  # a larger temporary costs more in page faults than in arithmetic


def head_spans(call: Call) -> tuple[int, ...]:
    """How many keys each head has to read: its window, or its reach where that is worth finding and shorter."""
    if (span := call.span) <= (REACH_ABOVE_CPU if call.q.is_cpu else REACH_ABOVE_CUDA) or not has_values(call.q):
        return (span,) * call.q.size(1)
    return tuple(min(span, math.ceil(min(reach, span) / _SPAN_STEP) * _SPAN_STEP) for reach in call_reach(call))


@torch.no_grad()
def call_reach(call: Call) -> list[float]:
    """For each head, the distance from which keys can be skipped; infinite where nothing can be proved."""
    bias = call.bias
    slopes = None if bias is None or isinstance(bias, DecayBias) or bias.multiplier is not None else bias.slopes
    if slopes is None and not isinstance(bias, DecayBias):
        return [math.inf] * call.q.size(1)
    key_norm = call.for_each_head(call.key_norm() if call.key_norm else largest_key_norm(call.k, call.v))
    q = call.q.to(key_norm.dtype)
    own_keys = call.for_each_head(call.k[:, :, -q.size(2) :]).to(q.dtype)
    scale = q.size(3) ** -0.5 if call.scale is None else call.scale
    best = abs(scale) * torch.linalg.vector_norm(q, dim=-1) * key_norm[..., None]
    gaps = best - scale * _dot(q, own_keys)  # (B, H, T)
    epsilon = _epsilon(q.dtype)
    if isinstance(bias, DecayBias):
        return _decay_reach(gaps, bias, epsilon)
    by_head = zip(gaps.amax((0, 2)).tolist(), torch.as_tensor(slopes, dtype=torch.float64).tolist(), strict=True)
    return [_slope_reach(gap, slope, epsilon) for gap, slope in by_head]


@torch.no_grad()
def lasting_reach(q_gain: Tensor, k_gain: Tensor, slopes: Slopes) -> int | None:
    """A reach for all heads that holds for any input, from QK-norm's (H, D) and (G, D) gains.

    Before the gains, q and k have a length of at most √D. So no score is further than √D·max|q gain × k gain| from 0.
    """
    gains = q_gain.float().unflatten(0, (len(k_gain), -1)) * k_gain.float()[:, None]
    gaps = 2 * _ROUNDED_UP * math.sqrt(q_gain.size(1)) * gains.abs().amax(-1).flatten()
    by_head = zip(gaps.tolist(), torch.as_tensor(slopes, dtype=torch.float64).tolist(), strict=True)
    reach = max(_slope_reach(gap, slope, _epsilon(q_gain.dtype)) for gap, slope in by_head)
    return math.ceil(reach) if math.isfinite(reach) else None


def _epsilon(dtype: torch.dtype) -> float:
    return _EPSILON_FLOAT64 if dtype == torch.float64 else EPSILON


def _decay_reach(gaps: Tensor, bias: DecayBias, epsilon: float) -> list[float]:
    """Each of the S keys that is left out weighs at most ε / S of the query's own."""
    (batch, heads, time), keys = gaps.shape, bias.levels.size(2)
    multiplier = gaps.new_ones(()) if bias.multiplier is None else bias.multiplier.clamp(min=0)
    margin = gaps + math.log(keys / epsilon) / multiplier
    lowest_so_far = bias.levels.expand(batch, heads, -1).cummin(2).values  # levels may also rise
    enough = (bias.levels[:, :, -time:] + margin).nan_to_num(math.inf, math.inf, math.inf)
    skipped = torch.searchsorted(-lowest_so_far, -enough, right=True) * lowest_so_far[:, :, -1:].isfinite()
    return (torch.arange(keys - time + 1, keys + 1, device=gaps.device) - skipped).amax((0, 2)).float().tolist()


def _dot(a: Tensor, b: Tensor) -> Tensor:
    step = a.size(2) if a.is_cuda else max(1, _PRODUCT_ELEMENTS * a.size(2) // a.numel())
    return torch.cat([(x * y).sum(-1) for x, y in zip(a.split(step, 2), b.split(step, 2), strict=True)], dim=2)


def _slope_reach(gap: float, slope: float, epsilon: float) -> float:
    if slope <= 0 or not math.isfinite(gap):
        return math.inf
    return max(1.0, (gap - math.log(epsilon) - math.log(-math.expm1(-slope))) / slope)
