"""The model's flags: stock `transformer_lm`'s and ours."""

from dataclasses import dataclass, field, fields
from typing import Any, Optional

from fairseq.data import Dictionary
from fairseq.dataclass import ChoiceEnum
from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from alibi_plugin.attention import BACKENDS
from alibi_plugin.errors import UserError, flag
from alibi_plugin.network.config import ACTIVATIONS, NORMS, NetworkConfig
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

_Activation: Any = ChoiceEnum(list(ACTIVATIONS))


def _flag(name: str, help: str) -> Any:
    return field(default=getattr(NetworkConfig, name), metadata={"help": help})


# fairseq reads these types by their spelling, and knows `Optional[int]` but not `int | None`.
# ruff: noqa: UP045, RUF009
@dataclass
class AlibiConfig(TransformerLanguageModelConfig):
    position: str = _flag("position", f"position method: {', '.join(POSITIONS)}")
    attention_window: Optional[int] = _flag("attention_window", "each token sees this many, itself included (0: all)")
    attention_backend: str = _flag("attention_backend", f"how attention is computed: {', '.join(BACKENDS)}")
    alibi_slopes: Optional[str] = _flag("alibi_slopes", "comma-separated slopes, one a head, instead of the paper's")
    alibi_trainable_slopes: bool = _flag("alibi_trainable_slopes", "learn the slopes")
    post_norm: bool = _flag("post_norm", "normalise after each block instead of before it")
    position_options: Optional[str] = _flag("position_options", "the position method's own settings, as key=value,…")
    kv_heads: Optional[int] = _flag("kv_heads", "key and value heads, each serving a group of heads (default: all)")
    qk_norm: bool = _flag("qk_norm", "RMS-normalise each head's queries and keys, with learned gains")
    key_shift: bool = _flag("key_shift", "mix a learned share of the previous token's key into each key")
    norm: str = _flag("norm", f"kind of normalisation: {', '.join(NORMS)}")
    norm_epsilon: float = _flag("norm_epsilon", "added to the variance in each normalisation of the residual stream")
    clip_qkv: Optional[float] = _flag("clip_qkv", "clamp queries, keys and values to ± this, as some MPT models do")
    gated_ffn: bool = _flag("gated_ffn", "gated feed-forward blocks: SwiGLU with --activation-fn silu")
    document_mask: bool = _flag("document_mask", "tokens see only their own document; needs prepare --mark-documents")
    scalable_softmax: bool = _flag("scalable_softmax", "multiply each query's scores by a learned s × ln(its keys)")
    pointer: bool = _flag("pointer", "add a head that copies tokens from the context, however long that is")
    activation_fn: _Activation = _flag("activation_fn", "the feed-forward blocks' activation")
    decoder_input_dim: Optional[int] = _flag("decoder_input_dim", "input embedding width (default: the model's)")
    decoder_output_dim: Optional[int] = _flag("decoder_output_dim", "output embedding width (default: the model's)")


def network_config(cfg: Any, source: Dictionary, target: Dictionary) -> NetworkConfig:
    """From fairseq's model config, whether that is a dataclass, a Namespace or a DictConfig."""
    flags = {each.name: getattr(cfg, each.name, None) for each in fields(AlibiConfig)}
    for name in UNSUPPORTED:
        if flags[name]:
            raise UserError(f"{flag(name)} is not supported by transformer_lm_alibi; remove it")
    if flags["decoder_layers_to_keep"]:
        flags["decoder_layers"] = len(flags["decoder_layers_to_keep"].split(","))
    config = NetworkConfig.from_flags(flags, source.symbols, output_vocabulary=len(target))
    method, chosen = position_class(config.position), f"--position {config.position}"
    if config.post_norm and flags["decoder_normalize_before"]:
        raise UserError("--post-norm contradicts --decoder-normalize-before; remove one of them")
    if flags["decoder_learned_pos"] and not method.learns_embeddings:
        raise UserError(f"--decoder-learned-pos contradicts {chosen}; use --position learned")
    if flags["no_token_positional_embeddings"] and method.absolute:
        raise UserError(f"--no-token-positional-embeddings contradicts {chosen}; use --position none")
    return config
