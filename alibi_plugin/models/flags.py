"""The model's flags: upstream `transformer_lm`'s and ours."""

from dataclasses import field, fields, make_dataclass
from typing import Any, Optional, get_args

from fairseq.data import Dictionary
from fairseq.models.transformer_lm import TransformerLanguageModelConfig

from alibi_plugin.errors import UserError
from alibi_plugin.network.config import DECLARATIONS, NetworkConfig
from alibi_plugin.options import flag
from alibi_plugin.positions import position_class

UNSUPPORTED = (
    "base_layers",
    "character_embeddings",
    "decoder_xformers_att_config",
    "quant_noise_scalar",
    # Upstream transformer_lm accepts these four and builds nothing for them.
    "scale_attn",
    "scale_fc",
    "scale_heads",
    "scale_resids",
)


def _field(name: str, kind: Any) -> tuple[str, Any, Any]:
    """fairseq reads types by their spelling, and knows `Optional[int]` but not `int | None`."""
    kind = Optional[get_args(kind)[0]] if get_args(kind) else kind  # noqa: UP045
    return name, kind, field(default=getattr(NetworkConfig, name), metadata={"help": DECLARATIONS[name].help})


_OWN_FLAGS = [_field(each.name, each.type) for each in fields(NetworkConfig) if DECLARATIONS[each.name].help]
AlibiFlags: Any = make_dataclass("AlibiFlags", _OWN_FLAGS, bases=(TransformerLanguageModelConfig,))
AlibiFlags.__module__ = __name__


def network_config(cfg: Any, source: Dictionary, target: Dictionary) -> NetworkConfig:
    """From fairseq's model config, whether that is a dataclass, a Namespace or a DictConfig."""
    flags = {each.name: getattr(cfg, each.name, None) for each in fields(AlibiFlags)}
    for name in UNSUPPORTED:
        if flags[name]:
            raise UserError(f"{flag(name)} is not supported by transformer_lm_alibi; remove it")
    if flags["decoder_layers_to_keep"]:
        flags["decoder_layers"] = len(flags["decoder_layers_to_keep"].split(","))
    special_ids = getattr(source, "special_ids", {})  # of a pretrained model's dictionary
    config = NetworkConfig.from_flags(flags, source.symbols, output_vocabulary=len(target), **special_ids)
    if flags["decoder_layers_to_keep"] and config.period > 1:
        raise UserError("--decoder-layers-to-keep would shift the pattern over the layers; remove it")
    method, chosen = position_class(config.position), f"--position {config.position}"
    if config.post_norm and flags["decoder_normalize_before"]:
        raise UserError("--post-norm contradicts --decoder-normalize-before; remove one of them")
    if flags["decoder_learned_pos"] and not method.learns_embeddings:
        raise UserError(f"--decoder-learned-pos contradicts {chosen}; use --position learned")
    if flags["no_token_positional_embeddings"] and method.absolute:
        raise UserError(f"--no-token-positional-embeddings contradicts {chosen}; use --position none")
    return config
