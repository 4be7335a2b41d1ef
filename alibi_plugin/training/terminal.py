"""On a terminal, and without a --log-format, training shows one line of progress instead of its log."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

_WITH_END = "{percentage:3.0f}%|{bar}| update {n:,} of {total:,}{postfix}, {remaining} left"
_ENDLESS = "update {n:,}{postfix}, {elapsed} so far"


def shows_line(cfg: Any) -> bool:
    asked_for_log = cfg.common.log_format or cfg.common.no_progress_bar or "LOGLEVEL" in os.environ
    return not asked_for_log and sys.stdout.isatty() and sys.stderr.isatty()


@contextmanager
def without_log(cfg: Any) -> Iterator[None]:
    """Only warnings and the plugin's own lines reach the terminal. A --log-file still gets all."""
    if not shows_line(cfg):
        yield
        return

    def is_shown(record: logging.LogRecord) -> bool:
        if shown := record.levelno >= logging.WARNING or record.name.startswith("alibi_plugin"):
            print("\r\033[K", end="", file=sys.stderr, flush=True)  # the progress line is drawn again below it
        return shown

    streams = (sys.stdout, sys.stderr)
    handlers = [each for each in logging.getLogger().handlers if getattr(each, "stream", None) in streams]
    for handler in handlers:
        handler.addFilter(is_shown)
    try:
        with warnings.catch_warnings():  # these are for fairseq's authors
            warnings.filterwarnings("ignore", category=FutureWarning, module="fairseq|fairscale")
            warnings.filterwarnings("ignore", "'pin_memory' argument")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(is_shown)


class ProgressLine:
    """It does nothing until an epoch begins."""

    def __init__(self) -> None:
        self.bar: Any = None
        self.losses: dict[str, float] = {}

    def begin_epoch(self, trainer: Any, epoch: int, done: int, updates: int) -> None:
        """`done` of this epoch's `updates` are behind the run."""
        if self.bar is not None or not trainer.is_data_parallel_master:
            return
        size, processes = (
            sum(each.numel() for each in trainer.get_model().parameters()),
            trainer.data_parallel_world_size,
        )
        where = f"{processes} × {trainer.device.type}" if processes > 1 else trainer.device.type
        print(f"Training {size:,} parameters on {where}. Losses are in bits. For the log, add --log-format simple.")
        limits, so_far = trainer.cfg.optimization, trainer.get_num_updates()
        by_epochs = limits.max_epoch and so_far - done + updates * (limits.max_epoch - epoch + 1)
        total = min(filter(None, [limits.max_update, by_epochs]), default=None)
        layout = _WITH_END if total else _ENDLESS
        self.bar = tqdm(total=total, initial=so_far, bar_format=layout, smoothing=0, dynamic_ncols=True)

    def show(self, updates: int, name: str, loss: float, share: float = 1) -> None:
        """`share` is the weight of this loss against the earlier ones of that name."""
        if self.bar is not None and math.isfinite(loss):
            self.losses[name] = (1 - share) * self.losses.get(name, loss) + share * loss
            self.bar.set_postfix_str(", ".join(f"{key} {value:.2f}" for key, value in self.losses.items()), False)
            self.bar.update(updates - self.bar.n)

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
