"""The losses that runs wrote to their save folders, as curves over the course of training."""

import json
import re
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.names import short_names
from alibi_plugin.options import METRICS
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
    rows = {folder: _rows(folder / METRICS) for folder in folders}
    for folder in (folder for folder, own in rows.items() if not own):
        raise UserError(f"{folder} has logged no loss yet; wait for its first, or leave it out")
    shared = set.intersection(*({row.split for row in each} for each in rows.values()))
    if not shared:
        raise UserError("these runs have no split in common yet; wait until each has validated")
    split = min(shared, key=lambda name: (name == "train", name != "valid", name))
    models: dict[Path, Runs] = {}
    for folder in rows:
        model, seed = _without_seed(folder.resolve())
        if seed in (runs := models.setdefault(model, {})):
            raise UserError(f"{folder} repeats the name and seed of another folder; rename it, or leave it out")
        runs[seed] = [row for row in rows[folder] if row.split == split]
    names = {model: model.name for model in models}
    names = names if len({*names.values()}) == len(names) else short_names(models)
    return split, {names[model]: runs for model, runs in models.items()}


def _without_seed(folder: Path) -> tuple[Path, int | None]:
    """The seed is named by the folder or by its parent, as in `muon-seed1`, `muon/seed1` and `seed1/muon`."""
    for part in (folder, folder.parent):
        if named := re.search(r"[-_]?seed[-_]?(\d+)", part.name):
            return part.parent / part.name.replace(named[0], "") / folder.relative_to(part), int(named[1])
    return folder, None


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


def last_losses(models: dict[str, Runs], are_paired: bool) -> dict[str, BySeed]:
    """Where the models have trained on different amounts of text, each label gives its amount."""
    lasts = {
        label: {length: step for length in lengths_of(runs) for step in _steps(runs, length)[-1:]}
        for label, runs in models.items()
    }
    for label in (label for label, steps in lasts.items() if not steps):
        raise UserError(f"the seeds of {label} have no loss at the same update; wait for one, or report them apart")
    tokens = {label: max(x.tokens for step in steps.values() for x in step.values()) for label, steps in lasts.items()}
    if max(tokens.values()) > 1.01 * min(tokens.values()):  # an epoch's one short batch may fall anywhere
        if are_paired:
            amounts = ", ".join(f"{label} {count:,}" for label, count in tokens.items())
            raise UserError(
                f"--baseline needs runs that have trained on as many tokens ({amounts}); wait until they have ended, "
                "or score their checkpoints with eval and report its results"
            )
        lasts = {f"{label}, after {tokens[label]:,} tokens": steps for label, steps in lasts.items()}
    return {
        label: {length: {seed: (row.nll, None) for seed, row in step.items()} for length, step in steps.items()}
        for label, steps in lasts.items()
    }
