"""`auto` uses an unproven back end only where it has just matched the reference on this machine."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from alibi_plugin.attention.backends.reference import reference_attention
from alibi_plugin.attention.bias import Bias, DecayBias, DistanceBias, geometric_slopes, linear_bias
from alibi_plugin.attention.call import Call
from alibi_plugin.errors import first_line

_LENGTH = 389
_WINDOW = 259  # so that skipped, partial and full blocks of 128 all occur
_TOLERANCE = 0.03  # of the largest value; a misplaced bias or block is far beyond it

_verdicts: dict[tuple[object, ...], bool] = {}


def is_trusted(name: str, run: Callable[[Call], Tensor], call: Call) -> bool:
    setting = _setting(name, call)
    if setting not in _verdicts:
        try:
            trains = call.trains
            with torch.inference_mode(False), torch.set_grad_enabled(trains):
                _compare_with_reference(run, _small_call_like(call, trains))
            _verdicts[setting] = True
        except Exception as failure:  # a compiler raises many types, and any of them means "don't use it"
            distrust(name, call, failure)
    return _verdicts[setting]


def distrust(name: str, call: Call, failure: Exception) -> None:
    _verdicts[_setting(name, call)] = False
    where, reason = call.q.device, first_line(failure)
    warnings.warn(f"the {name} attention back end failed on {where} ({reason}); using sdpa instead", stacklevel=2)


def _setting(name: str, call: Call) -> tuple[object, ...]:
    """What decides which kernel gets compiled."""
    q, options = call.q, (type(call.bias), call.multiplier is None, call.padding is None, call.trains)
    return name, q.device, q.dtype, q.size(1), call.k.size(1), q.size(3), *options


def _small_call_like(call: Call, trains: bool) -> Call:
    generator = torch.Generator().manual_seed(0)  # our own, to leave the run's random numbers alone
    q, k, v = (
        torch.randn(2, x.size(1), _LENGTH, x.size(3), generator=generator).to(x).requires_grad_(trains)
        for x in (call.q, call.k, call.v)
    )
    places = torch.arange(_LENGTH, device=q.device)
    linear = linear_bias(geometric_slopes(q.size(1)), _LENGTH, q.device, q.dtype)
    bias: Bias | None = linear if isinstance(call.bias, DistanceBias) else None
    if isinstance(call.bias, DecayBias):
        bias = DecayBias(linear.table[:, :_LENGTH].double().expand(2, -1, -1))
    if bias is not None and call.multiplier is not None:
        bias = replace(bias, multiplier=(0.5 + places / _LENGTH).expand(q.shape[:3]))
    return Call(q, k, v, bias, _WINDOW, None if call.padding is None else (places % 7 == 3).expand(2, -1))


def _compare_with_reference(run: Callable[[Call], Tensor], call: Call) -> None:
    def outcomes(out: Tensor) -> list[Tensor]:
        out = out if call.padding is None else out.masked_fill(call.padding[:, None, :, None], 0)
        return [out, *torch.autograd.grad(out, call[:3], call.q.detach().flip(2))] if call.trains else [out]

    for got, wanted in zip(outcomes(run(call)), outcomes(reference_attention(call)), strict=True):
        if not (got - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise ArithmeticError("its result differs from the reference")
