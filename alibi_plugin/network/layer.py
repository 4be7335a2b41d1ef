"""The one transformer layer, which the language model, the probes and `inspect` all run.

Weights are registered and drawn in fairseq's order. Optimizer states go by that order, and seeds by the draws.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from alibi_plugin.attention import Bias, Call
from alibi_plugin.attention.cache import KeyValueCache
from alibi_plugin.attention.functional import run_attention
from alibi_plugin.attention.reach import lasting_reach
from alibi_plugin.kernels.common import has_values
from alibi_plugin.kernels.products import ROUND_TOKENS, project
from alibi_plugin.network.config import ACTIVATIONS, NORM_EPSILON, NetworkConfig
from alibi_plugin.network.dropout import Dropout
from alibi_plugin.network.sink import AttentionSink
from alibi_plugin.positions import LayerPosition, Position, TokenPositions
from alibi_plugin.positions.alibi import Alibi, LayerSlopes
from alibi_plugin.positions.applying import apply_layer_position, apply_rotation, shared_bias
from alibi_plugin.positions.scalable import ScalableSoftmax

# Outside training, the feed-forward block takes this many hidden values at a time.
_FEED_FORWARD_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}

Observer = Callable[[Call], None]


@dataclass(frozen=True)
class SharedInputs:
    """What all layers share in one forward pass."""

    method: Position
    bias: Bias | None  # the method's, for layers without a part of their own
    positions: Tensor  # (B, T): how many real tokens precede each, in its own document if those are masked
    start: int = 0  # how many tokens came before these, padding included
    padding: Tensor | None = None  # (B, start + T)
    window: int | None = None  # narrows each layer's own
    prefix: int = 0
    observer: Observer | None = None  # is shown each layer's call of attention
    documents: Tensor | None = None  # (B, S)
    row_positions: Tensor | None = None  # (B, T): `positions` if documents were not masked

    @classmethod
    def whole(
        cls, method: Position, x: Tensor, window: int | None = None, prefix: int = 0, observer: Observer | None = None
    ) -> "SharedInputs":
        """For (B, T, C) inputs with no padding and no earlier tokens."""
        positions = torch.arange(x.size(1), device=x.device).expand(len(x), -1)
        bias = shared_bias(method, x.size(1), x)
        return cls(method=method, bias=bias, positions=positions, window=window, prefix=prefix, observer=observer)


def narrowest(*windows: int | None) -> int | None:
    given = [window for window in windows if window]
    return min(given) if given else None


def visible_keys(start: int, time: int, window: int | None) -> int:
    """S for T tokens that follow `start` others."""
    return time + (start if window is None else min(start, window - 1))


class SelfAttention(nn.Module):
    def __init__(self, config: NetworkConfig, index: int = 0) -> None:
        super().__init__()
        width, self.head_size, self.backend = config.width, config.head_width, config.attention_backend
        self.clip, self.window = config.clip_qkv, config.windows[index % len(config.windows)]
        self.k_proj = nn.Linear(width, config.key_heads * self.head_size)
        self.v_proj = nn.Linear(width, config.key_heads * self.head_size)
        self.q_proj = nn.Linear(width, config.heads * self.head_size)
        self.out_proj = nn.Linear(config.heads * self.head_size, width)
        for projection in (self.k_proj, self.v_proj, self.q_proj):
            nn.init.xavier_uniform_(projection.weight, gain=2**-0.5)
        nn.init.xavier_uniform_(self.out_proj.weight)
        nn.init.zeros_(self.out_proj.bias)
        self.dropout = Dropout(config.attention_dropout)
        self.key_shift = nn.Linear(width, config.key_heads, bias=False) if config.key_shift else None
        self.q_gain = nn.Parameter(torch.ones(config.heads, self.head_size)) if config.qk_norm else None
        self.k_gain = nn.Parameter(torch.ones(config.key_heads, self.head_size)) if config.qk_norm else None
        self.scalable_softmax = ScalableSoftmax(config.heads) if config.scalable_softmax else None
        self.sink = AttentionSink(config) if config.attention_sink else None
        self.position: LayerPosition | Position | None = None  # see Position.for_layer

    def forward(
        self, x: Tensor, shared: SharedInputs, kv_cache: KeyValueCache | None = None, last: int | None = None
    ) -> Tensor:
        """(B, T, C) → (B, last, C)."""
        last = last or x.size(1)
        if kv_cache is not None and shared.start == 0:  # and no sooner, since offloaded weights arrive only now
            kv_cache.reach = self.lasting_reach(shared.method)
        window = narrowest(self.window, shared.window, None if kv_cache is None else kv_cache.reach)
        q = self._heads(project(self.q_proj, x if isinstance(self.position, LayerPosition) else _tail(x, last)))
        k, v = self._heads(project(self.k_proj, x)), self._heads(project(self.v_proj, x))
        if self.key_shift is not None:
            k = _shifted(k, self.key_shift(x).sigmoid().mT[..., None], shared, kv_cache)
        if self.q_gain is not None and self.k_gain is not None:
            q, k = _normalised(q, self.q_gain), _normalised(k, self.k_gain)
        keys = visible_keys(shared.start, x.size(1), window)
        place = TokenPositions(shared.positions, keys, kv_cache, window)
        sink = None if self.sink is None else self.sink(_tail(q, last, dim=2), place)
        q, k, bias = self._with_position(x, q, k, shared, place, last)
        if self.scalable_softmax is not None:
            q, bias = self.scalable_softmax(q, bias, _tail(place.visible, last))
        if kv_cache is not None:
            k, v = kv_cache.extend(k, v, window)
        call = Call(
            q,
            k,
            v,
            bias=bias,
            window=window,
            padding=None if shared.padding is None else _tail(shared.padding, keys),
            dropout=self.dropout.active_rate,
            key_norm=None if kv_cache is None else kv_cache.key_norm,
            prefix=shared.prefix,
            documents=None if shared.documents is None else _tail(shared.documents, keys),
            sink=sink,
        )
        if shared.observer is not None:
            shared.observer(call)
        return project(self.out_proj, run_attention(call, self.backend).transpose(1, 2).flatten(2))

    def lasting_reach(self, method: Position) -> int | None:
        """The distance from which no key matters to any query, if ALiBi and this layer's QK-norm prove one."""
        own: Any = method if self.position is None else self.position
        if self.q_gain is None or self.k_gain is None or self.scalable_softmax or type(own) not in (Alibi, LayerSlopes):
            return None
        if self.sink is not None and self.sink.is_late:  # which would take the reach for a window
            return None
        slopes = own.current_slopes(self.q_gain.dtype)
        return lasting_reach(self.q_gain, self.k_gain, slopes) if has_values(self.q_gain) else None

    def _heads(self, x: Tensor) -> Tensor:
        x = x if self.clip is None else x.clamp(-self.clip, self.clip)
        return x.unflatten(-1, (-1, self.head_size)).transpose(1, 2)  # (B, heads, T, D)

    def _with_position(
        self, x: Tensor, q: Tensor, k: Tensor, shared: SharedInputs, place: TokenPositions, last: int
    ) -> tuple[Tensor, Tensor, Bias | None]:
        bias: Bias | None
        if not isinstance(self.position, LayerPosition):
            method = shared.method if self.position is None else self.position
            bias = shared.bias if self.position is None else shared_bias(method, place.keys, x)
            real = None if shared.padding is None else shared.row_positions
            q = apply_rotation(method, q, shared.start + x.size(1) - last, real)
            return q, apply_rotation(method, k, shared.start, real), bias
        q, k, bias = apply_layer_position(self.position, x, q, k, place)
        if bias is not None and bias.multiplier is not None:
            bias = replace(bias, multiplier=_tail(bias.multiplier, last, dim=2))
        return _tail(q, last, dim=2), k, bias


class Layer(nn.Module):
    def __init__(self, config: NetworkConfig, index: int = 0) -> None:
        super().__init__()
        self.config, self.activation = config, ACTIVATIONS[config.activation_fn]
        self.self_attn = SelfAttention(config, index)
        self.self_attn_layer_norm = config.new_norm()
        self.fc1 = nn.Linear(config.width, config.decoder_ffn_embed_dim)
        self.fc2 = nn.Linear(config.decoder_ffn_embed_dim, config.width)
        self.final_layer_norm = config.new_norm()
        self.fc_gated = nn.Linear(config.width, config.decoder_ffn_embed_dim) if config.gated_ffn else None
        self.dropout, self.activation_dropout = Dropout(config.dropout), Dropout(config.activation_dropout)

    def forward(
        self, x: Tensor, shared: SharedInputs, kv_cache: KeyValueCache | None = None, last: int | None = None
    ) -> Tensor:
        """(B, T, C) → (B, last, C)."""
        offload = self.config.offload_activations
        if not ((offload or self.config.checkpoint_activations) and torch.is_grad_enabled() and kv_cache is None):
            return self._blocks(x, shared, kv_cache, last)
        with torch.autograd.graph.save_on_cpu(pin_memory=x.is_cuda) if offload else nullcontext():
            return checkpoint(self._blocks, x, shared, None, last, use_reentrant=False)

    def _blocks(self, x: Tensor, shared: SharedInputs, kv_cache: KeyValueCache | None, last: int | None) -> Tensor:
        post_norm = self.config.post_norm
        attended = self.self_attn(x if post_norm else self.self_attn_layer_norm(x), shared, kv_cache, last)
        x = _tail(x, attended.size(1)) + self.dropout(attended)
        x = self.self_attn_layer_norm(x) if post_norm else x
        rows = max(1, _FEED_FORWARD_ELEMENTS.get(x.device.type, 2**21) // self.config.decoder_ffn_embed_dim)
        rows = math.ceil(rows / ROUND_TOKENS) * ROUND_TOKENS
        flat = x.flatten(0, 1)  # a 3-D product is a view, and changing that in place costs a copy in training
        if self.training or len(flat) <= rows:
            return self._feed_forward(flat).view_as(x)
        return torch.cat([self._feed_forward(part) for part in flat.split(rows)]).view_as(x)

    def _feed_forward(self, x: Tensor) -> Tensor:
        inputs = x if self.config.post_norm else self.final_layer_norm(x)
        hidden = self.activation(project(self.fc1, inputs))
        if self.fc_gated is not None:
            hidden = hidden * project(self.fc_gated, inputs)
        x = x + self.dropout(project(self.fc2, self.activation_dropout(hidden)))
        return self.final_layer_norm(x) if self.config.post_norm else x


def _shifted(k: Tensor, share: Tensor, shared: SharedInputs, kv_cache: KeyValueCache | None) -> Tensor:
    """Mixes a `share` of the previous token's key into each, so that one layer can find what followed a token."""
    time, padding = k.size(2), shared.padding
    own = k if padding is None else k.masked_fill(padding[:, None, -time:, None], 0)
    recent = own if kv_cache is None else kv_cache.slots["unshifted keys"].extend(own, window=2)
    previous = F.pad(recent[:, :, :-1], (0, 0, time + 1 - recent.size(2), 0))
    if shared.documents is not None:
        previous = previous.masked_fill(shared.positions[:, None, :, None] == 0, 0)
    return torch.lerp(k, previous, share)


def _normalised(x: Tensor, gain: Tensor) -> Tensor:
    return F.rms_norm(x, x.shape[-1:], eps=NORM_EPSILON) * gain[:, None].to(x.dtype)


def _tail(x: Tensor, count: int, dim: int = 1) -> Tensor:
    # Slicing would cost a copy in the backward pass even when it keeps everything.
    return x if count == x.size(dim) else x.narrow(dim, x.size(dim) - count, count)
