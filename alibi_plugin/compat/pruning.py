"""A model pruned with --decoder-layers-to-keep can be saved, loaded and resumed."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.trainer import Trainer

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.errors import UserError

_LAYER = re.compile(r"decoder\.layers\.(\d+)\.")


def _count_layers(weights: Iterable[str]) -> int:
    return len({found[1] for found in map(_LAYER.match, weights) if found})


def _is_prunable(model: Any) -> bool:
    return str(getattr(model, "_name", "")).startswith("transformer_lm") and not getattr(model, "base_layers", 0)


def _layers_to_keep(model: Any) -> list[int]:
    text = getattr(model, "decoder_layers_to_keep", None) if _is_prunable(model) else None
    return [int(layer) for layer in text.split(",")] if text else []


def _record_as_pruned(model: Any, layers: int) -> None:
    model.decoder_layers = layers
    if getattr(model, "decoder_layers_to_keep", None):
        model.decoder_layers_to_keep = None


@patch(checkpoint_utils, "prune_state_dict", expects="model_cfg.decoder_layers_to_keep = None")
def _record_what_is_left(original: Function, state_dict: dict[str, Any], model_cfg: Any) -> Any:
    keep = _layers_to_keep(model_cfg)
    if keep and max(keep) >= (layers := _count_layers(state_dict)):
        raise UserError(f"--decoder-layers-to-keep names layer {max(keep)}; choose from 0 to {layers - 1}")
    pruned = original(state_dict, model_cfg)
    if keep:
        _record_as_pruned(model_cfg, len(keep))
    return pruned


@patch(checkpoint_utils, "load_checkpoint_to_cpu", expects="overwrite_args_by_name(")
def _trust_the_weights(original: Function, path: str, arg_overrides: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Stock fairseq's pruned checkpoints record the layers that they started from."""
    state = original(path, arg_overrides, *args, **kwargs)
    model, overrides = getattr(state.get("cfg"), "model", None), arg_overrides or {}
    asked_for = {"decoder_layers", "decoder_layers_to_keep"} & {*overrides, *(overrides.get("model") or ())}
    if _is_prunable(model) and not asked_for and (layers := _count_layers(state["model"])):
        _record_as_pruned(model, layers)
    return state


@patch(Trainer, "load_checkpoint", expects="model_cfg=self.cfg.model")
def _prune_only_once(
    original: Function, self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """The command that began a pruned run also resumes it."""
    keep = _layers_to_keep(self.cfg.model)
    resumes = keep and not reset_optimizer and Path(filename).is_file()
    if resumes and _count_layers(read_checkpoint(Path(filename), verify=False)["model"]) == len(keep):
        _record_as_pruned(self.cfg.model, len(keep))
    try:
        return original(self, filename, reset_optimizer, *args, **kwargs)
    except Exception as error:  # fairseq blames any failure on the architecture
        if keep and isinstance(error.__context__, UserError):
            raise error.__context__ from None
        raise
