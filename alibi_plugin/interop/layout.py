"""Where a batch has padding and packed examples, read from the masks and position ids of `transformers`.

Our attention is causal and takes distances from the tokens' order, so whatever says more than that is refused.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.network import DecodingState

_HIDDEN = -1e4  # or less, in an additive mask


class Layout(NamedTuple):
    real: Tensor  # (B, T): false at padding
    positions: Tensor  # (B, T): from 0 in each example
    is_packed: bool


def layout_of(
    is_token: Tensor, mask: Tensor | None, position_ids: Tensor | None, state: DecodingState | None, absolute: bool
) -> Layout:
    """Of (B, T) inputs after those in `state`, true but at <pad>. `absolute` positions can't be shifted."""
    time, past = is_token.size(1), state.length if state else 0
    columns = torch.arange(past, past + time, device=is_token.device)
    if mask is not None and mask.dim() == 4:
        visible, starts = _read_square(mask.expand(len(is_token), -1, -1, -1), is_token, past)
    else:
        visible = _read_row(torch.ones_like(is_token) if mask is None else mask, time, past)
        starts = torch.zeros_like(is_token, dtype=torch.bool) if position_ids is None else position_ids == 0
    _check_padding(visible, state)
    real, counted = visible[:, past:] & is_token, (visible.cumsum(1)[:, past:] - 1).clamp(min=0)
    starts = starts & real & (counted > 0)
    positions = counted.minimum(columns - _latest(starts, columns))
    if position_ids is not None:
        numberings = [positions] if absolute else [positions, columns]
        if not any(((position_ids == each) | ~real).all() for each in numberings):
            raise UserError("this model can't shift, stretch or skip positions; count each example's tokens from 0")
    return Layout(real, positions, bool(starts.any()))


def _read_row(mask: Tensor, time: int, past: int) -> Tensor:
    """(B, S), true at the keys that may be seen."""
    if mask.dim() != 2 or mask.size(1) not in (time, past + time):
        raise UserError(f"attention_mask must have the shape (batch, {past + time}) here, not {tuple(mask.shape)}")
    return F.pad(mask.bool(), (past + time - mask.size(1), 0), value=True)


def _read_square(mask: Tensor, real: Tensor, past: int) -> tuple[Tensor, Tensor]:
    """The same from a (B, heads, T, S) mask, and (B, T) that are true at the tokens that see no earlier one."""
    allowed, hidden = (mask == 0, mask <= _HIDDEN) if mask.is_floating_point() else (mask != 0, mask == 0)
    keys = torch.arange(past + real.size(1), device=mask.device)
    if mask.shape[2:] != (real.size(1), len(keys)):
        raise UserError(f"attention_mask must end in {(real.size(1), len(keys))} here, not {tuple(mask.shape[2:])}")
    queries, real = keys[past:], real & allowed[:, 0].diagonal(past, 1, 2)
    visible = torch.cat([allowed[:, 0, -1, :past], real], dim=1)
    starts = real & (allowed[:, 0].byte().argmax(2) == queries)
    causal = visible[:, None] & (keys <= queries[:, None]) & (keys >= _latest(starts, queries)[..., None])
    if not (torch.where(causal[:, None], allowed, hidden) | ~real[:, None, :, None]).all():
        raise UserError("this model's mask can hide only padding, later tokens and other examples; pass a 2-D mask")
    return visible, starts


def _check_padding(visible: Tensor, state: DecodingState | None) -> None:
    if ((visible & ~F.pad(visible, (1, -1))).sum(1) > 1).any():
        raise UserError(
            "padding between tokens would count as distance; pad before or after them, and before to generate"
        )
    if state and state.length:
        hidden = ~visible[:, : state.length]
        if (hidden if state.padding is None else hidden & ~state.padding.to(hidden.device)).any():
            raise UserError("attention_mask hides tokens that the cache has already read; start a new cache")


def _latest(starts: Tensor, columns: Tensor) -> Tensor:
    """(B, T): the column of the last start up to each token, or 0."""
    return torch.where(starts, columns, 0).cummax(1).values
