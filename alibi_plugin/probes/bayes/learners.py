"""What is trained in a wind tunnel: a transformer with any position method, and two controls.

Each maps (B, T) tokens to (B, T, A) logits, causally, and has a `max_tokens` if its length is limited.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.network import Layer, NetworkConfig, SharedInputs
from alibi_plugin.network.transformer import attach_layer_positions
from alibi_plugin.positions.applying import position_embeddings
from alibi_plugin.probes.bayes.tunnels import Tunnel
from alibi_plugin.probes.fitting import redraw_projections

# Inputs of size 1 outweigh what a transformer's blocks add, and short runs then stall far from the posterior.
# The LSTM keeps size 1: it does not normalise its input, and learns no HMM from a small one.
_TRANSFORMER_INPUT_SIZE = 0.1


@dataclass(frozen=True)
class Size:
    layers: int
    width: int
    heads: int

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise UserError(f"--width {self.width} must be a multiple of --heads {self.heads}")


class _TaggedEmbedding(nn.Module):
    """A header's entry means something only by its place, so every learner is told that place.

    Without this, a comparison of position methods would measure how well each can address the header.
    """

    def __init__(self, tunnel: Tunnel, width: int, std: float = 1.0) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(tunnel.vocabulary, width) * std)
        self.slots = nn.Parameter(torch.randn(tunnel.header, width) * std)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.tokens) + F.pad(self.slots, (0, 0, 0, tokens.size(1) - len(self.slots)))


class Transformer(nn.Module):
    """The language model's own layers."""

    def __init__(self, tunnel: Tunnel, size: Size, tokens: int, position: str) -> None:
        super().__init__()
        config = NetworkConfig(
            vocabulary=tunnel.vocabulary,
            tokens_per_sample=tokens,
            decoder_embed_dim=size.width,
            decoder_ffn_embed_dim=4 * size.width,
            decoder_attention_heads=size.heads,
            activation_fn="gelu",
            dropout=0.0,
            position=position,
        )
        self.embedding = _TaggedEmbedding(tunnel, size.width, _TRANSFORMER_INPUT_SIZE)
        layers = [_new_layer(config) for _ in range(size.layers)]
        self.layers = nn.ModuleList(layers)
        self.head = nn.Sequential(nn.LayerNorm(size.width), nn.Linear(size.width, tunnel.answers))
        self.position = config.new_position()
        attach_layer_positions(self.position, (layer.self_attn for layer in layers))
        self.max_tokens = self.position.max_length

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        shared = SharedInputs.whole(self.position, x)
        if (added := position_embeddings(self.position, shared.positions[:1])) is not None:
            x = x + added * _TRANSFORMER_INPUT_SIZE  # or sinusoids would drown the tokens
        for layer in self.layers:
            x = layer(x, shared)
        return self.head(x)


def _new_layer(config: NetworkConfig) -> Layer:
    """With torch's initial weights, as the controls have, in place of fairseq's."""
    with torch.random.fork_rng(devices=[]):
        layer = Layer(config)
    redraw_projections(layer.self_attn, bias=True)
    for linear in (layer.self_attn.out_proj, layer.fc1, layer.fc2):
        linear.reset_parameters()
    return layer


class Lstm(nn.Module):
    max_tokens = None

    def __init__(self, tunnel: Tunnel, size: Size, tokens: int) -> None:
        super().__init__()
        # As wide as gives it about the transformer's 12 × layers × width² weights.
        hidden = round(size.width * ((0.25 + 3 * size.layers) ** 0.5 - 0.5))
        self.embedding = _TaggedEmbedding(tunnel, size.width)
        self.lstm = nn.LSTM(size.width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, tunnel.answers)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class PrefixMlp(nn.Module):
    """Its input is the one-hot prefix, padded with zeros, and the latest token and its place once more.

    A linear layer on that is a running sum of one vector for each place and token.
    """

    def __init__(self, tunnel: Tunnel, size: Size, tokens: int) -> None:
        super().__init__()
        hidden, self.max_tokens, self._vocabulary = 2 * size.width, tokens, tunnel.vocabulary
        self.prefix = nn.Embedding(tokens * tunnel.vocabulary, hidden)
        nn.init.normal_(self.prefix.weight, std=0.02)
        self.latest, self.place = nn.Embedding(tunnel.vocabulary, hidden), nn.Parameter(torch.zeros(tokens, hidden))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, hidden))
            for _ in range(size.layers + 1)
        )
        self.head = nn.Linear(hidden, tunnel.answers)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.size(1))
        x = self.prefix(tokens + places * self._vocabulary).cumsum(1) + self.latest(tokens) + self.place[places]
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


Learner = Transformer | Lstm | PrefixMlp
TRAINED_CONTROLS: dict[str, type[Lstm | PrefixMlp]] = {"lstm": Lstm, "mlp": PrefixMlp}
