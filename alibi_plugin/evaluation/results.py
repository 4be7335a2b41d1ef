"""One row of results, and the files that hold them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.output.files import write_findings

FORMAT_VERSION = 1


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
        if self.stride is None:
            return "stream"
        return "non-overlapping" if self.stride == self.length else f"stride {self.stride}"

    def as_json(self) -> dict[str, Any]:
        return {each.name: getattr(self, each.name) for each in fields(self) if each.compare} | {
            "mode": self.mode,
            "beyond_text": self.beyond_text,
        }


Row = TypeVar("Row", bound=Result)


def write_results(path: Path, results: Sequence[Result], complete: bool = True, **more: Any) -> None:
    rows = [result.as_json() for result in results]
    write_findings(path, {"format_version": FORMAT_VERSION, "complete": complete, "results": rows, **more})


def read_results(path: Path) -> list[Result]:
    return read_rows(path, Result)


def read_rows(path: Path, kind: type[Row]) -> list[Row]:
    return read_saved(path, kind, "results")[0]


def read_saved(path: Path, kind: type[Row], section: str) -> tuple[list[Row], bool]:
    """The rows, and whether the command that wrote them finished."""
    try:
        content = json.loads(path.read_bytes())
        if content["format_version"] > FORMAT_VERSION:
            raise UserError(f"{path} comes from a later release; upgrade this one")
        if section not in content and "results" in content:
            raise UserError(f"{path} has no section {section!r}; only `compare` writes that, so drop --section")
        return [_row(kind, each) for each in content[section]], content.get("complete", True)
    except UserError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        cause = f" (its JSON breaks at line {error.lineno})" if isinstance(error, json.JSONDecodeError) else ""
        raise UserError(
            f"{path} holds no results of eval, context or compare{cause}; give a file that their --json wrote"
        ) from None


def _row(kind: type[Row], saved: dict[str, Any]) -> Row:
    values = {each.name: saved[each.name] for each in fields(kind) if each.name in saved}
    values |= {name: tuple(each) for name, each in values.items() if name.endswith("interval") and each}
    return kind(**values)
