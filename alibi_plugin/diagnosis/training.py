"""Takes a `fairseq-train` command up to its first update, with weights that need no memory, and writes nothing."""

import io
import math
import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from fairseq import optim, options, tasks
from fairseq.data import data_utils
from fairseq.dataclass.initialize import add_defaults
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.trainer import Trainer

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.compat.distributed import ZERO_ALONE, check_processes
from alibi_plugin.compat.resuming import check_starting_points
from alibi_plugin.compat.same_run import check_same_run
from alibi_plugin.compat.saving import LINK_ABOVE
from alibi_plugin.compat.training import check_needed_flags
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.network import NetworkConfig
from alibi_plugin.output.files import check_writable

_MOMENTS = {"adam": 2, "adamax": 2, "adadelta": 2, "lamb": 2, "adafactor": 0}  # the others keep one
_RUNTIME_BYTES = 1.5e9  # CUDA, NCCL and the loss's buffers


@dataclass(frozen=True)
class Plan:
    parameters: int
    tokens_per_update: int
    training_tokens: int
    updates: int | None
    resumes_at: int
    precision: str
    device_bytes: float | None  # for each process; None for another network than ours
    checkpoint_bytes: float
    disk_bytes: float
    free_disk_bytes: float


def parsed(words: Sequence[str]) -> Any:
    """fairseq's config for a command line, without the program's name."""
    complaint = io.StringIO()
    try:
        with mock.patch("sys.argv", ["fairseq-train", *words]), redirect_stderr(complaint), _as_user_error():
            cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser()))
    except SystemExit:
        cause = complaint.getvalue().rpartition("error: ")[2].strip()[:300]
        raise UserError(f"fairseq-train refuses these flags ({cause}); see `fairseq-train --help`") from None
    add_defaults(cfg)
    check_needed_flags(cfg)
    return cfg


def weightless_model(cfg: Any) -> tuple[Any, Any]:
    """With its task."""
    with _as_user_error():
        task = tasks.setup_task(cfg.task)
        with torch.device("meta"):
            model = task.build_model(cfg.model)
    model.to = lambda *args, **kwargs: model  # the trainer would move it
    return model, task


def plan_training(words: Sequence[str]) -> Plan:
    cfg = parsed(words)
    distributed = cfg.distributed_training
    processes, sharding = distributed.distributed_world_size, (distributed.zero_sharding, distributed.ddp_backend)
    run = _rehearse(cfg)
    precision = next((name for name in ("fp16", "bf16", "amp") if cfg.common[name]), "fp32")
    state = _State(run.parameters, precision in ("fp16", "bf16"), _MOMENTS.get(cfg.optimizer._name, 1))
    activations = run.network and _activation_bytes(run.network, run.batch_tokens, precision)
    checkpoint = state.saved_bytes(with_optimizer=not cfg.checkpoint.no_save_optimizer_state)
    tokens = run.batch_tokens * cfg.optimization.update_freq[0] * processes
    updates_an_epoch = run.training_tokens / len(cfg.task.data.split(os.pathsep)) / tokens  # an epoch reads one shard
    limits = [cfg.optimization.max_update, math.ceil(cfg.optimization.max_epoch * updates_an_epoch)]
    updates = min(filter(None, limits), default=None)
    files = _files_kept(cfg.checkpoint, updates, updates_an_epoch, linked=checkpoint > LINK_ABOVE)
    return Plan(
        parameters=run.parameters,
        tokens_per_update=tokens,
        training_tokens=run.training_tokens,
        updates=updates,
        resumes_at=run.resumes_at,
        precision=precision,
        device_bytes=activations + state.device_bytes(processes, *sharding) + _RUNTIME_BYTES if activations else None,
        checkpoint_bytes=checkpoint,
        disk_bytes=files * checkpoint,
        free_disk_bytes=_free_bytes(Path(cfg.checkpoint.save_dir), needed=checkpoint if files else 0),
    )


class _Rehearsed(NamedTuple):
    parameters: int
    network: NetworkConfig | None  # if the model is ours
    training_tokens: int
    batch_tokens: int
    resumes_at: int


def _rehearse(cfg: Any) -> _Rehearsed:
    """Fails where the run would. It leaves `cfg` as that of one process."""
    distributed = cfg.distributed_training
    check_processes(cfg, gpus_are_elsewhere=distributed.distributed_world_size > 1)  # this may be a login node
    if distributed.distributed_world_size == 1 and distributed.zero_sharding != "none":
        raise UserError(ZERO_ALONE)
    check_writable(Path(cfg.checkpoint.save_dir, "checkpoint_last.pt"), "--save-dir")
    model, task = weightless_model(cfg)
    parameters, config = sum(each.numel() for each in model.parameters()), getattr(model.decoder, "config", None)
    with _as_user_error(), warnings.catch_warnings(action="ignore"):
        trainer = _trainer(cfg, task, model)
        network = config if isinstance(config, NetworkConfig) else None
        return _Rehearsed(parameters, network, *_open_data(trainer), _open_checkpoint(trainer))


def _free_bytes(folder: Path, needed: float) -> int:
    existing = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    if (free := shutil.disk_usage(existing).free) < needed:
        raise UserError(f"a checkpoint needs {needed / 1e9:.1f} GB, and {folder} has {free / 1e9:.1f}; make room")
    return free


@contextmanager
def _as_user_error() -> Iterator[None]:
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:  # fairseq asserts, and raises bare exceptions
        raise UserError(f"fairseq-train would stop ({first_line(error)[:300]}); check the flags and the data") from None


def _trainer(cfg: Any, task: Any, model: Any) -> Any:
    """As one process on the CPU."""
    criterion, distributed = task.build_criterion(cfg.criterion), cfg.distributed_training
    cfg.common.cpu, distributed.distributed_world_size = True, 1
    if distributed.ddp_backend == "fully_sharded":
        distributed.ddp_backend = "legacy_ddp"
    data_utils.raise_if_valid_subsets_unintentionally_ignored(cfg)
    for split in ["valid"] if cfg.dataset.combine_valid_subsets else cfg.dataset.valid_subset.split(","):
        task.load_dataset(split, combine=bool(cfg.dataset.combine_valid_subsets), epoch=1)
    trainer = Trainer(cfg, task, model, criterion)
    distributed.zero_sharding = "none"
    trainer.lr_step_begin_epoch(1)  # which builds the optimizer and its schedule
    (weight := torch.nn.Parameter(torch.ones(2, 2))).sum().backward()
    optim.build_optimizer(cfg.optimizer, [weight]).step()
    return trainer


def _open_data(trainer: Any) -> tuple[int, int]:
    """The tokens of all shards, and those of the largest batch."""
    tokens = most = 0
    for shard in range(1, len(trainer.cfg.task.data.split(os.pathsep)) + 1):
        batches = trainer.get_train_iterator(shard, disable_iterator_cache=True)
        sizes = batches.dataset.sizes
        tokens += int(sizes.sum())
        most = max(most, *(int(sizes[each].sum()) for each in batches.frozen_batches[:99]))
    return tokens, most


def _open_checkpoint(trainer: Any) -> int:
    """The updates that the run has behind it."""
    settings = trainer.cfg.checkpoint
    check_starting_points(settings, trainer)
    own = Path(settings.save_dir, "checkpoint_last.pt") if settings.restore_file == "checkpoint_last.pt" else None
    path = own or Path(settings.restore_file)
    warm_start = settings.reset_optimizer or not path.is_file()
    if not path.is_file() and (start := settings.finetune_from_model or settings.continue_once):
        path, warm_start = Path(start), bool(settings.finetune_from_model)
    if not path.is_file():
        return 0
    state = read_checkpoint(path, verify=False)
    if not warm_start:
        check_same_run(state, path, trainer, warm_start)
    trainer.load_checkpoint(str(path), reset_optimizer=True, reset_meters=True)
    return 0 if warm_start or not state.get("last_optimizer_state") else state["optimizer_history"][-1]["num_updates"]


@dataclass(frozen=True)
class _State:
    """The weights, their gradients and the optimizer's moments."""

    parameters: int
    is_half: bool  # then there are float32 weights and gradients too
    moments: int

    def device_bytes(self, processes: int, zero_sharding: str, backend: str) -> float:
        if backend == "fully_sharded":
            return self.parameters * (2 * self.is_half + 8 + 4 * self.moments) / processes
        return self.parameters * (4 * self.is_half + 8 + 4 * self.moments / (processes if zero_sharding == "os" else 1))

    def saved_bytes(self, with_optimizer: bool) -> float:
        optimizer = 4 * self.moments + 4 * self.is_half
        return self.parameters * (4 + optimizer * with_optimizer)


def _activation_bytes(config: NetworkConfig, tokens: int, precision: str) -> float:
    hidden = (4 if config.gated_ffn else 2) * config.decoder_ffn_embed_dim
    layer = (11 if config.qk_norm else 9) * config.width + hidden
    recomputed = config.checkpoint_activations or config.offload_activations
    values = config.decoder_layers * (config.width if recomputed else layer) + 2 * layer
    return tokens * values * (4 if precision == "fp32" else 2)


def _files_kept(settings: Any, updates: int | None, updates_an_epoch: float, linked: bool) -> float:
    """At most, with the one that is being written. For a run with no end, those of its first epoch."""
    if settings.no_save:
        return 0
    updates_in_all = updates or updates_an_epoch

    def kept(written: float, limit: int) -> int:
        return math.floor(min(written, limit) if limit > 0 else written)

    every = settings.save_interval_updates
    by_updates = kept(updates_in_all / every, settings.keep_interval_updates) if every > 0 else 0
    epochs = 0 if settings.no_epoch_checkpoints else updates_in_all / updates_an_epoch / settings.save_interval
    best_and_last = 2 + max(0, settings.keep_best_checkpoints)
    return by_updates + kept(epochs, settings.keep_last_epochs) + best_and_last + (1 if linked else 2)
