"""The model flags that a checkpoint's settings stand for, whichever architecture fairseq saved them under."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.checkpoints.record import (
    State,
    has_older_format,
    is_from_authors_fork,
    saved_cfg,
    settings,
)
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE, FLAGS
from alibi_plugin.network.upstream_weights import predates_final_norm
from alibi_plugin.options import flag
from alibi_plugin.positions import position_class

_NOT_IN_THE_NETWORK = ("base_layers", "character_embeddings")


def recorded_flags(config: NetworkConfig) -> dict[str, Any]:
    """As a checkpoint's model settings."""
    return {name: getattr(config, name) for name in FLAGS} | {"_name": ARCHITECTURE}


def saved_flags(state: State, path: Path, position: str | None = None) -> dict[str, Any]:
    """What `NetworkConfig.from_flags` needs to build the network that these weights belong to."""
    flags = model_flags(saved_cfg(state), path, position)
    # A run with --decoder-layers-to-keep records the layers that it started from.
    flags["decoder_layers"] = count_layers(state["model"])
    if predates_final_norm(decoder_weights(state["model"])):
        flags["no_decoder_final_norm"] = True
    return flags


def model_flags(cfg: Any, source: object, position: str | None = None) -> dict[str, Any]:
    """The same from fairseq's config alone. `source` names it in a refusal."""
    model, task = settings(cfg, "model"), settings(cfg, "task")
    if position is not None:
        position_class(position)
    flags = {key: task.get(key) for key in ("tokens_per_sample", "add_bos_token", "max_target_positions")}
    flags |= {key: value for key, value in model.items() if value is not None and not str(value).startswith("${")}
    if str(model.get("_name")).startswith(ARCHITECTURE) and "position" in flags:
        if position not in (None, flags["position"]):
            raise UserError(f"{source} was trained with --position {flags['position']}; drop --position {position}")
        return flags
    flags = _with_upstream_defaults(flags, source)
    flags["position"] = _position_of_upstream(cfg, source, position)
    if not position_class(flags["position"]).learns_embeddings:
        flags["max_target_positions"] = None
    return flags


def count_layers(model_weights: State) -> int:
    return len({name.split(".")[2] for name in model_weights if name.startswith("decoder.layers.")})


def upstream_position(model: dict[str, Any]) -> str:
    """The position method that upstream `transformer_lm` builds from these settings."""
    if model.get("no_token_positional_embeddings"):
        return "none"
    return "learned" if model.get("decoder_learned_pos") else "sinusoidal"


def decoder_weights(model_weights: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix("decoder."): value for name, value in model_weights.items()}


def _with_upstream_defaults(flags: dict[str, Any], source: object) -> dict[str, Any]:
    """Those that fairseq fills in when it loads such a model."""
    name = flags.get("_name")
    check_fairseq(f"{source} holds fairseq's own {name} model, so it")
    from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_NAME_REGISTRY

    if ARCH_MODEL_NAME_REGISTRY.get(name) != "transformer_lm":
        raise UserError(f"{source} holds a {name} model; only transformer_lm and {ARCHITECTURE} can be used")
    ARCH_CONFIG_REGISTRY[name](completed := Namespace(**flags))
    for option in _NOT_IN_THE_NETWORK:
        if getattr(completed, option, None):
            raise UserError(f"{source} was trained with {flag(option)}; score it with fairseq-eval-lm")
    return vars(completed) | {"post_norm": not getattr(completed, "decoder_normalize_before", False)}


def _position_of_upstream(cfg: Any, source: object, typed: str | None) -> str:
    recorded = upstream_position(settings(cfg, "model"))
    if is_from_authors_fork(cfg) and typed is None:
        raise UserError(
            f"{source} comes from the ALiBi authors' code, which does not record the position method; "
            "pass --position alibi (or sinusoidal for their baseline)"
        )
    if typed not in (None, recorded) and not (is_from_authors_fork(cfg) or has_older_format(cfg)):
        raise UserError(f"{source} was trained with {recorded} positions; drop --position {typed}")
    return typed or recorded
