"""A network's settings. They have the names of fairseq-train's flags, so a checkpoint's need no translating."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from functools import partial
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention.backends import backend_names
from alibi_plugin.errors import UserError, flag
from alibi_plugin.options import BOS, DEFAULT_BACKEND, EOS
from alibi_plugin.positions import Position, PositionSettings, position_class
from alibi_plugin.positions.options import parse_options

ARCHITECTURE = "transformer_lm_alibi"  # its name in fairseq, and the start of each named size's

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": torch.relu_,
    "gelu": F.gelu,
    "gelu_fast": partial(F.gelu, approximate="tanh"),
    "gelu_accurate": partial(F.gelu, approximate="tanh"),
    "tanh": torch.tanh,
    "linear": lambda x: x,
    "silu": F.silu,
}
NORMS: dict[str, Callable[..., nn.Module]] = {"layer": nn.LayerNorm, "rms": nn.RMSNorm}
NORM_EPSILON = 1e-5

# The settings that do not decide what given weights compute. The first three do not even change the training.
WITHOUT_EFFECT = {"attention_backend", "checkpoint_activations", "offload_activations"}
HOW_TO_TRAIN = WITHOUT_EFFECT | {"tokens_per_sample", "max_target_positions", "decoder_layerdrop", "quant_noise_pq"}
HOW_TO_TRAIN |= {"dropout", "attention_dropout", "activation_dropout", "adaptive_softmax_dropout"}


@dataclass(frozen=True)
class NetworkConfig:
    """`fairseq-train --arch transformer_lm_alibi --help` describes the fields."""

    NOT_FLAGS: ClassVar = ("vocabulary", "output_vocabulary", "fillers")

    vocabulary: int
    output_vocabulary: int | None = None  # if only the commonest words are predicted
    fillers: tuple[int, ...] = ()  # ids that only round the vocabulary's size up
    tokens_per_sample: int = 1024
    max_target_positions: int | None = None
    add_bos_token: bool = False

    decoder_layers: int = 6
    decoder_embed_dim: int = 512
    decoder_ffn_embed_dim: int = 2048
    decoder_attention_heads: int = 8
    kv_heads: int | None = None
    qk_norm: bool = False
    key_shift: bool = False
    gated_ffn: bool = False
    activation_fn: str = "relu"
    norm: str = "layer"
    norm_epsilon: float = NORM_EPSILON
    clip_qkv: float | None = None
    post_norm: bool = False
    no_decoder_final_norm: bool = False

    position: str = "alibi"
    position_options: str | None = None
    alibi_slopes: str | None = None
    alibi_trainable_slopes: bool = False
    attention_window: int | None = None
    attention_backend: str = DEFAULT_BACKEND
    document_mask: bool = False
    scalable_softmax: bool = False
    pointer: bool = False

    decoder_input_dim: int | None = None
    decoder_output_dim: int | None = None
    no_scale_embedding: bool = False
    layernorm_embedding: bool = False
    share_decoder_input_output_embed: bool = False
    adaptive_input: bool = False
    adaptive_input_cutoff: str | None = None
    adaptive_input_factor: float = 4
    adaptive_softmax_cutoff: str | None = None
    adaptive_softmax_factor: float = 4
    tie_adaptive_weights: bool = False
    tie_adaptive_proj: bool = False

    dropout: float = 0.1
    attention_dropout: float = 0.0
    activation_dropout: float = 0.0
    adaptive_softmax_dropout: float = 0.0
    decoder_layerdrop: float = 0.0
    quant_noise_pq: float = 0.0  # adds a projection of the embeddings; the noise itself is fairseq's
    checkpoint_activations: bool = False
    offload_activations: bool = False

    def __post_init__(self) -> None:
        self._check_choices()
        self._check_sizes()
        self._check_position()
        self._check_embeddings()
        if self.pointer and (self.output_vocabulary or self.vocabulary) < self.vocabulary:
            raise UserError("--pointer would copy words beyond --output-dictionary-size; remove one of them")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], symbols: list[str], **changes: Any) -> "NetworkConfig":
        """From fairseq's model settings and dictionary. A flag that they lack has its default."""
        values = {each.name: flags[each.name] for each in fields(cls) if flags.get(each.name) is not None}
        values = {name: value for name, value in values.items() if name not in cls.NOT_FLAGS}
        values["activation_fn"] = str(values.get("activation_fn", cls.activation_fn))  # fairseq's is an enum
        values["activation_dropout"] = flags.get("activation_dropout") or flags.get("relu_dropout") or 0.0
        values["attention_window"] = flags.get("attention_window") or None
        fillers = tuple(index for index, symbol in enumerate(symbols) if re.fullmatch(r"madeupword\d{4}", symbol))
        return cls(vocabulary=len(symbols), fillers=fillers, **values | changes)

    @property
    def width(self) -> int:
        return self.decoder_embed_dim

    @property
    def input_width(self) -> int:
        return self.decoder_input_dim or self.width

    @property
    def output_width(self) -> int:
        return self.decoder_output_dim or self.width

    @property
    def heads(self) -> int:
        return self.decoder_attention_heads

    @property
    def key_heads(self) -> int:
        return self.kv_heads or self.heads

    @property
    def start_token(self) -> int:
        """What a text follows."""
        return BOS if self.add_bos_token else EOS

    @property
    def slopes(self) -> tuple[float, ...] | None:
        try:
            return None if self.alibi_slopes is None else tuple(map(float, self.alibi_slopes.split(",")))
        except ValueError:
            raise UserError(f"--alibi-slopes wants numbers such as 0.5,0.25, not {self.alibi_slopes!r}") from None

    def spelt_out(self) -> dict[str, Any]:
        """The flags, with one spelling for each meaning."""
        implied: dict[str, Any] = {"kv_heads": self.key_heads, "alibi_slopes": self.slopes}
        implied |= {"decoder_input_dim": self.input_width, "decoder_output_dim": self.output_width}
        options = parse_options(position_class(self.position).Options, self.position_options)
        implied["position_options"] = options and vars(options)
        return {name: value for name, value in vars(self).items() if name not in self.NOT_FLAGS} | implied

    def new_norm(self) -> nn.Module:
        return NORMS[self.norm](self.width, eps=self.norm_epsilon)

    def new_position(self) -> Position:
        length = self.max_target_positions or self.tokens_per_sample + int(self.add_bos_token)
        own = (self.slopes, self.alibi_trainable_slopes, self.position_options)
        return position_class(self.position)(PositionSettings(self.heads, self.width, length, *own))

    def band_edges(self, name: str) -> list[int]:
        """0, the cut-offs in the field `name`, and the vocabulary's size."""
        text = getattr(self, name)
        words = self.vocabulary if name == "adaptive_input_cutoff" else self.output_vocabulary or self.vocabulary
        # Parsed here because fairseq would pass this text, which can come from a checkpoint, to `eval`.
        if not re.fullmatch(r"[\[(]?\s*[1-9]\d*(\s*,\s*[1-9]\d*)*,?\s*[\])]?", text):
            raise UserError(f"adaptive cut-offs must be whole numbers such as 20000,60000, not {text!r}")
        cutoffs = [int(number) for number in re.findall(r"\d+", text)]
        if cutoffs != sorted(set(cutoffs)) or cutoffs[-1] > words:
            raise UserError(f"{flag(name)} {text} must rise, and stay within the dictionary's {words} words")
        return sorted({0, *cutoffs, words})

    def _check_choices(self) -> None:
        for name, choices in (("activation_fn", ACTIVATIONS), ("norm", NORMS), ("attention_backend", backend_names())):
            if getattr(self, name) not in choices:
                raise UserError(f"unknown {flag(name)} {getattr(self, name)!r}; choose from {', '.join(choices)}")

    def _check_sizes(self) -> None:
        sizes = ("decoder_layers", "decoder_embed_dim", "decoder_ffn_embed_dim", "decoder_attention_heads", "kv_heads")
        for name in (*sizes, "tokens_per_sample", "attention_window"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise UserError(f"{flag(name)} must be at least 1, not {size}")
        for whole, part in (("decoder_embed_dim", "decoder_attention_heads"), ("decoder_attention_heads", "kv_heads")):
            if getattr(self, whole) % (getattr(self, part) or 1):
                raise UserError(
                    f"{flag(whole)} {getattr(self, whole)} must be a multiple of {flag(part)} {getattr(self, part)}"
                )
        for name in ("norm_epsilon", "clip_qkv"):
            if (size := getattr(self, name)) is not None and not size > 0:
                raise UserError(f"{flag(name)} must be above 0, not {size}")
        for name in ("dropout", "attention_dropout", "activation_dropout", "adaptive_softmax_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise UserError(f"{flag(name)} must be at least 0 and below 1, not {getattr(self, name)}")

    def _check_position(self) -> None:
        if not position_class(self.position).has_slopes and (self.slopes or self.alibi_trainable_slopes):
            raise UserError("--alibi-slopes and --alibi-trainable-slopes need --position alibi")
        if self.slopes and len(self.slopes) != self.heads:
            raise UserError(f"--alibi-slopes has {len(self.slopes)} values for {self.heads} heads; give one for each")

    def _check_embeddings(self) -> None:
        if self.adaptive_input and self.adaptive_input_cutoff is None:
            raise UserError("--adaptive-input needs --adaptive-input-cutoff, such as 20000,60000")
        inputs = self.adaptive_input and (self.band_edges("adaptive_input_cutoff"), self.adaptive_input_factor)
        outputs = self.adaptive_softmax_cutoff is not None and (
            self.band_edges("adaptive_softmax_cutoff"),
            self.adaptive_softmax_factor,
        )
        if self.tie_adaptive_weights and not (inputs and inputs == outputs):
            raise UserError("--tie-adaptive-weights needs --adaptive-input, with the softmax's cut-offs and factor")
        shared = self.share_decoder_input_output_embed
        if shared and (inputs or outputs) and not self.tie_adaptive_weights:
            raise UserError("--share-decoder-input-output-embed can't tie adaptive layers; use --tie-adaptive-weights")
        if (shared or self.tie_adaptive_weights) and self.input_width != self.output_width:
            raise UserError("tied embeddings need equal --decoder-input-dim and --decoder-output-dim")
        if self.tie_adaptive_weights and self.input_width != self.width:
            raise UserError("--tie-adaptive-weights needs a --decoder-input-dim equal to --decoder-embed-dim")
