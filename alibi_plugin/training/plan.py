"""`--check`: a `fairseq-train` command goes as far as its first update, with weights that need no memory."""

import io
import math
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr, suppress
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from fairseq import options
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq_cli import train

from alibi_plugin.errors import UserError
from alibi_plugin.training import checks
from alibi_plugin.training.failures import fairseqs_errors_in_one_line
from alibi_plugin.training.run import Run
from alibi_plugin.training.sizes import Footprint, files_kept, free_disk_bytes, parameters_of
from alibi_plugin.training.start import Start, choose_start
from alibi_plugin.training.task import TASK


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


def parsed(words: Sequence[str]) -> Any:
    """fairseq's config for a command line, without the program's name."""
    complaint = io.StringIO()
    try:
        with (
            mock.patch("sys.argv", ["fairseq-train", *words]),
            redirect_stderr(complaint),
            fairseqs_errors_in_one_line(),
        ):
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
    rehearsal = _Rehearsal(cfg, choose_start(cfg), gpus_are_elsewhere)
    with suppress(_ReachedFirstUpdate), warnings.catch_warnings(action="ignore"):
        rehearsal.carry_out(train.main)
    return rehearsal.plan


class _ReachedFirstUpdate(BaseException):
    pass


class _Rehearsal(Run):
    plan: Plan

    def __init__(self, cfg: Any, start: Start, gpus_are_elsewhere: bool) -> None:
        super().__init__(cfg, start)
        self.gpus_are_elsewhere = gpus_are_elsewhere
        self.processes = cfg.distributed_training.distributed_world_size
        self.backend, self.sharding = cfg.distributed_training.ddp_backend, cfg.distributed_training.zero_sharding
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
        self._share_out(1, "legacy_ddp" if self.backend == "fully_sharded" else self.backend, "none")
        return task

    def _share_out(self, processes: int, backend: str, sharding: str) -> None:
        flags = self.cfg.distributed_training
        flags.distributed_world_size, flags.ddp_backend, flags.zero_sharding = processes, backend, sharding

    def begin(self) -> None:
        cfg, start = self.cfg, self.start
        training_tokens, batch_tokens, updates_an_epoch = self._open_every_shard()
        self._share_out(self.processes, self.backend, self.sharding)
        footprint = Footprint(cfg, parameters_of(self.trainer.get_model()))
        limits = [cfg.optimization.max_update, math.ceil(cfg.optimization.max_epoch * updates_an_epoch)]
        updates = min(filter(None, limits), default=None)
        notice = checks.stock_model_notice(cfg)
        network = None if notice else start.network
        self.plan = Plan(
            start=str(start),
            resumes_at=start.updates,
            finished=start.finished,
            notice=notice,
            parameters=footprint.parameters,
            tokens_per_update=batch_tokens * cfg.optimization.update_freq[0] * self.processes,
            training_tokens=training_tokens,
            updates=updates,
            updates_an_epoch=updates_an_epoch,
            precision=footprint.precision,
            device_bytes=footprint.device_bytes(network, batch_tokens, self.processes) if network else None,
            checkpoint_bytes=footprint.checkpoint_bytes,
            disk_bytes=files_kept(cfg, updates, updates_an_epoch) * footprint.checkpoint_bytes,
            free_disk_bytes=free_disk_bytes(start.folder.path),
        )
        raise _ReachedFirstUpdate

    def _open_every_shard(self) -> tuple[int, int, float]:
        """The tokens of all, those of the largest batch, and the updates of an epoch, which reads one shard."""
        tokens = most = updates = 0
        shards, batches_an_update = len(self.start.text.shards), self.processes * self.cfg.optimization.update_freq[-1]
        for epoch in range(1, shards + 1):
            batches = self.trainer.get_train_iterator(epoch)
            sizes = batches.dataset.sizes
            tokens += int(sizes.sum())
            most = max(most, *(int(sizes[each].sum()) for each in batches.frozen_batches[:99]))
            updates += math.ceil(len(batches.frozen_batches) / batches_an_update)
        return tokens, most, updates / shards
