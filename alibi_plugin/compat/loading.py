"""fairseq loads checkpoints through the allowlist, only with their own dictionary, and pruned or not."""

from pathlib import Path
from typing import IO, Any

import torch
from fairseq import checkpoint_utils
from fairseq.trainer import Trainer
from omegaconf import ValidationError

from alibi_plugin.checkpoints.flags import count_layers
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import State, check_not_from_fork, check_vocabulary, saved_cfg, settings
from alibi_plugin.compat.patching import Function, Overlay, patch, substitute
from alibi_plugin.errors import UserError
from alibi_plugin.text.vocabulary import DICTIONARY


def _load(file: IO[bytes], **_: Any) -> State:
    state = read_checkpoint(Path(file.name), mmap=False)
    check_not_from_fork(state, Path(file.name))
    return state


substitute(checkpoint_utils, "torch", Overlay(torch, load=_load), expects="torch.load(f, map_location=")


def checkpoint_files(names: str, suffix: str) -> list[Path]:
    """Those of --path that exist, under the names that fairseq will open."""
    paths = (Path(name.replace(".pt", f"{suffix}.pt")) for name in _ensemble_members(names))
    return [path for path in paths if path.is_file()]


def _ensemble_members(names: str) -> list[str]:
    """`fairseq-eval-lm` documents the list a.pt:b.pt, and passes it on as one name."""
    return [names] if "://" in names or Path(names).exists() else names.split(":")


@patch(checkpoint_utils, "load_model_ensemble_and_task", expects="tasks.setup_task(cfg.task)")
def _load_what_fits(
    original: Function,
    filenames: list[str],
    arg_overrides: Any = None,
    task: Any = None,
    strict: bool = True,
    suffix: str = "",
    num_shards: int = 1,
    state: Any = None,
) -> Any:
    members = [member for names in filenames for member in _ensemble_members(str(names))]
    for member in members:
        name = checkpoint_utils.get_maybe_sharded_checkpoint_filename(member, suffix, 0, num_shards)
        if "://" not in name and not Path(name).is_file():
            raise UserError(f"there is no checkpoint file {name}; check --path")
    files = [path for member in members for path in checkpoint_files(member, suffix)]
    if task is None:  # as with from_pretrained, where the checkpoint names the task
        if files:
            arg_overrides = _folder_of_dictionary(files[0]) | (arg_overrides or {})
        models, cfg, task = original(members, arg_overrides, None, strict, suffix, num_shards, state)
        _compare_with_task(files, task)
        return models, cfg, task
    _compare_with_task(files, task)
    try:
        return original(members, arg_overrides, task, strict, suffix, num_shards, state)
    except (RuntimeError, ValidationError) as error:  # from torch, for weights of other shapes, or from OmegaConf
        if not arg_overrides:
            raise
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"--model-overrides does not fit the checkpoint ({cause}); correct or remove it") from None


def _folder_of_dictionary(path: Path) -> dict[str, str]:
    """A checkpoint knows its corpus only by a short name, but training puts the dictionary beside it."""
    corpus = str(settings(saved_cfg(read_checkpoint(path, verify=False)), "task").get("data")).split(":")[0]
    is_only_beside = (path.parent / DICTIONARY).is_file() and not Path(corpus, DICTIONARY).is_file()
    return {"data": str(path.parent)} if is_only_beside else {}


def _compare_with_task(files: list[Path], task: Any) -> None:
    if not (vocabulary := getattr(task, "alibi_vocabulary", None)):
        return
    words = len(task.source_dictionary)
    for path in files:
        state = read_checkpoint(path, verify=False)
        check_vocabulary(state, path, vocabulary)
        trained = settings(saved_cfg(state), "task")
        if (with_bos := bool(trained.get("add_bos_token"))) != task.args.add_bos_token:
            raise UserError(f"{path} was trained {'with' if with_bos else 'without'} --add-bos-token; do the same")
        size = trained.get("output_dictionary_size", -1)
        if (size if 0 <= size < words else words) != len(task.target_dictionary):
            how = f"with --output-dictionary-size {size}" if size >= 0 else "without --output-dictionary-size"
            raise UserError(f"{path} was trained {how}; do the same")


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
    if keep and max(keep) >= (layers := count_layers(state_dict)):
        raise UserError(f"--decoder-layers-to-keep names layer {max(keep)}; choose from 0 to {layers - 1}")
    pruned = original(state_dict, model_cfg)
    if keep:
        _record_as_pruned(model_cfg, len(keep))
    return pruned


@patch(checkpoint_utils, "load_checkpoint_to_cpu", expects="overwrite_args_by_name(")
def _trust_the_weights(original: Function, path: str, arg_overrides: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Upstream's pruned checkpoints record the layers that they started from."""
    state = original(path, arg_overrides, *args, **kwargs)
    model = getattr(state.get("cfg"), "model", None)
    overrides = arg_overrides or {}
    asked_for = {"decoder_layers", "decoder_layers_to_keep"} & {*overrides, *(overrides.get("model") or ())}
    if _is_prunable(model) and not asked_for and (layers := count_layers(state["model"])):
        _record_as_pruned(model, layers)
    return state


@patch(Trainer, "load_checkpoint", expects="model_cfg=self.cfg.model")
def _prune_only_once(
    original: Function, self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
) -> Any:
    """The command that began a pruned run also resumes it."""
    keep = _layers_to_keep(self.cfg.model)
    resumes = keep and not reset_optimizer and Path(filename).is_file()
    if resumes and count_layers(read_checkpoint(Path(filename), verify=False)["model"]) == len(keep):
        _record_as_pruned(self.cfg.model, len(keep))
    return original(self, filename, reset_optimizer, *args, **kwargs)
