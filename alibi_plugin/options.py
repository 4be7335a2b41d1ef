"""Settings and ids that all layers share. `--help` reads them, so this imports no torch."""

import math
from dataclasses import dataclass
from typing import Any

from alibi_plugin.errors import UserError, check_length

SPECIALS = ("<s>", "<pad>", "</s>", "<unk>")  # every fairseq dictionary starts with these, unlisted
BOS, PAD, EOS, UNK = range(4)

DTYPES = ("float32", "bfloat16", "float16", "float64")
EXPORT_FORMATS = ("transformers", "bloom", "gguf")
EXTRAPOLATING = ("alibi", "bam", "fox", "kerple", "nape")  # by default, others are scored at their training length
DEFAULT_DTYPE = "float32"
DEFAULT_BACKEND = "auto"
VERSION = "0.2.0"  # here, since a bare folder has no metadata
METRICS = "metrics.jsonl"  # in a run's save folder
DEFAULT_SPLIT = "valid"
DEFAULT_COLUMN = "text"
MAX_BEAM = 1000


@dataclass(frozen=True)
class ModelOptions:
    """How to run a trained model."""

    dtype: str = DEFAULT_DTYPE
    attention_backend: str = DEFAULT_BACKEND
    attention_window: int | None = None  # instead of the trained one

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

    max_new_tokens: int = 100
    beam: int = 1
    sample: bool = False
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    seed: int = 1
    stop_at_newline: bool = False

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
