"""How to score: the lengths, the stride, and what is refused."""

from collections.abc import Sequence
from dataclasses import dataclass

from alibi_plugin.errors import UserError, check_length

DEFAULT_MULTIPLES = (1, 2, 4, 8, 16)


@dataclass(frozen=True)
class Protocol:
    lengths: Sequence[int] | None = None  # by default multiples of the training length
    stride: int | None = None  # by default the length
    stream: bool = False
    interpolate_slopes: bool = False
    batch_tokens: int | None = None  # by default what fits the device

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
