"""The text that a run trains and validates on, known by its content."""

import hashlib
from collections.abc import Iterable
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from fairseq.data.indexed_dataset import infer_dataset_impl

from alibi_plugin.data.index import check_index
from alibi_plugin.errors import UserError
from alibi_plugin.files import sha256
from alibi_plugin.names import path_sha256
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

Split = list[Path]  # the files that it is spread over, without their endings


def shard_folders(data: str) -> list[Path]:
    return [Path(folder) for folder in data.split(":")]


def shared_vocabulary(data: str) -> Vocabulary:
    """fairseq reads only the first shard's dictionary, so the others may go without."""
    first, *others = shard_folders(data)
    vocabulary = Vocabulary.from_folder(first)
    for folder in others:
        if not folder.is_dir():
            raise UserError(f"the shard {str(folder)!r} does not exist; check the list {data}")
        if (folder / DICTIONARY).is_file():
            vocabulary.check_same_as(Vocabulary.from_folder(folder))
    return vocabulary


def missing_split(folder: Path, split: str) -> UserError:
    if (misnamed := folder / f"{split}.None-None").is_file():
        return UserError(f"--dataset-impl raw misnamed {misnamed}; rename it to {split}")
    sharded = split == "train" and (folder / "shard0").is_dir()
    remedy = f"list its shards, as in {folder}/shard0:{folder}/shard1" if sharded else "prepare it with one"
    return UserError(f"{folder} has no split {split!r}; {remedy}")


def stamp(*paths: Path) -> list[int]:
    """Changes whenever one of the files is written."""
    found = (path.stat() for path in paths if path.is_file())
    return [number for each in found for number in (each.st_size, each.st_mtime_ns, each.st_ctime_ns)]


class Text:
    """Opening it checks and hashes every file that is not among the `known` ones of an earlier start."""

    def __init__(self, cfg: Any, vocabulary: Vocabulary, known: dict[str, list[Any]]) -> None:
        self.words, self.pad_id = len(vocabulary.symbols), vocabulary.pad_id
        self._known = known
        self.hashes: dict[str, list[Any]] = {}  # by file: its SHA-256, and its stamp at that time
        folders, flags = shard_folders(cfg.task.data), cfg.dataset
        splits = ["valid"] if flags.combine_valid_subsets else flags.valid_subset.split(",")
        self.valid = {split: self._valid_split(folders, split, bool(flags.combine_valid_subsets)) for split in splits}
        self.shards = [_parts(folder, flags.train_subset, combine=True) for folder in folders]
        for folder, shard in zip(folders, self.shards, strict=True):
            if not shard:
                raise missing_split(folder, flags.train_subset)
        self.train_sha256 = self._sha256(part for shard in self.shards for part in shard)
        self.valid_sha256 = {split: self._sha256(parts) for split, parts in self.valid.items()}

    def has_changed(self, epoch: int) -> bool:
        """In what the run reads in that epoch."""
        shard = self.shards[(epoch - 1) % len(self.shards)]
        for part in (*shard, *(part for parts in self.valid.values() for part in parts)):
            before = self.hashes[path_sha256(_tokens_file(part))][0]
            try:
                if self._part_sha256(part) != before:
                    self.hashes[path_sha256(_tokens_file(part))] = [before, []]
                    return True
            except (OSError, UserError):
                return True
        return False

    def file_sha256(self, path: Path, *related: Path) -> str:
        """The file is read only if it or a `related` one has been written since its hash was taken."""
        before_reading = stamp(path, *related)
        found = self._unchanged(path, *related) or [sha256(path), before_reading]
        self.hashes[path_sha256(path)] = found
        return str(found[0])

    def _unchanged(self, path: Path, *related: Path) -> list[Any] | None:
        known = self.hashes.get(path_sha256(path)) or self._known.get(path_sha256(path))
        return known if known and known[1] == stamp(path, *related) else None

    def _valid_split(self, folders: list[Path], split: str, combine: bool) -> Split:
        """From every shard, as `alibi-lm eval` reads it: text that shards only repeat counts once."""
        distinct: dict[str, Path] = {}
        for part in (part for folder in folders for part in _parts(folder, split, combine)):
            distinct.setdefault(self._part_sha256(part, is_scored=True), part)
        if not distinct:
            raise missing_split(folders[0], split)
        return list(distinct.values())

    def _sha256(self, parts: Iterable[Path]) -> str:
        return hashlib.sha256(" ".join(map(self._part_sha256, parts)).encode()).hexdigest()

    def _part_sha256(self, part: Path, is_scored: bool = False) -> str:
        files = _tokens_file(part), Path(f"{part}.idx")
        if not self._unchanged(*files):
            self._check(part, is_scored)
        return self.file_sha256(*files)

    def _check(self, part: Path, is_scored: bool) -> None:
        if not _tokens_file(part).is_file():
            raise UserError(f"{part}.bin is missing; prepare the corpus again")
        if part.is_file() or infer_dataset_impl(str(part)) == "cached":  # fairseq's older formats
            return
        ids = np.memmap(f"{part}.bin", check_index(part), "r")
        if ids.max() >= self.words:
            raise UserError(f"{part}.bin has ids beyond its dictionary; prepare the corpus again")
        if is_scored and (ids == self.pad_id).any():
            raise UserError(f"{part}.bin has the word <pad>, which would never be scored; replace it and prepare again")


def _parts(folder: Path, split: str, combine: bool) -> Split:
    """With `combine`, fairseq reads train1, train2 and so on after train."""
    names = (f"{split}{number or ''}" for number in (count() if combine else [0]))
    return list(takewhile(lambda part: part.is_file() or Path(f"{part}.idx").is_file(), (folder / x for x in names)))


def _tokens_file(part: Path) -> Path:
    return part if part.is_file() else Path(f"{part}.bin")
