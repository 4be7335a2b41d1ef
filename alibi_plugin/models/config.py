"""The model's flags: stock `transformer_lm`'s and ours, and the combinations that are refused."""

import re
from dataclasses import dataclass, field, fields
from typing import Any, Optional

from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from alibi_plugin.attention import BACKENDS
from alibi_plugin.errors import UserError
from alibi_plugin.positions import POSITIONS, position_class

UNSUPPORTED = (
    "base_layers",
    "character_embeddings",
    "decoder_xformers_att_config",
    "quant_noise_scalar",
    # Stock transformer_lm accepts these four and builds nothing for them.
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)


def _flag(default: Any, help: str) -> Any:
    return field(default=default, metadata={"help": help})


# fairseq reads these types by their spelling, and knows `Optional[int]` but not `int | None`.
# ruff: noqa: UP045
@dataclass
class AlibiConfig(TransformerLanguageModelConfig):
    position: str = _flag("alibi", f"position method: {', '.join(POSITIONS)}")
    attention_window: Optional[int] = _flag(None, "each token sees itself and this many − 1 before it")
    attention_backend: str = _flag("auto", f"how attention is computed: {', '.join(BACKENDS)}")
    alibi_slopes: Optional[str] = _flag(None, "comma-separated slopes, one a head, instead of the paper's")
    alibi_trainable_slopes: bool = _flag(False, "learn the slopes")
    post_norm: bool = _flag(False, "normalise after each block instead of before it")
    decoder_input_dim: Optional[int] = _flag(None, "input embedding width (default: --decoder-embed-dim)")
    decoder_output_dim: Optional[int] = _flag(None, "output embedding width (default: --decoder-embed-dim)")


def resolve(cfg: Any, vocabulary: int) -> AlibiConfig:
    """A checked copy of fairseq's model config, with every implied value filled in."""
    names = [each.name for each in fields(AlibiConfig) if each.name != "_name"]
    config = AlibiConfig(**{name: getattr(cfg, name) for name in names})
    _check_flags(config)
    _check_position(config)
    config.activation_fn = str(cfg.activation_fn)
    config.checkpoint_activations = cfg.checkpoint_activations or cfg.offload_activations
    config.decoder_input_dim = cfg.decoder_input_dim or cfg.decoder_embed_dim
    config.decoder_output_dim = cfg.decoder_output_dim or cfg.decoder_embed_dim
    config.decoder_normalize_before = not cfg.post_norm
    if cfg.decoder_layers_to_keep:
        config.decoder_layers = len(cfg.decoder_layers_to_keep.split(","))
    _check_sizes(config)
    _check_embeddings(config, vocabulary)
    return config


def custom_slopes(config: AlibiConfig) -> tuple[float, ...] | None:
    if config.alibi_slopes is None:
        return None
    try:
        return tuple(float(slope) for slope in config.alibi_slopes.split(","))
    except ValueError:
        raise UserError(f"--alibi-slopes wants numbers such as 0.5,0.25, not {config.alibi_slopes!r}") from None


def cutoffs(text: str | None) -> list[int]:
    # Parsed here because fairseq would pass this text, which can come from a checkpoint, to `eval`.
    if not re.fullmatch(r"[\[(]?\s*[1-9]\d*(\s*,\s*[1-9]\d*)*,?\s*[\])]?", text or ""):
        raise UserError(f"adaptive cut-offs must be whole numbers such as 20000,60000, not {text!r}")
    return [int(number) for number in re.findall(r"\d+", text or "")]


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")


def _check_flags(config: AlibiConfig) -> None:
    for name in UNSUPPORTED:
        if getattr(config, name):
            raise UserError(f"{_option(name)} is not supported by transformer_lm_alibi; remove it")
    if config.attention_backend not in BACKENDS:
        raise UserError(f"unknown --attention-backend {config.attention_backend!r}; choose from {', '.join(BACKENDS)}")
    if config.attention_window is not None and config.attention_window < 1:
        raise UserError(f"--attention-window must be at least 1, not {config.attention_window}")
    if config.post_norm and config.decoder_normalize_before:
        raise UserError("--post-norm contradicts --decoder-normalize-before; remove one of them")


def _check_position(config: AlibiConfig) -> None:
    method = position_class(config.position)
    if config.decoder_learned_pos and not method.learns_embeddings:
        raise UserError(f"--decoder-learned-pos contradicts --position {config.position}; use --position learned")
    if config.no_token_positional_embeddings and method.absolute:
        raise UserError(
            f"--no-token-positional-embeddings contradicts --position {config.position}; use --position none"
        )


def _check_sizes(config: AlibiConfig) -> None:
    for name in ("decoder_layers", "decoder_embed_dim", "decoder_attention_heads", "tokens_per_sample"):
        if getattr(config, name) < 1:
            raise UserError(f"{_option(name)} must be at least 1, not {getattr(config, name)}")
    if config.decoder_embed_dim % config.decoder_attention_heads:
        raise UserError(
            f"--decoder-embed-dim {config.decoder_embed_dim} must be a multiple of "
            f"--decoder-attention-heads {config.decoder_attention_heads}"
        )


def _check_embeddings(config: AlibiConfig, vocabulary: int) -> None:
    if config.adaptive_input:
        _check_cutoffs("adaptive_input_cutoff", config, vocabulary)
    if config.adaptive_softmax_cutoff is not None:
        _check_cutoffs("adaptive_softmax_cutoff", config, vocabulary)
    alike = (
        config.adaptive_input
        and config.adaptive_input_cutoff == config.adaptive_softmax_cutoff
        and config.adaptive_input_factor == config.adaptive_softmax_factor
    )
    if config.tie_adaptive_weights and not alike:
        raise UserError("--tie-adaptive-weights needs --adaptive-input, with the softmax's cut-offs and factor")
    shared = config.share_decoder_input_output_embed
    if shared and (config.adaptive_input or config.adaptive_softmax_cutoff) and not config.tie_adaptive_weights:
        raise UserError("--share-decoder-input-output-embed can't tie adaptive layers; use --tie-adaptive-weights")
    if (shared or config.tie_adaptive_weights) and config.decoder_input_dim != config.decoder_output_dim:
        raise UserError("tied embeddings need equal --decoder-input-dim and --decoder-output-dim")


def _check_cutoffs(name: str, config: AlibiConfig, vocabulary: int) -> None:
    text = getattr(config, name)
    if text is None:
        raise UserError(f"--adaptive-input needs {_option(name)}, such as 20000,60000")
    values = cutoffs(text)
    if values != sorted(set(values)) or values[-1] > vocabulary:
        raise UserError(f"{_option(name)} {text} must rise, and stay within the dictionary's {vocabulary} words")
