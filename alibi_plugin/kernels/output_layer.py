"""Cross-entropy of a linear layer, computed in tiles of N tokens × a block of words.

Allocating all the logits costs more than their memory: page faults halve the matrix product's speed.
A tile that fits the cache is reduced while it is still there. The C++ kernel does so in float32 on a CPU, and
torch everywhere else.
"""

import math

import torch
from torch import Tensor

from alibi_plugin.kernels.common import define_operator
from alibi_plugin.kernels.native import output_layer as native

_LOG2_E = math.log2(math.e)  # exp2 is about twice as fast as exp on a CPU
_CPU_TILE = (512, 1024)
_CUDA_TILE = (4096, 32768)
_MAX_KEPT_LOGITS = {"cpu": 2**25, "cuda": 2**27}


@torch.no_grad()
def linear_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    """(N,) −log softmax(x·weightᵀ)[target] for (N, C) features and (V, C) weights, in at least float32."""
    return torch.ops.alibi.nll(x, weight, target)


def nll_and_gradients(*inputs: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """`linear_nll`, and for x and the weights the gradients of scale × Σ −log(e^−nll + e^copy_log_prob)."""
    return torch.ops.alibi.nll_and_gradients(*inputs)


def _nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    if native.takes(x, weight):
        return native.nll(x, weight, target)
    tiles = _Tiles(x, weight, keep=False)
    return torch.cat([tiles.nll(*part) for part in zip(x.split(tiles.rows), target.split(tiles.rows), strict=True)])


def _nll_and_gradients(
    x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None, scale: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    if native.takes(x, weight):
        return native.nll_and_gradients(x, weight, target, copy_log_prob)
    tiles = _Tiles(x, weight, keep=True)
    grad_x, grad_weight = (each.new_zeros(each.shape, dtype=tiles.dtype) for each in (x, weight))
    nll = grad_x.new_empty(len(x))
    for rows in (slice(first, first + tiles.rows) for first in range(0, len(x), tiles.rows)):
        nll[rows] = tiles.nll(x[rows], target[rows])
        factor = (
            scale
            if copy_log_prob is None
            else softmax_share(nll[rows], copy_log_prob[rows]) * (1 if scale is None else scale)
        )
        errors = tiles.errors(target[rows], factor)
        for error, block, grad_block in zip(errors, tiles.blocks, grad_weight.split(tiles.words), strict=True):
            _add_product(grad_x[rows], error, block)
            _add_product(grad_block, error.T, x[rows])
    return nll, grad_x.to(x.dtype), grad_weight.to(weight.dtype)


def softmax_share(nll: Tensor, copy_log_prob: Tensor) -> Tensor:
    """(N, 1): the softmax's part in each target's probability, which multiplies that token's gradients."""
    return (-nll - copy_log_prob).sigmoid()[:, None]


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
        weight = self._buffer.new_ones(len(target), 1) * (1 if scale is None else scale)
        kept *= (self._to_probability * weight).T[:, :, None]
        rows = torch.arange(len(target), device=target.device)
        kept[target // self.words, rows, target % self.words] -= weight[:, 0]
        return [self._tile(index, len(target)) for index in range(len(self.blocks))]

    def _tile(self, index: int, rows: int) -> Tensor:
        return self._buffer[index % len(self._buffer), :rows, : len(self.blocks[index])]


def _shapes(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    nll = x.new_empty(x.size(0), dtype=torch.promote_types(x.dtype, torch.float32))
    return nll, x.new_empty(x.shape), weight.new_empty(weight.shape)


# As operators, so that torch.compile leaves their loops alone.
_INPUTS = "Tensor x, Tensor weight, Tensor target"
_SCHEMA = f"({_INPUTS}, Tensor? copy_log_prob, Tensor? scale) -> (Tensor, Tensor, Tensor)"
define_operator("nll", f"({_INPUTS}) -> Tensor", _nll, lambda *inputs: _shapes(*inputs)[0])
define_operator("nll_and_gradients", _SCHEMA, _nll_and_gradients, _shapes)
