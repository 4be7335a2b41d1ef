"""A plain ALiBi model as a stock `BloomForCausalLM`.

BLOOM normalises its embeddings, and has feed-forward blocks of 4 times its width. So the model is widened with channels
that stay zero, and two of those give every embedding the same norm, which leaves that normalisation nothing to change.

Writing ReLU as a GELU leaves tiny weights in each block's second matrix, which one step of Adam would swamp. So the
residual stream is scaled up until those have their own size again. The norms cancel that.
"""

import math
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.interop.baselines import Repository
from alibi_plugin.interop.checking import Answer
from alibi_plugin.interop.folder import answer_of, check_transformers_is_there, write_folder
from alibi_plugin.interop.plain import Affine, Block, Plain, affine, plain_obstacle
from alibi_plugin.network import NetworkConfig, Transformer

TOOL = "transformers"
NORMALISES_TEXT = True
APPROXIMATED = {"gelu"}  # by its tanh form

_RELU_STREAM_SCALE = 2.0**12

# By the fields of `Block`.
LAYER_NAMES = (
    *("input_layernorm", "self_attention.query_key_value", "self_attention.dense"),
    *("post_attention_layernorm", "mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
)


def obstacle(checkpoint: Checkpoint) -> str | None:
    return plain_obstacle(checkpoint.config, "bloom")


def write(checkpoint: Checkpoint, network: Transformer, folder: Path) -> None:
    config, plain = network.config, Plain.of(network)
    wide = _Widening.of(config)
    if wide.width == config.width:
        tokens = torch.arange(config.vocabulary)[None]
        table, norm = network.unnormalised_embeddings(tokens, tokens * 0)[0], affine(network.layernorm_embedding)
    else:
        table, norm = wide.embeddings(plain.inputs)
    parts = {
        "word_embeddings_layernorm": Affine(*(each * wide.scale for each in norm)),
        "ln_f": wide.norm(plain.final_norm),
    }
    for index, block in enumerate(plain.blocks):
        parts |= {f"h.{index}.{name}": part for name, part in zip(LAYER_NAMES, wide.block(block), strict=True)}
    weights = {f"transformer.{name}.{kind}": x for name, part in parts.items() for kind, x in part._asdict().items()}
    weights["transformer.word_embeddings.weight"] = table * wide.scale
    weights["lm_head.weight"] = _padded(plain.outputs, config.vocabulary, wide.width)
    settings = {"model_type": "bloom", "architectures": ["BloomForCausalLM"], "tie_word_embeddings": False}
    sizes = {"hidden_size": wide.width, "n_layer": len(plain.blocks), "n_head": config.heads}
    settings["layer_norm_epsilon"] = wide.epsilon * wide.scale**2
    settings["seq_length"] = config.tokens_per_sample  # as in the published BLOOM; it sets no limit
    notes = [
        "Its weights are rescaled to fit BLOOM. Run it in float32, which is the default.",
        "Fine-tune it without packing, since BLOOM lets the examples of a packed row see each other.",
    ]
    write_folder(folder, checkpoint, weights, settings | sizes, notes)


def answer(folder: Path, text: str) -> Answer:
    check_transformers_is_there()
    return answer_of(Repository(folder).model(), folder, text)


@dataclass(frozen=True)
class _Widening:
    config: NetworkConfig
    head_size: int

    @classmethod
    def of(cls, config: NetworkConfig) -> "_Widening":
        fits = config.layernorm_embedding and config.decoder_ffn_embed_dim <= 4 * config.width
        least = config.width if fits else max(config.width + 2, config.decoder_ffn_embed_dim / 4)
        return cls(config, math.ceil(least / config.heads))

    @property
    def width(self) -> int:
        return self.config.heads * self.head_size

    @property
    def dilution(self) -> float:
        """Of the residual stream's variance, by the channels that stay zero."""
        return self.config.width / self.width

    @property
    def scale(self) -> float:
        """Of the residual stream."""
        return _RELU_STREAM_SCALE if self.config.activation_fn == "relu" else 1.0

    @property
    def epsilon(self) -> float:
        return self.config.norm_epsilon * self.dilution

    def embeddings(self, inputs: Tensor) -> tuple[Tensor, Affine]:
        centred = (inputs - inputs.mean(1, keepdim=True)).double()
        squares = centred.square().sum(1, keepdim=True)
        spare = ((squares.max() - squares) / 2).sqrt()
        table = _padded(torch.cat([centred, spare, -spare], dim=1).float(), len(inputs), self.width)
        gain = torch.full((self.config.width,), math.sqrt(squares.max() / self.width + self.epsilon))
        return table, Affine(_padded(gain, self.width), torch.zeros(self.width))

    def norm(self, norm: Affine) -> Affine:
        return Affine(_padded(norm.weight * math.sqrt(self.dilution), self.width), _padded(norm.bias, self.width))

    def block(self, block: Block) -> Block:
        heads, width = self.config.heads, self.width
        factors = torch.tensor([self.dilution**-0.5, 1, 1])[
            :, None, None
        ]  # BLOOM divides by the larger head size's root
        qkv = Affine(
            _padded(block.qkv.weight * factors[..., None], 3, heads, self.head_size, width)
            .transpose(0, 1)
            .flatten(0, 2),
            _padded(block.qkv.bias * factors, 3, heads, self.head_size).transpose(0, 1).flatten(),
        )
        by_head = _padded(block.out.weight.unflatten(1, (heads, -1)), self.config.width, heads, self.head_size)
        out = self._adding(Affine(by_head.flatten(1), block.out.bias), width)
        up = Affine(_padded(block.up.weight, 4 * width, width), _padded(block.up.bias, 4 * width))
        down = self._adding(block.down, 4 * width)
        return Block(self.norm(block.attention_norm), qkv, out, self.norm(block.ffn_norm), up, down)

    def _adding(self, part: Affine, inputs: int) -> Affine:
        """What it adds to the residual stream gets a mean of zero, like the new channels. The norms ignore that."""
        weight, bias = ((each - each.mean(0)) * self.scale for each in part)
        return Affine(_padded(weight, self.width, inputs), _padded(bias, self.width))


def _padded(x: Tensor, *shape: int) -> Tensor:
    return F.pad(
        x, [each for size, wanted in zip(x.shape[::-1], shape[::-1], strict=True) for each in (0, wanted - size)]
    )
