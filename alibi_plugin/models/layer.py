"""One transformer layer: stock fairseq's weights, run batch-first through our attention."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from fairseq.modules import FairseqDropout
from fairseq.modules.transformer_layer import TransformerDecoderLayerBase
from torch import Tensor

from alibi_plugin.attention import DistanceBias, KeyValueCache, attend
from alibi_plugin.attention.dropout import drop
from alibi_plugin.positions import Position

# Outside training, the feed-forward block takes this many hidden values at a time.
_FEED_FORWARD_ELEMENTS = {"cpu": 2**21, "cuda": 2**27}


@dataclass(frozen=True)
class Context:
    """What all layers share in one forward pass."""

    position: Position
    slopes: tuple[float, ...] | None
    start: int  # the first token's position
    padding: Tensor | None  # (B, all tokens so far)
    window: int | None
    backend: str
    autocast: torch.dtype | None


def dropout_rate(module: FairseqDropout) -> float:
    return module.p if module.training or module.apply_during_inference else 0.0


def dropped(module: FairseqDropout, x: Tensor) -> Tensor:
    rate = dropout_rate(module)
    return drop(x, rate) if rate else x


class AlibiLayer(TransformerDecoderLayerBase):
    def forward(
        self, x: Tensor, table: Tensor | None, context: Context, cache: KeyValueCache | None, last: int
    ) -> Tensor:
        """(B, T, C) → (B, last, C). The bias `table` is an argument so that checkpointing sees its gradient."""
        if context.autocast and not torch.is_autocast_enabled(x.device.type):
            # fairseq recomputes a checkpointed layer outside autocast, where dropout could draw other masks.
            with torch.autocast(x.device.type, context.autocast):
                return AlibiLayer.forward(self, x, table, context, cache, last)
        bias = None if table is None else DistanceBias(table, context.slopes)
        inputs = self.self_attn_layer_norm(x) if self.normalize_before else x
        x = _tail(x, last) + dropped(self.dropout_module, self._attend(inputs, bias, context, cache, last))
        if not self.normalize_before:
            x = self.self_attn_layer_norm(x)
        rows = max(1, _FEED_FORWARD_ELEMENTS.get(x.device.type, 2**21) // self.fc1.out_features)
        flat = x.flatten(0, 1)  # a 3-D product is a view, and changing that in place costs a copy in training
        if self.training or len(flat) <= rows:
            return self._feed_forward(flat).view_as(x)
        return torch.cat([self._feed_forward(part) for part in flat.split(rows)]).view_as(x)

    def _attend(
        self, x: Tensor, bias: DistanceBias | None, context: Context, cache: KeyValueCache | None, last: int
    ) -> Tensor:
        weights, rotate = self.self_attn, context.position.rotate
        q = rotate(self._heads(weights.q_proj(_tail(x, last))), context.start + x.size(1) - last)
        k = rotate(self._heads(weights.k_proj(x)), context.start)
        v = self._heads(weights.v_proj(x))
        if cache is not None:
            k, v = cache.extend(k, v, context.window)
        out = attend(
            q,
            k,
            v,
            bias,
            window=context.window,
            padding=None if context.padding is None else _tail(context.padding, k.size(2)),
            dropout=dropout_rate(weights.dropout_module),
            backend=context.backend,
            key_norm=None if cache is None else cache.key_norm,
        )
        return weights.out_proj(out.transpose(1, 2).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (self.self_attn.num_heads, -1)).transpose(1, 2)  # (B, H, T, D)

    def _feed_forward(self, x: Tensor) -> Tensor:
        hidden = self.fc1(self.final_layer_norm(x) if self.normalize_before else x)
        hidden = hidden.relu_() if self.activation_fn is F.relu else self.activation_fn(hidden)
        x = x + dropped(self.dropout_module, self.fc2(dropped(self.activation_dropout_module, hidden)))
        return x if self.normalize_before else self.final_layer_norm(x)


def _tail(x: Tensor, count: int) -> Tensor:
    # Slicing would cost a copy in the backward pass even when it keeps everything.
    return x if count == x.size(1) else x[:, -count:]
