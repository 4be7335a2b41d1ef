"""The two kinds of bias, and ALiBi's slopes.

A bias is always a difference that is formed before it is rounded. Adding slope × j is equal on paper to subtracting
slope × (i − j), but in half precision it rounds the nearest keys, which matter most, to the same value.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.kernels.common import is_free_to_read

Slopes = Tensor | Sequence[float]


@dataclass(frozen=True)
class DistanceBias:
    """A table: what each head adds to the score of a key 0, 1, 2… tokens before the query."""

    table: Tensor  # (H, at least S)
    # Given when table is −slope × distance: a decay, which has a reach. A tensor where they can't be read for free.
    slopes: tuple[float, ...] | Tensor | None = None
    multiplier: Tensor | None = None  # (B, H, T): each query's scores are multiplied by it, bias included
    straight: Tensor | None = field(default=None, repr=False)  # the table that `linear_bias` made from these slopes

    @property
    def requires_grad(self) -> bool:
        return self.table.requires_grad or (self.multiplier is not None and self.multiplier.requires_grad)

    def without_false_slopes(self) -> "DistanceBias":
        """The kernels compute a bias with slopes from those alone, so a table that was changed must lose them."""
        if self.slopes is None or self.table.size(1) < 2:
            return self
        if not (is_free_to_read(self.table) and isinstance(self.slopes, tuple) and len(self.slopes) == len(self.table)):
            return self if self.table is self.straight else replace(self, slopes=None)
        table = self.table.detach()
        error = linear_bias(self.slopes, table.size(1), table.device, table.dtype).table.sub_(table).abs_()
        return self if (error.amax(1) <= 1e-6 * table[:, -1].abs()).all() else replace(self, slopes=None)

    def between(self, queries: slice, keys: slice) -> Tensor:
        """(1, H, queries, keys). Both slices count among the keys."""
        return self.table[None, :, distances(queries, keys, self.table.device).abs()]


@dataclass(frozen=True)
class DecayBias:
    """A decay: query i adds levels[i] − levels[j] to the score of key j. Falling levels give it a reach."""

    levels: Tensor  # (B, H, S) in float64, since they grow without bound while near keys differ by little
    multiplier: Tensor | None = None  # as in DistanceBias

    @property
    def requires_grad(self) -> bool:
        return self.levels.requires_grad or (self.multiplier is not None and self.multiplier.requires_grad)

    def between(self, queries: slice, keys: slice) -> Tensor:
        """(B, H, queries, keys)."""
        return self.levels[:, :, queries, None] - self.levels[:, :, None, keys]


Bias = DistanceBias | DecayBias


def geometric_slopes(heads: int) -> tuple[float, ...]:
    """The paper's slopes. A head count between two powers of two borrows every other slope of the larger."""
    if heads < 1:
        raise UserError(f"attention needs at least one head, not {heads}")
    power = 1 << (heads.bit_length() - 1)
    steps = [*range(2, 2 * power + 1, 2), *range(1, 2 * (heads - power), 2)]
    return tuple(2 ** (-4 * step / power) for step in steps)


def alibi_slopes(heads: int) -> Tensor:
    """The paper's slopes for any number of heads, (H,) in float32."""
    return torch.tensor(geometric_slopes(heads), dtype=torch.float32)


def linear_bias(slopes: Slopes, length: int, device: torch.device, dtype: torch.dtype) -> DistanceBias:
    """−slope × distance, in at least float32."""
    dtype, values = torch.promote_types(dtype, torch.float32), _checked(slopes)
    rates = slopes if isinstance(slopes, Tensor) else torch.tensor(values, dtype=dtype)
    rates = rates.to(device, dtype, non_blocking=rates.is_cpu)
    table = rates[:, None] * torch.arange(0, -length, -1, device=device, dtype=dtype)
    return DistanceBias(table, values, straight=table)


def alibi_bias(slopes: Slopes, length: int) -> Tensor:
    """The paper's matrix, (H, length, length): −slope × (i − j), and −∞ for later keys."""
    if length < 1:
        raise UserError(f"the length must be at least 1, not {length}")
    rates = torch.as_tensor(slopes)
    table = linear_bias(slopes, length, rates.device, rates.dtype).table
    by_offset = F.pad(table.flip(1), (0, length - 1), value=-math.inf)  # for distances from length − 1 to 1 − length
    return by_offset.unfold(1, length, 1).flip(1).contiguous()


def distances(queries: slice, keys: slice, device: torch.device) -> Tensor:
    """(queries, keys): how far each key lies before each query; negative for later keys."""
    rows, columns = (torch.arange(each.start, each.stop, device=device) for each in (queries, keys))
    return rows[:, None] - columns


def _checked(slopes: Slopes) -> tuple[float, ...] | Tensor:
    if isinstance(slopes, Tensor) and slopes.dim() != 1:
        raise UserError(f"slopes must have shape (heads,), not {tuple(slopes.shape)}")
    if isinstance(slopes, Tensor) and not is_free_to_read(slopes):
        return slopes
    values = tuple(map(float, slopes.tolist() if isinstance(slopes, Tensor) else slopes))
    if not all(abs(value) < math.inf for value in values):
        raise UserError(f"slopes must be finite, not {list(values)}")
    return values
