"""Resuming continues the same run exactly, or says why it can't."""

import logging
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin, _MemoryEfficientFP16OptimizerMixin
from fairseq.trainer import Trainer

from alibi_plugin import checkpoint_file
from alibi_plugin.compat.dictionaries import vocabulary_of
from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_METHOD_DEFAULTS = {"attention_window": None, "alibi_slopes": None, "alibi_trainable_slopes": False}
_SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")


@mend(checkpoint_utils, "load_checkpoint", expects="checkpoint_path = cfg.restore_file")
def _stop_if_nothing_to_resume_or_do(original: Function, cfg: Any, trainer: Any, **kwargs: Any) -> Any:
    ending = f"{trainer.checkpoint_suffix or ''}.pt"
    once = None if Path(cfg.save_dir, f"checkpoint_last{ending}").exists() else cfg.continue_once
    for flag, name in (("--restore-file", cfg.restore_file), ("--continue-once", once)):
        path = (name or "").replace(".pt", ending)
        if name not in (None, "checkpoint_last.pt") and "://" not in path and not Path(path).is_file():
            raise UserError(f"{flag} {path} does not exist; correct it, or drop it to train from scratch")
    loaded = original(cfg, trainer, **kwargs)
    limits = trainer.cfg.optimization
    if 0 < limits.max_update <= trainer.get_num_updates():
        logger.info("already trained for %d updates; raise --max-update to go on", trainer.get_num_updates())
        limits.max_epoch = -1  # fairseq tests --max-update only after a step, but this before the first
    return loaded


@mend(Trainer, "load_checkpoint", expects="self.model.load_state_dict(")
def _check_it_is_the_same_run(
    original: Function, self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
) -> Any:
    path, decoder = Path(filename), getattr(self.get_model(), "decoder", None)
    if path.is_file():
        state = checkpoint_file.read_checkpoint(path, verify=False)
        if vocabulary := vocabulary_of(self.task):
            checkpoint_file.check_vocabulary(state, path, vocabulary)
        if changes := _method_changes(state, getattr(decoder, "config", None)):
            if not reset_optimizer:
                raise UserError(
                    f"{path} is another run ({changes}); choose a new --save-dir, "
                    "with --finetune-from-model to start from these weights"
                )
            logger.warning("starting from %s with a changed position method: %s", path, changes)
            # Another window leaves the method's own weights as useful as they were.
            decoder.keeps_own_positions = "--position" in changes or "--alibi" in changes  # type: ignore[union-attr]
    return original(self, filename, reset_optimizer, *args, **kwargs)


def _method_changes(state: checkpoint_file.State, config: Any) -> str:
    if not hasattr(config, "position") or checkpoint_file.is_from_authors_fork(state):
        return ""
    saved = checkpoint_file.settings(state, "model")
    defaults = {"position": checkpoint_file.stock_position(saved), **_METHOD_DEFAULTS}
    pairs = {name: (saved.get(name, default), getattr(config, name)) for name, default in defaults.items()}
    return ", ".join(f"--{name.replace('_', '-')} {old} → {new}" for name, (old, new) in pairs.items() if old != new)


def _save_half_precision_state(original: Function, self: Any) -> dict[str, Any]:
    """fairseq saves only the rounded weights and the loss scale, so a resumed run would drift."""
    state = original(self)
    counters = {name: getattr(self.scaler, name) for name in _SCALER_COUNTERS} if self.scaler else {}
    return state | {"exact": {"scaler": counters, "weights": [each.detach() for each in _master_weights(self)]}}


def _load_half_precision_state(original: Function, self: Any, state: dict[str, Any], *args: Any) -> None:
    original(self, {key: value for key, value in state.items() if key != "exact"}, *args)
    exact = state.get("exact", {"scaler": {}, "weights": []})
    if self.scaler:
        vars(self.scaler).update(exact["scaler"])
    weights = _master_weights(self)
    if [each.shape for each in weights] == [each.shape for each in exact["weights"]]:
        for weight, saved in zip(weights, exact["weights"], strict=True):
            weight.data.copy_(saved)


def _master_weights(optimizer: Any) -> list[torch.Tensor]:
    weights = getattr(optimizer, "fp32_params", [])
    return list(weights.values() if isinstance(weights, dict) else weights)


for _optimizer in (_FP16OptimizerMixin, _MemoryEfficientFP16OptimizerMixin):
    mend(_optimizer, "state_dict", expects='state_dict["loss_scale"]')(_save_half_precision_state)
    mend(_optimizer, "load_state_dict", expects='state_dict["loss_scale"]')(_load_half_precision_state)
