"""The registry of back ends, and the one that `auto` picks."""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from alibi_plugin.attention.backends.flex import flex_attention, flex_obstacle, flex_pays
from alibi_plugin.attention.backends.fused import (
    native_attention,
    native_obstacle,
    native_pays,
    triton_attention,
    triton_obstacle,
    triton_pays,
)
from alibi_plugin.attention.backends.reference import reference_attention
from alibi_plugin.attention.backends.sdpa import sdpa_attention
from alibi_plugin.attention.backends.trial import NOT_THE_KERNELS_FAULT, Setting, distrust, is_trusted
from alibi_plugin.attention.call import Call
from alibi_plugin.errors import UserError
from alibi_plugin.kernels.common import retried


class Backend(NamedTuple):
    run: Callable[[Call], Tensor]
    obstacle: Callable[[Call], str | None] = lambda call: None  # why it can't do a call, if it can't
    pays: Callable[[Call], bool] = lambda call: False  # whether `auto` should take it for a call
    proven: bool = False  # otherwise `auto` first compares it with the reference on this machine
    takes_sink: bool = False  # whether it honours a call's `sink`
    bidirectional: bool = False  # whether it honours a call's `causal`

    def refusal(self, call: Call) -> str | None:
        if not (call.causal or self.bidirectional):
            return "it is strictly causal"
        return "it has no attention sink" if call.sink is not None and not self.takes_sink else self.obstacle(call)


# `auto` takes the last one that pays, can do the call and is trusted.
_registry = {
    "reference": Backend(reference_attention, proven=True, takes_sink=True, bidirectional=True),
    "sdpa": Backend(sdpa_attention, pays=lambda call: True, proven=True, takes_sink=True, bidirectional=True),
    "flex": Backend(flex_attention, flex_obstacle, flex_pays, bidirectional=True),
    "native": Backend(native_attention, native_obstacle, native_pays, proven=True, takes_sink=True, bidirectional=True),
    "triton": Backend(triton_attention, triton_obstacle, triton_pays, takes_sink=True, bidirectional=True),
}


def register_backend(name: str, backend: Backend) -> None:
    if name == "auto" or _registry.setdefault(name, backend) is not backend:
        raise UserError(f"the attention back end {name!r} already exists; choose another name")


def backend_names() -> tuple[str, ...]:
    return ("auto", *_registry)


def run_backend(call: Call, name: str) -> Tensor:
    if name == "auto":
        return _run_best(call)
    if obstacle := _registry[name].refusal(call):
        raise UserError(f"the {name} attention back end can't run this: {obstacle}; use auto or sdpa")
    return _registry[name].run(call)


def _run_best(call: Call) -> Tensor:
    for name, backend in list(_registry.items())[::-1]:
        if not backend.pays(call) or backend.refusal(call):
            continue
        if backend.proven:
            return backend.run(call)
        setting = Setting.of(name, call)
        try:
            if is_trusted(backend.run, *setting):
                return retried(lambda: backend.run(call))  # noqa: B023
        except NOT_THE_KERNELS_FAULT:
            raise
        except Exception as failure:  # a new shape is compiled anew, and that can fail too
            distrust(setting, failure)
    raise AssertionError("sdpa takes every call")


def explain_choice(call: Call) -> tuple[str, list[str]]:
    """The back end that `auto` takes, and why it passes over each that it would prefer."""
    reasons: list[str] = []
    for name, backend in list(_registry.items())[::-1]:
        reason = backend.refusal(call) or (None if backend.pays(call) else "it is slower here")
        if not (reason or backend.proven or is_trusted(backend.run, *Setting.of(name, call))):
            reason = "it failed its check"
        if not reason:
            return name, reasons
        reasons.append(f"not {name}: {reason}")
    raise AssertionError("sdpa takes every call")
