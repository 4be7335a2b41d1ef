"""Trains learners in a wind tunnel, and measures how far their predictions are from the exact posterior."""

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from alibi_plugin.positions import position_class
from alibi_plugin.probes.bayes.learners import TRAINED_CONTROLS, Learner, Size, Transformer
from alibi_plugin.probes.bayes.tunnels import Tunnel
from alibi_plugin.probes.estimates import estimate, estimate_curve, interval_over
from alibi_plugin.probes.fitting import Schedule, fit, run_jobs
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts

FORMAT_VERSION = 1

_BATCHES_AT_ONCE = 50  # drawing is vectorised, so many batches cost little more than one
_TEST_BATCH = 256


@dataclass(frozen=True)
class Experiment:
    tunnel: Tunnel
    positions: tuple[str, ...]
    size: Size
    schedule: Schedule
    batch: int
    soft_targets: bool  # the exact posterior, instead of the sampled answer
    train_length: int
    lengths: tuple[int, ...]
    memories: tuple[int, ...]  # of the filters that see only the latest symbols
    trained_controls: bool
    test_size: int
    seeds: tuple[int, ...]

    def __post_init__(self) -> None:
        self.tunnel.read_at(max(self.train_length, *self.lengths))
        for position in self.positions:
            position_class(position)


def run_bayes(experiment: Experiment, workers: int = 1) -> dict[str, Any]:
    tunnel, seeds = experiment.tunnel, experiment.seeds
    names = [*experiment.positions, *(TRAINED_CONTROLS if experiment.trained_controls else ())]
    jobs = [(experiment, name, seed) for name in names for seed in seeds]
    trained = iter(run_jobs(_train_and_predict, jobs, experiment.schedule.steps, workers))
    predictions = {name: [next(trained) for _ in seeds] for name in names}
    tests = [_test_tokens(experiment, seed) for seed in seeds]
    truths = [tunnel.posterior(tokens) for tokens in tests]
    for memory in experiment.memories:
        predictions[f"last_{memory}"] = [tunnel.posterior(tokens, memory) for tokens in tests]
    untrained = [_learner(experiment, experiment.positions[0], seed) for seed in seeds]
    predictions["untrained"] = [_predict(model, experiment, seed) for model, seed in zip(untrained, seeds, strict=True)]
    predictions["uniform"] = [torch.full_like(truth, 1 / tunnel.answers) for truth in truths]
    return {
        "format_version": FORMAT_VERSION,
        "results": [row for name, each in predictions.items() for row in _rows(experiment, name, each, truths)],
        "parameters": {
            name: sum(each.numel() for each in _learner(experiment, name, 0).parameters()) for name in names
        },
        "intervals_over": interval_over(seeds),
        "settings": {"task": type(tunnel).__name__.lower(), **asdict(experiment)},
    }


def divergences(truth: Tensor, predicted: Tensor) -> dict[str, Tensor]:
    """(B, K, A) probabilities → (B, K) for each measure. Entropy alone can't tell which answer has the mass."""
    return {
        "kl_bits": (torch.xlogy(truth, truth) - torch.xlogy(truth, predicted)).sum(-1) / math.log(2),
        "entropy_mae_bits": (_entropy(predicted) - _entropy(truth)).abs(),
        "total_variation": (truth - predicted).abs().sum(-1) / 2,
        "impossible_mass": (predicted * (truth == 0)).sum(-1),
    }


def _entropy(probabilities: Tensor) -> Tensor:
    return torch.special.entr(probabilities).sum(-1) / math.log(2)


def _rows(
    experiment: Experiment, name: str, predictions: list[Tensor], truths: list[Tensor]
) -> Iterator[dict[str, Any]]:
    """Each length's row is the mean over all predictions up to it. A length that the model can't take has none."""
    for length in (each for each in experiment.lengths if each <= predictions[0].size(1)):
        pairs = [(truth[:, :length], each[:, :length]) for truth, each in zip(truths, predictions, strict=True)]
        measured = [divergences(*pair) for pair in pairs]
        estimates = {key: estimate([each[key].mean(1) for each in measured]) for key in measured[0]}
        curve_errors = [(_entropy(truth) - _entropy(each)).mean(0).abs().mean() for truth, each in pairs]
        by_position = {key: estimate_curve([each[key] for each in measured]) for key in estimates}
        yield {
            "model": name,
            "length": length,
            **{key: each.mean for key, each in estimates.items()},
            "entropy_curve_mae_bits": torch.stack(curve_errors).mean().item(),  # in which errors can cancel
            "intervals": {key: each.interval for key, each in estimates.items()},
            "by_position": {key: [each.mean for each in curve] for key, curve in by_position.items()},
            "margins_by_position": {key: [each.margin for each in curve] for key, curve in by_position.items()},
        }


def _learner(experiment: Experiment, name: str, seed: int) -> Learner:
    torch.manual_seed(seed)
    shape = (experiment.tunnel, experiment.size, experiment.tunnel.read_at(experiment.train_length)[-1] + 1)
    return TRAINED_CONTROLS[name](*shape) if name in TRAINED_CONTROLS else Transformer(*shape, name)


def _train_and_predict(experiment: Experiment, name: str, seed: int, advance: Advance) -> Tensor:
    model, tunnel, random = _learner(experiment, name, seed), experiment.tunnel, Generator().manual_seed(2 * seed)
    read_at = list(tunnel.read_at(experiment.train_length))

    def losses() -> Iterator[Tensor]:
        while True:
            tokens, answers = tunnel.draw(_BATCHES_AT_ONCE * experiment.batch, experiment.train_length, random)
            targets = tunnel.posterior(tokens).float() if experiment.soft_targets else answers
            for inputs, target in zip(tokens.split(experiment.batch), targets.split(experiment.batch), strict=True):
                yield F.cross_entropy(model(inputs)[:, read_at].flatten(0, 1), target.flatten(0, 1))

    fit(model, losses(), experiment.schedule, advance)
    return _predict(model, experiment, seed)


def _test_tokens(experiment: Experiment, seed: int) -> Tensor:
    random = Generator().manual_seed(2 * seed + 1)
    return experiment.tunnel.draw(experiment.test_size, max(experiment.lengths), random).tokens


@torch.no_grad()
def _predict(model: Learner, experiment: Experiment, seed: int) -> Tensor:
    """(B, K, A) probabilities, as far as the model can go."""
    tokens = _test_tokens(experiment, seed)[:, : model.max_tokens]
    read_at = [place for place in experiment.tunnel.read_at(max(experiment.lengths)) if place < tokens.size(1)]
    return torch.cat([model(part)[:, read_at] for part in tokens.split(_TEST_BATCH)]).double().softmax(-1)


def plot_bayes(results: dict[str, Any], path: Path) -> None:
    longest = {row["model"]: row for row in sorted(results["results"], key=lambda row: row["length"])}
    panels = {"kl_bits": "KL from the exact posterior, bits", "entropy_mae_bits": "entropy error, bits"}
    with charts.chart(path, panels=2, size=(10.5, 4.2)) as all_axes:
        for axes, (key, label) in zip(all_axes, panels.items(), strict=True):
            for index, (name, row) in enumerate(longest.items()):
                curve = enumerate(zip(row["by_position"][key], row["margins_by_position"][key], strict=True), 1)
                points = [(at, mean, (max(0, mean - margin), mean + margin)) for at, (mean, margin) in curve]
                charts.draw_curve(axes, points, index, name, "-" if name in results["parameters"] else ":", False)
            axes.axvline(results["settings"]["train_length"], color="grey", linewidth=1)
            axes.set_yscale("symlog", linthresh=1e-3, linscale=0.3)
            axes.set(xlabel="prediction (trained up to the grey line)", ylabel=label, ylim=(0, None))
            axes.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
            charts.plain_numbers(axes)
        charts.legend_beside(all_axes[1])
