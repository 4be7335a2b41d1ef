"""`--time`: a few real updates and a little validation, from which the whole run's hours follow."""

import json
import os
import resource
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fairseq import utils
from fairseq.distributed import utils as distributed_utils
from fairseq_cli import train

from alibi_plugin.errors import UserError
from alibi_plugin.training import checks, failures, signals
from alibi_plugin.training.plan import Plan, parsed
from alibi_plugin.training.run import Run
from alibi_plugin.training.sizes import names_of_a_save
from alibi_plugin.training.start import Kind, Start, agreed_start

_WARM_UP_SHARE = 0.15  # of the updates. They compile kernels and fill the allocator, and are not counted.
_VALID_BATCHES = 16


@dataclass(frozen=True)
class Timing:
    tokens_per_second: float
    peak_bytes: int  # of one process: on its GPU, or else on the host
    seconds_an_update: float
    seconds_a_validation: float
    seconds_a_save: float  # without the disk's own time

    def hours(self, words: Sequence[str], plan: Plan) -> float | None:
        """For all of the run's updates. None if it has no end."""
        if plan.updates is None:
            return None
        cfg, epochs = parsed(words), int(plan.updates / plan.updates_an_epoch)
        saves = _multiples(cfg.checkpoint.save_interval_updates, plan.updates)
        validations = saves | _multiples(cfg.dataset.validate_interval_updates, plan.updates)
        batches = cfg.optimization.update_freq  # by epoch. The first was timed, and the last holds from then on.
        seconds = plan.updates * self.seconds_an_update * batches[-1] / batches[0]
        seconds += (len(saves) + epochs // cfg.checkpoint.save_interval) * self.seconds_a_save
        seconds += (len(validations) + epochs // cfg.dataset.validate_interval) * self.seconds_a_validation
        return min(seconds / 3600, cfg.optimization.stop_time_hours or seconds)


def _multiples(interval: int, updates: int) -> set[int]:
    """With the last update, at which every run validates and saves."""
    return {*(range(interval, updates, interval) if interval > 0 else ()), updates}


def time_training(words: Sequence[str], updates: int) -> Timing | None:
    """Starts the run's processes as `fairseq-train` would. Under `torchrun`, only rank 0 gets the result."""
    cfg = parsed(words)
    checks.check_flags(cfg)
    cfg.common.log_file = cfg.common.tensorboard_logdir = cfg.common.wandb_project = cfg.common.aim_repo = None
    cfg.common.log_format = "none"
    with tempfile.TemporaryDirectory() as folder, signals.passed_to_ranks():
        result = Path(folder, "timing.json")
        distributed_utils.call_main(cfg, partial(_time_in_rank, updates, result))
        return Timing(**json.loads(result.read_bytes())) if result.exists() else None


def _time_in_rank(updates: int, result: Path, cfg: Any) -> None:
    """From fresh weights, which take as long as trained ones."""
    with failures.ending_every_rank():
        utils.import_user_module(cfg.common)
        start = agreed_start(cfg)
        run = _TimedRun(cfg, Start(Kind.FRESH, start.folder, start.text, start.network), updates)
        with suppress(_Timed):
            run.carry_out(train.main)
        if run.trainer.is_data_parallel_master:
            result.write_text(json.dumps(vars(run.timing)))


class _Timed(BaseException):
    pass


class _TimedRun(Run):
    timing: Timing

    def __init__(self, cfg: Any, start: Start, updates: int) -> None:
        super().__init__(cfg, start)
        self.updates, self.names = updates, names_of_a_save(cfg)
        self.marks: dict[int, tuple[float, int]] = {}  # by update: the time, and the tokens so far
        cfg.checkpoint.no_save, self.validates = True, not cfg.dataset.disable_validation

    def begin(self) -> None:
        self.try_validation()
        self.cfg.dataset.disable_validation = True

    def save(self, flags: Any, loss: float | None) -> None:
        """fairseq would make the save folder even under --no-save."""

    def between_updates(self) -> None:
        if self.trainer.get_num_updates() >= self.updates:
            self.finish()
        self.marks[self.trainer.get_num_updates()] = time.perf_counter(), self.start.record.tokens

    def finish(self) -> None:
        if not (done := self.trainer.get_num_updates()):
            raise UserError("the run ends before its first update; raise --lr or lower --stop-min-lr")
        first = min(done - 1, max(1, int(done * _WARM_UP_SHARE)))
        seconds, tokens = time.perf_counter() - self.marks[first][0], self.start.record.tokens - self.marks[first][1]
        validation = self._seconds_a_validation() if self.validates else 0
        peak = _peak_bytes(self.trainer.cuda)
        save = _seconds(self._serialise) if self.names else 0
        self.timing = Timing(tokens / seconds, peak, seconds / (done - first), validation, save)
        raise _Timed

    def _seconds_a_validation(self) -> float:
        """Each part is timed on the start of a split, and scaled to the whole."""
        trainer, seconds = self.trainer, 0.0
        for split in self.start.text.valid:
            batches = trainer.get_valid_iterator(split)
            steps = min(len(batches), (self.cfg.dataset.max_valid_steps or len(batches)) + 1)
            tried = batches.frozen_batches[:_VALID_BATCHES]
            seconds += _seconds(partial(self.score, split, tried)) * steps / len(tried)
            if self.validation.lengths:
                whole, tokens = (
                    len(self.validation.ids[split]),
                    sum(batches.dataset.sizes[each].sum() for each in tried),
                )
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
