"""A rank that fails ends the whole job at once, and the job's log has the cause."""

import os
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from alibi_plugin.errors import UserError, first_line

_SECONDS_BETWEEN_LOOKS = 1


@contextmanager
def fairseqs_errors_in_one_line() -> Iterator[None]:
    """For the time before the first update. fairseq asserts and raises bare exceptions, where a flag is at fault."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raiser = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not {"fairseq", "omegaconf", "hydra"}.intersection(raiser.parts[-4:]):
            raise  # a fault in our code or the user's, where the traceback helps
        raise UserError(f"fairseq can't start ({first_line(error)[:300]}); check the flags and the data") from error


@contextmanager
def one_line_under_hydra(cfg: Any) -> Iterator[None]:
    """hydra prints the traceback of any exception by itself."""
    try:
        yield
    except UserError as error:
        if "job_logging_cfg" in cfg:
            raise SystemExit(f"error: {error}") from None
        raise


@contextmanager
def ending_every_rank() -> Iterator[None]:
    """The others may be waiting in a collective that will never complete, so a thread in each watches for a failure."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        yield
        return
    notice, done = _Notice(), threading.Event()
    watcher = threading.Thread(target=notice.watch, args=(done,), daemon=True)
    watcher.start()
    try:
        yield
    except Exception as error:
        done.set()
        notice.give(error)
    finally:
        done.set()
        watcher.join()


class _Notice:
    """The first failure, in the store through which the ranks met."""

    def __init__(self) -> None:
        self.store = dist.distributed_c10d._get_default_store()
        self.key = f"alibi-failure-{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
        self.host = f" on {socket.gethostname()} "

    def give(self, error: Exception) -> NoReturn:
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
