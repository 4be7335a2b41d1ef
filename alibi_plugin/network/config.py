"""A network's settings, each declared once. They have the names of fairseq-train's flags."""

import re
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.attention.backends import backend_names
from alibi_plugin.errors import UserError
from alibi_plugin.options import BOS, DEFAULT_BACKEND, EOS, PAD, flag, window_pattern
from alibi_plugin.positions import POSITIONS, Position, PositionSettings, position_class
from alibi_plugin.positions.base import parse_options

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

_PLAIN = ("plain",)  # stands for every export format that holds plain ALiBi models
_METHOD_WEIGHTS = r"^embed_positions\.|\.self_attn\.position\."


class Role(Enum):
    MODEL = "decides what given weights compute, so a run can't change it"
    TRAINING = "a run may change it"
    SPEED = "a run may change it, and no result depends on it"
    DICTIONARY = "follows from the dictionary, and has no flag"


class Declaration(NamedTuple):
    help: str | None = None  # of its flag; a setting without it takes the flag of fairseq's own transformer_lm
    role: Role = Role.MODEL
    formats: tuple[str, ...] = ()  # the exports that hold other values than the default, besides `transformers`
    in_name: bool = False  # a switch that results name, as in alibi+pointer
    renews: str | None = None  # a pattern for the weights that start afresh if a new run changes the setting
    adds: str | None = None  # a pattern for the weights of a switch, which a new run may switch off


def setting(default: Any, help: str | None = None, **facts: Any) -> Any:
    return field(default=default, metadata={"declaration": Declaration(help, **facts)})


@dataclass(frozen=True)
class NetworkConfig:
    vocabulary: int = setting(MISSING, role=Role.DICTIONARY)
    output_vocabulary: int | None = setting(None, role=Role.DICTIONARY)  # if only the commonest words are predicted
    fillers: tuple[int, ...] = setting((), role=Role.DICTIONARY)  # ids that only round the vocabulary's size up
    bos_id: int | None = setting(BOS, role=Role.DICTIONARY)
    pad_id: int = setting(PAD, role=Role.DICTIONARY)  # −1 for a vocabulary that has no id to spare
    eos_id: int = setting(EOS, role=Role.DICTIONARY)  # a text follows it
    needs_start: bool = setting(False, role=Role.DICTIONARY)  # the model has never seen an input without that id first
    tokens_per_sample: int = setting(1024, role=Role.TRAINING, renews=r"^pointer\.train_length$")
    max_target_positions: int | None = setting(None, role=Role.TRAINING)
    add_bos_token: bool = setting(False, formats=_PLAIN)

    decoder_layers: int = setting(6, formats=_PLAIN)
    decoder_embed_dim: int = setting(512, formats=_PLAIN)
    decoder_ffn_embed_dim: int = setting(2048, formats=_PLAIN)
    decoder_attention_heads: int = setting(8, formats=_PLAIN)
    kv_heads: int | None = setting(None, "key and value heads, each for a group of heads", formats=_PLAIN)
    head_size: int | None = setting(None, "the size of each attention head (default: the width ÷ the heads)")
    activation_fn: str = setting("relu", f"the feed-forward activation: {', '.join(ACTIVATIONS)}", formats=_PLAIN)
    norm: str = setting("layer", f"kind of normalisation: {', '.join(NORMS)}")
    norm_epsilon: float = setting(NORM_EPSILON, "added to the variance in each normalisation", formats=_PLAIN)
    clip_qkv: float | None = setting(None, "clamp queries, keys and values to ± this, as some MPT models do")
    post_norm: bool = setting(False, "normalise after each block instead of before it", renews=r"^layer_norm\.")
    no_decoder_final_norm: bool = setting(False, renews=r"^layer_norm\.")

    position: str = setting("alibi", f"{', '.join(POSITIONS)}, or a pattern: alibi/none", renews=_METHOD_WEIGHTS)
    position_options: str | None = setting(None, "the method's own settings, as key=value,…", renews=_METHOD_WEIGHTS)
    alibi_slopes: str | None = setting(None, "one slope for each head, as in 0.5,0.25", renews=_METHOD_WEIGHTS)
    alibi_trainable_slopes: bool = setting(False, "learn the slopes", renews=_METHOD_WEIGHTS)
    attention_window: str | int | None = setting(
        None, "how many tokens each token sees (0: all), or a pattern: 512/512/0"
    )
    attention_backend: str = setting(DEFAULT_BACKEND, f"one of {', '.join(backend_names())}", role=Role.SPEED)

    layer_slopes: bool = setting(False, "learn ALiBi's slopes for each layer", in_name=True, renews=_METHOD_WEIGHTS)
    attention_sink: bool = setting(False, "add a learned key that every query sees", in_name=True, renews=r"\.sink\.")
    late_sink: bool = setting(False, "a query sees the sink only once its window has left the first token behind")

    key_shift: bool = setting(False, "mix the previous token's key into each key", in_name=True, adds=r"\.key_shift\.")
    qk_norm: bool = setting(False, "RMS-normalise each head's queries and keys", in_name=True, adds=r"\.[qk]_gain$")
    scalable_softmax: bool = setting(False, "multiply scores by s × ln(keys)", in_name=True, renews=r"\.scalable_soft")
    pointer: bool = setting(False, "add a head that copies tokens from the context", in_name=True, renews=r"^pointer\.")
    gated_ffn: bool = setting(False, "gated feed-forward blocks (SwiGLU with silu)", in_name=True, adds=r"\.fc_gated\.")
    document_mask: bool = setting(
        False, "each token sees only its document; needs prepare --mark-documents", in_name=True
    )

    decoder_input_dim: int | None = setting(None, "input embedding width (default: the model's)", formats=_PLAIN)
    decoder_output_dim: int | None = setting(None, "output embedding width (default: the model's)", formats=_PLAIN)
    no_scale_embedding: bool = setting(False, formats=_PLAIN)
    layernorm_embedding: bool = setting(False, formats=_PLAIN, adds=r"^layernorm_embedding\.")
    share_decoder_input_output_embed: bool = setting(False, formats=_PLAIN)
    adaptive_input: bool = setting(False, formats=_PLAIN)
    adaptive_input_cutoff: str | None = setting(None, formats=_PLAIN)
    adaptive_input_factor: float = setting(4, formats=_PLAIN)
    adaptive_softmax_cutoff: str | None = setting(None)
    adaptive_softmax_factor: float = setting(4, formats=_PLAIN)
    tie_adaptive_weights: bool = setting(False)
    tie_adaptive_proj: bool = setting(False, formats=_PLAIN)

    dropout: float = setting(0.1, role=Role.TRAINING)
    attention_dropout: float = setting(0.0, role=Role.TRAINING)
    activation_dropout: float = setting(0.0, role=Role.TRAINING)
    adaptive_softmax_dropout: float = setting(0.0, role=Role.TRAINING)
    decoder_layerdrop: float = setting(0.0, role=Role.TRAINING)
    quant_noise_pq: float = setting(0.0, role=Role.TRAINING)  # adds a projection; the noise itself is fairseq's
    freeze_embeddings: bool = setting(False, "train neither the input nor the output embeddings", role=Role.TRAINING)
    checkpoint_activations: bool = setting(False, role=Role.SPEED)
    offload_activations: bool = setting(False, role=Role.SPEED)

    def __post_init__(self) -> None:
        object.__setattr__(self, "attention_window", window_pattern(self.attention_window))
        self._check_choices()
        self._check_sizes()
        self._check_position()
        self._check_embeddings()
        if self.adaptive_input:
            self._check_input_bands()
        if self.pointer and (self.output_vocabulary or self.vocabulary) < self.vocabulary:
            raise UserError("--pointer would copy words beyond --output-dictionary-size; remove one of them")

    @classmethod
    def from_flags(cls, flags: Mapping[str, Any], symbols: list[str], **changes: Any) -> "NetworkConfig":
        """From fairseq's model settings and dictionary. A flag that they lack has its default."""
        values = {name: flags[name] for name in FLAGS if flags.get(name) is not None}
        values["activation_fn"] = str(values.get("activation_fn", cls.activation_fn))  # fairseq's is an enum
        values["activation_dropout"] = flags.get("activation_dropout") or flags.get("relu_dropout") or 0.0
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
    def head_width(self) -> int:
        return self.head_size or self.width // self.heads

    @property
    def windows(self) -> list[int | None]:
        """The pattern that repeats over the layers."""
        return [int(each) or None for each in str(self.attention_window or 0).split("/")]

    @property
    def methods(self) -> list[str]:
        """The same of the position methods."""
        return self.position.split("/")

    @property
    def period(self) -> int:
        """Of the longer pattern."""
        return max(len(self.methods), len(self.windows))

    @property
    def start_token(self) -> int:
        """What a text follows."""
        return self.bos_id if self.add_bos_token and self.bos_id is not None else self.eos_id

    @property
    def unwritten_ids(self) -> list[int]:
        """Those that no text has, and that generation leaves out."""
        predicted = range(self.output_vocabulary or self.vocabulary)
        return [each for each in (self.bos_id, self.pad_id, *self.fillers) if each is not None and each in predicted]

    @property
    def slopes(self) -> tuple[float, ...] | None:
        try:
            return None if self.alibi_slopes is None else tuple(map(float, self.alibi_slopes.split(",")))
        except ValueError:
            raise UserError(f"--alibi-slopes wants numbers such as 0.5,0.25, not {self.alibi_slopes!r}") from None

    def canonical(self) -> dict[str, Any]:
        """The flags, with one spelling for each meaning."""
        implied: dict[str, Any] = {"kv_heads": self.key_heads, "alibi_slopes": self.slopes}
        implied |= {"decoder_input_dim": self.input_width, "decoder_output_dim": self.output_width}
        implied["head_size"] = None if self.head_width * self.heads == self.width else self.head_size
        options = parse_options(position_class(self.position).Options, self.position_options)
        implied["position_options"] = options and vars(options)
        return {name: getattr(self, name) for name in FLAGS} | implied

    def beyond_format(self, *holds: str) -> list[str]:
        """The settings that are not at their defaults, and are declared for none of what an export format `holds`."""
        others = (name for name in settings_with(Role.MODEL) if set(holds).isdisjoint(DECLARATIONS[name].formats))
        return [name for name in others if getattr(self, name) != getattr(NetworkConfig, name)]

    def new_norm(self) -> nn.Module:
        return NORMS[self.norm](self.width, eps=self.norm_epsilon)

    def new_position(self) -> Position:
        length = self.max_target_positions or self.tokens_per_sample + int(self.add_bos_token)
        settings = PositionSettings(
            heads=self.heads,
            width=self.width,
            length=length,
            slopes=self.slopes,
            trainable_slopes=self.alibi_trainable_slopes,
            options=self.position_options,
            layers=self.decoder_layers,
            head_size=self.head_width,
            layer_slopes=self.layer_slopes,
        )
        return position_class(self.position)(settings)

    def band_edges(self, name: str) -> list[int]:
        """0, the cut-offs in the field `name`, and the vocabulary's size."""
        text = getattr(self, name)
        words = self.vocabulary if name == "adaptive_input_cutoff" else self.output_vocabulary or self.vocabulary
        # Parsed here because fairseq would pass this text, which can come from a checkpoint, to `eval`.
        if not re.fullmatch(r"[\[(]?\s*[1-9]\d*(\s*,\s*[1-9]\d*)*,?\s*[\])]?", text):
            raise UserError(f"adaptive cut-offs must be whole numbers such as 20000,60000, not {text!r}")
        cutoffs = [int(number) for number in re.findall(r"\d+", text)]
        if cutoffs != sorted(set(cutoffs)):
            raise UserError(f"{flag(name)} {text} must be in increasing order")
        if cutoffs[-1] > words:
            raise UserError(
                f"{flag(name)} {text} exceeds the dictionary's {words} words; give lower cut-offs "
                "(a wiki103 --arch sets both --adaptive-input-cutoff and --adaptive-softmax-cutoff)"
            )
        return sorted({0, *cutoffs, words})

    def _check_choices(self) -> None:
        for name, choices in (("activation_fn", ACTIVATIONS), ("norm", NORMS), ("attention_backend", backend_names())):
            if getattr(self, name) not in choices:
                raise UserError(f"unknown {flag(name)} {getattr(self, name)!r}; choose from {', '.join(choices)}")

    def _check_sizes(self) -> None:
        sizes = ("decoder_layers", "decoder_embed_dim", "decoder_ffn_embed_dim", "decoder_attention_heads", "kv_heads")
        for name in (*sizes, "head_size", "tokens_per_sample"):
            if (size := getattr(self, name)) is not None and size < 1:
                raise UserError(f"{flag(name)} must be at least 1, not {size}")
        multiples = [("decoder_embed_dim", "decoder_attention_heads")] if self.head_size is None else []
        for whole, part in (*multiples, ("decoder_attention_heads", "kv_heads")):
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
        if self.period > self.decoder_layers:
            raise UserError(
                f"a pattern of {self.period} is longer than the {self.decoder_layers} layers; "
                "shorten --position or --attention-window"
            )
        if self.layer_slopes and ("alibi" not in self.methods or self.alibi_trainable_slopes):
            raise UserError("--layer-slopes needs --position alibi, and replaces --alibi-trainable-slopes")
        if self.late_sink and not self.attention_sink:
            raise UserError("--late-sink needs --attention-sink; add that, or drop it")
        if self.slopes and len(self.slopes) != self.heads:
            raise UserError(f"--alibi-slopes has {len(self.slopes)} values for {self.heads} heads; give one for each")

    def _check_input_bands(self) -> None:
        factor, last_band = self.adaptive_input_factor, len(self.band_edges("adaptive_input_cutoff")) - 2
        if not 0 < factor**last_band <= self.input_width:
            raise UserError(
                f"--adaptive-input-factor {factor:g} leaves the rarest words none of the {self.input_width} "
                "dimensions; use a smaller positive factor, or fewer cut-offs"
            )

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


DECLARATIONS: dict[str, Declaration] = {each.name: each.metadata["declaration"] for each in fields(NetworkConfig)}


def settings_with(*roles: Role) -> list[str]:
    return [name for name, declared in DECLARATIONS.items() if declared.role in roles]


FLAGS = settings_with(Role.MODEL, Role.TRAINING, Role.SPEED)
CHANGEABLE = set(settings_with(Role.TRAINING, Role.SPEED))
