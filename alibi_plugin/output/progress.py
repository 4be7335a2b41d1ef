"""Progress on stderr: a bar in a terminal, and an occasional line in a log file."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Advance = Callable[[int], None]

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress(label: str, total: int | None, shown: bool = True) -> Iterator[Advance]:
    """Yields a function to call with each amount of finished work."""
    if not shown:
        yield lambda amount: None
    elif sys.stderr.isatty():
        yield from _bar(label, total)
    else:
        yield _lines(label, total)


def _bar(label: str, total: int | None) -> Iterator[Advance]:
    from rich.console import Console
    from rich.progress import Progress, TextColumn

    columns = (TextColumn("{task.description}", markup=False), *Progress.get_default_columns()[1:])
    with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total)
        yield lambda amount: bar.advance(task, amount)


def _lines(label: str, total: int | None) -> Advance:
    done, last_line = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last_line
        done += amount
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"{label}: {done / total:.0%}" if total else f"{label}: {done:,}", file=sys.stderr, flush=True)

    return advance
