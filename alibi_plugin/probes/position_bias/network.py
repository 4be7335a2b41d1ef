"""Wu et al.'s network: single-head attention layers and nothing else, then a small classifier."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from alibi_plugin.attention import Call
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig, SelfAttention, SharedInputs
from alibi_plugin.network.transformer import attach_layer_positions
from alibi_plugin.positions import POSITIONS, Position, PositionSettings, position_class
from alibi_plugin.positions.applying import position_embeddings
from alibi_plugin.probes.fitting import redraw_projections


class InterleavedSinusoid(Position):
    """The paper's `sin`: sines and cosines alternate, where fairseq's layout has them in two halves."""

    absolute = True

    def embed(self, positions: Tensor) -> Tensor:
        width = self.settings.width
        angles = positions[..., None] * 10_000 ** -(torch.arange(0, width, 2) / width)
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


_ORIGINAL_NAMES = {"no": "none", "rope": "rotary", "decay": "alibi"}


@dataclass(frozen=True)
class NetworkSettings:
    pe: str
    gamma: float  # `decay` and `alibi` have the slope −ln γ; the usual 1/256 of a lone head would do nothing
    layers: int
    residual: bool = True
    window: int | None = None
    prefix: int = 0  # keys that every query sees; all of them make the full mask

    def __post_init__(self) -> None:
        if self.pe not in ("sin", *_ORIGINAL_NAMES, *POSITIONS):
            raise UserError(f"unknown --pe {self.pe!r}; choose from {', '.join(['sin', *_ORIGINAL_NAMES, *POSITIONS])}")
        if not 0 < self.gamma < 1:
            raise UserError(f"--gamma must be between 0 and 1 for attention to decay, not {self.gamma}")

    def position(self, width: int, tokens: int) -> Position:
        method = InterleavedSinusoid if self.pe == "sin" else position_class(_ORIGINAL_NAMES.get(self.pe, self.pe))
        slopes = (-math.log(self.gamma),) if method.has_slopes else None
        return method(PositionSettings(heads=1, width=width, length=tokens, slopes=slopes))


class RetrievalNetwork(nn.Module):
    def __init__(self, settings: NetworkSettings, width: int, tokens: int, labels: int) -> None:
        super().__init__()
        self.settings = settings
        layers = [_bare_attention(width, labels) for _ in range(settings.layers)]
        self.layers = nn.ModuleList(layers)
        hidden = [module for _ in range(3) for module in (nn.Linear(width, width), nn.ReLU())]
        self.classifier = nn.Sequential(*hidden, nn.Linear(width, labels))
        self.position = settings.position(width, tokens)
        attach_layer_positions(self.position, layers)

    def forward(self, x: Tensor, all_weights: list[Tensor] | None = None) -> Tensor:
        """(B, T, C) → (B, labels). Each layer's (B, T, T) attention is appended to `all_weights`."""
        observer = None if all_weights is None else lambda call: all_weights.append(attention_weights(call)[:, 0])
        shared = SharedInputs.whole(self.position, x, self.settings.window, self.settings.prefix, observer)
        if (added := position_embeddings(self.position, shared.positions[:1])) is not None:
            x = x + added
        for layer in self.layers:
            # The answer needs only the top layer's last row.
            last = 1 if layer is self.layers[-1] and all_weights is None else x.size(1)
            attended = layer(x, shared, last=last)
            x = x[:, -last:] + attended if self.settings.residual else attended
        return self.classifier(x[:, -1])

    def visible(self, tokens: int) -> Tensor:
        """(T, T): which keys each query may see."""
        blank = torch.zeros(1, 1, tokens, 1)
        return (
            attention_weights(Call(blank, blank, blank, window=self.settings.window, prefix=self.settings.prefix))[0, 0]
            > 0
        )


def _bare_attention(width: int, labels: int) -> SelfAttention:
    """The language model's, with one head, no biases and no output projection."""
    config = NetworkConfig(labels, decoder_embed_dim=width, decoder_attention_heads=1, attention_backend="reference")
    with torch.random.fork_rng(devices=[]):
        attention = SelfAttention(config)
    redraw_projections(attention, bias=False)
    attention.add_module("out_proj", nn.Identity())
    return attention
