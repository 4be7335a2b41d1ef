"""Whether a checkpoint is of the run that a command describes, and what differs between the two."""

from argparse import ArgumentParser
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY

from alibi_plugin.checkpoints.checkpoint import model_flags
from alibi_plugin.checkpoints.reading import State, run_record, settings
from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE, Role, settings_with
from alibi_plugin.options import flag
from alibi_plugin.training.text import Text

Changes = dict[str, tuple[Any, Any]]  # by setting: the checkpoint's value, and the command's


def listed(changes: Changes) -> str:
    unsaid = set(settings_with(Role.SPEED)) | ({"position_options"} if "position" in changes else set())
    shown = (name for name in changes if name not in unsaid)
    return ", ".join(f"{flag(name)} {changes[name][0]} → {changes[name][1]}" for name in shown)


def network_of(cfg: Any, symbols: list[str]) -> NetworkConfig | None:
    """The command's model, if our network can describe it."""
    state = {"cfg": cfg, "model": {}}
    try:
        network = NetworkConfig.from_flags(model_flags(state, Path()), symbols)
    except UserError:
        if str(settings(state, "model").get("_name")).startswith(ARCHITECTURE):
            raise
        return None
    kept = settings(state, "model").get("decoder_layers_to_keep")
    return replace(network, decoder_layers=len(kept.split(","))) if kept else network


def model_changes(state: State, path: Path, cfg: Any, symbols: list[str]) -> Changes:
    old, new = settings(state, "model"), settings({"cfg": cfg}, "model")
    with suppress(UserError):  # our network can't describe the saved model
        saved = NetworkConfig.from_flags(model_flags(state, path), symbols)
        if now := network_of(cfg, symbols):
            saved = replace(saved, decoder_layers=now.decoder_layers) if new.get("decoder_layers_to_keep") else saved
            return _changes(saved.canonical(), now.canonical()) | _changes(*_output_sizes(state, cfg))
    if old.get("_name") != new.get("_name"):
        return {"arch": (old.get("_name"), new.get("_name"))}
    ARCH_MODEL_REGISTRY[new["_name"]].add_args(own := ArgumentParser())  # its settings may hold every other flag too
    names = {action.dest for action in own._actions if "dropout" not in action.dest}
    return _changes({name: old.get(name) for name in names}, {name: new.get(name) for name in sorted(names)})


def _output_sizes(state: State, cfg: Any) -> tuple[dict[str, int], dict[str, int]]:
    name = "output_dictionary_size"
    return {name: settings(state, "task").get(name, -1)}, {name: cfg.task[name]}


def training_changes(state: State, cfg: Any) -> Changes:
    """In the optimizer, the schedule and the batches. A limit on the run's length changes nothing by itself."""
    changes: Changes = {}
    for section in ("optimization", "optimizer", "lr_scheduler", "dataset", "common"):
        for name, values in _changes(settings(state, section), settings({"cfg": cfg}, section)).items():
            is_limit = name in ("max_update", "max_epoch", "stop_time_hours")
            if name in ("max_tokens", "batch_size", "seed") or not (section in ("dataset", "common") or is_limit):
                changes[section if name == "_name" else name] = values
    return changes


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    return {name: (old[name], value) for name, value in new.items() if name in old and old[name] != value}


def text_change(state: State, text: Text) -> str | None:
    """A checkpoint without hashes is taken to be of this text."""
    record = run_record(state)
    if record.train_text not in (None, text.train_sha256):
        return "the training text differs"
    changed = [split for split, now in text.valid_sha256.items() if record.valid_text.get(split, now) != now]
    return f"the text of the {changed[0]} split differs" if changed else None


def check_same_optimizer(state: State, path: Path, cfg: Any) -> None:
    """Its saved state would mean nothing to another."""
    criteria = [settings(each, "criterion").get("_name") for each in (state, {"cfg": cfg})]
    if criteria[0] != criteria[1]:
        raise UserError(f"{path} was trained with another loss; to resume it, pass --criterion {criteria[0]}")
    if (saved := _optimizer_of(state)) != _optimizer_of({"cfg": cfg}):
        raise UserError(f"{path} was trained with {saved}; pass the same, or {new_run_from(path)}")


def _optimizer_of(state: State) -> str:
    flags = settings(state, "common")
    flags["fully_sharded"] = (
        flags.get("fp16") and settings(state, "distributed_training").get("ddp_backend") == "fully_sharded"
    )
    wrappers = {
        "memory-efficient half precision": ["memory_efficient_fp16", "memory_efficient_bf16", "fully_sharded"],
        "--fp16 or --bf16": ["fp16", "bf16"],
        "--amp": ["amp"],
    }
    precision = next((name for name, any_of in wrappers.items() if any(map(flags.get, any_of))), "float32")
    return f"--optimizer {settings(state, 'optimizer').get('_name')} in {precision}"


def new_run_from(path: Path) -> str:
    return f"start a new run from these weights: repeat the command with --finetune-from-model {path} --save-dir NEW"
