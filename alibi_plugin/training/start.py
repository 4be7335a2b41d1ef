"""The one function that decides how a run starts. It reads the save folder and the flags, and writes nothing."""

import logging
from contextlib import suppress
from dataclasses import dataclass, field, replace
from enum import Enum
from pathlib import Path
from typing import Any

import torch.distributed as dist

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import (
    RESETS,
    Origin,
    RunRecord,
    State,
    named_origin,
    run_record,
    saved_cfg,
    settings,
    updates_of,
)
from alibi_plugin.errors import UserError
from alibi_plugin.names import path_sha256, short_name
from alibi_plugin.network import NetworkConfig
from alibi_plugin.options import flag
from alibi_plugin.text.vocabulary import Vocabulary
from alibi_plugin.training.epochs import Layout
from alibi_plugin.training.same_run import Changes, SavedRun, network_of, new_run_from
from alibi_plugin.training.saving import SaveFolder, each_rank_saves
from alibi_plugin.training.schedule import warn_of_moved_decay
from alibi_plugin.training.text import Text, shared_vocabulary
from alibi_plugin.training.validation import measure_of

logger = logging.getLogger(__name__)

_TYING = ("share_decoder_input_output_embed", "tie_adaptive_weights", "tie_adaptive_proj")


class Kind(Enum):
    FRESH = "starts afresh"
    FINETUNE = "starts from the weights of"
    FROM_FILE = "starts from"
    RESUME = "resumes from"
    STEP_BACK = "steps back to"


@dataclass
class Start:
    kind: Kind
    folder: SaveFolder
    text: Text
    network: NetworkConfig | None  # if ours can describe the model
    path: Path | None = None  # the checkpoint to load
    resets: set[str] = field(default_factory=set)  # of RESETS: what is not taken from it
    updates: int = 0
    epoch: int = 1
    record: RunRecord = field(default_factory=RunRecord)
    changes: Changes = field(default_factory=dict)  # between that checkpoint's settings and the command's
    layout: Layout | None = None  # of its epoch
    keeps_schedule: bool = False  # whether the schedule's own state, such as its best loss, still holds
    has_average: bool = False  # whether the run goes on with the checkpoint's EMA
    best: float | None = None  # the loss that a new checkpoint_best.pt must beat
    later_work: list[Path] = field(default_factory=list)  # files that the first save gives names of their own
    other_best: list[Path] = field(default_factory=list)  # the same, for the first save after a validation
    finished: str | None = None  # the flag that leaves nothing to train

    def __str__(self) -> str:
        return self.kind.value if self.path is None else f"{self.kind.value} {self.path}, at update {self.updates:,}"


def agreed_start(cfg: Any) -> Start:
    """Rank 0 chooses for all, unless each has checkpoints of its own."""
    if not dist.is_initialized() or each_rank_saves(cfg):
        return choose_start(cfg)
    chosen: list[Any] = [choose_start(cfg) if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(chosen)
    return chosen[0]


def choose_start(cfg: Any) -> Start:
    """docs/runs.md has this as a table."""
    vocabulary = shared_vocabulary(cfg.task.data)
    network = network_of(cfg, vocabulary.symbols)
    folder = SaveFolder(cfg)
    restore = folder.file_to_restore(cfg.checkpoint.restore_file)
    resets = {name for name in RESETS if cfg.checkpoint[name]}
    if last := _read_last(folder, vocabulary, can_do_without=restore is not None and folder.holds(restore)):
        text = Text(cfg, vocabulary, last.record.hashes)
        last.check_same_run(cfg, text)
        kind, path, resets = _with_last(last.record, restore, folder, cfg.checkpoint, text, resets)
        saved: SavedRun | None = last if path == last.path else SavedRun(path, vocabulary)
    else:
        kind, source = _without_last(restore, folder, cfg, resets)
        saved = SavedRun(source, vocabulary) if source else None
        text = Text(cfg, vocabulary, saved.record.hashes if saved else {})
        if kind == Kind.FINETUNE:
            resets = set(RESETS)
        elif saved and kind == Kind.STEP_BACK:  # the file stands for the last checkpoint
            last = saved
            last.check_same_run(cfg, text)
            resets -= set(last.record.resets)

    start = Start(kind, folder, text, network, resets=resets)
    if saved:
        _take_over(start, saved, cfg)
    _complete_record(start, cfg, so_far=last.record if last else RunRecord())
    _choose_best(start, cfg)
    if start.finished and kind != Kind.RESUME:
        raise UserError(f"{start.path} has already reached {start.finished}, so nothing would be trained; raise that")
    start.later_work = folder.later_than(start.epoch, start.updates)
    if kind == Kind.STEP_BACK:
        start.later_work.append(folder.last)
    return start


def _with_last(
    record: RunRecord, restore: Path | None, folder: SaveFolder, flags: Any, text: Text, resets: set[str]
) -> tuple[Kind, Path, set[str]]:
    if (typed := flags.finetune_from_model) and not _is_origin(Path(typed), record.finetuned_from, text):
        before = (record.finetuned_from or {}).get("name")
        raise UserError(
            f"{folder.last} is another run (--finetune-from-model {before} → {typed}); repeat its own command to "
            f"resume it, choose a new --save-dir, or {new_run_from(folder.last)}"
        )
    if restore and not _is_origin(restore, record.restored_from, text):
        was_done = set(record.resets) if folder.holds(restore) else set()  # when the run began
        return Kind.STEP_BACK, _existing(restore, "--restore-file"), resets - was_done
    resets = resets - set(record.resets)  # the same command again does not reset again
    return Kind.STEP_BACK if "reset_optimizer" in resets else Kind.RESUME, folder.last, resets


def _without_last(restore: Path | None, folder: SaveFolder, cfg: Any, resets: set[str]) -> tuple[Kind, Path | None]:
    flags = cfg.checkpoint
    if folder.checkpoints() and not flags.no_save:
        return Kind.STEP_BACK, _one_of_the_checkpoints(restore, folder, flags)
    if flags.finetune_from_model:
        if resets or restore or flags.continue_once:
            other = flag(min(resets, default="restore_file" if restore else "continue_once"))
            raise UserError(f"--finetune-from-model starts a new run, and can't go with {other}; remove one")
        return Kind.FINETUNE, _existing(Path(flags.finetune_from_model), "--finetune-from-model")
    if flags.restore_file != "checkpoint_last.pt":
        return Kind.FROM_FILE, _existing(restore or folder.last, "--restore-file")
    if flags.continue_once:
        return Kind.FROM_FILE, _existing(Path(flags.continue_once), "--continue-once")
    if getattr(cfg.model, "decoder_layers_to_keep", None):
        raise UserError("--decoder-layers-to-keep has no model to prune; add --finetune-from-model")
    return Kind.FRESH, None


def why_finished(cfg: Any, updates: int, next_epoch: int, seconds: float, patience: dict[str, Any]) -> str | None:
    """The flag whose limit the run has reached."""
    limits = cfg.optimization
    reached = {
        "--max-update": 0 < limits.max_update <= updates,
        "--max-epoch": 0 < limits.max_epoch < next_epoch,
        "--stop-time-hours": 0 < limits.stop_time_hours < seconds / 3600,
        "--patience": 0 < cfg.checkpoint.patience <= patience.get("num_runs", 0),
    }
    return next((name for name, is_reached in reached.items() if is_reached), None)


def _read_last(folder: SaveFolder, vocabulary: Vocabulary, can_do_without: bool) -> SavedRun | None:
    if not folder.last.exists():
        return None
    try:
        state = read_checkpoint(folder.last, verify=False)
    except UserError:  # a step back to another of the folder's checkpoints is the remedy for a damaged one
        if can_do_without:
            return None
        raise
    return SavedRun(folder.last, vocabulary, state)


def _existing(path: Path, option: str) -> Path:
    if not path.is_file():
        raise UserError(f"{option} {path} does not exist; correct it, or drop it")
    return path


def _one_of_the_checkpoints(restore: Path | None, folder: SaveFolder, flags: Any) -> Path:
    if restore and folder.holds(restore):
        return _existing(restore, "--restore-file")
    if (origin := flags.finetune_from_model) and folder.holds(Path(origin)):
        raise UserError(f"this run would replace {origin}, which it starts from; choose a new --save-dir")
    newest = max(folder.checkpoints(), key=lambda path: path.stat().st_mtime)
    raise UserError(
        f"{folder.path} has checkpoints that this run would replace, and no {folder.last.name} to resume from; "
        f"choose a new --save-dir, or go on from one with --restore-file {newest}"
    )


def _is_origin(path: Path, origin: Origin | None, text: Text) -> bool:
    """By name or by content, since the file may have been moved, replaced or deleted since."""
    if not origin:
        return False
    has_name = origin["typed"] == path_sha256(path) or origin.get("real") == path_sha256(path.resolve())
    if "sha256" not in origin:  # it is known only from the settings of a checkpoint without a record
        return has_name or origin["name"] == short_name(path)
    if not path.is_file():
        return has_name
    has_content = text.file_sha256(path) == origin["sha256"]
    if has_name and not has_content:
        logger.warning("%s has changed since this run started from it, and is not read; to use it, rename it", path)
    return has_name or has_content


def _take_over(start: Start, saved: SavedRun, cfg: Any) -> None:
    """Decides what the run keeps of the checkpoint that it loads."""
    path = start.path = saved.path
    extra = saved.state.get("extra_state") or {}
    has_record = saved.record.train_text is not None
    keeps_count = "reset_optimizer" not in start.resets
    if keeps_count:
        saved.check_same_run(cfg, text=None)
    if keeps_count and saved.state.get("last_optimizer_state"):
        saved.check_same_optimizer(cfg)
    elif keeps_count:
        keeps_count = start.kind == Kind.RESUME or has_record
        lost = "its moments start" if keeps_count else "its moments, the updates and their schedule start"
        logger.warning("%s has no optimizer state, so %s again from 0", path, lost)
    if has_record and saved.record.train_text != start.text.train_sha256 and "reset_dataloader" not in start.resets:
        logger.warning("%s was trained on other text, so the run begins at epoch 1, with the first shard", path)
        start.resets.add("reset_dataloader")
    if "reset_dataloader" not in start.resets:
        start.epoch = extra.get("train_iterator", {}).get("epoch", 1)

    start.changes = saved.model_changes(cfg)
    if tied := [flag(name) for name in _TYING if start.changes.get(name) == (False, True)]:
        raise UserError(f"{path} has separate input and output weights, and tying them would lose one; drop {tied[0]}")
    start.layout = Layout.of(saved.cfg, cuts=has_record)
    start.record = RunRecord(lengths=saved.record.lengths)
    if keeps_count:
        _keep_count(start, saved, extra, cfg)
    else:
        start.resets |= {"reset_optimizer", "reset_lr_scheduler", "reset_meters"}
        start.finished = why_finished(cfg, 0, start.epoch, 0, {})


def _keep_count(start: Start, saved: SavedRun, extra: dict[str, Any], cfg: Any) -> None:
    """The run goes on from the checkpoint's update, with as much of its progress as still holds."""
    start.changes |= saved.training_changes(cfg)
    start.updates = updates_of(saved.state)
    warn_of_moved_decay(settings(saved.cfg, "lr_scheduler"), settings(cfg, "lr_scheduler"), start.updates)
    start.has_average = "ema" in extra
    is_comparable = _saved_measure(saved.state, start.text) == measure_of(cfg, start.text)
    has_new_schedule = "reset_lr_scheduler" in start.resets or "lr_scheduler" in start.changes
    start.keeps_schedule = is_comparable and not has_new_schedule
    if start.kind == Kind.FROM_FILE:  # a new run, with its own best checkpoint and metrics
        start.record.tokens = saved.record.tokens
    else:
        start.record = replace(saved.record, patience=saved.record.patience if is_comparable else {})
    if start.kind == Kind.RESUME and is_comparable:
        start.best = extra.get("best")
    seconds = float(extra.get("previous_training_time", 0))
    start.finished = why_finished(cfg, start.updates, start.epoch, seconds, start.record.patience)
    if start.finished:
        read_checkpoint(saved.path)  # a run that trains has its checksums verified as fairseq loads it


def _complete_record(start: Start, cfg: Any, so_far: RunRecord) -> None:
    """Whatever a run steps back to, it still has the origins that this folder's record has `so_far`."""
    record, text, path = start.record, start.text, start.path
    record.finetuned_from, record.restored_from = so_far.finetuned_from, so_far.restored_from
    if path is not None and path != start.folder.last:
        origin = named_origin(path) | {"real": path_sha256(path.resolve()), "sha256": text.file_sha256(path)}
        setattr(record, "finetuned_from" if start.kind == Kind.FINETUNE else "restored_from", origin)
    if record.lengths[-1:] != [cfg.task.tokens_per_sample]:
        record.lengths = [*record.lengths, cfg.task.tokens_per_sample]
    record.position_options = (start.network and start.network.canonical()["position_options"]) or {}
    record.train_text = text.train_sha256
    record.valid_text = record.valid_text | text.valid_sha256
    record.hashes = text.hashes
    record.resets = [name for name in RESETS if cfg.checkpoint[name]]
    record.measure = measure_of(cfg, text)


def _saved_measure(state: State, text: Text) -> list[Any] | None:
    return run_record(state).measure or measure_of(saved_cfg(state), text, is_released=True)


def _choose_best(start: Start, cfg: Any) -> None:
    """checkpoint_best.pt gives way only to a better loss on the same text at the same length."""
    if not start.folder.best.exists():
        return
    loss = None
    with suppress(UserError):  # a damaged one is kept apart too
        state = read_checkpoint(start.folder.best, verify=False)
        if _saved_measure(state, start.text) == start.record.measure:
            loss = state["extra_state"].get("val_loss")
    if loss is None:
        start.other_best = start.folder.best_checkpoints()
    else:
        better = max if cfg.checkpoint.maximize_best_checkpoint_metric else min
        start.best = loss if start.best is None else better(loss, start.best)
