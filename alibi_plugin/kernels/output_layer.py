"""Cross-entropy of a linear layer, a few tokens at a time, so that all the logits are never held.

The C++ kernel does it in float32 on a CPU, and torch everywhere else. There the logits pass through one buffer, since
the page faults of a new one would halve a CPU's matrix products.
"""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from alibi_plugin.kernels.common import define_operator
from alibi_plugin.kernels.native import output_layer as native

_LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}
_LEAST_ROWS = 128  # or the products would wait for the weights to be read
_LOGITS_IN_CACHE = 2**19  # of a CPU
_TILE_ROWS = 512
_LOG2_E = math.log2(math.e)  # exp2 is about twice as fast as exp on a CPU
_FLOAT16_GAIN = 2.0**15  # on the logits' gradients, whose small values would underflow


@torch.no_grad()
def linear_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """(N,) −log softmax(x·weightᵀ)[target] for (N, C) features and (V, C) weights, in at least float32."""
    return torch.ops.alibi.nll(x, weight, target)


def nll_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """`linear_nll` and, in its dtype, the gradients of Σ −log(e^−nll + e^copy_log_prob) for x and the weights.

    The last is empty for frozen weights.
    """
    return torch.ops.alibi.nll_and_gradients(x, weight, target, copy_log_prob, weight.requires_grad)


def rows_at_once(weight: Tensor) -> int:
    """How many tokens' logits may be held."""
    return max(1, _LOGITS_AT_ONCE["cuda" if weight.is_cuda else "cpu"] // len(weight) // _LEAST_ROWS) * _LEAST_ROWS


def softmax_share(nll: Tensor, copy_log_prob: Tensor) -> Tensor:
    """(N, 1): the softmax's part in each target's probability, which multiplies that token's gradients."""
    return (-nll - copy_log_prob).sigmoid()[:, None]


def _nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    if native.takes(x, weight):
        return native.nll(x, weight, target)
    if not x.is_cuda:
        return torch.cat([_nll_by_tiles(part, weight, targets) for part, targets in _split(_TILE_ROWS, x, target)])
    nll = x.new_empty(len(x), dtype=_wide(x))
    for rows, logits in _logits(x, weight):
        _normalise(logits, target[rows], nll[rows], gain=None)
    return nll


def _nll_by_tiles(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """Without gradients no logit need be kept, so a CPU reduces each tile of words while it is still in the cache."""
    words = min(len(weight), _LOGITS_IN_CACHE // max(1, len(x)))
    buffer, column = x.new_empty(len(x), words, dtype=_wide(x)), (target % words)[:, None]
    log_sums, picked = [], []
    for block in weight.split(words):
        tile = buffer[:, : len(block)]
        logits = torch.mm(x, block.T, out=tile) if x.dtype == tile.dtype else tile.copy_(x @ block.T)
        picked.append(logits.gather(1, column.clamp(max=len(block) - 1)))
        peak = logits.amax(1, keepdim=True)
        torch.add(peak * -_LOG2_E, logits, alpha=_LOG2_E, out=logits)
        log_sums.append(peak + logits.exp2_().sum(1, keepdim=True).log())
    return torch.cat(log_sums, 1).logsumexp(1) - torch.cat(picked, 1).gather(1, (target // words)[:, None])[:, 0]


def _nll_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None, for_weight: bool
) -> tuple[Tensor, Tensor, Tensor]:
    if native.takes(x, weight):
        return native.nll_and_gradients(x, weight, target, copy_log_prob, for_weight)
    nll, grad_x, grad_weight = (each.zero_() for each in _shapes(x, weight, for_weight))
    gain = _FLOAT16_GAIN if x.dtype == torch.float16 else 1
    for rows, errors in _logits(x, weight):
        _normalise(errors, target[rows], nll[rows], gain)
        _add_product(grad_x[rows], errors, weight)
        features = x[rows]
        if copy_log_prob is not None:
            share = softmax_share(nll[rows], copy_log_prob[rows])
            grad_x[rows] *= share
            features = (features * share).to(x.dtype)
        if for_weight:
            _add_product(grad_weight, errors.T, features)
    return (nll, grad_x, grad_weight) if gain == 1 else (nll, grad_x.div_(gain), grad_weight.div_(gain))


def _logits(x: Tensor, weight: Tensor) -> Iterator[tuple[slice, Tensor]]:
    step = rows_at_once(weight)
    buffer = x.new_empty(min(step, len(x)), len(weight))
    for first in range(0, len(x), step):
        features = x[first : first + step]
        yield slice(first, first + step), torch.mm(features, weight.T, out=buffer[: len(features)])


def _normalise(logits: Tensor, target: Tensor, nll: Tensor, gain: float | None) -> None:
    """Fills in `nll`. With a gain, replaces the logits by that multiple of their gradients: probability − one-hot."""
    step = len(logits) if logits.is_cuda else max(1, _LOGITS_IN_CACHE // logits.size(1))
    for part, targets, losses in _split(step, logits, target[:, None], nll[:, None]):
        (peak, likeliest), probs = part.max(1, keepdim=True), part.softmax(1, dtype=nll.dtype)
        # The target's own probability may have underflowed, but the likeliest word's can't.
        losses.copy_(peak.to(nll.dtype) - part.gather(1, targets) - probs.gather(1, likeliest).log())
        if gain:
            torch.mul(probs, gain, out=part)
    if gain:  # the subtraction comes before the rounding, since a good prediction's two terms nearly cancel
        logits[torch.arange(len(target), device=target.device), target] = (gain * (-nll).expm1()).to(logits.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b)
    elif a.dtype == torch.bfloat16:
        total += a @ b
    elif a.is_cuda and not torch.version.hip:  # after the gain, a sum in float16 would overflow
        total += torch.mm(a, b, out_dtype=total.dtype)
    else:
        total.addmm_(a.float(), b.float())


def _split(rows: int, *tensors: Tensor) -> Iterator[tuple[Tensor, ...]]:
    return zip(*(each.split(rows) for each in tensors), strict=True)


def _wide(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _shapes(x: Tensor, weight: Tensor, for_weight: bool) -> tuple[Tensor, Tensor, Tensor]:
    shapes = x.shape[:1], x.shape, weight.shape if for_weight else (0,)
    nll, grad_x, grad_weight = (x.new_empty(shape, dtype=_wide(x)) for shape in shapes)
    return nll, grad_x, grad_weight


# As operators, so that torch.compile leaves their loops alone.
_INPUTS = "Tensor x, Tensor weight, Tensor target"
_SCHEMA = f"({_INPUTS}, Tensor? copy_log_prob, bool for_weight) -> (Tensor, Tensor, Tensor)"
define_operator("nll", f"({_INPUTS}) -> Tensor", _nll, lambda x, weight, target: _shapes(x, weight, False)[0])
define_operator("nll_and_gradients", _SCHEMA, _nll_and_gradients, lambda x, weight, *rest: _shapes(x, weight, rest[-1]))
