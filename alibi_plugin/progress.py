"""A progress bar on stderr, if that is a terminal."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from tqdm import tqdm

Advance = Callable[[int], object]


@contextmanager
def progress(label: str, total: int | None, shown: bool = True) -> Iterator[Advance]:
    """Yields a function to call with each amount of finished work."""
    layout = "{l_bar}{bar}| {remaining} left" if total else "{desc}: {n_fmt}"
    with tqdm(None, label, total, False, disable=None if shown else True, unit_scale=True, bar_format=layout) as bar:
        yield bar.update
