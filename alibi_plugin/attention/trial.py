"""`auto` uses FlexAttention only where it has just matched the reference on this machine."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.attention import flex
from alibi_plugin.attention.bias import DistanceBias, geometric_slopes, linear_bias
from alibi_plugin.attention.reference import reference_attention
from alibi_plugin.errors import first_line

_LENGTH = 3 * flex.BLOCK + 5
_WINDOW = 2 * flex.BLOCK + 3  # so that skipped, partial and full blocks all occur
_TOLERANCE = 0.03  # of the largest value; a misplaced bias or block is far beyond it


class Setting(NamedTuple):
    """What decides which kernel gets compiled."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    head_size: int
    biased: bool
    padded: bool
    training: bool


_verdicts: dict[Setting, bool] = {}


def flex_is_trusted(setting: Setting) -> bool:
    if setting not in _verdicts:
        try:
            with torch.inference_mode(False), torch.set_grad_enabled(setting.training):
                _compare_with_reference(setting)
            _verdicts[setting] = True
        except Exception as failure:  # the compiler raises many types, and any of them means "don't use it"
            distrust_flex(setting, failure)
    return _verdicts[setting]


def distrust_flex(setting: Setting, failure: Exception) -> None:
    _verdicts[setting] = False
    reason = first_line(failure)
    warnings.warn(f"FlexAttention failed on {setting.device} ({reason}); using sdpa instead", stacklevel=2)


def _compare_with_reference(setting: Setting) -> None:
    generator = torch.Generator().manual_seed(0)  # our own, to leave the run's random numbers alone
    noise = torch.randn(4, 2, setting.heads, _LENGTH, setting.head_size, generator=generator)
    q, k, v, upstream = (x.to(setting.device, setting.dtype).requires_grad_(setting.training) for x in noise)
    bias: DistanceBias | None = None
    if setting.biased:
        bias = linear_bias(geometric_slopes(setting.heads), _LENGTH, setting.device, setting.dtype)
    is_padding = (torch.arange(_LENGTH) % 7 == 3).expand(2, -1).to(setting.device)
    padding = is_padding if setting.padded else None

    def outcomes(out: Tensor) -> list[Tensor]:
        out = out.masked_fill(is_padding[:, None, :, None], 0)
        return [out, *torch.autograd.grad(out, (q, k, v), upstream)] if setting.training else [out]

    actual = outcomes(flex.flex_attention(q, k, v, bias, (_WINDOW,) * setting.heads, padding))
    expected = outcomes(reference_attention(q, k, v, bias, _WINDOW, padding, 0.0))
    for got, wanted in zip(actual, expected, strict=True):
        if not (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise ArithmeticError("its result differs from the reference")
