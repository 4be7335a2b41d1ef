"""Trains the retrieval network, and measures which of two equally good places it takes its answer from."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from alibi_plugin.probes import flow
from alibi_plugin.probes.estimates import estimate, estimate_curve, interval_over
from alibi_plugin.probes.fitting import Schedule, fit, run_jobs
from alibi_plugin.probes.position_bias.network import NetworkSettings, RetrievalNetwork
from alibi_plugin.probes.position_bias.task import Batch, Retrieval, RetrievalSettings
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts

FORMAT_VERSION = 1
GAPS = ("first_middle", "first_last", "middle_last")

Measured = dict[str, Tensor]


@dataclass(frozen=True)
class Experiment:
    task: RetrievalSettings
    network: NetworkSettings
    schedule: Schedule
    batch: int
    test_size: int
    seeds: tuple[int, ...]


def run_position_bias(experiment: Experiment, workers: int = 1) -> dict[str, Any]:
    jobs = [(experiment, seed) for seed in experiment.seeds]
    runs = run_jobs(_train_and_measure, jobs, experiment.schedule.steps, workers)
    estimates = {name: estimate([run[name] for run in runs]) for name in ("accuracy", "train_accuracy", *GAPS)}
    curves = {name: estimate_curve([run[name] for run in runs]) for name in ("sinks", "rollout")}
    return {
        "format_version": FORMAT_VERSION,
        "accuracy": estimates["accuracy"].mean,
        "train_accuracy": estimates["train_accuracy"].mean,
        "chance": experiment.task.chance,
        "gaps": {name: estimates[name].mean for name in GAPS},
        "intervals": {name: each.interval for name, each in estimates.items()},
        "intervals_over": interval_over(experiment.seeds),
        "by_seed": [{name: run[name].float().mean().item() for name in estimates} for run in runs],
        **{name: [each.mean for each in curve] for name, curve in curves.items()},
        **{f"uniform_{name}": runs[0][f"uniform_{name}"].tolist() for name in curves},
        "margins": {name: [each.margin for each in curve] for name, curve in curves.items()},
        "settings": asdict(experiment),
    }


def _train_and_measure(experiment: Experiment, seed: int, advance: Advance) -> Measured:
    torch.manual_seed(seed)
    random, settings = _generator(seed, 0), experiment.task
    task = Retrieval(settings, random)
    network = RetrievalNetwork(experiment.network, settings.features, settings.tokens, settings.labels)

    def losses() -> Iterator[Tensor]:
        while True:
            inputs, target = task.training_batch(experiment.batch, random)
            yield F.cross_entropy(network(inputs), target)

    fit(network, losses(), experiment.schedule, advance)
    return measure(network, task, experiment.test_size, seed)


@torch.no_grad()
def measure(network: RetrievalNetwork, task: Retrieval, size: int, seed: int) -> Measured:
    def correct(batch: Batch) -> Tensor:
        return (network(batch[0]).argmax(1) == batch[1]).float()

    unbiased = task.test_batch(size, _generator(seed, 1), _generator(seed, 2))
    measured = {
        "accuracy": correct(unbiased),
        "train_accuracy": correct(task.training_batch(size, _generator(seed, 3))),
    }
    slots = {"first": 0, "middle": task.settings.items // 2, "last": task.settings.items - 1}
    for name in GAPS:
        early, late = (slots[place] for place in name.split("_"))
        # The two sets share their items and order, but not their labels.
        early_right = task.conflict_batch(size, _generator(seed, 4), _generator(seed, 5), early, late)
        late_right = task.conflict_batch(size, _generator(seed, 4), _generator(seed, 6), late, early)
        measured[name] = correct(early_right) - correct(late_right)
    layers: list[Tensor] = []
    network(unbiased[0], layers)
    visible = network.visible(task.settings.tokens)
    return measured | {
        "sinks": flow.sink_scores(torch.stack(layers), visible).mean(0),
        "uniform_sinks": flow.uniform_sink_scores(visible),
        "rollout": flow.rollout(layers),
        "uniform_rollout": flow.rollout([visible / visible.sum(1, keepdim=True)] * len(layers)),
    }


def _generator(seed: int, purpose: int) -> Generator:
    return Generator().manual_seed(8 * seed + purpose)


def plot_position_bias(results: dict[str, Any], path: Path) -> None:
    with charts.chart(path, panels=3, size=(11, 3.6)) as (gaps, sinks, rollout):
        margins = [results["intervals"][name][1] - results["gaps"][name] for name in GAPS]
        labels = [name.replace("_", " vs ") for name in GAPS]
        gaps.bar(labels, [results["gaps"][name] for name in GAPS], yerr=margins, capsize=4, color=charts.COLOURS[0])
        gaps.axhline(0, color="black", linewidth=0.8)
        gaps.set_ylim(*(sign * max(0.1, *map(abs, gaps.get_ylim())) for sign in (-1, 1)))
        gaps.set_ylabel("accuracy gap (above 0: the earlier wins)")
        gaps.set_title(f"accuracy {results['accuracy']:.2f}; guessing {results['chance']:.2f}")
        for axes, name, title in ((sinks, "sinks", "sink score"), (rollout, "rollout", "rollout of the query")):
            curve = enumerate(zip(results[name], results["margins"][name], strict=True))
            points = [(at, mean, (max(0, mean - margin), mean + margin)) for at, (mean, margin) in curve]
            charts.draw_curve(axes, points, 0, "trained")
            axes.plot(results[f"uniform_{name}"], color="grey", linestyle="--", label="uniform attention")
            axes.set(title=title, xlabel="token (items are even, labels odd)")
            axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
            axes.legend()
