"""One row of results, and the files that hold them."""

import json
import logging
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from types import UnionType
from typing import Any, NamedTuple, Self, TypeVar, get_args, get_origin

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.statistics import Interval, Sample
from alibi_plugin.files import write_findings

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
ISOLATED_FORMAT_VERSION = 2  # only for files with such rows, which release 0.1 would take for ordinary ones

_UNSAVED = ("losses", "sample", "needles")


@dataclass(frozen=True)
class Result:
    """One model at one length, which `sweep.py` computes and `reporting/columns.py` prints. See docs/files.md."""

    checkpoint: str
    position: str
    train_length: int
    length: int
    stride: int | None  # None for a stream
    data: str = ""
    dtype: str = "float32"
    attention_window: int | str | None = None  # text for a pattern over the layers
    interpolated_slopes: bool = False
    tokens: int = 0
    nll: float | None = None  # None where the model can't take this length; `note` says why
    perplexity: float | None = None
    tokens_per_second: float | None = None
    interval: Interval | None = None
    ratio_to_first: float | None = None
    ratio_interval: Interval | None = None
    word_perplexity: float | None = None
    bits_per_byte: float | None = None
    unknown_rate: float | None = None
    loss_by_position: list[dict[str, Any]] = field(default_factory=list, repr=False)
    note: str = ""  # for the reader: why the row has no figures, or what to know about those that it has
    losses: np.ndarray | None = field(default=None, repr=False, compare=False)  # each token's
    sample: Sample | None = field(default=None, repr=False, compare=False)  # where `losses` are in the text
    seed: int | None = None  # of the training run
    checkpoint_sha256: str | None = None
    data_sha256: str | None = None  # of the scored ids, stored as in a .bin file
    variant: str = ""  # the position method with its options and the model's switches, as in alibi+pointer
    rope_scaling: str | None = None
    cache: dict[str, Any] | None = None  # its sharpness and share, and the text that they were chosen_on
    settings_sha256: str | None = None  # of how it was trained, apart from the seed
    updates: int | None = None  # that it was trained for
    label: str = ""  # the user's, from `compare --sweep`
    earlier_lengths: list[int] = field(default_factory=list)  # that it was trained at before `train_length`
    training_sha256: str | None = None  # of its training text, its batches and the model that it began from
    finished: bool | None = None  # whether its run has ended, where that is known
    strided: bool = False  # a stride was given, even if it equals this length
    isolated: bool = False  # each document was scored by itself
    longest_document: int | None = None  # in tokens, for an isolated row

    @property
    def trained_at(self) -> str:
        return " then ".join(map(str, [*self.earlier_lengths, self.train_length]))

    @property
    def method(self) -> str:
        """The model, and all that was changed to score it."""
        window = self.attention_window and f"window {self.attention_window}"
        changes = [window, self.interpolated_slopes and "interpolated", self.rope_scaling, self.cache and "cache"]
        return ", ".join([self.variant or self.position, *(str(each) for each in changes if each)])

    @property
    def beyond_text(self) -> bool:
        """The text or each isolated document is shorter than the window, so the row says nothing about that length."""
        return 0 < (self.longest_document or self.tokens) < self.length

    @property
    def mode(self) -> str:
        if self.stride is None:
            windows = "stream"
        elif self.strided or self.stride != self.length:
            windows = f"stride {self.stride}"
        else:
            windows = "non-overlapping"
        return f"{windows}, by document" if self.isolated else windows

    def noted(self, *notes: str) -> Self:
        return replace(self, note="; ".join(filter(None, [self.note, *notes])))

    def as_json(self) -> dict[str, Any]:
        saved = {each.name: getattr(self, each.name) for each in fields(self) if each.name not in _UNSAVED}
        return saved | {"mode": self.mode, "beyond_text": self.beyond_text}


class Needle(NamedTuple):
    """How well a model predicts the second half of a span that stood earlier at this depth of the window."""

    checkpoint: str
    length: int
    depth: float
    accuracy: float  # the share of those tokens that were its first choice
    nll: float
    nll_without: float  # the earlier copy
    tokens: int


@dataclass(frozen=True)
class ContextResult(Result):
    """docs/files.md describes the fields. Gains are in nats, over the first length on the same targets."""

    gain: float | None = None
    gain_interval: Interval | None = None
    control_gain: float | None = None
    control_gain_interval: Interval | None = None
    control_data: str = ""
    first_length: int | None = None
    targets_sha256: str | None = None
    far_bigram_tokens: int = 0
    far_bigram_nll: float | None = None
    far_bigram_gain: float | None = None
    far_bigram_gain_interval: Interval | None = None
    repeat_gap: int | None = None
    repeat_nll: float | None = None
    repeat_gain: float | None = None  # over the same span where it is new
    repeat_gain_interval: Interval | None = None
    needles: list[Needle] = field(default_factory=list, repr=False)  # a file has those of all rows in one list

    @property
    def beyond_text(self) -> bool:
        return self.gain is None and super().beyond_text


def percent_change(gain: float) -> float:
    """Of the perplexity. Adding 0 turns −0.0 into 0.0."""
    return 100 * math.expm1(-gain) + 0.0


Row = TypeVar("Row", bound=Result)


def write_results(path: Path, results: Sequence[Result], complete: bool = True) -> None:
    rows = [result.as_json() for result in results]
    version = ISOLATED_FORMAT_VERSION if any(result.isolated for result in results) else FORMAT_VERSION
    needles = [each._asdict() for result in results for each in getattr(result, "needles", ())]
    content = {"format_version": version, "complete": complete, "results": rows}
    write_findings(path, content | {"needles": needles} if needles else content)


@contextmanager
def saved_as_they_come(path: Path | None, results: Sequence[Result]) -> Iterator[Callable[[], None]]:
    """Yields a function to call after each new row. Writing takes at most a tenth of the time, however many rows."""
    next_write = 0.0

    def save() -> None:
        nonlocal next_write
        if path is not None and (started := time.monotonic()) >= next_write and any(row.tokens for row in results):
            write_results(path, results, complete=False)
            next_write = time.monotonic() + 10 * (time.monotonic() - started)

    try:
        yield save
    except BaseException:
        next_write = 0.0
        save()
        raise
    if path is not None:
        write_results(path, results)


def read_results(path: Path, kind: type[Result] = Result, section: str = "results") -> list[Result]:
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > ISOLATED_FORMAT_VERSION:
            raise UserError(f"{path} comes from a later release; upgrade this one")
        if section not in content and "results" in content:
            raise UserError(f"{path} has no section {section!r}; only `compare` writes that, so drop --section")
        if not content.get("complete", True):
            logger.warning("%s is from a command that did not finish, and may lack rows", path)
        return [_row(kind, each, path) for each in content[section]]
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f" (its JSON breaks at line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"{path} holds no results of eval, context or compare{cause}; give a file that their --json wrote"
        ) from None


def _row(kind: type[Result], saved: dict[str, Any], path: Path) -> Result:
    types = {each.name: each.type for each in fields(kind) if each.name in saved}
    for name in types:
        if not _fits(saved[name], types[name]):
            raise UserError(f"{path} has {saved[name]!r:.40} as a row's {name}; restore the file")
    values = {name: saved[name] for name in types}
    values |= {name: tuple(each) for name, each in values.items() if name.endswith("interval") and each}
    return kind(**values)


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, each) for each in get_args(kind))
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e300
    if get_origin(kind) in (list, tuple):
        return isinstance(value, list | tuple) and all(_fits(each, get_args(kind)[0]) for each in value)
    return isinstance(value, get_origin(kind) or kind)
