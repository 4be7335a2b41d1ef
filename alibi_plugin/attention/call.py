"""One call of attention, as every back end receives it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.attention.bias import Bias, DecayBias, distances


class Sink(NamedTuple):
    """One more key for every query, outside the bias, the masks and the window."""

    scores: Tensor  # (B, H, T) in at least float32, scaled already, and −∞ for a query that does not see it
    value: Tensor  # (1, G, 1, D)


class Call(NamedTuple):
    q: Tensor  # (B, H, T, D)
    k: Tensor  # (B, G, S, D). Each key head serves H / G consecutive heads.
    v: Tensor  # (B, G, S, D)
    bias: Bias | None = None
    window: int | None = None
    padding: Tensor | None = None  # (B, S). The keys and values there must be finite.
    dropout: float = 0.0
    key_norm: Callable[[], Tensor] | None = None  # a cache's, so that a step of generation needn't read every key
    prefix: int = 0  # first keys that every query sees, even one that comes before them
    scale: float | None = None  # of q·k; by default 1/√D
    documents: Tensor | None = None  # (B, S) integers that never fall. A query sees only keys with its own.
    sink: Sink | None = None
    causal: bool = True  # or else T = S, and a query sees as far ahead as back, with the bias of the same distance

    @property
    def span(self) -> int:
        """The most keys that one query may see on one side, its own included."""
        return min(self.window or self.k.size(2), self.k.size(2))

    @property
    def is_plain(self) -> bool:
        """Whether it is causal attention over a whole sequence, and nothing more."""
        unmasked = self.padding is None and self.documents is None and self.sink is None and not self.prefix
        return self.bias is None and unmasked and self.causal and self.q.size(2) == self.k.size(2) == self.span

    @property
    def kind(self) -> str:
        """Of the bias: none, slope, decay or table."""
        if self.bias is None or isinstance(self.bias, DecayBias):
            return "none" if self.bias is None else "decay"
        return "table" if self.bias.slopes is None or self.bias.table.size(1) < 2 else "slope"

    @property
    def multiplier(self) -> Tensor | None:
        return None if self.bias is None else self.bias.multiplier

    @property
    def learns_bias(self) -> bool:
        return torch.is_grad_enabled() and self.bias is not None and self.bias.requires_grad

    @property
    def trains(self) -> bool:
        inputs = any(x.requires_grad for x in (self.q, self.k, self.v, *(self.sink or ())))
        return self.learns_bias or (inputs and torch.is_grad_enabled())

    def for_each_head(self, x: Tensor) -> Tensor:
        """(B, G, …) → (B, H, …)."""
        return x if x.size(1) == self.q.size(1) else x.repeat_interleave(self.q.size(1) // x.size(1), dim=1)

    def block(self, queries: slice, keys: slice) -> tuple[Tensor, Tensor]:
        """The queries at these places among the keys, and what to add to their scores for `keys`: the bias, or −∞.

        The multiplier is in both. The second is in at least float32, and broadcasts to (B, H, queries, keys).
        """
        past = self.k.size(2) - self.q.size(2)
        rows = slice(queries.start - past, queries.stop - past)
        q, dtype = self.q[:, :, rows], torch.promote_types(self.q.dtype, torch.float32)
        distance = distances(queries, keys, q.device)
        distance = distance if self.causal else distance.abs()
        added = distance.new_zeros((), dtype=dtype) if self.bias is None else self.bias.between(queries, keys).to(dtype)
        if self.multiplier is not None:
            factor = self.multiplier[:, :, rows, None]
            q, added = (q * factor).to(q.dtype), added * factor.to(dtype)
        hidden = (distance < 0) | (distance >= self.span)
        hidden[:, : max(0, self.prefix - keys.start)] = False
        if self.documents is not None:
            hidden = hidden | (self.documents[:, None, queries, None] != self.documents[:, None, None, keys])
        if self.padding is not None:  # a padded query still sees itself, or its softmax would be 0/0
            hidden = hidden | (self.padding[:, None, None, keys] & (distance != 0))
        return q, torch.where(hidden, -math.inf, added)
