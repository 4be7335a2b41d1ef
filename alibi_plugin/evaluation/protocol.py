"""How to score: the lengths, the stride, and what is refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from alibi_plugin.errors import UserError
from alibi_plugin.options import check_length

DEFAULT_MULTIPLES = (1, 2, 4, 8, 16)
DEFAULT_TARGETS = 2**13  # of `alibi-lm context`
ROPE_SCALINGS = ("linear", "ntk", "yarn")


@dataclass(frozen=True)
class Protocol:
    lengths: Sequence[int] | None = None  # by default multiples of the training length
    stride: int | None = None  # by default the length
    stream: bool = False
    interpolate_slopes: bool = False
    batch_tokens: int | None = None  # by default what fits the device
    rope_scaling: str | None = None
    cache: bool = False
    cache_settings: tuple[float, float] | None = None  # sharpness and share; by default chosen on other text
    isolate_documents: bool = False

    def __post_init__(self) -> None:
        if self.stream and self.stride is not None:
            raise UserError("--stream has no stride; drop one of --stream and --stride")
        for flag, value in (("--stride", self.stride), ("--max-tokens", self.batch_tokens)):
            if value is not None:
                check_length(value, flag)
        if self.lengths is not None and not self.lengths:
            raise UserError("--lengths is empty; give numbers such as 64,256,1024")
        for length in self.lengths or ():
            self._check(length)
        if self.rope_scaling not in (None, *ROPE_SCALINGS):
            raise UserError(f"unknown --rope-scaling {self.rope_scaling!r}; choose from {', '.join(ROPE_SCALINGS)}")
        if self.cache_settings is not None:
            sharpness, share = self.cache_settings
            if not self.cache:
                raise UserError("--cache-settings does nothing without --cache; add that, or drop it")
            if not (0 <= sharpness <= 1000 and 0 <= share < 1):
                raise UserError("--cache-settings needs a sharpness from 0 to 1000 and a share under 1, as in 15,0.2")

    @property
    def chooses_cache(self) -> bool:
        return self.cache and self.cache_settings is None

    def lengths_for(self, train_length: int) -> list[int]:
        """A small stride is costly, so with any stride the default is the training length alone."""
        multiples = DEFAULT_MULTIPLES if self.stride is None else (1,)
        lengths = list(dict.fromkeys(self.lengths or [train_length * multiple for multiple in multiples]))
        for length in lengths:
            self._check(length)
        return lengths

    def stride_at(self, length: int) -> int | None:
        return None if self.stream else self.stride or length

    def _check(self, length: int) -> None:
        check_length(length, "each of --lengths")
        if self.stride is not None and self.stride > length:
            raise UserError(f"--stride {self.stride} is over the length {length} and would skip tokens; lower it")
