"""Cross-entropy of a linear layer, computed in tiles of N tokens × a block of words.

Allocating all the logits costs more than their memory: page faults halve the matrix product's speed.
A tile that fits the cache is reduced while it is still there. The C++ kernel does so in float32 on a CPU, and
torch everywhere else.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.backends.native import output_layer as native

_LOG2_E = math.log2(math.e)  # exp2 is about twice as fast as exp on a CPU
_CPU_TILE = (512, 1024)
_CUDA_TILE = (4096, 32768)
_MAX_KEPT_LOGITS = {"cpu": 2**25, "cuda": 2**27}


class Choice(NamedTuple):
    """One softmax of the output layer. A plain layer has one, and an adaptive layer several."""

    x: Tensor  # (N, C)
    weight: Tensor  # (choices, C)
    target: Tensor  # (N,)
    tokens: Tensor | slice  # which of all the tokens face this choice


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def logits_of(x: Tensor, projection: nn.Linear) -> Tensor:
    """`projection(x)`, sooner for a step of generation."""
    few = torch.is_inference_mode_enabled() and x.shape[:-1].numel() <= native.FEW_TOKENS
    if few and _is_bare(projection) and native.takes(x, projection.weight):
        return native.logits(x.reshape(-1, x.size(-1)), projection.weight).view(*x.shape[:-1], -1)
    return projection(x)


def _is_bare(module: nn.Module) -> bool:
    return (
        type(module) is nn.Linear and module.bias is None and not (module._forward_hooks or module._forward_pre_hooks)
    )


@torch.no_grad()
def linear_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """(N,) −log softmax(x·weightᵀ)[target] for (N, C) features and (V, C) weights, in at least float32."""
    if native.takes(x, weight):
        return native.nll(x, weight, target)
    tiles = _Tiles(x, weight, keep=False)
    return torch.cat([tiles.nll(*part) for part in zip(x.split(tiles.rows), target.split(tiles.rows), strict=True)])


def nll_of(choices: list[Choice]) -> Tensor:
    """(N,) nats, of which the first choice concerns all."""
    nll = linear_nll(*choices[0][:3])
    for later in choices[1:]:
        nll[later.tokens] += linear_nll(*later[:3])
    return nll


def mixed_loss(choices: list[Choice], rival: Tensor) -> Tensor:
    """The sum of −log(e^−nll + e^rival), with gradients: the loss where something else predicts the targets too."""
    rest = torch.zeros_like(rival)
    for later in choices[1:]:
        rows = max(1, _MAX_KEPT_LOGITS[("cpu", "cuda")[rival.is_cuda]] // len(later.weight))
        parts = zip(later.x.split(rows), later.target.split(rows), strict=True)
        nll = [checkpoint(_plain_nll, x, later.weight, target, use_reentrant=False) for x, target in parts]
        rest[later.tokens] += torch.cat(nll)
    return summed_linear_nll(*choices[0][:3], rival + rest) + rest.sum()


def _plain_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.nll_loss(log_softmax(x @ weight.T), target, reduction="none")


def summed_linear_nll(x: Tensor, weight: Tensor, target: Tensor, rival: Tensor | None = None) -> Tensor:
    """The sum of `linear_nll`, with gradients. Each of the (N,) e^rival is added to its target's probability."""
    device = x.device.type
    if torch.is_autocast_enabled(device):
        x, weight = (each.to(torch.get_autocast_dtype(device)) for each in (x, weight))
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return _SummedNll.apply(x, weight, target, rival)
        return _total(linear_nll(x, weight, target), rival)


def _total(nll: Tensor, rival: Tensor | None) -> Tensor:
    return (nll if rival is None else -torch.logaddexp(-nll, rival)).sum()


def _share(nll: Tensor, rival: Tensor) -> Tensor:
    """(N, 1): the softmax's part in each target's probability, which multiplies that token's gradients."""
    return (-nll - rival).sigmoid()[:, None]


class _SummedNll(torch.autograd.Function):
    """The gradients are worked out with the loss, so that no logit is computed twice.

    Not so in float16, where small probabilities would underflow without the loss scale, which comes later.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, rival: Tensor | None) -> Tensor:
        grads: list[Tensor] = []
        if x.dtype == torch.float16:
            nll = linear_nll(x, weight, target)
        else:
            nll, *grads = _nll_and_gradients(x, weight, target, rival, None)
        ctx.save_for_backward(x, weight, target, rival, nll, *grads)
        return _total(nll, rival)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None, Tensor | None]:
        x, weight, target, rival, nll, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which needs all the logits
            log_probs = log_softmax(x @ weight.T)
            nll = F.nll_loss(log_probs, target, reduction="none")
            errors = scale * (log_probs.exp() - F.one_hot(target, len(weight)))
            errors = (errors if rival is None else errors * _share(nll, rival)).to(x.dtype)
            grads = [errors @ weight, errors.T @ x]
        elif grads:
            grads = [grad * scale for grad in grads]
        else:
            _, *grads = _nll_and_gradients(x, weight, target, rival, scale)
        return grads[0], grads[1], None, None if rival is None else -scale * (nll + rival).sigmoid()


def _nll_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, rival: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if native.takes(x, weight):
        return native.nll_and_gradients(x, weight, target, rival)
    tiles = _Tiles(x, weight, keep=True)
    grad_x, grad_weight = (torch.zeros_like(each, dtype=tiles.dtype) for each in (x, weight))
    nll = grad_x.new_empty(len(x))
    for rows in (slice(first, first + tiles.rows) for first in range(0, len(x), tiles.rows)):
        nll[rows] = tiles.nll(x[rows], target[rows])
        factor = scale if rival is None else _share(nll[rows], rival[rows]) * (1 if scale is None else scale)
        errors = tiles.errors(target[rows], factor)
        for error, block, grad_block in zip(errors, tiles.blocks, grad_weight.split(tiles.words), strict=True):
            _add_product(grad_x[rows], error, block)
            _add_product(grad_block, error.T, x[rows])
    return nll, grad_x.to(x.dtype), grad_weight.to(weight.dtype)


def _add_product(total: Tensor, a: Tensor, b: Tensor) -> None:
    if total.dtype == b.dtype:
        total.addmm_(a, b)
    else:
        total += a.to(b.dtype) @ b


class _Tiles:
    """The buffer that logits pass through. With `keep` it has room for a whole row of tiles."""

    def __init__(self, x: Tensor, weight: Tensor, keep: bool) -> None:
        rows, words = _CUDA_TILE if x.is_cuda else _CPU_TILE
        if keep:
            rows = min(rows, max(128, _MAX_KEPT_LOGITS[("cpu", "cuda")[x.is_cuda]] // len(weight)))
        self.rows = max(1, min(rows, len(x)))
        self.words = min(words * max(1, rows // self.rows), len(weight))  # few rows leave room for more words
        self.blocks = weight.split(self.words)
        self.dtype = torch.promote_types(x.dtype, torch.float32)
        self._buffer = x.new_empty(len(self.blocks) if keep else 1, self.rows, self.words, dtype=self.dtype)

    def nll(self, x: Tensor, target: Tensor) -> Tensor:
        """Leaves exp(logit − the tile's largest) in the buffer."""
        column = (target % self.words)[:, None]
        peaks, sums, picked = [], [], []
        for index, block in enumerate(self.blocks):
            tile = self._tile(index, len(x))
            logits = torch.mm(x, block.T, out=tile) if x.dtype == self.dtype else tile.copy_(x @ block.T)
            picked.append(logits.gather(1, column.clamp(max=len(block) - 1)))
            peaks.append(logits.amax(1, keepdim=True))
            torch.add(peaks[-1] * -_LOG2_E, logits, alpha=_LOG2_E, out=logits)
            sums.append(logits.exp2_().sum(1, keepdim=True))
        peak = torch.cat(peaks, dim=1)  # (N, blocks)
        normaliser = (peak + torch.cat(sums, dim=1).log()).logsumexp(1, keepdim=True)
        self._to_probability = (peak - normaliser).exp()
        return (normaliser - torch.cat(picked, dim=1).gather(1, (target // self.words)[:, None])).squeeze(1)

    def errors(self, target: Tensor, scale: Tensor | None) -> list[Tensor]:
        """After `nll`: each tile's probability − one-hot target, which is the logits' gradient."""
        kept = self._buffer[:, : len(target)]
        kept *= self._to_probability.T[:, :, None]
        kept[target // self.words, torch.arange(len(target), device=target.device), target % self.words] -= 1
        if scale is not None:
            kept *= scale
        return [self._tile(index, len(target)) for index in range(len(self.blocks))]

    def _tile(self, index: int, rows: int) -> Tensor:
        return self._buffer[index % len(self._buffer), :rows, : len(self.blocks[index])]
