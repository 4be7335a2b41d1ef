"""SIGTERM, SIGUSR1 and Ctrl-C end a training run after its next update, with a checkpoint."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_KILLED_BY = 128  # plus the signal: the exit status, so that no script takes the run for finished


def end(number: int) -> NoReturn:
    raise SystemExit(_KILLED_BY + number)


@contextmanager
def _handling(handler: Callable[[int], object]) -> Iterator[None]:
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {each: signal.signal(each, lambda number, _: handler(number)) for each in handled}
    try:
        yield
    finally:
        for each, earlier in previous.items():
            signal.signal(each, earlier)


@contextmanager
def passed_to_ranks() -> Iterator[None]:
    """For the process that spawns them. It ends with their status, since they have said why they ended."""
    try:
        with _handling(_pass_on):
            yield
    except torch.multiprocessing.ProcessExitedException as ended:
        if ended.exit_code > 0:
            raise SystemExit(ended.exit_code) from None
        cause = f"rank {ended.error_index} was killed by {ended.signal_name}"
        raise SystemExit(f"error: {cause}; if memory ran out, lower --max-tokens") from None


def _pass_on(number: int) -> None:
    if not (ranks := multiprocessing.active_children()):
        end(number)
    for rank in ranks:
        with suppress(ProcessLookupError):  # a terminal has sent them its SIGINT, and a second would not save
            os.kill(rank.pid or os.getpid(), signal.SIGTERM if number == signal.SIGINT else number)


def ending_at_once() -> AbstractContextManager[None]:
    """For the time when there is nothing to save."""
    return _handling(end)


def noted_in(received: list[int]) -> AbstractContextManager[None]:
    """Only a second Ctrl-C does not wait."""

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            end(number)
        received.append(number)

    return _handling(note)


class DataLoader(torch.utils.data.DataLoader):
    """A scheduler signals every process of a job. Were a loader's workers to die of that, the trainer could not save.

    So they are forked with the signals blocked, and heed only those that the trainer sends.
    """

    def __iter__(self) -> Any:
        if not (self.num_workers and sys.platform == "linux"):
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
