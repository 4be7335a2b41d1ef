"""A plain ALiBi model as the `BloomForCausalLM` of `transformers`.

BLOOM normalises its embeddings, and has feed-forward blocks of 4 times its width. So the model is widened with channels
that stay zero, and two of those give every embedding the same norm, which leaves that normalisation nothing to change.

Writing ReLU as a GELU leaves tiny weights in each block's second matrix, which one step of Adam would swamp. So the
residual stream is scaled up until those have their own size again. The norms cancel that.
"""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.interop.baselines import Repository
from alibi_plugin.interop.export import Format, transformers_tool
from alibi_plugin.interop.families import FAMILIES
from alibi_plugin.interop.formats.common import (
    gelu_factor,
    gelu_model_weights,
    renamed,
    run_in_transformers,
    write_folder,
)
from alibi_plugin.network import NetworkConfig, Transformer

_NAMES = {ours: theirs for theirs, ours in FAMILIES["bloom"].names.items()}
_NOTES = [
    "Its weights are rescaled to fit BLOOM. Run it in float32, which is the default.",
    "Fine-tune it without packing, since BLOOM lets the examples of a packed row see each other.",
]


def _write(checkpoint: Checkpoint, network: Transformer, folder: Path) -> None:
    config = network.config
    wide = _Widening(config)
    plain = gelu_model_weights(network)
    weights = wide.embeddings(network, plain.pop("embed_tokens.weight"))
    weights |= {name: wide.weight(name, x) for name, x in plain.items()}
    settings = {
        "model_type": "bloom",
        "architectures": ["BloomForCausalLM"],
        "tie_word_embeddings": False,
        "hidden_size": wide.width,
        "n_layer": config.decoder_layers,
        "n_head": config.heads,
        "layer_norm_epsilon": wide.epsilon * wide.scale**2,
        "seq_length": config.tokens_per_sample,  # as in the published BLOOM; it sets no limit
    }
    write_folder(folder, checkpoint, renamed(weights, _NAMES), settings, _NOTES)


class _Widening:
    def __init__(self, config: NetworkConfig) -> None:
        fits = config.layernorm_embedding and config.decoder_ffn_embed_dim <= 4 * config.width
        least = config.width if fits else max(config.width + 2, config.decoder_ffn_embed_dim / 4)
        self.heads = config.heads
        self.head_size = math.ceil(least / config.heads)
        self.width = config.heads * self.head_size
        self.dilution = config.width / self.width  # of the residual stream's variance, by the channels that stay zero
        self.epsilon = config.norm_epsilon * self.dilution
        self.scale = gelu_factor(config)  # of the residual stream

    def embeddings(self, network: Transformer, inputs: Tensor) -> dict[str, Tensor]:
        """A table and a norm that together give the first layer its (V, C) `inputs`."""
        if network.layernorm_embedding is not None and self.width == network.config.width:
            tokens = torch.arange(len(inputs))[None]
            table = network.unnormalised_embeddings(tokens, torch.zeros_like(tokens))[0]
            gain, bias = network.layernorm_embedding.state_dict().values()
        else:
            centred = (inputs - inputs.mean(1, keepdim=True)).double()
            squares = centred.square().sum(1, keepdim=True)
            spare = ((squares.max() - squares) / 2).sqrt()
            table = _padded(torch.cat([centred, spare, -spare], dim=1).float(), len(inputs), self.width)
            norm = math.sqrt(squares.max() / self.width + self.epsilon)
            gain = _padded(torch.full_like(inputs[0], norm), self.width)
            bias = torch.zeros(self.width)
        weights = {"embed_tokens.weight": table, "layernorm_embedding.weight": gain, "layernorm_embedding.bias": bias}
        return {name: x * self.scale for name, x in weights.items()}

    def weight(self, name: str, x: Tensor) -> Tensor:
        match name.split(".")[-2:]:
            case "output_projection", _:
                return _padded(x, len(x), self.width)
            case "qkv", _:
                x = torch.cat([x[:1] * self.dilution**-0.5, x[1:]])  # BLOOM divides by the root of the larger head size
                return _padded(x, 3, self.heads, self.head_size, self.width).transpose(0, 1).flatten(0, 2)
            case "fc1", _:
                return _padded(x, 4 * self.width, self.width)
            case "fc2", "weight":
                return self._into_stream(x / self.scale, 4 * self.width)
            case "out_proj", "weight":
                by_head = _padded(x.unflatten(1, (self.heads, -1)), len(x), self.heads, self.head_size)
                return self._into_stream(by_head.flatten(1), self.width)
            case "out_proj" | "fc2", "bias":
                return self._into_stream(x)
            case _:  # a norm
                return _padded(x * math.sqrt(self.dilution) if name.endswith("weight") else x, self.width)

    def _into_stream(self, x: Tensor, *inputs: int) -> Tensor:
        """What it adds to the residual stream gets a mean of zero, like the new channels. The norms ignore that."""
        return _padded((x - x.mean(0)) * self.scale, self.width, *inputs)


def _padded(x: Tensor, *shape: int) -> Tensor:
    """With zeros. A bias takes the start of its weight's shape."""
    return F.pad(x, [each for dim in reversed(range(x.dim())) for each in (0, shape[dim] - x.size(dim))])


BLOOM = Format(
    holds=("plain",),
    write=_write,
    tool=transformers_tool(lambda folder, text: run_in_transformers(Repository(folder).model(), folder, text)),
    approximates=("gelu",),  # by its tanh form
)
