"""Calls a position method, and checks what it returns: a wrong shape could broadcast, and train without complaint."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention import Bias, DecayBias, DistanceBias
from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import LayerPosition, Position, TokenPositions


def position_embeddings(method: Position, positions: Tensor) -> Tensor | None:
    """(B or 1, T, C) for (B, T) positions."""
    added = method.embed(positions)
    if added is not None:
        batch, time = positions.shape
        _check(added, f"{_name(method)}.embed", (batch, time, method.settings.width), may_share=1)
    return added


def shared_bias(method: Position, keys: int, like: Tensor) -> DistanceBias | None:
    bias = method.bias(keys, like.device, like.dtype)
    if bias is None:
        return None
    source = f"{_name(method)}.bias"
    bias = DistanceBias(bias) if isinstance(bias, Tensor) else bias
    if not isinstance(bias, DistanceBias) or bias.multiplier is not None:
        raise UserError(f"{source} must return a table or None; other biases come from a LayerPosition (`for_layer`)")
    return _checked_table(bias, source, method.settings.heads, keys)


def apply_rotation(method: Position, x: Tensor, start: int, positions: Tensor | None = None) -> Tensor:
    """Given the (B, T) real `positions` of rows with left padding, each row starts at its own."""
    if positions is None or not method.absolute or type(method).rotate is Position.rotate:
        turned = method.rotate(x, start)
        return x if turned is x else _check(turned, f"{_name(method)}.rotate", x.shape).to(x.dtype)
    rows = []
    for row, last in zip(x.split(1), positions[:, -1].tolist(), strict=True):
        real = min(x.size(2), last + 1)
        rows.append(F.pad(apply_rotation(method, row[:, :, -real:], last + 1 - real), (0, 0, x.size(2) - real, 0)))
    return torch.cat(rows)


def apply_layer_position(
    part: LayerPosition, x: Tensor, q: Tensor, k: Tensor, place: TokenPositions
) -> tuple[Tensor, Tensor, Bias | None]:
    source, result = f"{_name(part)}.forward", part(x, q, k, place)
    if not (isinstance(result, tuple) and len(result) == 3):
        raise UserError(f"{source} must return q, k and a bias or None")
    new_q = _check(result[0], f"{source}'s q", q.shape).to(q.dtype)
    new_k = _check(result[1], f"{source}'s k", k.shape).to(k.dtype)
    return new_q, new_k, None if result[2] is None else _checked_bias(result[2], source, q, place.keys)


def _checked_bias(bias: Any, source: str, q: Tensor, keys: int) -> Bias:
    batch, heads, time, _ = q.shape
    if isinstance(bias, DistanceBias):
        bias = _checked_table(bias, source, heads, keys)
    elif not isinstance(bias, DecayBias):
        raise UserError(f"{source} must return a DistanceBias, a DecayBias or None, not a {_name(bias)}")
    elif _check(bias.levels, f"{source}'s levels", (batch, heads, keys)).dtype != torch.float64:
        raise UserError(f"{source}'s levels must be float64, or near keys get lost; use place.running_sum")
    if bias.multiplier is None:
        return bias
    multiplier = _check(bias.multiplier, f"{source}'s multiplier", (batch, heads, time), may_share=2)
    return replace(bias, multiplier=multiplier.expand(batch, heads, time))


def _checked_table(bias: DistanceBias, source: str, heads: int, keys: int) -> DistanceBias:
    table = bias.table
    longest = max(keys, table.size(-1)) if isinstance(table, Tensor) and table.dim() else keys
    _check(table, f"{source}'s table", (heads, longest), may_share=1 if bias.slopes is None else 0)
    return bias.without_false_slopes() if len(table) == heads else replace(bias, table=table.expand(heads, -1))


def _check(value: Any, source: str, shape: tuple[int, ...], may_share: int = 0) -> Tensor:
    """The first `may_share` axes may have size 1."""
    if isinstance(value, Tensor) and value.dim() == len(shape):
        sizes = enumerate(zip(value.shape, shape, strict=True))
        if all(size == wanted or (size == 1 and axis < may_share) for axis, (size, wanted) in sizes):
            return value
    got = tuple(value.shape) if isinstance(value, Tensor) else f"a {_name(value)}"
    raise UserError(f"{source} must be a tensor of shape {tuple(shape)} here, not {got}; correct the position method")


def _name(thing: object) -> str:
    return type(thing).__name__
