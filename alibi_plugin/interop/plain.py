"""A plain ALiBi model in the form that BLOOM and llama.cpp share: two tables, fused projections, and GELU."""

import logging
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.attention.bias import geometric_slopes
from alibi_plugin.network import Layer, NetworkConfig, Transformer
from alibi_plugin.options import flag

logger = logging.getLogger(__name__)

# GELU(c·x) / c tends to ReLU(x). This c leaves about 1e-5 in a logit.
_RELU_FACTOR = 2.0**12
GELUS = ("gelu", "gelu_fast", "gelu_accurate")


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor


class Block(NamedTuple):
    attention_norm: Affine
    qkv: Affine  # (3, H, D, C) and (3, H, D)
    out: Affine
    ffn_norm: Affine
    up: Affine
    down: Affine


def plain_obstacle(config: NetworkConfig, format: str) -> str | None:
    """The first setting that the format can't hold, as it is typed."""
    if config.slopes == geometric_slopes(config.heads):
        config = replace(config, alibi_slopes=None)
    unknown_activation = ["activation_fn"] if config.activation_fn not in ("relu", *GELUS) else []
    for name in config.beyond_format(format) + unknown_activation:
        value = getattr(config, name)
        return flag(name) if value is True else f"{flag(name)} {value}"
    return None


@dataclass(frozen=True)
class Plain:
    inputs: Tensor  # (V, C): what the first layer gets for each token
    blocks: list[Block]
    final_norm: Affine
    outputs: Tensor  # (V, C)

    @classmethod
    @torch.no_grad()
    def of(cls, network: Transformer) -> "Plain":
        if network.config.activation_fn == "gelu":
            logger.warning("this format has only GELU's tanh form, which is up to 5e-4 from the exact one")
        tokens = torch.arange(network.config.vocabulary)[None]
        outputs, projection = network.output_projection.weight.detach(), network.project_out_dim
        blocks = [_block(layer) for layer in network.layers if isinstance(layer, Layer)]
        inputs = network.embed(tokens, torch.zeros_like(tokens))[0]
        return cls(inputs, blocks, affine(network.layer_norm), outputs @ projection.weight if projection else outputs)


def affine(module: object) -> Affine:
    return Affine(*(getattr(module, name).detach() for name in Affine._fields))


def _block(layer: Layer) -> Block:
    attention, heads = layer.self_attn, layer.config.heads

    def by_head(x: Tensor) -> Tensor:
        x = x.unflatten(0, (-1, attention.head_size))
        return x.repeat_interleave(heads // len(x), dim=0)

    parts = zip(*map(affine, (attention.q_proj, attention.k_proj, attention.v_proj)), strict=True)
    qkv = Affine(*(torch.stack([*map(by_head, each)]) for each in parts))
    factor, up, down = _RELU_FACTOR if layer.config.activation_fn == "relu" else 1, affine(layer.fc1), affine(layer.fc2)
    up, down = Affine(up.weight * factor, up.bias * factor), Affine(down.weight / factor, down.bias)
    norms = affine(layer.self_attn_layer_norm), affine(layer.final_layer_norm)
    return Block(norms[0], qkv, affine(attention.out_proj), norms[1], up, down)
