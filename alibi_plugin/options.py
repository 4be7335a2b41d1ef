"""How an option is declared and read, and the constants that all layers share. `--help` needs no torch for these."""

import math
from argparse import ArgumentTypeError
from dataclasses import MISSING, dataclass, field
from numbers import Integral
from typing import Any

from alibi_plugin.errors import UserError

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")  # every fairseq dictionary starts with these, unlisted
BOS, PAD, EOS, UNK = range(4)

DTYPES = ("float32", "bfloat16", "float16", "float64")
EXTRAPOLATING = ("alibi", "bam", "fox", "kerple", "nape")  # by default, others are scored at their training length
DEFAULT_DTYPE = "float32"
DEFAULT_BACKEND = "auto"
VERSION = "0.2.0"  # here, since a bare folder has no metadata
METRICS = "metrics.jsonl"  # in a run's save folder
DEFAULT_SPLIT = "valid"
DEFAULT_COLUMN = "text"
MAX_BEAM = 1000
MAX_LENGTH = 2**24  # far above real use, and float32 holds every distance up to here exactly


def check_length(length: int, name: str) -> None:
    if not isinstance(length, Integral):
        raise UserError(f"{name} must be a whole number, not {length!r}")
    if not 1 <= length <= MAX_LENGTH:
        raise UserError(f"{name} must be between 1 and {MAX_LENGTH:,}, not {length:,}")


def flag(name: str) -> str:
    """How a setting is spelled in a command."""
    return "--" + name.replace("_", "-")


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def window_pattern(given: str | int | None) -> str | int | None:
    """In one spelling: None for no window, a number if all layers share it, and otherwise as in 512/512/0."""
    parts = str(0 if given is None else given).split("/")
    if not all(part.strip().isdecimal() for part in parts):
        raise UserError(f"--attention-window must be a whole number, or a pattern as in 512/512/0, not {given!r}")
    sizes = [*map(int, parts)]
    return "/".join(map(str, sizes)) if len(set(sizes)) > 1 else sizes[0] or None


def numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a list of whole numbers such as 64,256,1024")
    if any(len(part) > 1 and part.startswith("0") for part in parts):
        raise ArgumentTypeError(f"{text!r} seems to have a comma inside a number; write 1,024 as 1024")
    return list(dict.fromkeys(map(int, parts)))


def pair(text: str) -> tuple[float, float]:
    try:
        first, second = map(float, text.split(","))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not two numbers such as 15,0.2") from None
    return first, second


def names(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def option(default: Any = MISSING, help: str | None = None, *spellings: str, **for_argparse: Any) -> Any:
    """A dataclass field that is also a flag of `alibi-lm`, which `cli.arguments.add_options` adds to a command.

    The flag has the field's name and type, unless `spellings` or a `type` are given.
    """
    return field(default=default, metadata={"spellings": spellings, "help": help, **for_argparse})


@dataclass(frozen=True)
class ModelOptions:
    """How to run a trained model."""

    dtype: str = option(DEFAULT_DTYPE, "the precision of the weights", choices=DTYPES)
    attention_backend: str = option(DEFAULT_BACKEND, "the back end that computes attention", metavar="NAME")
    attention_window: int | str | None = option(
        None, "in place of the trained attention window; 0 is none", type=str, metavar="W"
    )

    def __post_init__(self) -> None:
        if self.dtype not in DTYPES:
            raise UserError(f"unknown dtype {self.dtype!r}; choose from {', '.join(DTYPES)}")

    @property
    def changes(self) -> dict[str, Any]:
        """To the network's config."""
        return {name: value for name, value in vars(self).items() if name != "dtype" and value is not None}


@dataclass(frozen=True)
class Decoding:
    """Greedy by default. `sample`, or any of the three settings after it, samples instead."""

    max_new_tokens: int = option(100, "tokens to write after each prompt")
    beam: int = option(1, "beam size; 1 is greedy")
    sample: bool = option(False, "sample, as the next three options also do")
    temperature: float | None = option(None, "divide the log-probabilities by this", metavar="NUMBER")
    top_k: int | None = option(None, "draw from the N likeliest tokens")
    top_p: float | None = option(None, "draw from the likeliest tokens that together have this share", metavar="SHARE")
    seed: int = option(1, "the seed for sampling")
    stop_at_newline: bool = option(False, "stop at the first line end")

    def __post_init__(self) -> None:
        check_length(self.max_new_tokens, "--max-new-tokens")
        if not 1 <= self.beam <= MAX_BEAM:
            raise UserError(f"--beam must be between 1 and {MAX_BEAM}, not {self.beam}")
        if self.beam > 1 and self.samples:
            raise UserError("beam search does not sample; drop --beam or the sampling options")
        if self.temperature is not None and not 0 < self.temperature < math.inf:
            raise UserError(f"--temperature must be above 0, not {self.temperature}; omit it for greedy decoding")
        if self.top_k is not None and self.top_k < 1:
            raise UserError(f"--top-k must be at least 1, not {self.top_k}")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise UserError(f"--top-p must be above 0 and at most 1, not {self.top_p}")

    @property
    def samples(self) -> bool:
        return self.sample or any(value is not None for value in (self.temperature, self.top_k, self.top_p))
