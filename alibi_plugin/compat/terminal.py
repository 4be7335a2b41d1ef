"""On a terminal, and without a --log-format, training shows one line of progress instead of its log."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from fairseq.distributed import utils as distributed_utils
from fairseq.logging import progress_bar
from fairseq.trainer import Trainer
from tqdm import tqdm

from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.compat.training import is_training

_WITH_END = "{percentage:3.0f}%|{bar}| update {n:,} of {total:,}{postfix}, {remaining} left"
_ENDLESS = "update {n:,}{postfix}, {elapsed} so far"
_SMOOTHING = 0.1  # the newest update's share in the loss that is shown


class _Line:
    def __init__(self) -> None:
        self.bar: Any = None
        self.trainer: Any = None
        self.losses: dict[str, float] = {}

    def begin_epoch(self, epoch: int, done: int, updates: int) -> None:
        limits, so_far = self.trainer.cfg.optimization, self.trainer.get_num_updates()
        by_epochs = limits.max_epoch and so_far - done + updates * (limits.max_epoch - epoch + 1)
        total = min(filter(None, [limits.max_update, by_epochs]), default=None)
        if self.bar is None and self.trainer.is_data_parallel_master:
            layout = _WITH_END if total else _ENDLESS
            self.bar = tqdm(total=total, initial=so_far, bar_format=layout, smoothing=0, dynamic_ncols=True)

    def show(self, name: str, loss: float, share: float = 1) -> None:
        if self.bar is not None and math.isfinite(loss):
            self.losses[name] = (1 - share) * self.losses.get(name, loss) + share * loss
            self.bar.set_postfix_str(", ".join(f"{key} {value:.2f}" for key, value in self.losses.items()), False)
            self.bar.update(self.trainer.get_num_updates() - self.bar.n)

    def filter(self, record: logging.LogRecord) -> bool:
        """Warnings and the plugin's own lines go above the bar."""
        shown = record.levelno >= logging.WARNING or record.name.startswith("alibi_plugin")
        if shown and self.bar is not None:
            self.bar.clear()
        return shown


_lines: list[_Line] = []  # the one in this process, if any


@mend(distributed_utils, "call_main", expects="main(cfg, **kwargs)")
def _quiet_on_a_terminal(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    asked_for_log = cfg.common.log_format or cfg.common.no_progress_bar or "LOGLEVEL" in os.environ
    if asked_for_log or not (is_training(main) and sys.stdout.isatty() and sys.stderr.isatty()):
        return original(cfg, main, **kwargs)
    with _filtered(_Line()):
        return original(cfg, partial(_with_line, main), **kwargs)


def _with_line(main: Function, cfg: Any, **kwargs: Any) -> None:
    _lines.append(line := _Line())
    try:
        with _filtered(line):
            main(cfg, **kwargs)
    finally:
        _lines.pop()
        if line.bar is not None:
            line.bar.close()
    if line.bar is not None and not cfg.checkpoint.no_save:
        print(f"The checkpoints are in {cfg.checkpoint.save_dir}.")


@contextmanager
def _filtered(line: _Line) -> Iterator[None]:
    streams = (sys.stdout, sys.stderr)
    handlers = [each for each in logging.getLogger().handlers if getattr(each, "stream", None) in streams]
    for handler in handlers:
        handler.addFilter(line)
    try:
        with warnings.catch_warnings():  # these are for fairseq's authors
            warnings.filterwarnings("ignore", category=FutureWarning, module="fairseq|fairscale")
            warnings.filterwarnings("ignore", "'pin_memory' argument")
            yield
    finally:
        for handler in handlers:
            handler.removeFilter(line)


@mend(Trainer, "get_train_iterator", expects="self.task.get_batch_iterator(")
def _introduce(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    if _lines and _lines[-1].trainer is None:
        _lines[-1].trainer = self
        if self.is_data_parallel_master:
            size, processes = sum(each.numel() for each in self.get_model().parameters()), self.data_parallel_world_size
            where = f"{processes} × {self.device.type}" if processes > 1 else self.device.type
            print(f"Training {size:,} parameters on {where}. Losses are in bits. For the log, add --log-format simple.")
    return original(self, *args, **kwargs)


@mend(progress_bar.TqdmProgressBar, "__init__", expects="self.tqdm = tqdm(")
def _no_bar_for_each_epoch(original: Function, self: Any, batches: Any, epoch: int = 1, prefix: Any = None) -> None:
    if not _lines:
        original(self, batches, epoch, prefix)
        return
    progress_bar.BaseProgressBar.__init__(self, batches, epoch, prefix)
    self.tqdm = tqdm(batches, disable=True)
    if prefix is None:  # validation has one
        _lines[-1].begin_epoch(epoch, batches.n, len(batches))


@mend(progress_bar.TqdmProgressBar, "print", expects="self._format_stats(stats)")
def _show_validation(original: Function, self: Any, stats: Any, tag: Any = None, step: Any = None) -> None:
    if _lines and tag != "train" and "loss" in stats:
        _lines[-1].show(tag, float(stats["loss"]))
    original(self, stats, tag, step)


@mend(Trainer, "train_step", expects="return logging_output")
def _show_update(original: Function, *args: Any, **kwargs: Any) -> Any:
    logged = original(*args, **kwargs)
    if _lines and logged and "loss" in logged:
        _lines[-1].show("loss", float(logged["loss"]), _SMOOTHING)
    return logged
