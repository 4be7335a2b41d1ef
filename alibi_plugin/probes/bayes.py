"""Trains a transformer and two controls in a wind tunnel, and measures how far they are from the exact posterior.

Each learner maps (B, T) tokens to (B, T, A) logits, causally, and has a `max_tokens` if its length is limited.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Generator, Tensor, nn

from alibi_plugin.network import Layer, NetworkConfig, SharedInputs
from alibi_plugin.network.transformer import attach_layer_positions
from alibi_plugin.positions import position_class
from alibi_plugin.positions.applying import position_embeddings
from alibi_plugin.probes.fitting import fit, redraw_projections, run_seeds
from alibi_plugin.probes.measures import curve_points, estimate, estimate_curve
from alibi_plugin.probes.settings import BayesSettings
from alibi_plugin.probes.wind_tunnels import Tunnel, new_tunnel
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.tables import number, print_table

_BATCHES_AT_ONCE = 50  # drawing is vectorised, so many batches cost little more than one
_TEST_BATCH = 256
# Inputs of size 1 outweigh what a transformer's blocks add, and short runs then stall far from the posterior.
# The LSTM keeps size 1: it does not normalise its input, and learns no HMM from a small one.
_TRANSFORMER_INPUT_SIZE = 0.1


class _TaggedEmbedding(nn.Module):
    """A header's entry means something only by its place, so every learner is told that place.

    Without this, a comparison of position methods would measure how well each can address the header.
    """

    def __init__(self, tunnel: Tunnel, width: int, std: float = 1.0) -> None:
        super().__init__()
        self.tokens = nn.Parameter(torch.randn(tunnel.vocabulary, width) * std)
        self.slots = nn.Parameter(torch.randn(tunnel.header, width) * std)

    def forward(self, tokens: Tensor) -> Tensor:
        return F.embedding(tokens, self.tokens) + F.pad(self.slots, (0, 0, 0, tokens.size(1) - len(self.slots)))


class TransformerLearner(nn.Module):
    """The language model's own layers, but with torch's initial weights, as the controls have."""

    def __init__(self, settings: BayesSettings, tunnel: Tunnel, tokens: int, position: str) -> None:
        super().__init__()
        config = NetworkConfig(
            vocabulary=tunnel.vocabulary,
            tokens_per_sample=tokens,
            decoder_embed_dim=settings.width,
            decoder_ffn_embed_dim=4 * settings.width,
            decoder_attention_heads=settings.heads,
            activation_fn="gelu",
            dropout=0.0,
            position=position,
        )
        self.embedding = _TaggedEmbedding(tunnel, settings.width, _TRANSFORMER_INPUT_SIZE)
        with torch.random.fork_rng(devices=[]):
            layers = [Layer(config) for _ in range(settings.layers)]
        for layer in layers:
            redraw_projections(layer.self_attn, bias=True)
            for linear in (layer.self_attn.out_proj, layer.fc1, layer.fc2):
                linear.reset_parameters()
        self.layers = nn.ModuleList(layers)
        self.head = nn.Sequential(nn.LayerNorm(settings.width), nn.Linear(settings.width, tunnel.answers))
        self.position = config.new_position()
        attach_layer_positions(self.position, (layer.self_attn for layer in layers))
        self.max_tokens = self.position.max_length

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens)
        shared = SharedInputs.whole(self.position, x)
        if (added := position_embeddings(self.position, shared.positions[:1])) is not None:
            x = x + added * _TRANSFORMER_INPUT_SIZE  # or sinusoids would drown the tokens
        for layer in self.layers:
            x = layer(x, shared)
        return self.head(x)


class LstmLearner(nn.Module):
    max_tokens = None

    def __init__(self, settings: BayesSettings, tunnel: Tunnel) -> None:
        super().__init__()
        # As wide as gives it about the transformer's 12 × layers × width² weights.
        hidden = round(settings.width * ((0.25 + 3 * settings.layers) ** 0.5 - 0.5))
        self.embedding = _TaggedEmbedding(tunnel, settings.width)
        self.lstm = nn.LSTM(settings.width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, tunnel.answers)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.embedding(tokens))[0])


class MlpLearner(nn.Module):
    """Its input is the one-hot prefix, padded with zeros, and the latest token and its place once more.

    A linear layer on that is a running sum of one vector for each place and token.
    """

    def __init__(self, settings: BayesSettings, tunnel: Tunnel, tokens: int) -> None:
        super().__init__()
        hidden = 2 * settings.width
        self.max_tokens = tokens
        self.prefix = nn.Embedding(tokens * tunnel.vocabulary, hidden)
        nn.init.normal_(self.prefix.weight, std=0.02)
        self.latest = nn.Embedding(tunnel.vocabulary, hidden)
        self.place = nn.Parameter(torch.zeros(tokens, hidden))
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(hidden), nn.Linear(hidden, hidden), nn.GELU(), nn.Linear(hidden, hidden))
            for _ in range(settings.layers + 1)
        )
        self.head = nn.Linear(hidden, tunnel.answers)

    def forward(self, tokens: Tensor) -> Tensor:
        places = torch.arange(tokens.size(1))
        prefixes = self.prefix(tokens + places * self.latest.num_embeddings).cumsum(1)
        x = prefixes + self.latest(tokens) + self.place[places]
        for block in self.blocks:
            x = x + block(x)
        return self.head(x)


Learner = TransformerLearner | LstmLearner | MlpLearner


def new_learner(settings: BayesSettings, model: str, seed: int) -> Learner:
    torch.manual_seed(seed)
    tunnel = new_tunnel(settings)
    tokens = tunnel.read_at(settings.train_length)[-1] + 1
    if model == "lstm":
        return LstmLearner(settings, tunnel)
    if model == "mlp":
        return MlpLearner(settings, tunnel, tokens)
    return TransformerLearner(settings, tunnel, tokens, position=model)


def run(settings: BayesSettings, workers: int) -> dict[str, Any]:
    for position in settings.positions:
        position_class(position)  # refuses a mistake before any training
    trained = settings.positions if settings.no_trained_controls else [*settings.positions, "lstm", "mlp"]
    predictions = run_seeds(_train_and_predict, settings, trained, workers)
    tunnel = new_tunnel(settings)
    tests = [_test_tokens(settings, seed) for seed in settings.seeds]
    truths = [tunnel.posterior(tokens) for tokens in tests]
    for memory in settings.last:
        predictions[f"last_{memory}"] = [tunnel.posterior(tokens, memory) for tokens in tests]
    first = trained[0]
    predictions["untrained"] = [_predict(settings, new_learner(settings, first, seed), seed) for seed in settings.seeds]
    predictions["uniform"] = [torch.full_like(truth, 1 / tunnel.answers) for truth in truths]
    rows = [
        {"model": model, "length": length} | _measured(truths, by_seed, length)
        for model, by_seed in predictions.items()
        for length in settings.lengths
        if length <= by_seed[0].size(1)  # as far as the model can go
    ]
    sizes = {model: sum(each.numel() for each in new_learner(settings, model, 0).parameters()) for model in trained}
    return {"results": rows, "parameters": sizes}


def _train_and_predict(settings: BayesSettings, model: str, seed: int, advance: Advance) -> Tensor:
    learner = new_learner(settings, model, seed)
    tunnel = new_tunnel(settings)
    read_at = list(tunnel.read_at(settings.train_length))

    def losses(size: int, random: Generator) -> Iterator[Tensor]:
        while True:
            tokens, answers = tunnel.draw(_BATCHES_AT_ONCE * size, settings.train_length, random)
            targets = tunnel.posterior(tokens).float() if settings.targets == "soft" else answers
            for inputs, target in zip(tokens.split(size), targets.split(size), strict=True):
                yield F.cross_entropy(learner(inputs)[:, read_at].flatten(0, 1), target.flatten(0, 1))

    weight_decay = 0.1 if (settings.task, settings.preset) == ("bijection", "paper") else 0.01
    random = Generator().manual_seed(2 * seed)
    fit(learner, losses(settings.batch_size, random), settings, advance, weight_decay, settings.warmup)
    return _predict(settings, learner, seed)


def _test_tokens(settings: BayesSettings, seed: int) -> Tensor:
    random = Generator().manual_seed(2 * seed + 1)
    return new_tunnel(settings).draw(settings.test_size, max(settings.lengths), random)[0]


@torch.no_grad()
def _predict(settings: BayesSettings, learner: Learner, seed: int) -> Tensor:
    """(B, K, A) probabilities, as far as the learner can go."""
    tokens = _test_tokens(settings, seed)[:, : learner.max_tokens]
    read_at = [place for place in new_tunnel(settings).read_at(max(settings.lengths)) if place < tokens.size(1)]
    return torch.cat([learner(part)[:, read_at] for part in tokens.split(_TEST_BATCH)]).double().softmax(-1)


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


def _measured(truths: list[Tensor], predictions: list[Tensor], length: int) -> dict[str, Any]:
    """Over all predictions up to `length`. Both lists have a tensor for each seed."""
    pairs = [(truth[:, :length], each[:, :length]) for truth, each in zip(truths, predictions, strict=True)]
    by_seed = [divergences(*pair) for pair in pairs]
    means = {name: estimate([each[name].mean(1) for each in by_seed]) for name in by_seed[0]}
    curves = {name: estimate_curve([each[name] for each in by_seed]) for name in means}
    curve_errors = [(_entropy(truth) - _entropy(each)).mean(0).abs().mean() for truth, each in pairs]
    return {
        **{name: each.mean for name, each in means.items()},
        "entropy_curve_mae_bits": torch.stack(curve_errors).mean().item(),  # in which errors can cancel
        "intervals": {name: each.interval for name, each in means.items()},
        "by_position": {name: [each.mean for each in curve] for name, curve in curves.items()},
        "margins_by_position": {name: [each.margin for each in curve] for name, curve in curves.items()},
    }


def print_results(settings: BayesSettings, results: dict[str, Any]) -> None:
    blank = {f"{name} at {length}": "n/a" for name in ("KL", "entropy error") for length in settings.lengths}
    table: dict[str, dict[str, str]] = {}
    for row in results["results"]:
        model, length = row["model"], row["length"]
        weights = number(results["parameters"].get(model), 0)
        cells = table.setdefault(model, {"model": model, "weights": weights} | blank)
        cells[f"KL at {length}"] = f"{row['kl_bits']:.4f} ± {row['intervals']['kl_bits'][1] - row['kl_bits']:.4f}"
        cells[f"entropy error at {length}"] = f"{row['entropy_mae_bits']:.4f}"
    print(f"Bits, as the mean over all predictions up to each length. Trained at {settings.train_length}.")
    print_table(list(table.values()))


def plot(settings: BayesSettings, results: dict[str, Any], path: Path) -> None:
    longest = {row["model"]: row for row in results["results"]}  # since lengths rise
    panels = {"kl_bits": "KL from the exact posterior, bits", "entropy_mae_bits": "entropy error, bits"}
    with charts.chart(path, panels=2, size=(10.5, 4.2)) as all_axes:
        for axes, (name, label) in zip(all_axes, panels.items(), strict=True):
            for index, (model, row) in enumerate(longest.items()):
                points = curve_points(row["by_position"][name], row["margins_by_position"][name], start=1)
                charts.draw_curve(axes, points, index, model, "-" if model in results["parameters"] else ":", False)
            axes.axvline(settings.train_length, color="grey", linewidth=1)
            axes.set_yscale("symlog", linthresh=1e-3, linscale=0.3)
            axes.set(xlabel="prediction (trained up to the grey line)", ylabel=label, ylim=(0, None))
            axes.locator_params(axis="x", integer=True)
            charts.plain_numbers(axes)
        charts.legend_beside(all_axes[1])
