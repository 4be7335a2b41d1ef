"""Child processes that never outlive their parent.

Each waits on a pipe whose other end only the parent holds, so even a `kill -9` of the parent ends it.
`python -m alibi_plugin.workers MODULE ARGUMENTS…` runs a command in that way, with that pipe as its standard input.
"""

import multiprocessing
import os
import runpy
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.connection import wait
from typing import Any

from alibi_plugin.errors import UserError

CONTEXT = multiprocessing.get_context("spawn")  # a forked worker would inherit locks and thread pools


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def worker_pool(workers: int, set_up: Callable[[Any], None], argument: Any) -> Iterator[ProcessPoolExecutor]:
    """Each worker first calls `set_up(argument)`."""
    pool = ProcessPoolExecutor(workers, CONTEXT, _start, (set_up, argument))
    try:
        yield pool
    except BrokenProcessPool:
        raise UserError("a worker process died, probably for lack of memory; lower --workers") from None
    finally:
        pool.shutdown(cancel_futures=True)


def _start(set_up: Callable[[Any], None], argument: Any) -> None:
    if parent := multiprocessing.parent_process():
        _end_with(parent.sentinel)
    set_up(argument)


def _end_with(pipe: int) -> None:
    def watch() -> None:
        wait([pipe])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it, once
    threading.Thread(target=watch, daemon=True).start()


if __name__ == "__main__":
    _end_with(sys.stdin.fileno())
    del sys.argv[0]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
