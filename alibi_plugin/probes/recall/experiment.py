"""Trains the language model's own network to recall at one length, and tests it at longer ones."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.variant import Variant
from alibi_plugin.options import check_length
from alibi_plugin.probes.estimates import estimate, interval_over
from alibi_plugin.probes.fitting import Schedule, fit, run_jobs
from alibi_plugin.probes.recall.task import Recall, Sequences
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts

FORMAT_VERSION = 1
PASS_MARK = 0.9  # at the training length. Below it, longer lengths say nothing about the position method.
DEPTHS = 5

_GROWTH = (0.3, 0.6)  # the part of training in which the length rises
_TEST_TOKENS_AT_ONCE = 2**14

Trial = dict[int, tuple[Tensor, Tensor]]  # by length: (sequences, pairs) right answers, and their pairs' depths


@dataclass(frozen=True)
class Experiment:
    task: Recall
    models: tuple[str, ...]  # names of variants
    layers: int
    width: int
    heads: int
    key_shift: bool  # with it, recall is learnt in a few hundred steps, since one layer can do it
    schedule: Schedule
    batch: int
    train_length: int
    lengths: tuple[int, ...]
    test_size: int
    seeds: tuple[int, ...]

    def __post_init__(self) -> None:
        for length in self.lengths:
            check_length(length, "each of --lengths")
            self.task.check(length)
        if self.width % self.heads:
            raise UserError(f"--width {self.width} must be a multiple of --heads {self.heads}")
        for name in self.models:
            self.config(name).new_position()

    def length_at(self, step: int) -> int:
        """Among many distractors no model finds the first clue, so training begins with none and then adds them."""
        start, stop = _GROWTH
        grown = min(1, max(0, (step / self.schedule.steps - start) / (stop - start)))
        return round(self.task.shortest * (self.train_length / self.task.shortest) ** grown)

    def config(self, name: str) -> NetworkConfig:
        sizes = {"decoder_layers": self.layers, "decoder_attention_heads": self.heads}
        sizes |= {"decoder_embed_dim": self.width, "decoder_ffn_embed_dim": 2 * self.width}
        settings: dict[str, Any] = sizes | {"key_shift": self.key_shift} | Variant.parse(name).settings
        return NetworkConfig(self.task.vocabulary, tokens_per_sample=self.train_length, dropout=0.0, **settings)


def run_recall(experiment: Experiment, workers: int = 1) -> dict[str, Any]:
    jobs = [(experiment, name, seed) for name in experiment.models for seed in experiment.seeds]
    trained = iter(run_jobs(_train_and_test, jobs, experiment.schedule.steps, workers))
    rows = [
        row for name in experiment.models for row in _rows(experiment, name, [next(trained) for _ in experiment.seeds])
    ]
    return {
        "format_version": FORMAT_VERSION,
        "results": rows,
        "ranking": _ranking(rows, experiment),
        "intervals_over": interval_over(experiment.seeds),
        "settings": asdict(experiment),
    }


def _train_and_test(experiment: Experiment, name: str, seed: int, advance: Advance) -> Trial:
    torch.manual_seed(seed)
    network, task, random = Transformer(experiment.config(name)), experiment.task, Generator().manual_seed(2 * seed)

    def losses() -> Iterator[Tensor]:
        for step in range(experiment.schedule.steps):
            tokens, answers, _ = task.draw(experiment.batch, experiment.length_at(step), random)
            yield network.predict(tokens, last=task.pairs).loss(answers) / answers.numel()

    fit(network, losses(), experiment.schedule, advance)
    limit = network.embed_positions.max_length
    lengths = [length for length in experiment.lengths if limit is None or length <= limit]
    tests = (
        (length, task.draw(experiment.test_size, length, Generator().manual_seed(2 * seed + 1))) for length in lengths
    )
    return {length: (_is_right(network.eval(), test), test.depths) for length, test in tests}


@torch.inference_mode()
def _is_right(network: Transformer, test: Sequences) -> Tensor:
    parts = test.tokens.split(max(1, _TEST_TOKENS_AT_ONCE // test.tokens.size(1)))
    guesses = [network.predict(part, last=test.answers.size(1)).log_probs().argmax(-1) for part in parts]
    return torch.cat(guesses) == test.answers


def _rows(experiment: Experiment, name: str, trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """A length that the model can't take has no row."""
    at_training = [trial[experiment.train_length][0].double().mean().item() for trial in trials]
    failed = [seed for seed, accuracy in zip(experiment.seeds, at_training, strict=True) if accuracy < PASS_MARK]
    for length in trials[0]:
        right, depths = (torch.stack(each) for each in zip(*(trial[length] for trial in trials), strict=True))
        accuracy, band = estimate(list(right.double().mean(2))), (depths * DEPTHS).long()
        yield {
            "model": name,
            "train_length": experiment.train_length,
            "length": length,
            "accuracy": accuracy.mean,
            "interval": [min(1.0, max(0.0, bound)) for bound in accuracy.interval],
            "chance": experiment.task.chance,
            "by_depth": [right[band == at].double().mean().item() if at in band else None for at in range(DEPTHS)],
            "by_seed": right.double().mean((1, 2)).tolist(),
            "learned": not failed,
            "failed_seeds": failed,
        }


def _ranking(rows: list[dict[str, Any]], experiment: Experiment) -> list[str]:
    """The models that learnt the task, by their mean accuracy beyond the training length."""
    totals: dict[str, float] = {}
    for row in rows:
        if row["learned"] and row["length"] > experiment.train_length:
            totals[row["model"]] = totals.get(row["model"], 0) + row["accuracy"]
    return sorted(totals, key=lambda name: -totals[name])


def depth_length(results: dict[str, Any]) -> int:
    """The length that is shown by depth: the nearest to 16 times the training length."""
    settings = results["settings"]
    return min(settings["lengths"], key=lambda length: abs(length - 16 * settings["train_length"]))


def plot_recall(results: dict[str, Any], path: Path) -> None:
    settings, shown = results["settings"], depth_length(results)
    with charts.chart(path, panels=2, size=(10.5, 4.6)) as (by_length, by_depth):
        for index, name in enumerate(settings["models"]):
            rows = [row for row in results["results"] if row["model"] == name]
            label, line = (name, "-") if rows[0]["learned"] else (f"{name} (failed at the training length)", ":")
            points = [(row["length"], row["accuracy"], row["interval"]) for row in rows]
            charts.draw_curve(by_length, points, index, label, line)
            depths = (each for row in rows if row["length"] == shown for each in enumerate(row["by_depth"]))
            deep = [(100 * (at + 0.5) / DEPTHS, accuracy, ()) for at, accuracy in depths if accuracy is not None]
            charts.draw_curve(by_depth, deep, index, linestyle=line)
        for axes in (by_length, by_depth):
            axes.axhline(results["results"][0]["chance"], color="grey", linewidth=0.8, label="chance")
            axes.set(ylabel="share of values recalled", ylim=(-0.02, 1.02))
        charts.log_x(by_length, settings["lengths"], f"length in tokens (trained at {settings['train_length']:,})")
        by_depth.set(xlabel=f"the pair's depth in {shown:,} tokens, % (0 is the farthest)", xlim=(0, 100))
        charts.legend_below(by_length)
