"""The save folder. A checkpoint gets all of its names or none, and no earlier work is written over."""

import filecmp
import logging
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.file_io import PathManager

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import run_record, updates_of
from alibi_plugin.compat.patching import Overlay, expect, replaced
from alibi_plugin.errors import UserError
from alibi_plugin.files import ASIDE, LOCK, aside_of, only_writer, sync, writing, written_aside
from alibi_plugin.options import METRICS
from alibi_plugin.training.metrics import write_rows
from alibi_plugin.training.text import stamp

logger = logging.getLogger(__name__)

_SECONDS_FOR_LAST_RUN_TO_END = 8  # a killed run's data loaders hold its lock until they notice
_NUMBERED, _BEST = r"\d+|_\d+_\d+", r"_best|\.best_.*_\d+\.\d+"

expect(checkpoint_utils, "save_checkpoint", "assert PathManager.copy(")


def each_rank_saves(cfg: Any) -> bool:
    return _saves_shards(cfg) or bool(getattr(cfg.model, "base_layers", 0))


def _saves_shards(cfg: Any) -> bool:
    return bool(cfg.distributed_training.ddp_backend == "fully_sharded" and cfg.distributed_training.use_sharded_state)


class SaveFolder:
    def __init__(self, cfg: Any) -> None:
        self.path = Path(cfg.checkpoint.save_dir)
        self.suffix: str = cfg.checkpoint.checkpoint_suffix or ""  # of this run's checkpoints
        if _saves_shards(cfg):
            self.suffix += f"-shard{cfg.distributed_training.distributed_rank}"
        self.last = self.path / f"checkpoint_last{self.suffix}.pt"
        self.best = self.path / f"checkpoint_best{self.suffix}.pt"
        self.metrics = (self.path / METRICS).with_stem(Path(METRICS).stem + self.suffix.removesuffix("-shard0"))
        self._stamp_of_last = stamp(self.last)  # as the run chooses its start

    def checkpoints(self, kinds: str = f"_last|{_NUMBERED}|{_BEST}") -> list[Path]:
        """Those under names that a run writes."""
        pattern = re.compile(rf"checkpoint({kinds}){re.escape(self.suffix)}\.pt")
        return sorted(path for path in self.path.glob("*.pt") if pattern.fullmatch(path.name) and path.exists())

    def best_checkpoints(self) -> list[Path]:
        return self.checkpoints(_BEST)

    def updates_of_best(self) -> int:
        """0 if there is no best checkpoint."""
        return _updates(self.best)

    def later_than(self, epoch: int, updates: int) -> list[Path]:
        """The numbered checkpoints that a run would write over or delete, if it went on from there."""

        def is_later(path: Path) -> bool:
            numbers = re.findall(r"\d+", path.stem.removesuffix(self.suffix))
            return int(numbers[1]) > updates if len(numbers) > 1 else int(numbers[0]) >= epoch

        return list(filter(is_later, self.checkpoints(_NUMBERED)))

    def holds(self, path: Path) -> bool:
        return path.parent.resolve() == self.path.resolve()

    def file_to_restore(self, typed: str) -> Path | None:
        """What --restore-file names, unless that is the last checkpoint here."""
        path = Path(typed)
        if typed.endswith(".pt") and not path.stem.endswith(self.suffix):  # fairseq adds the suffix itself
            path = path.with_stem(path.stem + self.suffix)
        return None if typed == "checkpoint_last.pt" or (self.holds(path) and path.name == self.last.name) else path

    @contextmanager
    def claimed(self) -> Iterator[None]:
        refusal = f"another run is saving into {self.path}; wait for it, or choose another --save-dir"
        with only_writer(self.path, refusal, _SECONDS_FOR_LAST_RUN_TO_END, LOCK + self.suffix):
            if stamp(self.last) != self._stamp_of_last:
                raise UserError(refusal)
            yield

    def leftovers(self) -> list[Path]:
        return [path for path in self.path.glob(f"checkpoint*{self.suffix}.pt{ASIDE}") if path.is_file()]

    def clear_leftovers(self) -> None:
        """A kill may have come between the renaming of the last checkpoint and that of its other names."""
        for aside in self.leftovers():
            if self.last.is_file() and filecmp.cmp(aside, self.last, shallow=False):
                aside.replace(aside.with_name(aside.name.removesuffix(ASIDE)))
            else:
                aside.unlink()

    def complete_last_save(self) -> None:
        """For a run that has nothing left to train."""
        if self.leftovers():
            with self.claimed():
                self.clear_leftovers()

    def keep_apart(self, paths: list[Path]) -> None:
        """Gives each a name that no run writes. The last one also stays, until its successor is whole."""
        ending = next(f".superseded{n}" for n in count(1) if not any(self.path.glob(f"*.superseded{n}.*")))
        if further := [path for path in paths if path not in self.best_checkpoints() and _updates(path)]:
            rows = run_record(read_checkpoint(max(further, key=_updates), verify=False)).rows
            write_rows(self.metrics.with_stem(self.metrics.stem + ending), rows)
        for path in filter(Path.exists, paths):
            kept = path.with_stem(path.stem + ending)
            if path == self.last:
                with written_aside(kept) as aside:
                    shutil.copyfile(path, aside)
            else:
                path.rename(kept)
            logger.warning("%s is kept as %s", path, kept.name)


def _updates(path: Path) -> int:
    """0 for a damaged checkpoint."""
    try:
        return updates_of(read_checkpoint(path, verify=False))
    except UserError:
        return 0


def save_whole(flags: Any, trainer: Any, batches: Any, loss: float | None, last: Path) -> None:
    """fairseq's `save_checkpoint`, which chooses the names and deletes old files, with safe writing."""
    names = _Names(None if flags.no_last_checkpoints else last)
    writers = {"torch_persistent_save": names.write, "PathManager": Overlay(PathManager, copy=names.copy)}
    try:
        with replaced(vars(checkpoint_utils), **writers):
            checkpoint_utils.save_checkpoint(flags, trainer, batches, loss)
    finally:
        for path in names.waiting:
            aside_of(path).unlink(missing_ok=True)


class _Names:
    """Each is written beside its place. Once all are on disk they are renamed, the last checkpoint first."""

    def __init__(self, last: Path | None) -> None:
        self.last = last
        self.waiting: list[Path] = []

    def write(self, state: Any, name: str, async_write: bool = False) -> None:
        self.waiting.append(path := Path(name))
        with writing(path), aside_of(path).open("wb") as file:
            torch.save(state, file)
        self._written(path)

    def copy(self, source: str, name: str, overwrite: bool) -> bool:
        original = aside_of(Path(source)) if self.waiting else Path(source)
        self.waiting.append(path := Path(name))
        with writing(path):
            shutil.copyfile(original, aside_of(path))
        self._written(path)
        return True

    def _written(self, path: Path) -> None:
        with writing(path):
            sync(aside_of(path))
            if self.last in (None, path):  # which fairseq names after all others
                whole, self.waiting = self.waiting, []
                for each in reversed(whole):
                    aside_of(each).replace(each)
