"""Averaged weights: the mean of several checkpoints, or the moving average that a run kept."""

from dataclasses import replace

import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.checkpoints.record import run_record
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import CHANGEABLE
from alibi_plugin.options import flag


def moving_average(checkpoint: Checkpoint) -> Checkpoint:
    extra = checkpoint.state.get("extra_state") or {}
    if "ema" not in extra:
        raise UserError(f"{checkpoint.path} has no EMA weights, which only a run with --store-ema saves; drop --ema")
    weights = extra.get("ema_fp32_params") or extra["ema"]
    return replace(checkpoint, state=checkpoint.state | {"model": weights}, averaging=("ema",))


def mean_of(checkpoints: list[Checkpoint]) -> Checkpoint:
    """All else is that of the one with the most updates."""
    newest = max(checkpoints, key=lambda each: each.updates or 0)
    for other in checkpoints:
        _check_same_model(newest, other)
    if len(checkpoints) == 1:
        return newest
    weights = dict(newest.state["model"])
    for name in (name for name, weight in weights.items() if weight.is_floating_point()):
        weights[name] = torch.stack([each.state["model"][name].double() for each in checkpoints]).mean(0).float()
    averaging = (*newest.averaging, f"mean of {len(checkpoints)}")
    return replace(newest, state=newest.state | {"model": weights}, averaging=averaging)


def _check_same_model(first: Checkpoint, other: Checkpoint) -> None:
    first.vocabulary.check_same_as(other.vocabulary)
    ours, theirs = first.config.canonical(), other.config.canonical()
    differences = [
        f"{flag(name)} {ours[name]} and {theirs[name]}"
        for name in ours
        if ours[name] != theirs[name] and name not in CHANGEABLE
    ]
    shapes = [{name: weight.shape for name, weight in each.state["model"].items()} for each in (first, other)]
    origins = [(run_record(each.state).finetuned_from or {}).get("sha256") for each in (first, other)]
    began_alike = origins[0] is not None and origins[0] == origins[1]
    if first.seed != other.seed and not began_alike:  # their mean would be worse than each
        differences.append(f"--seed {first.seed} and {other.seed}")
    if differences or shapes[0] != shapes[1]:
        cause = ", ".join(differences) or "their weights have other shapes"
        raise UserError(f"{first.path} and {other.path} are different models ({cause}); average checkpoints of one run")
