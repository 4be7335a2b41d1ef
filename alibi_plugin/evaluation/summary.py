"""Saved results, gathered into one curve for each model, with its seeds as a mean and an interval."""

import logging
import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.context import ContextResult
from alibi_plugin.evaluation.report import grouped
from alibi_plugin.evaluation.results import Result, read_saved
from alibi_plugin.evaluation.statistics import t_quantile

logger = logging.getLogger(__name__)


class Value(NamedTuple):
    mean: float
    margin: float | None  # of a 95% interval over seeds
    seeds: int


Curve = dict[int, Value | None]  # by length; None where the model can't take it

# What may tell two models with one method apart, in the order in which a label gets it.
_TRAITS: list[Callable[[Result], str]] = [
    lambda row: f"trained at {row.trained_at}" * bool(row.train_length and not row.label),
    lambda row: f"same targets from {first}" if (first := getattr(row, "first_length", None)) else row.mode,
    lambda row: row.dtype,
    lambda row: row.data,
]


def saved_rows(paths: Iterable[Path], section: str) -> list[ContextResult]:
    rows = []
    for path in paths:
        found, complete = read_saved(path, ContextResult, section)
        if not complete:
            logger.warning("%s is from a command that did not finish, and may lack rows", path)
        rows += found
    return rows


def curves(rows: Sequence[Result], value: Callable[[Result], float | None]) -> dict[str, Curve]:
    hashes = {row.data_sha256 for row in rows} - {None}  # released results have none
    if len(hashes) > 1 or len({row.tokens for row in rows} - {0}) > 1:
        logger.warning("these results are from different texts or tokenizers, so their perplexities can't be compared")
    groups = [seeds for alike in _split(rows, _kind) for text in _by_text(alike) for seeds in _seeds_together(text)]
    labelled = dict(zip(_labels(groups), groups, strict=True))
    for label, group in labelled.items():
        if len(updates := sorted({row.updates for row in group if row.updates})) > 1:
            logger.warning(
                "the seeds of %s had from %d to %d updates; is one unfinished?", label, updates[0], updates[-1]
            )
    return {label: _curve(group, value) for label, group in labelled.items()}


def _kind(row: Result) -> Hashable:
    return row.label, row.method, row.trained_at, row.dtype, row.data


def _by_text(rows: list[Result]) -> list[list[Result]]:
    """A row without a score goes with the first of its model's."""
    scored = _split(
        [row for row in rows if row.tokens],
        lambda row: (row.tokens, _TRAITS[1](row), getattr(row, "targets_sha256", None)),
    )
    unscored: list[Result] = []
    for row in (each for each in rows if not each.tokens):
        homes = [group for group in scored if any(each.checkpoint == row.checkpoint for each in group)]
        (homes[0] if homes else unscored).append(row)
    return [*scored, *filter(None, [unscored])]


def _seeds_together(rows: list[Result]) -> list[list[Result]]:
    """Checkpoints are averaged only if they had the same settings, as far as is recorded, and each another seed."""
    groups = []
    settings = {_model(row): row.settings_sha256 for row in rows if row.settings_sha256}
    for alike in _split(rows, lambda row: settings.get(_model(row))):
        for named in [alike] if _has_distinct_seeds(alike) else _split(alike, _without_seed):
            groups += [named] if _has_distinct_seeds(named) else _split(named, _model)
    return groups


def _has_distinct_seeds(rows: list[Result]) -> bool:
    seeds = [_seed(each[0]) for each in _split(rows, _model)]
    return None not in seeds and len(set(seeds)) == len(seeds)


def _model(row: Result) -> str:
    return row.checkpoint_sha256 or row.checkpoint


def _seed(row: Result) -> int | None:
    named = re.search(r"seed[-_]?(\d+)", row.checkpoint)
    return int(named[1]) if row.seed is None and named else row.seed


def _without_seed(row: Result) -> str:
    return re.sub(r"(seed[-_]?)\d+", r"\1*", row.checkpoint)


def _split(rows: Iterable[Result], key: Callable[[Result], Hashable]) -> list[list[Result]]:
    return list(grouped(rows, key).values())


def _labels(groups: list[list[Result]]) -> list[str]:
    """As short as still tells them apart."""
    firsts = [group[0] for group in groups]
    told = [trait for trait in _TRAITS if len({*map(trait, firsts)} - {""}) > 1]
    labels = [", ".join(filter(None, [row.label or row.method, *(trait(row) for trait in told)])) for row in firsts]
    for more in (_without_seed, lambda row: f"{row.tokens:,} tokens", lambda row: _model(row)[-12:]):
        pairs = list(zip(labels, map(more, firsts), strict=True))
        labels = [f"{old} ({new})" if len({b for a, b in pairs if a == old}) > 1 else old for old, new in pairs]
    return [
        f"{label} ({labels[:index].count(label) + 1})" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


def _curve(rows: list[Result], value: Callable[[Result], float | None]) -> Curve:
    curve: Curve = {}
    for at_length in sorted(_split(rows, lambda row: row.length), key=lambda each: each[0].length):
        values = []
        for repeats in _split(at_length, _model):  # the same row may be in two files
            found = [each for row in repeats if row.tokens and not row.beyond_text and (each := value(row)) is not None]
            if found and not math.isclose(min(found), max(found), rel_tol=1e-3, abs_tol=1e-3):
                row = repeats[0]
                raise UserError(f"{row.checkpoint} has two different results at {row.length}; report them apart")
            values += found[:1]
        margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        curve[at_length[0].length] = Value(fmean(values), margin, len(values)) if values else None
    return curve
