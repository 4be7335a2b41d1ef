"""Resuming continues the same run exactly, or says why it can't."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin, _MemoryEfficientFP16OptimizerMixin
from fairseq.trainer import Trainer

from alibi_plugin.checkpoints import reading
from alibi_plugin.checkpoints.checkpoint import model_flags
from alibi_plugin.checkpoints.reading import State
from alibi_plugin.compat.dictionaries import vocabulary_of
from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.errors import UserError, flag
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.output.files import only_writer

logger = logging.getLogger(__name__)

# Settings whose change means nothing, or gets a warning.
_FREE = {"attention_backend", "checkpoint_activations", "offload_activations"}
_NOTED = {"tokens_per_sample", "max_target_positions", "decoder_layerdrop", "quant_noise_pq"}
_NOTED |= {"dropout", "attention_dropout", "activation_dropout", "adaptive_softmax_dropout"}
_SECONDS_FOR_LAST_RUN_TO_END = 4  # a killed run's data loaders hold its lock until they notice
_SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")


_locks = ExitStack()


@mend(distributed_utils, "call_main", expects="main(cfg, **kwargs)")
def _unlock_at_the_end(original: Function, *args: Any, **kwargs: Any) -> Any:
    with _locks:
        return original(*args, **kwargs)


@mend(checkpoint_utils, "load_checkpoint", expects="checkpoint_path = cfg.restore_file")
def _claim_folder_and_check_paths(original: Function, cfg: Any, trainer: Any, **kwargs: Any) -> Any:
    check_starting_points(cfg, trainer)
    if trainer.is_data_parallel_master and not cfg.no_save and "://" not in cfg.save_dir:
        _locks.close()
        refusal = f"another run is saving into {Path(cfg.save_dir)}; wait for it, or choose another --save-dir"
        _locks.enter_context(only_writer(Path(cfg.save_dir), refusal, _SECONDS_FOR_LAST_RUN_TO_END))
    loaded = original(cfg, trainer, **kwargs)
    limits = trainer.cfg.optimization
    if 0 < limits.max_update <= trainer.get_num_updates():
        logger.info("already trained for %d updates; raise --max-update to go on", trainer.get_num_updates())
        limits.max_epoch = -1  # fairseq tests --max-update only after a step, but this before the first
    return loaded


def resumes_itself(cfg: Any) -> bool:
    """Whether the same command would go on from what this run saves."""
    own = Path(cfg.restore_file).resolve() == Path(cfg.save_dir, "checkpoint_last.pt").resolve()
    resets = cfg.reset_optimizer or cfg.reset_dataloader or cfg.reset_lr_scheduler
    return (own or cfg.restore_file == "checkpoint_last.pt") and not resets


def check_starting_points(cfg: Any, trainer: Any) -> None:
    folder, ending = Path(cfg.save_dir), f"{trainer.checkpoint_suffix or ''}.pt"
    resumes = (folder / f"checkpoint_last{ending}").exists()
    starts = {"--continue-once": cfg.continue_once, "--finetune-from-model": cfg.finetune_from_model}
    for option, name in ({"--restore-file": cfg.restore_file} | ({} if resumes else starts)).items():
        path = (name or "").replace(".pt", ending)
        if name not in (None, "checkpoint_last.pt") and "://" not in path and not Path(path).is_file():
            raise UserError(f"{option} {path} does not exist; correct it, or drop it to train from scratch")
    if resumes and not cfg.no_save and not resumes_itself(cfg):
        logger.warning(
            "this run does not continue checkpoint_last.pt in %s, and will replace it; see --continue-once", folder
        )
    start = Path(cfg.finetune_from_model or "")
    if not cfg.no_save and start.name.startswith("checkpoint") and start.resolve().parent == folder.resolve():
        raise UserError(f"this run would replace {start}, which it starts from; choose a new --save-dir")


@mend(Trainer, "load_checkpoint", expects="self.model.load_state_dict(")
def _check_it_is_the_same_run(
    original: Function, self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
) -> Any:
    path, decoder = Path(filename), getattr(self.get_model(), "decoder", self)
    loading: AbstractContextManager[None] = nullcontext()
    changed = check_same_run(path, self, reset_optimizer) if path.is_file() else None
    if changed is not None and hasattr(decoder, "keeping_own_weights"):
        loading = decoder.keeping_own_weights(changed)
    try:
        with loading:
            extra_state = original(self, filename, reset_optimizer, *args, **kwargs)
    except Exception as error:  # fairseq raises no narrower type
        if not (isinstance(cause := error.__context__, RuntimeError) and "state_dict" in str(cause)):
            raise
        misfit = str(cause).splitlines()[1].strip()[:200]
        raise UserError(f"the weights in {path} don't fit this model ({misfit}); use its sizes and parts") from None
    if extra_state and path.is_file() and not (reset_optimizer or self.cfg.checkpoint.reset_dataloader):
        _keep_the_place_in_the_epoch(path, extra_state["train_iterator"], self.cfg)
    return extra_state


def _keep_the_place_in_the_epoch(path: Path, place: dict[str, Any], cfg: Any) -> None:
    """fairseq counts each rank's batches, which means another place once their size or the ranks' number changes."""
    if not place.get("iterations_in_epoch"):
        return
    saved = reading.read_checkpoint(path, verify=False)
    before, now = reading.tokens_a_step(saved), reading.tokens_a_step({"cfg": cfg})
    if before != now:
        place["iterations_in_epoch"] = place["iterations_in_epoch"] * before // now
        logger.warning(
            "all ranks' batches now have %d tokens, not %d, so this epoch may repeat some text and skip other",
            now,
            before,
        )


def check_same_run(path: Path, trainer: Any, warm_start: bool) -> set[str] | None:
    """Returns the network's settings that differ, if that can be told."""
    if not (vocabulary := vocabulary_of(trainer.task)):
        return None
    state = reading.read_checkpoint(path, verify=False)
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
