"""Copying from the context: where the features were like these before, the token that followed there is likely again.

`Pointer` is trained with the model, after Merity et al., "Pointer Sentinel Mixture Models" (arXiv 1609.07843).
`NeuralCache` needs no training, after Grave et al., "Improving Neural Language Models with a Continuous Cache"
(arXiv 1612.04426).
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention.bias import distances

_WIDTH = 64
_INITIAL_SHARPNESS = 15.0
_SCORES_AT_ONCE = {"cpu": 2**18, "cuda": 2**25}
_FEWEST_QUERIES = 16


class Past(NamedTuple):
    """The S positions that the queries, which are the last of them, may point back to."""

    tokens: Tensor  # (B, S)
    documents: Tensor | None  # (B, S)
    window: int | None
    pad_id: int


@dataclass(frozen=True)
class CopyAttention:
    """For each of T queries, a softmax over the earlier positions. Each votes for the token that came after it."""

    keys: Tensor  # (B, S, width) unit vectors. The last T are the queries too.
    time: int
    past: Past
    sharpness: Tensor | float
    train_length: Tensor | int
    sentinel: Tensor | None = None  # (B, T): a further score, whose share is left to the ordinary prediction
    share: float = 1.0  # without a sentinel, all the positions together get this much

    def of_targets(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """Two (B, T) logarithms: of the share that is left, and of the probability with which the target is copied."""

        def matching(weights: Tensor, followers: Tensor, rows: slice) -> Tensor:
            return (weights * (followers[:, None] == target[:, rows, None])).sum(2, keepdim=True)

        left, copied = self._in_blocks(matching)
        return left[..., 0], copied[..., 0]

    def of_words(self, vocabulary: int) -> tuple[Tensor, Tensor]:
        """The same for every word: (B, T, 1) and (B, T, V)."""

        def by_word(weights: Tensor, followers: Tensor, rows: slice) -> Tensor:
            totals = weights.new_zeros(*weights.shape[:2], vocabulary)
            return totals.scatter_add(2, followers.clamp(min=0)[:, None].expand_as(weights), weights)

        return self._in_blocks(by_word)

    def _in_blocks(self, gather: Callable[[Tensor, Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        """A few queries at a time. Training keeps no block's scores if there are several, and computes them again."""
        batch, keys, _ = self.keys.shape
        budget = _SCORES_AT_ONCE[("cpu", "cuda")[self.keys.is_cuda]] // batch
        size = max(_FEWEST_QUERIES, min(math.isqrt(budget), budget // min(keys, self.past.window or keys)))
        blocks = [slice(first, min(self.time, first + size)) for first in range(0, self.time, size)]
        if len(blocks) > 1 and torch.is_grad_enabled():
            parts = [checkpoint(self._block, rows, gather, use_reentrant=False) for rows in blocks]
        else:
            parts = [self._block(rows, gather) for rows in blocks]
        left, copied = (torch.cat(each, dim=1) for each in zip(*parts, strict=True))
        return left, copied

    def _block(self, rows: slice, gather: Callable[[Tensor, Tensor, slice], Tensor]) -> tuple[Tensor, Tensor]:
        earlier = self.keys.size(1) - self.time
        queries = slice(earlier + rows.start, earlier + rows.stop)
        keys = slice(max(0, queries.start + 1 - (self.past.window or queries.stop)), queries.stop)
        followers = F.pad(self.past.tokens[:, keys][:, 1:], (0, 1), value=self.past.pad_id)
        scores = self._scores(queries, keys, followers)
        sentinel = None if self.sentinel is None else self.sentinel[:, rows, None]
        peak = scores.detach().amax(2, keepdim=True)
        peak = peak.nan_to_num(math.nan, neginf=0) if sentinel is None else peak.maximum(sentinel.detach())
        weights = (scores - peak).exp()
        total, copied = weights.sum(2, keepdim=True), _log(gather(weights, followers, rows))
        if sentinel is None:  # with nothing to copy from, all is left
            left = (total > 0).to(total.dtype) * math.log1p(-self.share)
            return left, copied - total.clamp(min=1).log() + (math.log(self.share) if self.share else -math.inf)
        normaliser = (total + (sentinel - peak).exp()).log()
        return sentinel - peak - normaliser, copied - normaliser

    def _scores(self, queries: slice, keys: slice, followers: Tensor) -> Tensor:
        """(B, queries, keys), with −∞ where a query may not point."""
        tokens, documents, window, pad_id = self.past
        distance = distances(queries, keys, tokens.device)
        # The crowd of candidates grows with the input. Without this, it would drown the sentinel and the near ones.
        lowered = (distance.to(self.keys.dtype) / self.train_length).clamp_(min=1).log_()
        lowered.masked_fill_((distance < 1) | (distance >= (window or math.inf)), math.inf)
        hidden = ((tokens[:, keys] == pad_id) | (followers == pad_id))[:, None]
        if documents is not None:
            hidden = hidden | (documents[:, queries, None] != documents[:, None, keys])
        with torch.autocast(tokens.device.type, enabled=False):
            likeness = (self.keys[:, queries] * self.sharpness) @ self.keys[:, keys].mT
        return (likeness - (lowered + self.sharpness)).masked_fill_(hidden, -math.inf)


Remember = Callable[[Tensor], Tensor]  # (B, T, width) → (B, S, width), with the earlier tokens' values


class Pointer(nn.Module):
    train_length: Tensor

    def __init__(self, width: int, train_length: int) -> None:
        super().__init__()
        self.projection = nn.Linear(width, _WIDTH, bias=False)
        self.sentinel = nn.Linear(width, 1)
        self.log_sharpness = nn.Parameter(torch.zeros(()))  # of a factor on the initial one
        # Saved with the weights, since a command's --tokens-per-sample may be the length to score at.
        self.register_buffer("train_length", torch.tensor(train_length))

    def forward(self, features: Tensor, time: int, past: Past, remember: Remember) -> CopyAttention:
        keys = remember(_unit(self.projection(features)))
        sentinel = self.sentinel(features[:, -time:])[..., 0].to(keys.dtype)
        sharpness = _INITIAL_SHARPNESS * self.log_sharpness.to(keys.dtype).exp()
        return CopyAttention(keys, time, past, sharpness, self.train_length, sentinel)


@dataclass(frozen=True)
class NeuralCache:
    sharpness: float
    share: float
    train_length: int

    def __call__(self, features: Tensor, time: int, past: Past, remember: Remember) -> CopyAttention:
        return CopyAttention(remember(_unit(features)), time, past, self.sharpness, self.train_length, share=self.share)


def _unit(x: Tensor) -> Tensor:
    return F.normalize(x.to(torch.promote_types(x.dtype, torch.float32)), dim=-1)


def _log(x: Tensor) -> Tensor:
    """With a gradient of 0, not NaN, at 0."""
    return x.clamp(min=torch.finfo(x.dtype).tiny).log().masked_fill(x == 0, -math.inf)
