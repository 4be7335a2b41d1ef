"""What a run reports as it goes: SAVE_DIR/metrics.jsonl, and on a terminal one line of progress for its log."""

import json
import logging
import math
import os
import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from alibi_plugin.checkpoints.record import RunRecord
from alibi_plugin.files import write_bytes, writing
from alibi_plugin.training.sizes import parameters_of

_WITH_END = "{percentage:3.0f}%|{bar}| update {n:,} of {total:,}{postfix}, {remaining} left"
_ENDLESS = "update {n:,}{postfix}, {elapsed} so far"


class Totals:
    """Nats and tokens. They are summed on the device, so that an update makes the host wait for nothing."""

    def __init__(self, device: torch.device, start: tuple[float, int] = (0.0, 0)) -> None:
        self.sums = torch.tensor(start, dtype=torch.float64, device=device)

    def add(self, logs: Iterable[dict[str, Any]]) -> None:
        """What a criterion logged. Under label smoothing, its "loss" is not the likelihood."""
        step = torch.zeros_like(self.sums)
        for log in logs:
            step[:1].add_(log.get("nll_loss", log.get("loss", 0)))
            step[1:].add_(log.get("ntokens", 0))
        self.sums += step

    def read(self) -> tuple[float, int]:
        nats, tokens = self.sums.tolist()
        return nats, int(tokens)


def write_rows(path: Path, rows: list[str]) -> None:
    content = "".join(rows).encode()
    if not (path.is_file() and path.read_bytes() == content):
        write_bytes(path, content)


class Metrics:
    """The rows are in the run record too, so that the file always matches the checkpoint that a run resumes from."""

    def __init__(self, record: RunRecord, trainer: Any) -> None:
        self._record = record
        self.trainer = trainer
        self.unlogged = Totals(trainer.device, record.unlogged)  # of the updates since the last training row
        self.path: Path | None = None  # set in the one rank that writes

    def open(self, path: Path) -> None:
        """Rows that came after the checkpoint are dropped, since the run will come to them again."""
        write_rows(path, self._record.rows)
        self.path = path

    def current_record(self) -> RunRecord:
        """With every update so far counted."""
        nats, tokens = self.unlogged.read()
        self._record.tokens += tokens - self._record.unlogged[1]
        self._record.unlogged = nats, tokens
        return self._record

    def add_training_row(self) -> None:
        """With the mean loss since the last one, if there has been an update."""
        nats, tokens = self.current_record().unlogged
        if tokens:
            self._record.unlogged = 0.0, 0
            self.unlogged.sums.zero_()
            self.add("train", self.trainer.cfg.task.tokens_per_sample, nats / tokens)

    def add(self, split: str, length: int, nll: float) -> None:
        updates = self.trainer.get_num_updates()
        row = {"split": split, "length": length, "updates": updates, "tokens": self._record.tokens}
        # After an fp16 overflow, fairseq validates the same weights again.
        if any(each.startswith(json.dumps(row)[:-1] + ",") for each in self._record.rows[-50:]):
            return
        line = json.dumps(row | {"seconds": round(self.trainer.cumulative_training_time(), 3), "nll": nll}) + "\n"
        self._record.rows.append(line)
        if self.path is not None:
            with writing(self.path), self.path.open("a") as file:
                file.write(line)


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
        size = parameters_of(trainer.get_model())
        processes = trainer.data_parallel_world_size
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
