"""Whether a checkpoint is of the run that would go on from it: the same words, network, loss and optimizer."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from alibi_plugin.checkpoints import reading
from alibi_plugin.checkpoints.checkpoint import model_flags
from alibi_plugin.checkpoints.reading import State
from alibi_plugin.compat.dictionaries import vocabulary_of
from alibi_plugin.errors import UserError, flag
from alibi_plugin.network import NetworkConfig, Transformer

logger = logging.getLogger(__name__)

# Settings whose change means nothing, or gets a warning.
_FREE = {"attention_backend", "checkpoint_activations", "offload_activations"}
_NOTED = {"tokens_per_sample", "max_target_positions", "decoder_layerdrop", "quant_noise_pq"}
_NOTED |= {"dropout", "attention_dropout", "activation_dropout", "adaptive_softmax_dropout"}


def check_same_run(state: State, path: Path, trainer: Any, warm_start: bool) -> set[str] | None:
    """Returns the network's settings that differ, if that can be told."""
    if not (vocabulary := vocabulary_of(trainer.task)):
        return None
    reading.check_vocabulary(state, path, vocabulary)
    if reading.is_from_authors_fork(state):
        return None
    configs = _configs(state, path, trainer, vocabulary.symbols)
    changed = _check_changes(path, *configs, warm_start) if configs else None
    if not warm_start and state.get("last_optimizer_state"):
        _check_same_optimisation(path, state, trainer)
    elif not warm_start:
        logger.warning("%s has no optimizer state, so the updates and their schedule start again from 0", path)
    return changed


def _check_same_optimisation(path: Path, state: State, trainer: Any) -> None:
    if state["optimizer_history"][-1]["criterion_name"] != type(trainer.get_criterion()).__name__:
        name = reading.settings(state, "criterion").get("_name")
        raise UserError(f"{path} was trained with another loss; to resume it, pass --criterion {name}")
    if (saved := _optimizer_of(state)) != _optimizer_of({"cfg": trainer.cfg}):
        raise UserError(f"{path} was trained with {saved}; pass the same, or start afresh with --finetune-from-model")


def _optimizer_of(state: State) -> str:
    common = reading.settings(state, "common")
    wrappers: dict[str, tuple[str, ...]] = {
        "memory-efficient half precision": ("memory_efficient_fp16", "memory_efficient_bf16")
    }
    wrappers |= {"--fp16 or --bf16": ("fp16", "bf16"), "--amp": ("amp",)}
    precision = next((name for name, flags in wrappers.items() if any(map(common.get, flags))), "float32")
    return f"--optimizer {reading.settings(state, 'optimizer').get('_name')} in {precision}"


def _configs(state: State, path: Path, trainer: Any, symbols: list[str]) -> tuple[NetworkConfig, NetworkConfig] | None:
    """The saved run's and this one's, if both are models that our network can describe."""
    cfg, model = trainer.cfg, trainer.get_model()
    try:
        saved = NetworkConfig.from_flags(model_flags(state, path), symbols)
        if isinstance(getattr(model, "decoder", None), Transformer):
            now = model.decoder.config
        else:
            running = {
                "cfg": {"model": cfg.model, "task": cfg.task},
                "model": dict(model.named_buffers()) | dict(model.named_parameters()),
            }
            now = NetworkConfig.from_flags(model_flags(running, path), symbols)
    except UserError:
        return None
    pruned = getattr(cfg.model, "decoder_layers_to_keep", None)
    return replace(saved, decoder_layers=now.decoder_layers) if pruned else saved, now


def _check_changes(path: Path, saved: NetworkConfig, now: NetworkConfig, warm_start: bool) -> set[str]:
    """Returns the settings that differ. A resumed run may change how it is trained, but not what it computes."""
    old, new = saved.spelt_out(), now.spelt_out()
    changed = {name: f"{flag(name)} {old[name]} → {new[name]}" for name in new if old[name] != new[name]}
    listed = ", ".join(text for name, text in changed.items() if name not in _FREE)
    if not warm_start and changed.keys() - _FREE - _NOTED:
        raise UserError(
            f"{path} is another run ({listed}); choose a new --save-dir, "
            "with --finetune-from-model to start from these weights"
        )
    if listed:
        logger.warning("%s %s with other settings: %s", "starting from" if warm_start else "resuming", path, listed)
    return set(changed)
