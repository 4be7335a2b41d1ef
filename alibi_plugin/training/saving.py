"""The save folder. A checkpoint gets all of its names or none, and no earlier work is written over."""

import filecmp
import logging
import re
import shutil
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.file_io import PathManager

from alibi_plugin.checkpoints.reading import read_checkpoint, run_record, updates_of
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


@dataclass(frozen=True)
class SaveFolder:
    path: Path
    suffix: str  # of this run's checkpoints
    stamp_of_last: list[int]  # when the run chose its start

    @classmethod
    def of(cls, cfg: Any) -> "SaveFolder":
        path, rank = Path(cfg.checkpoint.save_dir), cfg.distributed_training.distributed_rank
        suffix = (cfg.checkpoint.checkpoint_suffix or "") + f"-shard{rank}" * _saves_shards(cfg)
        return cls(path, suffix, stamp(path / f"checkpoint_last{suffix}.pt"))

    @property
    def last(self) -> Path:
        return self.path / f"checkpoint_last{self.suffix}.pt"

    @property
    def best(self) -> Path:
        return self.path / f"checkpoint_best{self.suffix}.pt"

    @property
    def metrics(self) -> Path:
        return (self.path / METRICS).with_stem(Path(METRICS).stem + self.suffix.removesuffix("-shard0"))

    def checkpoints(self, kinds: str = f"_last|{_NUMBERED}|{_BEST}") -> list[Path]:
        """Those under names that a run writes."""
        pattern = re.compile(rf"checkpoint({kinds}){re.escape(self.suffix)}\.pt")
        return sorted(
            path for path in self.path.glob("checkpoint*.pt") if pattern.fullmatch(path.name) and path.exists()
        )

    def best_checkpoints(self) -> list[Path]:
        return self.checkpoints(_BEST)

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
        path = Path(typed).with_stem(Path(typed).stem + self.suffix) if typed.endswith(".pt") else Path(typed)
        path = Path(typed) if Path(typed).stem.endswith(self.suffix) else path  # fairseq adds the suffix itself
        return None if typed == "checkpoint_last.pt" or (self.holds(path) and path.name == self.last.name) else path

    def claimed(self) -> AbstractContextManager[None]:
        return only_writer(self.path, self._refusal, _SECONDS_FOR_LAST_RUN_TO_END, LOCK + self.suffix)

    def check_unchanged(self) -> None:
        if stamp(self.last) != self.stamp_of_last:
            raise UserError(self._refusal)

    @property
    def _refusal(self) -> str:
        return f"another run is saving into {self.path}; wait for it, or choose another --save-dir"

    def leftovers(self) -> list[Path]:
        return [path for path in self.path.glob(f"checkpoint*{self.suffix}.pt{ASIDE}") if path.is_file()]

    def clear_leftovers(self) -> None:
        """A kill may have come between the renaming of the last checkpoint and that of its other names."""
        for aside in self.leftovers():
            if self.last.is_file() and filecmp.cmp(aside, self.last, shallow=False):
                aside.replace(aside.with_name(aside.name.removesuffix(ASIDE)))
            else:
                aside.unlink()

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


def complete_last_save(flags: Any, folder: SaveFolder) -> None:
    """For a run that has nothing left to train."""
    if not flags.no_save and folder.leftovers():
        with folder.claimed():
            folder.clear_leftovers()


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
        self.last, self.waiting = last, list[Path]()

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
