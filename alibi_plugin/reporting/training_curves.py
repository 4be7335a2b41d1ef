"""The losses that runs wrote to their save folders, as curves over the course of training."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.names import short_names
from alibi_plugin.reporting.aggregate import BySeed, Estimate, grouped, over_seeds
from alibi_plugin.text.vocabulary import DICTIONARY


class Row(NamedTuple):
    split: str
    length: int
    updates: int
    tokens: int
    seconds: float
    nll: float


Runs = dict[int | None, list[Row]]  # of one model, by the seed in the folder's name


def read_runs(folders: list[Path]) -> tuple[str, dict[str, Runs]]:
    """A split that all runs have, for validation if possible, and its rows by the folder's name without a seed."""
    if len({path.read_bytes() for folder in folders for path in folder.glob(DICTIONARY)}) > 1:
        raise UserError("these runs have different dictionaries, so their losses don't compare; report them apart")
    rows = {folder: _rows(folder / "metrics.jsonl") for folder in folders}
    shared = set.intersection(*({row.split for row in each} for each in rows.values()))
    if not shared:
        raise UserError("these runs have no split in common yet; wait until each has logged a loss")
    split = min(shared, key=lambda name: (name == "train", name != "valid", name))
    names = {folder: folder.resolve().name for folder in folders}
    if len({*names.values()}) < len(names):
        names = short_names(folders)
    models: dict[str, Runs] = {}
    for folder, name in names.items():
        named = re.search(r"[-_/]?seed[-_]?(\d+)", name)
        seed, runs = named and int(named[1]), models.setdefault(name.replace(named[0], "") if named else name, {})
        if seed in runs:
            raise UserError(f"two folders are both called {name}; rename one of them")
        runs[seed] = [row for row in rows[folder] if row.split == split]
    return split, models


def _rows(path: Path) -> list[Row]:
    if not path.is_file():
        raise UserError(f"{path.parent} has no {path.name}; give a --save-dir of fairseq-train, or a results file")
    try:
        lines = path.read_bytes().split(b"\n")[:-1]  # a run in progress may be writing the last
        return [Row(*(row[name] for name in Row._fields)) for row in map(json.loads, filter(bytes.strip, lines))]
    except (ValueError, KeyError, TypeError):
        raise UserError(f"{path} is damaged; resume the run, which writes it again") from None


def _steps(runs: Runs, length: int) -> list[dict[int | None, Row]]:
    """The rows of each update at which every seed has one."""
    rows = [(seed, row) for seed, own in runs.items() for row in own if row.length == length]
    steps = map(dict, grouped(sorted(rows, key=lambda pair: pair[1].updates), lambda pair: pair[1].updates).values())
    return [step for step in steps if len(step) == len(runs)]


def lengths_of(runs: Runs) -> list[int]:
    return sorted({row.length for rows in runs.values() for row in rows})


def course(runs: Runs, length: int, axis: str) -> list[tuple[float, Estimate]]:
    """The loss against the mean of the seeds' `tokens` or `seconds`."""
    steps = [step.values() for step in _steps(runs, length)]
    return [
        (fmean(getattr(row, axis) for row in rows), over_seeds([(row.nll, None) for row in rows])) for rows in steps
    ]


def last_losses(runs: Runs) -> BySeed:
    lasts = {length: _steps(runs, length)[-1:] for length in lengths_of(runs)}
    return {
        length: {seed: (row.nll, None) for step in last for seed, row in step.items()} for length, last in lasts.items()
    }
