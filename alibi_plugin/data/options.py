"""The settings of `prepare`, and the combinations that are refused."""

from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.text.documents import UNWRAP_CHOICES
from alibi_plugin.text.encoding import check_encoding
from alibi_plugin.text.tokenizers import TOKENIZERS

DEFAULT_SUBWORDS = 8000
MAX_SHARDS = 10_000
MAX_WORKERS = 256


@dataclass(frozen=True)
class PrepareOptions:
    """The flags of `alibi-lm prepare`, which its --help describes."""

    source: str
    destdir: Path
    valid: Path | None = None
    test: Path | None = None
    tokenizer: str | None = None
    tokenizer_model: Path | None = None
    language: str | None = None
    vocab_size: int | None = None
    srcdict: Path | None = None
    encoding: str | None = None
    text_column: str = "text"
    include: str | None = None
    unwrap: str = "auto"
    holdout: float | None = None
    seed: int = 1
    shards: int = 1
    workers: int = 1
    overwrite: bool = False

    def __post_init__(self) -> None:
        if self.tokenizer not in (None, *TOKENIZERS):
            raise UserError(f"unknown tokenizer {self.tokenizer!r}; choose from {', '.join(TOKENIZERS)}")
        if self.unwrap not in UNWRAP_CHOICES:
            raise UserError(f"unknown --unwrap {self.unwrap!r}; choose from {', '.join(UNWRAP_CHOICES)}")
        if self.encoding is not None:
            check_encoding(self.encoding)
        for flag, path in (("--srcdict", self.srcdict), ("--tokenizer-model", self.tokenizer_model)):
            if path is not None and not path.is_file():
                raise UserError(f"{flag} {path} is not a file; check the path")
        if self.vocab_size is not None and (self.srcdict or self.tokenizer_model):
            raise UserError("--srcdict and --tokenizer-model fix the vocabulary; drop --vocab-size")
        self._check_numbers()

    def _check_numbers(self) -> None:
        if self.vocab_size is not None and not 8 <= self.vocab_size <= 10**8:
            raise UserError(f"--vocab-size must be between 8 and 100,000,000, not {self.vocab_size:,}")
        if self.holdout is not None and not 0 < self.holdout < 0.5:
            raise UserError(f"--holdout is each held-out split's share, above 0 and below 0.5, not {self.holdout}")
        for flag, value, most in (("--shards", self.shards, MAX_SHARDS), ("--workers", self.workers, MAX_WORKERS)):
            if not 1 <= value <= most:
                raise UserError(f"{flag} must be between 1 and {most:,}, not {value:,}")
