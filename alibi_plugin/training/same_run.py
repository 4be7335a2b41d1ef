"""A checkpoint beside a command: what differs between the two, and which settings fine-tuning inherits."""

from argparse import ArgumentParser, Namespace
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from fairseq.models import ARCH_MODEL_REGISTRY

from alibi_plugin.checkpoints.flags import model_flags, recorded_flags, saved_flags
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import (
    State,
    check_not_from_fork,
    check_vocabulary,
    run_record,
    saved_cfg,
    settings,
)
from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE, CHANGEABLE, Role, settings_with
from alibi_plugin.options import flag
from alibi_plugin.positions import position_class
from alibi_plugin.positions.base import parse_options, with_options
from alibi_plugin.text.vocabulary import Vocabulary
from alibi_plugin.training.text import Text, shard_folders

Changes = dict[str, tuple[Any, Any]]  # by setting: the checkpoint's value, and the command's

_OF_THE_METHOD = ("position", "position_options", "alibi_slopes", "alibi_trainable_slopes", "layer_slopes")
_NOT_INHERITED = (CHANGEABLE - {"quant_noise_pq"}) | {"_name", "add_bos_token", *_OF_THE_METHOD}


class SavedRun:
    """A checkpoint that has the corpus's dictionary."""

    def __init__(self, path: Path, vocabulary: Vocabulary, state: State | None = None) -> None:
        self.path = path
        self.symbols = vocabulary.symbols
        self.state = state or read_checkpoint(path, verify=False)
        check_not_from_fork(self.state, path)
        check_vocabulary(self.state, path, vocabulary)
        self.cfg = saved_cfg(self.state)
        self.record = run_record(self.state)

    @cached_property
    def network(self) -> NetworkConfig:
        """Refused if our network can't describe the saved model."""
        return NetworkConfig.from_flags(saved_flags(self.state, self.path), self.symbols)

    def model_changes(self, cfg: Any) -> Changes:
        old, new = settings(self.cfg, "model"), settings(cfg, "model")
        with suppress(UserError):
            if now := network_of(cfg, self.symbols):
                before = self.network.canonical()
                before["output_dictionary_size"] = settings(self.cfg, "task").get("output_dictionary_size", -1)
                if new.get("decoder_layers_to_keep"):
                    del before["decoder_layers"]
                return _changes(before, now.canonical() | {"output_dictionary_size": cfg.task.output_dictionary_size})
        if old.get("_name") != new.get("_name"):
            return {"arch": (old.get("_name"), new.get("_name"))}
        ARCH_MODEL_REGISTRY[new["_name"]].add_args(own := ArgumentParser())  # its settings may hold other flags too
        names = sorted({action.dest for action in own._actions if "dropout" not in action.dest})
        return _changes({name: old.get(name) for name in names}, {name: new.get(name) for name in names})

    def training_changes(self, cfg: Any) -> Changes:
        """In the optimizer, the schedule and the batches. A limit on the run's length changes nothing by itself."""
        changes: Changes = {}
        for section in ("optimization", "optimizer", "lr_scheduler", "dataset", "common"):
            for name, values in _changes(settings(self.cfg, section), settings(cfg, section)).items():
                is_limit = name in ("max_update", "max_epoch", "stop_time_hours")
                if name in ("max_tokens", "batch_size", "seed") or not (section in ("dataset", "common") or is_limit):
                    changes[section if name == "_name" else name] = values
        return changes

    def check_same_run(self, cfg: Any, text: Text | None) -> None:
        """The same model, and the same `text` if one is given. A checkpoint without hashes is taken to be of it."""
        differences = [listed({name: each for name, each in self.model_changes(cfg).items() if name not in CHANGEABLE})]
        if text and self.record.train_text not in (None, text.train_sha256):
            differences.append("the training text differs")
        elif text:
            changed = [name for name, now in text.valid_sha256.items() if self.record.valid_text.get(name, now) != now]
            differences += [f"the text of the {split} split differs" for split in changed[:1]]
        if cause := ", ".join(filter(None, differences)):
            raise UserError(f"{self.path} is another run ({cause}); undo that, or {new_run_from(self.path)}")

    def check_same_optimizer(self, cfg: Any) -> None:
        """Its saved state would mean nothing to another."""
        if (criterion := settings(self.cfg, "criterion").get("_name")) != settings(cfg, "criterion").get("_name"):
            raise UserError(f"{self.path} was trained with another loss; to resume it, pass --criterion {criterion}")
        if (optimizer := _optimizer_of(self.cfg)) != _optimizer_of(cfg):
            raise UserError(f"{self.path} was trained with {optimizer}; pass the same, or {new_run_from(self.path)}")


def network_of(cfg: Any, symbols: list[str]) -> NetworkConfig | None:
    """The command's model, if our network can describe it."""
    model = settings(cfg, "model")
    try:
        network = NetworkConfig.from_flags(model_flags(cfg, "the command"), symbols)
    except UserError:
        if str(model.get("_name")).startswith(ARCHITECTURE):
            raise
        return None
    kept = model.get("decoder_layers_to_keep")
    return replace(network, decoder_layers=len(kept.split(","))) if kept else network


def listed(changes: Changes) -> str:
    unsaid = set(settings_with(Role.SPEED)) | ({"position_options"} if "position" in changes else set())
    shown = (name for name in changes if name not in unsaid)
    return ", ".join(f"{flag(name)} {changes[name][0]} → {changes[name][1]}" for name in shown)


def _changes(old: dict[str, Any], new: dict[str, Any]) -> Changes:
    return {name: (old[name], value) for name, value in new.items() if name in old and old[name] != value}


def _optimizer_of(cfg: Any) -> str:
    common = settings(cfg, "common")
    is_sharded = common.get("fp16") and settings(cfg, "distributed_training").get("ddp_backend") == "fully_sharded"
    if is_sharded or common.get("memory_efficient_fp16") or common.get("memory_efficient_bf16"):
        precision = "memory-efficient half precision"
    elif common.get("fp16") or common.get("bf16"):
        precision = "--fp16 or --bf16"
    else:
        precision = "--amp" if common.get("amp") else "float32"
    frozen = " and --freeze-embeddings" if settings(cfg, "model").get("freeze_embeddings") else ""
    return f"--optimizer {settings(cfg, 'optimizer').get('_name')} in {precision}{frozen}"


def new_run_from(path: Path) -> str:
    return f"start a new run from these weights: repeat the command with --finetune-from-model {path} --save-dir NEW"


def inherit_settings(args: Namespace) -> None:
    """Under `--arch transformer_lm_alibi`, --finetune-from-model supplies the model's settings that are not typed.

    fairseq calls this with the parsed command line, where a model's flag that was not typed is absent.
    """
    if not (getattr(args, "finetune_from_model", None) and hasattr(args, "max_update") and args.data):
        return
    # Once the run has saved, it no longer needs the file that it began from.
    last = Path(args.save_dir, f"checkpoint_last{args.checkpoint_suffix}.pt")
    restored = [] if args.restore_file == "checkpoint_last.pt" else [Path(args.restore_file)]
    sources = (*restored, last, Path(args.finetune_from_model))
    if not (path := next(filter(Path.is_file, sources), None)):
        return
    saved = SavedRun(path, Vocabulary.from_folder(shard_folders(args.data)[0]))
    config = saved.network
    is_ours = str(settings(saved.cfg, "model").get("_name")).startswith(ARCHITECTURE)
    if is_ours and config.position != "alibi" and not hasattr(args, "position"):
        raise UserError(f"{path} was trained with --position {config.position}; add that, or --position alibi")
    inherited = {name: value for name, value in recorded_flags(config).items() if name not in _NOT_INHERITED}
    if getattr(args, "position", "alibi") == config.position:
        inherited |= _method_settings(config, args)
    args.add_bos_token |= config.add_bos_token
    vars(args).update(inherited | vars(args))


def _method_settings(config: NetworkConfig, args: Namespace) -> dict[str, Any]:
    method = position_class(config.position)
    if method.learns_embeddings and not args.max_target_positions:
        args.max_target_positions = config.max_target_positions or config.tokens_per_sample + config.add_bos_token
    if config.position_options and hasattr(args, "position_options"):
        trained = vars(parse_options(method.Options, config.position_options))
        changed = {name: value for name, value in trained.items() if value != getattr(method.Options, name)}
        args.position_options = with_options(args.position_options, changed)
    return {name: getattr(config, name) for name in _OF_THE_METHOD}
