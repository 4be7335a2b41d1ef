"""SIGTERM and SIGUSR1 end a training run after its next update, with a checkpoint."""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils
from fairseq.data import iterators
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer

from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.compat.resuming import resumes_itself
from alibi_plugin.compat.training import is_training

logger = logging.getLogger(__name__)

SIGNALS = (signal.SIGTERM, signal.SIGUSR1)
_KILLED_BY = 128  # plus the signal: the exit status, so that no script takes the run for finished


@dataclass
class _Run:
    signal: int = 0
    trainer: Any = None
    batches: Any = None  # the epoch's iterator


_runs: list[_Run] = []  # the one in this process, if any


@contextmanager
def _handling(handler: Callable[[int], object]) -> Iterator[None]:
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {each: signal.signal(each, lambda number, _: handler(number)) for each in handled}
    try:
        yield
    finally:
        for each, earlier in previous.items():
            signal.signal(each, earlier)


@mend(distributed_utils, "call_main", expects="torch.multiprocessing.spawn(")
def _pass_signals_to_ranks(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    if not is_training(main):
        return original(cfg, main, **kwargs)
    try:
        with _handling(_pass_on):
            return original(cfg, partial(_watched, main), **kwargs)
    except torch.multiprocessing.ProcessExitedException as ended:
        if ended.exit_code - _KILLED_BY not in SIGNALS:
            raise
        raise SystemExit(ended.exit_code) from None


def _pass_on(number: int) -> None:
    if not (ranks := multiprocessing.active_children()):
        raise SystemExit(_KILLED_BY + number)
    for rank in ranks:
        with suppress(ProcessLookupError):
            os.kill(rank.pid or os.getpid(), number)


def _watched(main: Function, cfg: Any, **kwargs: Any) -> Any:
    _runs.append(run := _Run())
    try:
        with _handling(partial(setattr, run, "signal")):
            return main(cfg, **kwargs)
    finally:
        _runs.pop()


@mend(Trainer, "get_train_iterator", expects="self.task.get_batch_iterator(")
def _note_the_epoch(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    batches = original(self, *args, **kwargs)
    for run in _runs:
        run.trainer, run.batches = self, batches
    return batches


@mend(iterators.GroupedIterator, "__next__", expects="self.has_next()")
def _stop_between_updates(original: Function, self: Any) -> Any:
    """Here the last update's validation and saving are over, and none of the next one's batches is drawn."""
    if _runs and _runs[-1].trainer and self.has_next() and (number := _signal_to_any_rank(_runs[-1])):
        _save(_runs[-1], signal.Signals(number).name)
        raise SystemExit(_KILLED_BY + number)
    return original(self)


def _signal_to_any_rank(run: _Run) -> int:
    if not dist.is_initialized():
        return run.signal
    agreed = torch.tensor(run.signal, device=run.trainer.device)
    dist.all_reduce(agreed, dist.ReduceOp.MAX)
    return int(agreed)


def _save(run: _Run, cause: str) -> None:
    settings, updates = run.trainer.cfg.checkpoint, run.trainer.get_num_updates()
    saves = updates and not (settings.no_save or settings.no_last_checkpoints)
    if saves:
        checkpoint_utils.save_checkpoint(settings, run.trainer, run.batches, None)
    if dist.is_initialized():
        _signal_to_any_rank(run)  # a launcher kills all ranks once one ends, so they wait for the one that writes
    if run.trainer.is_data_parallel_master:
        resumes = resumes_itself(settings) and not settings.no_save_optimizer_state
        outcome = "saved" + "; the same command resumes" * resumes if saves else "nothing was saved"
        logger.warning("stopped by %s after %d updates, and %s", cause, updates, outcome)


class _DataLoader(torch.utils.data.DataLoader):
    """A scheduler signals every process of a job. Were a loader's workers to die of that, the trainer could not save.

    So they are forked with the signals blocked, and heed only those that the trainer sends.
    """

    def __iter__(self) -> Any:
        if not (_runs and self.num_workers and sys.platform == "linux"):
            return super().__iter__()
        self.multiprocessing_context, self.worker_init_fn = "fork", partial(_heed_only, os.getpid())
        earlier = signal.pthread_sigmask(signal.SIG_BLOCK, SIGNALS)
        try:
            return super().__iter__()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, earlier)


def _heed_only(trainer: int, worker: int) -> None:
    def end_when_told() -> None:
        while signal.sigwaitinfo(SIGNALS).si_pid != trainer:
            pass
        os._exit(0)

    threading.Thread(target=end_when_told, daemon=True).start()


_torch = Overlay(torch, utils=Overlay(torch.utils, data=Overlay(torch.utils.data, DataLoader=_DataLoader)))
substitute(iterators, "torch", _torch, expects="torch.utils.data.DataLoader(")
