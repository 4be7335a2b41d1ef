"""One row of results, and the files that hold them."""

import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from pathlib import Path
from types import UnionType
from typing import Any, TypeVar, get_args, get_origin

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.statistics import Sample
from alibi_plugin.files import write_findings

FORMAT_VERSION = 1
ISOLATED_FORMAT_VERSION = 2  # only for files with such rows, which release 0.1 would take for ordinary ones


@dataclass(frozen=True)
class Result:
    """One checkpoint at one length. docs/evaluation.md describes the fields."""

    checkpoint: str
    position: str
    train_length: int
    length: int
    stride: int | None  # None for a stream
    data: str = ""
    dtype: str = "float32"
    attention_window: int | None = None
    interpolated_slopes: bool = False
    tokens: int = 0
    nll: float | None = None  # None where the model can't take this length; `note` says why
    perplexity: float | None = None
    tokens_per_second: float | None = None
    interval: tuple[float, float] | None = None
    ratio_to_first: float | None = None
    ratio_interval: tuple[float, float] | None = None
    word_perplexity: float | None = None
    bits_per_byte: float | None = None
    unknown_rate: float | None = None
    loss_by_position: list[dict[str, Any]] = field(default_factory=list, repr=False)
    note: str = ""
    losses: np.ndarray | None = field(default=None, repr=False, compare=False)  # each token's; not in the JSON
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

    @property
    def trained_at(self) -> str:
        return " then ".join(map(str, [*self.earlier_lengths, self.train_length]))

    @property
    def method(self) -> str:
        """The model, and all that was changed to score it."""
        changes = {f"window {self.attention_window}": self.attention_window, "interpolated": self.interpolated_slopes}
        given = {**changes, str(self.rope_scaling): self.rope_scaling, "cache": self.cache}
        return ", ".join([self.variant or self.position, *(name for name, value in given.items() if value)])

    @property
    def beyond_text(self) -> bool:
        """The text is shorter than the window, so the row says nothing about that length."""
        return 0 < self.tokens < self.length

    @property
    def mode(self) -> str:
        windows = "non-overlapping" if self.stride == self.length and not self.strided else f"stride {self.stride}"
        return ("stream" if self.stride is None else windows) + ", by document" * self.isolated

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare} | {
            "mode": self.mode,
            "beyond_text": self.beyond_text,
        }


Row = TypeVar("Row", bound=Result)


def write_results(path: Path, results: Sequence[Result], complete: bool = True, **more: Any) -> None:
    rows = [result.as_json() for result in results]
    version = ISOLATED_FORMAT_VERSION if any(result.isolated for result in results) else FORMAT_VERSION
    write_findings(path, {"format_version": version, "complete": complete, "results": rows, **more})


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


def read_results(path: Path) -> list[Result]:
    return read_rows(path, Result)


def read_rows(path: Path, kind: type[Row]) -> list[Row]:
    return read_saved(path, kind, "results")[0]


def read_saved(path: Path, kind: type[Row], section: str) -> tuple[list[Row], bool]:
    """The rows, and whether the command that wrote them finished."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > ISOLATED_FORMAT_VERSION:
            raise UserError(f"{path} comes from a later release; upgrade this one")
        if section not in content and "results" in content:
            raise UserError(f"{path} has no section {section!r}; only `compare` writes that, so drop --section")
        return [_row(kind, each, path) for each in content[section]], content.get("complete", True)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f" (its JSON breaks at line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"{path} holds no results of eval, context or compare{cause}; give a file that their --json wrote"
        ) from None


def _row(kind: type[Row], saved: dict[str, Any], path: Path) -> Row:
    values = {each.name: saved[each.name] for each in fields(kind) if each.name in saved}
    values |= {name: tuple(each) for name, each in values.items() if name.endswith("interval") and each}
    for each in fields(kind):
        if each.name in values and not _fits(values[each.name], each.type):
            raise UserError(f"{path} has {values[each.name]!r:.40} as a row's {each.name}; restore the file")
    return kind(**values)


def _fits(value: Any, kind: Any) -> bool:
    if isinstance(kind, UnionType):
        return any(_fits(value, each) for each in get_args(kind))
    if kind is float:
        return type(value) in (int, float) and abs(value) < 1e300
    if get_origin(kind) in (list, tuple):
        return isinstance(value, list | tuple) and all(_fits(each, get_args(kind)[0]) for each in value)
    return isinstance(value, get_origin(kind) or kind)
