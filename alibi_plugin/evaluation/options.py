"""Which text to score, and how. These fields are the flags of `eval` and `context`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_COLUMN, DEFAULT_SPLIT, check_length, numbers, option, pair, positive

DEFAULT_MULTIPLES = (1, 2, 4, 8, 16)
DEFAULT_TARGETS = 2**13  # of `alibi-lm context`
ROPE_SCALINGS = ("linear", "ntk", "yarn")


@dataclass(frozen=True)
class TextOptions:
    data: str | PathLike[str] | None = option(
        None, "a prepared corpus; not needed with --text", "data", nargs="?", type=str, metavar="DATA"
    )
    split: str = option(DEFAULT_SPLIT, "the split of DATA to score")
    text: Path | None = option(None, "a text to score in place of DATA, in any form that `prepare` reads")
    encoding: str | None = option(None, "the encoding of text that is neither UTF-8 nor UTF-16, such as cp1252")
    text_column: str = option(DEFAULT_COLUMN, "the text's column in JSON, CSV and Parquet", metavar="NAME")
    first_tokens: int | None = option(None, "score only the first N tokens", type=positive)
    other_text: Path | None = option(
        None, "unscored text, for the control and to tune --cache (default: DATA's valid split)"
    )


@dataclass(frozen=True)
class Scoring:
    lengths: Sequence[int] | None = option(
        None, "window lengths (default: 1 to 16 times the training length)", type=numbers, metavar="64,256"
    )
    stride: int | None = option(None, "new tokens in each window (default: all; 1 is the slowest)")
    stream: bool = option(False, "one pass, with each layer seeing the last LENGTH tokens")
    isolate_documents: bool = option(False, "score each document as if it were given alone")
    interpolate_slopes: bool = option(False, "multiply ALiBi's slopes by training length ÷ length")
    rope_scaling: str | None = option(None, "stretch rotary models by length ÷ training length", choices=ROPE_SCALINGS)
    cache: bool = option(False, "also copy tokens from the window, with a neural cache that needs no training")
    cache_settings: tuple[float, float] | None = option(
        None, "the neural cache's sharpness and share (default: chosen on other text)", type=pair, metavar="15,0.2"
    )
    batch_tokens: int | None = option(None, "input tokens in a batch (default: what fits the device)", "--max-tokens")

    def __post_init__(self) -> None:
        if self.stream and self.stride is not None:
            raise UserError("--stream has no stride; drop one of --stream and --stride")
        for flag, value in (("--stride", self.stride), ("--max-tokens", self.batch_tokens)):
            if value is not None:
                check_length(value, flag)
        if self.lengths is not None:
            self._check(self.lengths)
        if self.rope_scaling not in (None, *ROPE_SCALINGS):
            raise UserError(f"unknown --rope-scaling {self.rope_scaling!r}; choose from {', '.join(ROPE_SCALINGS)}")
        if self.cache_settings is not None:
            sharpness, share = self.cache_settings
            if not self.cache:
                raise UserError("--cache-settings does nothing without --cache; add that, or drop it")
            if not (0 <= sharpness <= 1000 and 0 <= share < 1):
                raise UserError("--cache-settings needs a sharpness from 0 to 1000 and a share under 1, as in 15,0.2")

    @property
    def tunes_cache(self) -> bool:
        return self.cache and self.cache_settings is None

    def lengths_for(self, train_length: int) -> list[int]:
        """A small stride is costly, so with any stride the default is the training length alone."""
        multiples = DEFAULT_MULTIPLES if self.stride is None else (1,)
        lengths = list(dict.fromkeys(self.lengths or [train_length * multiple for multiple in multiples]))
        self._check(lengths)
        return lengths

    def _check(self, lengths: Sequence[int]) -> None:
        if not isinstance(lengths, Collection) or not lengths:
            raise UserError("--lengths needs a list; give numbers such as 64,256,1024")
        for length in lengths:
            check_length(length, "each of --lengths")
            if self.stride is not None and self.stride > length:
                raise UserError(f"--stride {self.stride} is over the length {length} and would skip tokens; lower it")
