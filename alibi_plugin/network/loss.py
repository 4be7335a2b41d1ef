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


def summed_linear_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """The sum of `linear_nll`, with gradients."""
    device = x.device.type
    if torch.is_autocast_enabled(device):
        x, weight = (each.to(torch.get_autocast_dtype(device)) for each in (x, weight))
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return _SummedNll.apply(x, weight, target)
        return linear_nll(x, weight, target).sum()


class _SummedNll(torch.autograd.Function):
    """The gradients are worked out with the loss, so that no logit is computed twice.

    Not so in float16, where small probabilities would underflow without the loss scale, which comes later.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        grads: list[Tensor] = []
        if x.dtype == torch.float16:
            loss = linear_nll(x, weight, target).sum()
        else:
            loss, *grads = _loss_and_gradients(x, weight, target, None)
        ctx.save_for_backward(x, weight, target, *grads)
        return loss

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, target, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which needs all the logits
            errors = (scale * (log_softmax(x @ weight.T).exp() - F.one_hot(target, len(weight)))).to(x.dtype)
            return errors @ weight, errors.T @ x, None
        if not grads:
            return *_loss_and_gradients(x, weight, target, scale)[1:], None
        return grads[0] * scale, grads[1] * scale, None


def _loss_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if native.takes(x, weight):
        return native.loss_and_gradients(x, weight, target)
    tiles = _Tiles(x, weight, keep=True)
    grad_x, grad_weight = (torch.zeros_like(each, dtype=tiles.dtype) for each in (x, weight))
    loss = grad_x.new_zeros(())
    for rows, targets, grad_rows in zip(*(each.split(tiles.rows) for each in (x, target, grad_x)), strict=True):
        loss += tiles.nll(rows, targets).sum()
        errors = tiles.errors(targets, scale)
        for error, block, grad_block in zip(errors, tiles.blocks, grad_weight.split(tiles.words), strict=True):
            _add_product(grad_rows, error, block)
            _add_product(grad_block, error.T, rows)
    return loss, grad_x.to(x.dtype), grad_weight.to(weight.dtype)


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
