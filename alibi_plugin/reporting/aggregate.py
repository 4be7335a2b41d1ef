"""Rows of results, grouped into labelled models, and each model's seeds as a mean with its 95% interval."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple, TypeVar

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.results import ContextResult, Result, percent_change, read_results
from alibi_plugin.evaluation.statistics import t_quantile
from alibi_plugin.names import short_name

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Rows = list[Result]
Models = dict[str, Rows]  # by label: the rows of all seeds
Measurement = tuple[float, Sequence[float] | None]  # of one checkpoint, with its interval over the text

_ACROSS_TOKENIZERS = ("bits_per_byte", "word_perplexity")
_OF_A_CHECKPOINT = ("settings_sha256", "training_sha256", "updates", "finished")


class Estimate(NamedTuple):
    mean: float
    seeds: int
    margin: float | None  # of the 95% t-interval over several seeds; every ± is this
    text_interval: Sequence[float] | None  # only for a single seed

    @property
    def seed_interval(self) -> tuple[float, float] | None:
        return None if self.margin is None else (self.mean - self.margin, self.mean + self.margin)


Curve = dict[int, Estimate | None]  # by length; None where the model has no figure
Curves = dict[str, Curve]  # by label
BySeed = dict[int, dict[Hashable, Measurement]]  # by length, and then by seed


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups: dict[Key, list[Item]] = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def saved_rows(paths: Iterable[Path], section: str) -> Rows:
    """Earlier releases recorded less, so their rows get the rest of their identity from other rows and from names."""
    rows = []
    for path in paths:
        found = read_results(path, ContextResult, section)
        # That a stride was given showed only in the longer rows.
        strided = {(row.checkpoint, row.stride) for row in found if row.stride != row.length}
        rows += [replace(row, strided=row.strided or (row.checkpoint, row.stride) in strided) for row in found]
    rows = [replace(row, seed=_seed_in_name(row)) if row.seed is None else row for row in rows]
    for field in _OF_A_CHECKPOINT:
        rows = _filled_in(rows, field, _checkpoint)
    return _filled_in(rows, "data_sha256", lambda row: (_text_name(row), row.tokens))


def _filled_in(rows: Rows, field: str, key: Callable[[Result], Hashable]) -> Rows:
    known = {key(row): {field: value} for row in rows if (value := getattr(row, field)) is not None}
    return [replace(row, **known.get(key(row), {})) if getattr(row, field) is None else row for row in rows]


def by_model(rows: Iterable[Result], metric: str = "perplexity") -> Models:
    """Where the metric of some rows can't be compared with that of others, each label ends in its text's letter."""
    rows = list(rows)
    scored = [row for row in rows if row.tokens]
    text_of = _text_identity(scored, metric)
    models = list(grouped(scored, lambda row: (text_of(row), _identity(row))).values())
    # Runs that stop early, and best checkpoints, rightly differ in their updates.
    models = _parted(models, lambda row: row.updates, unless=_have_ended)
    models = _parted(models, _name_without_seed, unless=_have_distinct_seeds)
    models = _parted(models, _checkpoint, unless=_have_distinct_seeds)
    places = {id(row): place for place, row in enumerate(scored)}
    models.sort(key=lambda model: places[id(model[0])])
    unscored = [row for row in rows if not row.tokens]  # at lengths that a checkpoint can't take
    for model in models:
        checkpoints = {*map(_checkpoint, model)}
        model += [row for row in unscored if _checkpoint(row) in checkpoints]
    firsts = [model[0] for model in models]
    return dict(zip(_labels(firsts, [*map(text_of, firsts)]), models, strict=True))


def count_texts(rows: Rows, metric: str) -> int:
    scored = [row for row in rows if row.tokens]
    return len({*map(_text_identity(scored, metric), scored)})


def _text_identity(rows: Rows, metric: str) -> Callable[[Result], Hashable]:
    """Figures compare only within one text and, if they are per token, within one tokenizer."""
    if metric not in _ACROSS_TOKENIZERS:
        return lambda row: (row.data_sha256 or _text_name(row), row.tokens, getattr(row, "targets_sha256", None))
    sizes = {_text_name(row): _text_size(row) for row in reversed(rows) if _text_size(row)}  # for rows without one
    return lambda row: (_text_name(row), _text_size(row) or sizes.get(_text_name(row)))


def _text_name(row: Result) -> str:
    return re.sub(r"\S*/", "", row.data)


def _text_size(row: Result) -> int:
    """In bytes, or else in words."""
    nats = (row.nll or 0) * row.tokens
    if row.bits_per_byte:
        return round(nats / math.log(2) / row.bits_per_byte)
    return round(nats / math.log(row.word_perplexity)) if row.word_perplexity and row.word_perplexity > 1 else 0


def _identity(row: Result) -> Hashable:
    """What the seeds of one model share. Without a hash of the settings, only the checkpoints' names can tell."""
    training = row.label, row.trained_at, row.settings_sha256 or _name_without_seed(row), row.training_sha256
    scoring = row.method, row.dtype, _windows(row), row.tokens, getattr(row, "targets_sha256", None)
    return training, scoring


def _parted(models: list[Rows], key: Callable[[Result], Hashable], unless: Callable[[Rows], bool]) -> list[Rows]:
    return [part for rows in models for part in ([rows] if unless(rows) else grouped(rows, key).values())]


def _have_ended(rows: Rows) -> bool:
    return all("checkpoint_best" in row.checkpoint if row.finished is None else row.finished for row in rows)


def _have_distinct_seeds(rows: Rows) -> bool:
    seeds = {_checkpoint(row): row.seed for row in rows}.values()
    return None not in seeds and len(set(seeds)) == len(seeds)


def _checkpoint(row: Result) -> str:
    return row.checkpoint_sha256 or row.checkpoint


def _windows(row: Result) -> str:
    return f"same targets from {first}" if (first := getattr(row, "first_length", None)) else row.mode


def _seed_in_name(row: Result) -> int | None:
    named = re.search(r"seed[-_]?(\d+)", row.checkpoint)
    return int(named[1]) if named else None


def _name_without_seed(row: Result) -> str:
    return re.sub(r"(seed[-_]?)\d+", r"\1*", row.checkpoint)


def _labels(rows: Rows, texts: list[Hashable]) -> list[str]:
    """For one row of each model. They are as short as still tells the models apart."""
    return _with_text_letters(_told_apart(_with_traits(rows), rows, texts), texts)


def _with_traits(rows: Rows) -> list[str]:
    """Every label has each trait in which any models differ."""
    labels = [row.label or row.method for row in rows]
    for traits in (
        [f"trained at {row.trained_at}" if row.train_length and not row.label else "" for row in rows],
        [_windows(row) for row in rows],
        [row.dtype for row in rows],
    ):
        if len(set(traits) - {""}) > 1:
            labels = [f"{label}, {trait}" if trait else label for label, trait in zip(labels, traits, strict=True)]
    return labels


def _told_apart(labels: list[str], rows: Rows, texts: list[Hashable]) -> list[str]:
    """Only labels that would be equal on one text get a detail, until they differ."""
    labels = list(labels)
    for details in (
        [f"{row.method}, trained at {row.trained_at}" for row in rows],  # which a sweep's label leaves out
        [f"{row.updates:,} updates" if row.updates else "" for row in rows],
        [short_name(_name_without_seed(row)) for row in rows],  # earlier releases saved whole paths
        [(row.checkpoint_sha256 or "")[-12:] for row in rows],
        [str(number) for number, _ in enumerate(rows, start=1)],
    ):
        for alike in grouped(range(len(rows)), [*zip(labels, texts, strict=True)].__getitem__).values():
            if len({details[index] for index in alike}) > 1:
                for index in filter(details.__getitem__, alike):
                    labels[index] += f" ({details[index]})"
    return labels


def _with_text_letters(labels: list[str], texts: list[Hashable]) -> list[str]:
    letters = {
        text: chr(ord("A") + index) if index < 26 else index + 1 for index, text in enumerate(dict.fromkeys(texts))
    }
    if len(letters) < 2:
        return labels
    return [f"{label} [text {letters[text]}]" for label, text in zip(labels, texts, strict=True)]


def curves(models: Models, metric: str = "perplexity") -> Curves:
    """`metric` is a field of the rows. `gain` and `control_gain` become a change of the perplexity, in percent."""
    return {label: averaged(by_seed(rows, metric)) for label, rows in models.items()}


def averaged(found: BySeed) -> Curve:
    return {length: over_seeds([*seeds.values()]) if seeds else None for length, seeds in found.items()}


def by_seed(rows: Rows, metric: str) -> BySeed:
    measurements: BySeed = {}
    for length, at_length in sorted(grouped(rows, lambda row: row.length).items()):
        measurements[length] = {}
        for repeats in grouped(at_length, _checkpoint).values():  # the same row may be in two files
            found = [each for row in repeats if (each := _measured(row, metric))]
            values = [value for value, _ in found]
            if values and not math.isclose(min(values), max(values), rel_tol=1e-3, abs_tol=1e-3):
                raise UserError(f"{repeats[0].checkpoint} has two different results at {length}; report them apart")
            if found:
                measurements[length][repeats[0].seed] = found[0]
    return measurements


def differences(models: dict[str, BySeed], baseline: str) -> dict[str, BySeed]:
    """Each other model minus the baseline, seed by seed. What a seed does to both then drops out of the interval."""
    if baseline not in models or len(models) < 2:
        raise UserError(f"--baseline needs one label among several; the labels are {', '.join(map(repr, models))}")
    if len({"".join(re.findall(r" \[text \w+\]$", label)) for label in models}) > 1:
        raise UserError("--baseline needs figures of one text and one tokenizer; give it only those results")
    paired = {label: _minus(own, models[baseline]) for label, own in models.items() if label != baseline}
    for label in (label for label, each in paired.items() if not any(each.values())):
        raise UserError(
            f"{label} shares no seed and length with {baseline}; train both with the same seeds, "
            "and name save folders by seed, as in muon-seed1"
        )
    return paired


def _minus(own: BySeed, other: BySeed) -> BySeed:
    paired: BySeed = {}
    for length, seeds in own.items():
        base = other.get(length, {})
        paired[length] = {seed: (value - base[seed][0], None) for seed, (value, _) in seeds.items() if seed in base}
    return paired


def _measured(row: Result, metric: str) -> Measurement | None:
    value = getattr(row, metric)
    if value is None or not row.tokens or row.beyond_text:
        return None
    if metric == "bits_per_byte" and row.nll:
        return value, [value * math.log(each) / row.nll for each in row.interval or ()]
    bounds = row.interval if metric == "perplexity" else getattr(row, f"{metric}_interval", None)
    if metric in ("gain", "control_gain"):
        return percent_change(value), sorted(map(percent_change, bounds or ()))
    return value, bounds


def over_seeds(seeds: list[Measurement]) -> Estimate:
    values = [value for value, _ in seeds]
    if len(seeds) == 1:
        return Estimate(mean=fmean(values), seeds=1, margin=None, text_interval=seeds[0][1])
    margin = t_quantile(len(values) - 1) * stdev(values) / math.sqrt(len(values))
    return Estimate(mean=fmean(values), seeds=len(values), margin=margin, text_interval=None)


def has_seeds(found: Curves) -> bool:
    return any(each and each.seeds > 1 for curve in found.values() for each in curve.values())
