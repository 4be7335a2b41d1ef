"""How a run stops early.

SIGTERM, SIGUSR1 and Ctrl-C end it after its next update, with a checkpoint. A rank that fails ends all ranks at once.
"""

import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from alibi_plugin.errors import UserError, first_line

SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
_KILLED_BY = 128  # plus the signal: the exit status, so that no script takes the run for finished
_SECONDS_BETWEEN_LOOKS = 1  # for another rank's failure


def end(number: int) -> NoReturn:
    raise SystemExit(_KILLED_BY + number)


@contextmanager
def handling_signals(handler: Callable[[int], object]) -> Iterator[None]:
    handled = SIGNALS if threading.current_thread() is threading.main_thread() else ()
    previous = {each: signal.signal(each, lambda number, _: handler(number)) for each in handled}
    try:
        yield
    finally:
        for each, earlier in previous.items():
            signal.signal(each, earlier)


@contextmanager
def signals_passed_to_ranks() -> Iterator[None]:
    """For the process that spawns them. It ends with their status, since they have said why they ended."""
    try:
        with handling_signals(_pass_on):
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


def signals_noted_in(received: list[int]) -> AbstractContextManager[None]:
    """Only a second Ctrl-C does not wait."""

    def note(number: int) -> None:
        if number == signal.SIGINT and number in received:
            end(number)
        received.append(number)

    return handling_signals(note)


class DataLoader(torch.utils.data.DataLoader):
    """A scheduler signals every process of a job. Were a loader's workers to die of that, the trainer could not save.

    So they are forked with the signals blocked, and heed only those that the trainer sends.
    """

    def __iter__(self) -> Any:
        if not (self.num_workers and sys.platform == "linux"):
            return super().__iter__()
        self.multiprocessing_context = "fork"
        self.worker_init_fn = partial(_heed_only, os.getpid())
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


@contextmanager
def ending_every_rank() -> Iterator[None]:
    """The others may be waiting in a collective that will never complete, so a thread in each watches for a failure."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    failure = _FirstFailure()
    done = threading.Event()
    watcher = threading.Thread(target=failure.watch, args=(done,), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        done.set()
        failure.report(error)
    finally:
        done.set()
        watcher.join()


class _FirstFailure:
    """It is kept in the store through which the ranks met."""

    def __init__(self) -> None:
        self.store = dist.distributed_c10d._get_default_store()
        self.key = f"alibi-failure-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.host = f" on {socket.gethostname()} "

    def report(self, error: Exception) -> NoReturn:
        ours = f"rank {dist.get_rank()}{self.host}failed: {first_line(error)}"
        try:
            is_first = self.store.compare_set(self.key, "", ours).decode() == ours
        except RuntimeError:  # the store's process has gone
            is_first = True
        if is_first and isinstance(error, UserError):
            print(f"error: {error}", file=sys.stderr)
        elif is_first:
            print(f"{traceback.format_exc()}error: {ours}", file=sys.stderr)
        else:
            self._repeat()
        _exit(after=2 * _SECONDS_BETWEEN_LOOKS)  # this process may hold the store, which the others have yet to read

    def watch(self, done: threading.Event) -> None:
        try:
            while not done.wait(_SECONDS_BETWEEN_LOOKS):
                if self.store.check([self.key]) and not done.is_set():
                    self._repeat()
                    _exit(after=2 * _SECONDS_BETWEEN_LOOKS)
        except RuntimeError as error:
            if not done.wait(5 * _SECONDS_BETWEEN_LOOKS):  # unless rank 0 merely came to the end first
                print(f"error: the first node is lost ({first_line(error)}); see its log", file=sys.stderr)
                _exit(after=0)

    def _repeat(self) -> None:
        """Once on each other node, which may have a log of its own."""
        cause = self.store.get(self.key).decode()
        if self.host not in cause and os.environ.get("LOCAL_RANK", "0") == "0":
            print(f"error: {cause}", file=sys.stderr)


def _exit(after: float) -> NoReturn:
    """Without Python's clean-up, in which NCCL would wait for the other ranks."""
    sys.stdout.flush()
    sys.stderr.flush()
    time.sleep(after)
    os._exit(1)
