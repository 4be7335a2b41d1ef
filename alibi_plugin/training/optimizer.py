"""The optimizer's state, saved in full and loaded under the settings that the command types."""

import math
from typing import Any

import torch
from fairseq import optim
from fairseq.optim import lr_scheduler
from torch import Tensor

from alibi_plugin.compat.patching import Function, expect
from alibi_plugin.errors import UserError, first_line

_EXACT = "exact"  # our key in the optimizer's state
_SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")

expect(optim.fp16_optimizer._FP16OptimizerMixin, "state_dict", 'state_dict["loss_scale"]')


def exact_state(optimizer: Any) -> dict[str, Any]:
    """What fairseq leaves out in half precision, without which a resumed run would drift."""
    if not hasattr(optimizer, "scaler"):
        return {}
    scaler = optimizer.scaler
    if isinstance(optimizer, optim.AMPOptimizer):
        return {_EXACT: {"scaler": scaler.state_dict(), "weights": []}}
    counters = {name: getattr(scaler, name) for name in _SCALER_COUNTERS} if scaler else {}
    return {_EXACT: {"scaler": counters, "weights": [each.detach() for each in _master_weights(optimizer)]}}


def load_state(optimizer: Any, upstream_load: Function, new_rate: bool, state: dict[str, Any], overrides: Any) -> None:
    """Only a schedule that has lowered the rate by itself keeps the saved one, and only if there is no `new_rate`."""
    exact = state.get(_EXACT, {})
    weights = _master_weights(optimizer)
    names = _settings(optimizer) if new_rate else _settings(optimizer) - {"lr"}
    typed = [{name: group[name] for name in names if name in group} for group in optimizer.param_groups]
    state = {key: value for key, value in state.items() if key != _EXACT}
    upstream_load(_in_shapes_of(weights, state) if weights else state)
    for group, settings in zip(optimizer.param_groups, typed, strict=True):
        group.update(settings | (overrides or {}))
    if exact.get("scaler") and isinstance(optimizer, optim.AMPOptimizer):
        optimizer.scaler.load_state_dict(exact["scaler"])
    elif exact.get("scaler") and optimizer.scaler:
        vars(optimizer.scaler).update(exact["scaler"])
    if weights and exact.get("weights"):
        _refine(weights, _regrouped(exact["weights"], weights), optimizer.fp16_params[0].dtype)


def _settings(optimizer: Any) -> set[str]:
    """The keys of a group of weights that come from flags, and are no state."""
    try:
        return set(optimizer.optimizer_config)
    except NotImplementedError:  # a composite optimizer has none of its own
        return {"lr", "weight_decay", "betas", "eps", "momentum"}


def _master_weights(optimizer: Any) -> list[Tensor]:
    weights = getattr(optimizer, "fp32_params", [])
    return list(weights.values() if isinstance(weights, dict) else weights)


def _refine(weights: list[Tensor], saved: list[Tensor], half: torch.dtype) -> None:
    """The model's weights win. The second copy only adds the digits that rounding took from them."""
    for weight, exact in zip(weights, saved, strict=True):
        exact = exact.to(weight.device)
        weight.data.copy_(exact.where(exact.to(half) == weight.to(half), weight))


def _in_shapes_of(weights: list[Tensor], state: dict[str, Any]) -> dict[str, Any]:
    """On a GPU, fp16 keeps each moment in one flat tensor, where bf16, ZeRO and CPUs keep one for each weight."""
    group, *others = state["param_groups"]
    if others or len(group["params"]) == len(weights):
        return state
    saved = [state["state"][index] for index in group["params"] if index in state["state"]]
    moments: dict[int, dict[str, Any]] = {index: {} for index in range(len(weights) if saved else 0)}
    for name, first in saved[0].items() if saved else ():
        if torch.is_tensor(first) and first.dim():
            values = _regrouped([each[name] for each in saved], weights)
        else:  # a count of steps
            values = [first.clone() if torch.is_tensor(first) else first for _ in weights]
        for index, value in enumerate(values):
            moments[index][name] = value
    return state | {"state": moments, "param_groups": [group | {"params": list(range(len(weights)))}]}


def _regrouped(tensors: list[Tensor], like: list[Tensor]) -> list[Tensor]:
    if [each.shape for each in tensors] == [each.shape for each in like]:
        return tensors
    parts = torch.cat([each.flatten() for each in tensors]).split([each.numel() for each in like])
    return [part.view(each.shape).clone() for part, each in zip(parts, like, strict=True)]


def try_optimizer_and_schedule(cfg: Any, device: torch.device) -> None:
    """On one small weight, and at the updates where a schedule changes its course."""
    if (name := cfg.optimizer._name) == "composite":  # it needs the model's own groups of weights
        return
    weight = torch.nn.Parameter(torch.ones(2, 2, device=device))
    weight.sum().backward()
    try:
        optimizer = optim.build_optimizer(cfg.optimizer, [weight])
        optimizer.step()
    except Exception as error:  # of any type, from a setting that is text until here
        raise UserError(f"--optimizer {name} can't step ({first_line(error)}); check its flags") from None
    last = cfg.optimization.max_update or 10**6
    warmup = getattr(cfg.lr_scheduler, "warmup_updates", 0)
    try:
        schedule = lr_scheduler.build_lr_scheduler(cfg.lr_scheduler, optimizer)
        schedule.step_begin_epoch(1)
        for update in sorted(each for each in {0, 1, warmup, warmup + 1, last - 1, last} if each <= last):
            rate = schedule.step_update(update)
            if rate is not None and not (isinstance(rate, int | float) and 0 <= rate < math.inf):
                raise ValueError("one is negative or not a number")
    except UserError:
        raise
    except (ArithmeticError, AssertionError, ValueError) as error:
        raise UserError(
            f"--lr-scheduler {cfg.lr_scheduler._name} can't give a rate for every update ({first_line(error)}); "
            "check its flags, and keep --warmup-updates above 0 and below --max-update"
        ) from None
