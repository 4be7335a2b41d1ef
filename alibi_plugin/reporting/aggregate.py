"""Saved results, gathered into one curve for each model, with its seeds as a mean and an interval."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple, TypeVar

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.context import ContextResult
from alibi_plugin.evaluation.results import Result, read_saved
from alibi_plugin.evaluation.statistics import t_quantile
from alibi_plugin.names import short_name

logger = logging.getLogger(__name__)

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Rows = list[Result]


class Value(NamedTuple):
    mean: float
    margin: float | None  # of a 95% interval over seeds
    seeds: int


Curve = dict[int, Value | None]  # by length; None where the model can't take it


def grouped(results: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for result in results:
        groups[key(result)].append(result)
    return groups


def saved_rows(paths: Iterable[Path], section: str) -> list[ContextResult]:
    rows = []
    for path in paths:
        found, complete = read_saved(path, ContextResult, section)
        if not complete:
            logger.warning("%s is from a command that did not finish, and may lack rows", path)
        strided = {(row.checkpoint, row.stride) for row in found if row.stride != row.length}
        # Release 0.1 did not record that a stride was given, which shows only in the longer rows.
        rows += [replace(row, strided=True) if (row.checkpoint, row.stride) in strided else row for row in found]
    return rows


def count_texts(rows: Sequence[Result], per_token: bool) -> int:
    """Figures compare only within one text and, if they are `per_token`, within one tokenizer."""
    return len(_texts([row for row in rows if row.tokens], per_token))


def curves(rows: Sequence[Result], value: Callable[[Result], float | None], per_token: bool = True) -> dict[str, Curve]:
    """Where the rows are of several texts, each label ends in its text's letter."""
    texts = _texts([row for row in rows if row.tokens], per_token)
    letters = {id(row): _letter(index) for index, text in enumerate(texts) for row in text}
    models = [
        seeds
        for text in texts
        for alike in _split(text, lambda row: (_scoring(row), row.tokens, getattr(row, "targets_sha256", None)))
        for seeds in _seeds_together(alike)
    ]
    places = {id(row): index for index, row in enumerate(rows)}
    models.sort(key=lambda model: places[id(model[0])])
    marks = [f" [text {letters[id(model[0])]}]" * (len(texts) > 1) for model in models]
    homes = {_checkpoint(row): model for model in reversed(models) for row in model}
    for row in (each for each in rows if not each.tokens and _checkpoint(each) in homes):  # shown as n/a
        homes[_checkpoint(row)].append(row)
    return {label: _curve(model, value) for label, model in zip(_labels(models, marks), models, strict=True)}


def _letter(index: int) -> str:
    return chr(ord("A") + index) if index < 26 else str(index + 1)


def _texts(rows: Rows, per_token: bool) -> list[Rows]:
    def size(row: Result) -> int:
        """The bytes of the text, or else its words."""
        nats = (row.nll or 0) * row.tokens
        if row.bits_per_byte:
            return round(nats / math.log(2) / row.bits_per_byte)
        return round(nats / math.log(row.word_perplexity)) if row.word_perplexity and row.word_perplexity > 1 else 0

    def name(row: Result) -> str:
        return re.sub(r"\S*/", "", row.data)

    if not per_token:  # the tokens differ between tokenizers, so a text is known by its name and size
        sizes = {name(row): size(row) for row in reversed(rows) if size(row)}  # a row without one shows n/a
        return _split(rows, lambda row: (name(row), size(row) or sizes.get(name(row))))
    by_tokens = _split(rows, lambda row: (row.tokens, getattr(row, "targets_sha256", None)))
    names = {name(row): row.data_sha256 for row in rows if row.data_sha256}  # the first release recorded no hash
    return [
        text
        for alike in by_tokens
        for text in _split(alike, lambda row: row.data_sha256 or names.get(name(row), name(row)))
    ]


def _scoring(row: Result) -> Hashable:
    return row.label, row.method, row.trained_at, row.dtype, _windows(row)


def _windows(row: Result) -> str:
    return f"same targets from {first}" if (first := getattr(row, "first_length", None)) else row.mode


def _seeds_together(rows: Rows) -> list[Rows]:
    """Checkpoints are averaged only if they were trained alike and equally far, each with its own seed."""
    groups = [rows]
    for recorded in ("settings_sha256", "training_sha256"):
        groups = [alike for group in groups for alike in _split_by_record(group, recorded)]
    groups = [alike for group in groups for alike in ([group] if _ended(group) else _split_by_record(group, "updates"))]
    groups = [
        named for group in groups for named in ([group] if _is_one_model(group) else _split(group, _without_seed))
    ]
    return [
        model for group in groups for model in ([group] if _has_distinct_seeds(group) else _split(group, _checkpoint))
    ]


def _split_by_record(rows: Rows, field: str) -> list[Rows]:
    """A row of an earlier release lacks some fields, which a later row of the same checkpoint supplies."""
    known = {_checkpoint(row): getattr(row, field) for row in rows if getattr(row, field)}
    return _split(rows, lambda row: known.get(_checkpoint(row)))


def _ended(rows: Rows) -> bool:
    """Runs that stop early, and best checkpoints, rightly differ in their updates."""
    known = {_checkpoint(row): row.finished for row in rows if row.finished is not None}
    return all(known.get(_checkpoint(row), "checkpoint_best" in row.checkpoint) for row in rows)


def _is_one_model(rows: Rows) -> bool:
    """Without a hash of the settings, only the checkpoints' names can tell."""
    return any(row.settings_sha256 for row in rows) and _has_distinct_seeds(rows)


def _has_distinct_seeds(rows: Rows) -> bool:
    seeds = [_seed(each[0]) for each in _split(rows, _checkpoint)]
    return None not in seeds and len(set(seeds)) == len(seeds)


def _checkpoint(row: Result) -> str:
    return row.checkpoint_sha256 or row.checkpoint


def _seed(row: Result) -> int | None:
    named = re.search(r"seed[-_]?(\d+)", row.checkpoint)
    return int(named[1]) if row.seed is None and named else row.seed


def _without_seed(row: Result) -> str:
    return re.sub(r"(seed[-_]?)\d+", r"\1*", row.checkpoint)


def _split(rows: Iterable[Result], key: Callable[[Result], Hashable]) -> list[Rows]:
    return list(grouped(rows, key).values())


def _labels(models: list[Rows], marks: list[str]) -> list[str]:
    """As short as still tells them apart."""
    traits: list[Callable[[Result], str]] = [
        lambda row: f"trained at {row.trained_at}" * bool(row.train_length and not row.label),
        _windows,
        lambda row: row.dtype,
    ]
    firsts = [model[0] for model in models]
    told = [trait for trait in traits if len({*map(trait, firsts)} - {""}) > 1]
    labels = [", ".join(filter(None, [row.label or row.method, *(trait(row) for trait in told)])) for row in firsts]
    details: list[Callable[[Result], str]] = [
        lambda row: f"{row.updates:,} updates" if row.updates else "",
        lambda row: short_name(_without_seed(row)),  # earlier releases saved whole paths
        lambda row: (row.checkpoint_sha256 or "")[-12:],
    ]
    for detail in details:
        values = grouped(zip(labels, marks, map(detail, firsts), strict=True), lambda each: each[:2])
        labels = [
            f"{label} ({detail(row)})" if detail(row) and len(set(values[label, mark])) > 1 else label
            for label, mark, row in zip(labels, marks, firsts, strict=True)
        ]
    labels = [label + mark for label, mark in zip(labels, marks, strict=True)]
    return [
        f"{label} ({labels[:index].count(label) + 1})" if labels.count(label) > 1 else label
        for index, label in enumerate(labels)
    ]


def _curve(rows: Rows, value: Callable[[Result], float | None]) -> Curve:
    curve: Curve = {}
    for at_length in sorted(_split(rows, lambda row: row.length), key=lambda each: each[0].length):
        values = []
        for repeats in _split(at_length, _checkpoint):  # the same row may be in two files
            found = [each for row in repeats if row.tokens and not row.beyond_text and (each := value(row)) is not None]
            if found and not math.isclose(min(found), max(found), rel_tol=1e-3, abs_tol=1e-3):
                row = repeats[0]
                raise UserError(f"{row.checkpoint} has two different results at {row.length}; report them apart")
            values += found[:1]
        margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values)) if len(values) > 1 else None
        curve[at_length[0].length] = Value(fmean(values), margin, len(values)) if values else None
    return curve
