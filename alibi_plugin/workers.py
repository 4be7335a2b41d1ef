"""Worker processes that never outlive their parent."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any

from alibi_plugin.errors import UserError

CONTEXT = multiprocessing.get_context("spawn")  # a forked worker would inherit locks and thread pools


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
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent reports it, once
    threading.Thread(target=_end_with_parent, daemon=True).start()
    set_up(argument)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
