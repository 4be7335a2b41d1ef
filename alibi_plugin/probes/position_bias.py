"""The retrieval task of Wu et al.: x₀ y₀ … x_{N−1} y_{N−1} x_query, answered by the query's label.

Their small network is trained on it, and then shown two equally good places to take its answer from.
"""

import math
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from alibi_plugin.attention import Call
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig, SelfAttention, SharedInputs
from alibi_plugin.network.layer import Observer
from alibi_plugin.network.transformer import attach_layer_positions
from alibi_plugin.positions import POSITIONS, Position, PositionSettings
from alibi_plugin.positions.applying import position_embeddings
from alibi_plugin.probes import measures
from alibi_plugin.probes.fitting import fit, redraw_projections, run_seeds
from alibi_plugin.probes.settings import PositionBiasSettings
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.tables import print_table

_GAPS = ("first_middle", "first_last", "middle_last")

Batch = tuple[Tensor, Tensor]  # (B, 2N + 1, D) vectors and (B,) labels


class RetrievalTask:
    def __init__(self, settings: PositionBiasSettings, random: Generator) -> None:
        self.settings = settings
        self._classes_at_once = settings.items // settings.burst
        self._means = self._vectors(random, settings.classes)
        self._label_vectors = self._vectors(random, settings.labels)
        self._class_labels = torch.randint(settings.labels, (settings.classes,), generator=random)
        self._shared_offset = self._vectors(random, 1)

    def training_batch(self, size: int, random: Generator) -> Batch:
        classes = torch.empty(size, 0, dtype=torch.int64)
        for drawn in range(self._classes_at_once):
            # A draw is from the classes that are left, and then steps over those already taken.
            new = torch.randint(self.settings.classes - drawn, (size,), generator=random)
            for taken in classes.sort(1).values.T:
                new += new >= taken
            classes = torch.cat([classes, new[:, None]], dim=1)
        slots = torch.tensor(self.settings.index if self.settings.train_bias else range(self.settings.items))
        asked = slots[torch.randint(len(slots), (size,), generator=random)]
        return self._sequences(self._means[classes], self._class_labels[classes], asked, random)

    def test_batch(self, size: int, random: Generator, label_random: Generator, slot: int | None = None) -> Batch:
        """New classes in each sequence. The query is about `slot`, or about any."""
        labels = torch.randint(self.settings.labels, (size, self._classes_at_once), generator=label_random)
        any_slot = torch.randint(self.settings.items, (size,), generator=random)
        asked = any_slot if slot is None else torch.full((size,), slot)
        return self._sequences(self._vectors(random, *labels.shape), labels, asked, random)

    def _sequences(self, means: Tensor, labels: Tensor, asked: Tensor, random: Generator) -> Batch:
        settings = self.settings
        rows = torch.arange(len(means))[:, None]
        order = torch.rand(len(means), settings.items, generator=random).argsort(1) // settings.burst
        order = torch.cat([order, order[rows, asked[:, None]]], dim=1)  # (B, N + 1): each item's class, and the query's
        fixed = settings.data_type == "fixed"
        noise = settings.lamb if fixed else settings.eps
        offset = self._shared_offset if fixed else self._vectors(random, *order.shape)
        inputs = torch.empty(len(means), settings.tokens, settings.features)
        inputs[:, 0::2] = (means[rows, order] + noise * offset) / math.hypot(1, noise)
        inputs[:, 1::2] = self._label_vectors[labels[rows, order[:, :-1]]]
        return inputs, labels[rows, order[:, -1:]].squeeze(1)

    def _vectors(self, random: Generator, *shape: int) -> Tensor:
        width = self.settings.features
        return torch.randn(*shape, width, generator=random) / (width if self.settings.scale == "code" else width**0.5)


class InterleavedSinusoid(Position):
    """The paper's `sin`: sines and cosines alternate, where fairseq's layout has them in two halves."""

    absolute = True

    def embed(self, positions: Tensor) -> Tensor:
        width = self.settings.width
        angles = positions[..., None] * 10_000 ** -(torch.arange(0, width, 2) / width)
        return torch.stack([angles.sin(), angles.cos()], dim=-1).flatten(-2)[..., :width]


def _new_position(settings: PositionBiasSettings) -> Position:
    methods = dict(POSITIONS)
    methods.update(no=Position, sin=InterleavedSinusoid, rope=POSITIONS["rotary"], decay=POSITIONS["alibi"])
    if settings.pe not in methods:
        raise UserError(f"unknown --pe {settings.pe!r}; choose from {', '.join(methods)}")
    method = methods[settings.pe]
    slopes = (-math.log(settings.gamma),) if method.has_slopes else None  # a lone head's usual 1/256 would do nothing
    return method(PositionSettings(heads=1, width=settings.features, length=settings.tokens, slopes=slopes))


def _bare_attention(width: int, labels: int) -> SelfAttention:
    """The language model's, with one head, no biases and no output projection."""
    config = NetworkConfig(labels, decoder_embed_dim=width, decoder_attention_heads=1, attention_backend="reference")
    with torch.random.fork_rng(devices=[]):
        attention = SelfAttention(config)
    redraw_projections(attention, bias=False)
    attention.add_module("out_proj", nn.Identity())
    return attention


class RetrievalNetwork(nn.Module):
    """Single-head attention layers and nothing else, then a small classifier."""

    def __init__(self, settings: PositionBiasSettings) -> None:
        super().__init__()
        width = settings.features
        self.residual = settings.residual
        self.window = settings.window_size if settings.mask == "window" else None
        self.prefix = {"full": settings.tokens, "prefix": settings.num_prefixes}.get(settings.mask, 0)
        layers = [_bare_attention(width, settings.labels) for _ in range(settings.layers)]
        self.layers = nn.ModuleList(layers)
        hidden = [module for _ in range(3) for module in (nn.Linear(width, width), nn.ReLU())]
        self.classifier = nn.Sequential(*hidden, nn.Linear(width, settings.labels))
        self.position = _new_position(settings)
        attach_layer_positions(self.position, layers)

    def forward(self, x: Tensor, observer: Observer | None = None) -> Tensor:
        """(B, T, C) → (B, labels)."""
        shared = SharedInputs.whole(self.position, x, self.window, self.prefix, observer)
        if (added := position_embeddings(self.position, shared.positions[:1])) is not None:
            x = x + added
        for layer in self.layers:
            # The answer needs only the top layer's last row.
            last = 1 if layer is self.layers[-1] and observer is None else x.size(1)
            attended = layer(x, shared, last=last)
            x = x[:, -last:] + attended if self.residual else attended
        return self.classifier(x[:, -1])


def run(settings: PositionBiasSettings, workers: int) -> dict[str, Any]:
    (runs,) = run_seeds(_train_and_measure, settings, [settings.pe], workers).values()
    means = {name: measures.estimate([run[name] for run in runs]) for name in ("accuracy", "train_accuracy", *_GAPS)}
    curves = {name: measures.estimate_curve([run[name] for run in runs]) for name in ("sinks", "rollout")}
    return {
        "accuracy": means["accuracy"].mean,
        "train_accuracy": means["train_accuracy"].mean,
        "chance": settings.chance,
        "gaps": {name: means[name].mean for name in _GAPS},
        "intervals": {name: each.interval for name, each in means.items()},
        "by_seed": [{name: run[name].mean().item() for name in means} for run in runs],
        **{name: [each.mean for each in curve] for name, curve in curves.items()},
        **{f"uniform_{name}": runs[0][f"uniform_{name}"].tolist() for name in curves},
        "margins": {name: [each.margin for each in curve] for name, curve in curves.items()},
    }


def _generator(seed: int, purpose: int) -> Generator:
    return Generator().manual_seed(8 * seed + purpose)


def _train_and_measure(settings: PositionBiasSettings, _model: str, seed: int, advance: Advance) -> dict[str, Tensor]:
    torch.manual_seed(seed)
    random = _generator(seed, 0)
    task = RetrievalTask(settings, random)
    network = RetrievalNetwork(settings)
    batches = (task.training_batch(settings.batch_size, random) for _ in count())
    losses = (F.cross_entropy(network(inputs), target) for inputs, target in batches)
    fit(network, losses, settings, advance, weight_decay=settings.wd)
    return measure(network, task, seed)


@torch.no_grad()
def measure(network: RetrievalNetwork, task: RetrievalTask, seed: int) -> dict[str, Tensor]:
    def correct(inputs: Tensor, target: Tensor) -> Tensor:
        return (network(inputs).argmax(1) == target).float()

    def correct_in_conflict(right: int, wrong: int, label_random: Generator) -> Tensor:
        """Slot `wrong` gets a copy of slot `right`'s item, but keeps its own label."""
        inputs, target = task.test_batch(size, _generator(seed, 4), label_random, right)
        inputs[:, 2 * wrong] = inputs[:, 2 * right]
        return correct(inputs, target)

    size = task.settings.test_size
    slots = {"first": 0, "middle": task.settings.items // 2, "last": task.settings.items - 1}
    gaps = {}
    for name in _GAPS:
        early, late = (slots[place] for place in name.split("_"))
        # The two sets share their items and order, but not their labels.
        early_right = correct_in_conflict(early, late, _generator(seed, 5))
        gaps[name] = early_right - correct_in_conflict(late, early, _generator(seed, 6))
    inputs, target = task.test_batch(size, _generator(seed, 1), _generator(seed, 2))
    calls: list[Call] = []
    network(inputs, calls.append)
    layers = [attention_weights(call)[:, 0] for call in calls]  # each (B, T, T)
    visible = measures.visibility(calls[0])
    return gaps | {
        "accuracy": correct(inputs, target),
        "train_accuracy": correct(*task.training_batch(size, _generator(seed, 3))),
        "sinks": measures.sink_scores(torch.stack(layers), visible).mean(0),
        "uniform_sinks": measures.uniform_sink_scores(visible),
        "rollout": measures.rollout(layers),
        "uniform_rollout": measures.rollout([visible / visible.sum(1, keepdim=True)] * len(layers)),
    }


def print_results(settings: PositionBiasSettings, results: dict[str, Any]) -> None:
    def row(label: str, name: str, value: float, sign: str = "", baseline: str = "") -> dict[str, str]:
        margin = results["intervals"][name][1] - value
        return {"measure": label, "value": f"{value:{sign}.3f}", "± 95%": f"{margin:.3f}", "baseline": baseline}

    accuracies = {"accuracy": "accuracy", "train_accuracy": "accuracy on training data"}
    guessing = f"guessing: {settings.chance:.3f}"
    rows = [row(label, name, results[name], baseline=guessing) for name, label in accuracies.items()]
    rows += [row(f"gap, {name.replace('_', ' vs ')}", name, gap, sign="+") for name, gap in results["gaps"].items()]
    for name, label in (("sinks", "sink score of token 0"), ("rollout", "rollout to token 0")):
        baseline = f"uniform: {results[f'uniform_{name}'][0]:.3f}"
        rows.append({"measure": label, "value": f"{results[name][0]:.3f}", "baseline": baseline})
    print_table(rows)
    print("\nA positive gap favours the earlier place.")
    if results["accuracy"] < settings.chance + 0.05:
        print("Accuracy is near guessing, so these gaps show where the model guesses from, not how it retrieves.")


def plot(settings: PositionBiasSettings, results: dict[str, Any], path: Path) -> None:
    with charts.chart(path, panels=3, size=(11, 3.6)) as (gaps, sinks, rollout):
        margins = [results["intervals"][name][1] - results["gaps"][name] for name in _GAPS]
        labels = [name.replace("_", " vs ") for name in _GAPS]
        gaps.bar(labels, list(results["gaps"].values()), yerr=margins, capsize=4, color=charts.COLOURS[0])
        gaps.axhline(0, color="black", linewidth=0.8)
        widest = max(0.1, *map(abs, gaps.get_ylim()))
        gaps.set(ylabel="accuracy gap (above 0: the earlier wins)", ylim=(-widest, widest))
        gaps.set_title(f"accuracy {results['accuracy']:.2f}; guessing {settings.chance:.2f}")
        for axes, name, title in ((sinks, "sinks", "sink score"), (rollout, "rollout", "rollout of the query")):
            charts.draw_curve(axes, measures.curve_points(results[name], results["margins"][name], 0), 0, "trained")
            axes.plot(results[f"uniform_{name}"], color="grey", linestyle="--", label="uniform attention")
            axes.set(title=title, xlabel="token (items are even, labels odd)")
            axes.locator_params(axis="x", integer=True)
            axes.legend()
