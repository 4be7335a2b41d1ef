"""Dropout that is several times faster than torch's on a CPU."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_LEVELS = 2**16
_LANES = 4  # 16-bit draws in one 64-bit draw


class Dropout(nn.Module):
    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.always = False  # also outside training

    @property
    def active_rate(self) -> float:
        return self.rate if self.training or self.always else 0.0

    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.rate) if self.active_rate else x


def drop(x: Tensor, rate: float) -> Tensor:
    """`F.dropout` in training mode. On a CPU the rate is rounded to 1/65,536, and the scale matches it.

    torch's CPU generator is serial, and spends one draw on each element. One draw holds enough bits for four.
    """
    dropped_levels = round(rate * _LEVELS)
    if not x.is_cpu or torch.compiler.is_compiling() or not 0 < dropped_levels < _LEVELS:
        return F.dropout(x, rate)
    draws = torch.empty(-(-x.numel() // _LANES), dtype=torch.int64).random_(-(2**63), None)
    lanes = draws.view(torch.int16)[: x.numel()].view(x.shape)
    kept = torch.ge(lanes, dropped_levels - _LEVELS // 2).view(torch.uint8)
    return _ScaleKept.apply(x, kept, _LEVELS / (_LEVELS - dropped_levels))


class _ScaleKept(torch.autograd.Function):
    """x × kept × scale, which holds one byte an element for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, scale: float) -> Tensor:
        ctx.save_for_backward(kept)
        ctx.scale = scale
        return kept.to(x.dtype).mul_(x).mul_(scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (kept,) = ctx.saved_tensors
        return kept.to(grad.dtype).mul_(grad).mul_(ctx.scale), None, None
