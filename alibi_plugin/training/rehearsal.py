"""Trying a `fairseq-train` command without writing anything.

`--check` goes as far as the first update, with weights that need no memory. `--time` makes a few real updates.
"""

import copy
import io
import json
import math
import os
import resource
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from fairseq import options, utils
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import train

from alibi_plugin.compat.parsing import TASK
from alibi_plugin.errors import UserError
from alibi_plugin.training import checks, stopping
from alibi_plugin.training.run import Run
from alibi_plugin.training.sizes import Footprint, files_kept, free_disk_bytes, names_of_a_save, parameters_of
from alibi_plugin.training.start import Kind, Start, agreed_start, choose_start

_WARM_UP_SHARE = 0.15  # of the timed updates. They compile kernels and fill the allocator, and are not counted.
_VALID_BATCHES = 16  # that are timed


@dataclass(frozen=True)
class Plan:
    start: str
    resumes_at: int
    finished: str | None  # the flag that leaves nothing to train
    notice: str | None
    parameters: int
    tokens_per_update: int
    training_tokens: int
    updates: int | None
    updates_an_epoch: float
    precision: str
    device_bytes: float | None  # for each process; None for another network than ours
    checkpoint_bytes: float
    disk_bytes: float
    free_disk_bytes: float


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    peak_bytes: int  # of one process: on its GPU, or else on the host
    seconds_an_update: float
    seconds_a_validation: float
    seconds_a_save: float  # without the disk's own time

    def hours(self, cfg: Any, updates: int, updates_an_epoch: float) -> float:
        """For a whole run of so many updates."""
        epochs = int(updates / updates_an_epoch)
        saves = _multiples(cfg.checkpoint.save_interval_updates, updates)
        validations = saves | _multiples(cfg.dataset.validate_interval_updates, updates)
        batches = cfg.optimization.update_freq  # by epoch. The first was timed, and the last holds from then on.
        seconds = updates * self.seconds_an_update * batches[-1] / batches[0]
        seconds += (len(saves) + epochs // cfg.checkpoint.save_interval) * self.seconds_a_save
        seconds += (len(validations) + epochs // cfg.dataset.validate_interval) * self.seconds_a_validation
        return min(seconds / 3600, cfg.optimization.stop_time_hours or seconds)


def _multiples(interval: int, updates: int) -> set[int]:
    """With the last update, at which every run validates and saves."""
    return {*(range(interval, updates, interval) if interval > 0 else ()), updates}


def parsed(words: Sequence[str]) -> Any:
    """fairseq's config for a command line, without the program's name."""
    argv = ["fairseq-train", *words]
    complaint = io.StringIO()
    try:
        with mock.patch("sys.argv", argv), redirect_stderr(complaint), checks.fairseqs_errors_in_one_line():
            cfg = convert_namespace_to_omegaconf(options.parse_args_and_arch(options.get_training_parser()))
    except SystemExit:
        cause = complaint.getvalue().rpartition("error: ")[2].strip()[:300]
        raise UserError(f"fairseq-train refuses these flags ({cause}); see `fairseq-train --help`") from None
    if getattr(cfg.task, "_name", None) != TASK:
        raise UserError(f"only the training of a language model can be checked; add --task {TASK}")
    return cfg


def plan_training(words: Sequence[str]) -> Plan:
    """Fails where the run would, since it is the same code, and writes nothing."""
    cfg = parsed(words)
    # A run of several processes may be checked on a login node.
    gpus_are_elsewhere = cfg.distributed_training.distributed_world_size > 1 and not cfg.common.cpu
    checks.check_flags(cfg, gpus_are_elsewhere)
    run = _CheckedRun(cfg, choose_start(cfg), gpus_are_elsewhere)
    with suppress(_Done), warnings.catch_warnings(action="ignore"):
        run.carry_out(train.main)
    return run.plan


class _Done(BaseException):
    """Leaves fairseq's loop."""


class _CheckedRun(Run):
    plan: Plan

    def __init__(self, cfg: Any, start: Start, gpus_are_elsewhere: bool) -> None:
        super().__init__(cfg, start)
        self.gpus_are_elsewhere = gpus_are_elsewhere
        self.as_typed = copy.deepcopy(cfg)  # the check itself runs in one process
        cfg.common.log_file = None

    def setup_task(self, cfg: Any) -> Any:
        task = super().setup_task(cfg)

        def build_without_weights(model_cfg: Any, build: Any = task.build_model) -> Any:
            with torch.device("meta"):
                model = build(model_cfg)
            model.to = lambda *args, **kwargs: model  # the trainer would move it
            return model

        task.build_model = build_without_weights
        self.cfg.common.cpu = True
        distributed = self.cfg.distributed_training
        distributed.distributed_world_size = 1
        distributed.zero_sharding = "none"
        if distributed.ddp_backend == "fully_sharded":
            distributed.ddp_backend = "legacy_ddp"
        return task

    def begin(self) -> None:
        cfg, start = self.as_typed, self.start
        processes = cfg.distributed_training.distributed_world_size
        training_tokens, batch_tokens, updates_an_epoch = self._open_every_shard(processes)
        footprint = Footprint(cfg, parameters_of(self.trainer.get_model()))
        limits = [cfg.optimization.max_update, math.ceil(cfg.optimization.max_epoch * updates_an_epoch)]
        updates = min(filter(None, limits), default=None)
        notice = checks.upstream_model_notice(cfg)
        network = None if notice else start.network
        self.plan = Plan(
            start=str(start),
            resumes_at=start.updates,
            finished=start.finished,
            notice=notice,
            parameters=footprint.parameters,
            tokens_per_update=batch_tokens * cfg.optimization.update_freq[0] * processes,
            training_tokens=training_tokens,
            updates=updates,
            updates_an_epoch=updates_an_epoch,
            precision=footprint.precision,
            device_bytes=footprint.device_bytes(network, batch_tokens, processes) if network else None,
            checkpoint_bytes=footprint.checkpoint_bytes,
            disk_bytes=files_kept(cfg, updates, updates_an_epoch) * footprint.checkpoint_bytes,
            free_disk_bytes=free_disk_bytes(start.folder.path),
        )
        raise _Done

    def _open_every_shard(self, processes: int) -> tuple[int, int, float]:
        """The tokens of all, those of the largest batch, and the updates of an epoch, which reads one shard."""
        tokens = most = updates = 0
        shards = len(self.start.text.shards)
        batches_an_update = processes * self.cfg.optimization.update_freq[-1]
        for epoch in range(1, shards + 1):
            batches = self.trainer.get_train_iterator(epoch)
            sizes = batches.dataset.sizes
            tokens += int(sizes.sum())
            most = max(most, *(int(sizes[each].sum()) for each in batches.frozen_batches[:99]))
            updates += math.ceil(len(batches.frozen_batches) / batches_an_update)
        return tokens, most, updates / shards


def time_training(words: Sequence[str], updates: int) -> Timing | None:
    """Starts the run's processes as `fairseq-train` would. Under `torchrun`, only rank 0 gets the result."""
    cfg = parsed(words)
    checks.check_flags(cfg)
    cfg.common.log_file = cfg.common.tensorboard_logdir = cfg.common.wandb_project = cfg.common.aim_repo = None
    cfg.common.log_format = "none"
    with tempfile.TemporaryDirectory() as folder, stopping.signals_passed_to_ranks():
        result = Path(folder, "timing.json")
        distributed_utils.call_main(cfg, partial(_time_in_rank, updates, result))
        return Timing(**json.loads(result.read_bytes())) if result.exists() else None


def _time_in_rank(updates: int, result: Path, cfg: Any) -> None:
    """From fresh weights, which take as long as trained ones."""
    with stopping.ending_every_rank():
        utils.import_user_module(cfg.common)
        start = agreed_start(cfg)
        run = _TimedRun(cfg, Start(Kind.FRESH, start.folder, start.text, start.network), updates)
        with suppress(_Done):
            run.carry_out(train.main)
        if run.trainer.is_data_parallel_master:
            result.write_text(json.dumps(vars(run.timing)))


class _TimedRun(Run):
    timing: Timing

    def __init__(self, cfg: Any, start: Start, updates: int) -> None:
        super().__init__(cfg, start)
        self.updates = updates
        self.saves = names_of_a_save(cfg) > 0
        self.validates = not cfg.dataset.disable_validation
        self.marks: dict[int, np.ndarray] = {}  # by update: the time, and the tokens so far
        cfg.checkpoint.no_save = True

    def begin(self) -> None:
        self.try_validation()
        self.cfg.dataset.disable_validation = True

    def save(self, *_: Any) -> None:
        """fairseq would make the save folder even under --no-save."""

    def between_updates(self) -> None:
        if self.trainer.get_num_updates() >= self.updates:
            self.finish()
        self.marks[self.trainer.get_num_updates()] = self._mark()

    def _mark(self) -> np.ndarray:
        tokens = self.trainer.metrics.current_record().tokens  # first, since this waits for the device
        return np.array([time.perf_counter(), tokens])

    def finish(self) -> None:
        if not (done := self.trainer.get_num_updates()):
            raise UserError("the run ends before its first update; raise --lr or lower --stop-min-lr")
        first = min(done - 1, max(1, int(done * _WARM_UP_SHARE)))
        seconds, tokens = (self._mark() - self.marks[first]).tolist()
        self.timing = Timing(
            tokens_per_second=tokens / seconds,
            seconds_an_update=seconds / (done - first),
            seconds_a_validation=self._seconds_a_validation() if self.validates else 0,
            peak_bytes=_peak_bytes(self.trainer.cuda),
            seconds_a_save=_seconds(self._serialise) if self.saves else 0,
        )
        raise _Done

    def _seconds_a_validation(self) -> float:
        """Each part is timed on the start of a split, and scaled to the whole."""
        trainer, seconds = self.trainer, 0.0
        for split in self.start.text.valid:
            batches = trainer.get_valid_iterator(split)
            steps = min(len(batches), (self.cfg.dataset.max_valid_steps or len(batches)) + 1)
            tried = batches.frozen_batches[:_VALID_BATCHES]
            seconds += _seconds(partial(self.score, split, tried)) * steps / len(tried)
            if self.validation.lengths:
                whole = len(self.validation.ids[split])
                tokens = sum(batches.dataset.sizes[each].sum() for each in tried)
                tokens = min(whole, max(int(tokens), *self.validation.lengths) * trainer.data_parallel_world_size)
                seconds += _seconds(partial(self.validation.nll, split, tokens)) * whole / tokens
        return seconds

    def _serialise(self) -> None:
        self.trainer.consolidate_optimizer()
        if self.trainer.should_save_checkpoint_on_current_rank or self.trainer.is_fsdp:
            with Path(os.devnull).open("wb") as nowhere:
                torch.save(utils.move_to_cpu(self.trainer.state_dict()), nowhere)


def _seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def _peak_bytes(on_gpu: bool) -> int:
    if on_gpu:  # fairseq resets the peaks at each update, but torch gives no memory back
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
