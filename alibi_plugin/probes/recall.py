"""Key-value pairs hidden among distractors, after MQAR (Arora et al., arXiv 2312.04927).

A sequence is random symbols, and ends with the keys. Each key has stood once before, and the answer is the symbol
that followed it there. All come from one alphabet, so nothing marks a pair until its key is asked for.
The language model's own network is trained at one length, and tested at longer ones.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Generator, Tensor

from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.variant import Variant
from alibi_plugin.options import SPECIALS
from alibi_plugin.probes.fitting import fit, run_seeds
from alibi_plugin.probes.measures import estimate
from alibi_plugin.probes.settings import RecallSettings
from alibi_plugin.progress import Advance
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.tables import print_table

_PASS_MARK = 0.9  # at the training length. Below it, longer lengths say nothing about the position method.
_DEPTHS = ("0-20%", "20-40%", "40-60%", "60-80%", "80-100%")
_TEST_TOKENS_AT_ONCE = 2**14

Trial = dict[int, tuple[Tensor, Tensor]]  # by length: (sequences, pairs) right answers, and their pairs' depths


def draw(settings: RecallSettings, count: int, length: int, random: Generator) -> tuple[Tensor, Tensor, Tensor]:
    """(B, T) tokens, (B, pairs) answers, and each pair's depth, from 0 at the start to under 1 before the questions."""
    pairs = settings.pairs
    room = length - pairs
    alphabet = len(SPECIALS) + torch.rand(count, settings.symbols, generator=random).argsort(1)
    keys, others = alphabet[:, :pairs], alphabet[:, pairs:]
    text = others.gather(1, torch.randint(others.size(1), (count, room), generator=random))
    # Every layout in which the pairs don't overlap is as likely, and so is every order.
    slots = torch.rand(count, room - pairs, generator=random).topk(pairs).indices
    places = slots + slots.argsort(1).argsort(1)
    return torch.cat([text.scatter(1, places, keys), keys], dim=1), text.gather(1, places + 1), places / (room - 1)


def run(settings: RecallSettings, workers: int) -> dict[str, Any]:
    for model in settings.positions:
        _config(settings, model).new_position()  # refuses a mistake before any training
    trials = run_seeds(_train_and_test, settings, settings.positions, workers)
    rows = [row for model in trials for row in _rows(settings, model, trials[model])]
    beyond_training: dict[str, float] = {}
    for row in rows:
        if row["learned"] and row["length"] > settings.train_length:
            beyond_training[row["model"]] = beyond_training.get(row["model"], 0) + row["accuracy"]
    return {"results": rows, "ranking": sorted(beyond_training, key=lambda model: -beyond_training[model])}


def _config(settings: RecallSettings, model: str) -> NetworkConfig:
    # With a key shift one layer can recall, and learns to in a few hundred steps.
    variant: dict[str, Any] = {"key_shift": not settings.no_key_shift} | Variant.parse(model).settings
    return NetworkConfig(
        vocabulary=len(SPECIALS) + settings.symbols,
        tokens_per_sample=settings.train_length,
        decoder_layers=settings.layers,
        decoder_attention_heads=settings.heads,
        decoder_embed_dim=settings.width,
        decoder_ffn_embed_dim=2 * settings.width,
        dropout=0.0,
        **variant,
    )


def _length_at(settings: RecallSettings, step: int) -> int:
    """Among many distractors no model finds the first clue, so they are added from 30% to 60% of the steps."""
    shortest = 3 * settings.pairs
    grown = min(1, max(0, (step / settings.steps - 0.3) / 0.3))
    return round(shortest * (settings.train_length / shortest) ** grown)


def _train_and_test(settings: RecallSettings, model: str, seed: int, advance: Advance) -> Trial:
    torch.manual_seed(seed)
    network = Transformer(_config(settings, model))

    def losses(random: Generator) -> Iterator[Tensor]:
        for step in range(settings.steps):
            tokens, answers, _ = draw(settings, settings.batch_size, _length_at(settings, step), random)
            yield network.predict(tokens, last=settings.pairs).loss(answers) / answers.numel()

    random = Generator().manual_seed(2 * seed)
    fit(network, losses(random), settings, advance, weight_decay=0.01, warmup=min(100, settings.steps))
    limit = network.embed_positions.max_length or max(settings.lengths)
    return {length: _test(settings, network.eval(), length, seed) for length in settings.lengths if length <= limit}


@torch.inference_mode()
def _test(settings: RecallSettings, network: Transformer, length: int, seed: int) -> tuple[Tensor, Tensor]:
    tokens, answers, depths = draw(settings, settings.test_size, length, Generator().manual_seed(2 * seed + 1))
    parts = tokens.split(max(1, _TEST_TOKENS_AT_ONCE // length))
    guesses = [network.predict(part, last=settings.pairs).log_probs().argmax(-1) for part in parts]
    return torch.cat(guesses) == answers, depths


def _rows(settings: RecallSettings, model: str, trials: list[Trial]) -> Iterator[dict[str, Any]]:
    """A length that the model can't take has no row."""
    at_training = [trial[settings.train_length][0].double().mean().item() for trial in trials]
    failed = [seed for seed, accuracy in zip(settings.seeds, at_training, strict=True) if accuracy < _PASS_MARK]
    for length in trials[0]:
        right = torch.stack([trial[length][0] for trial in trials]).double()  # (seeds, sequences, pairs)
        bands = (torch.stack([trial[length][1] for trial in trials]) * len(_DEPTHS)).long()
        accuracy = estimate(list(right.mean(2)))
        yield {
            "model": model,
            "train_length": settings.train_length,
            "length": length,
            "accuracy": accuracy.mean,
            "interval": [min(1.0, max(0.0, bound)) for bound in accuracy.interval],
            "chance": settings.chance,
            "by_depth": [right[bands == at].mean().item() if at in bands else None for at in range(len(_DEPTHS))],
            "by_seed": right.mean((1, 2)).tolist(),
            "learned": not failed,
            "failed_seeds": failed,
        }


def _length_shown_by_depth(settings: RecallSettings) -> int:
    return min(settings.lengths, key=lambda length: abs(length - 16 * settings.train_length))


def print_results(settings: RecallSettings, results: dict[str, Any]) -> None:
    ranks = {model: str(rank) for rank, model in enumerate(results["ranking"], 1)}
    blank = dict.fromkeys(map(str, settings.lengths), "n/a")
    by_length = {name: {"model": name, "rank": ranks.get(name, "")} | blank for name in (*ranks, *settings.positions)}
    by_depth = {}
    shown = _length_shown_by_depth(settings)
    for row in results["results"]:
        model = row["model"]
        margin = max(abs(bound - row["accuracy"]) for bound in row["interval"])
        by_length[model][str(row["length"])] = f"{100 * row['accuracy']:.1f} ± {100 * margin:.1f}"
        if not row["learned"]:
            by_length[model]["rank"] = f"failed at {settings.train_length}"
        elif row["length"] == shown:
            shares = ("" if share is None else f"{100 * share:.1f}" for share in row["by_depth"])
            by_depth[model] = {"model": model} | dict(zip(_DEPTHS, shares, strict=True))
    print(f"Values recalled by length, in %. Trained at {settings.train_length}; chance is {settings.chance:.1%}.")
    print_table(list(by_length.values()), text_columns=2)
    if not all(row["learned"] for row in results["results"]):
        print(f"A model under {_PASS_MARK:.0%} at the training length, with any seed, is not ranked; try more --steps.")
    if by_depth:
        print(f"\nAt {shown}, by the pair's depth. The first band is the farthest from the question.")
        print_table([by_depth[model] for model in by_length if model in by_depth])


def plot(settings: RecallSettings, results: dict[str, Any], path: Path) -> None:
    shown = _length_shown_by_depth(settings)
    with charts.chart(path, panels=2, size=(10.5, 4.6)) as (by_length, by_depth):
        for index, model in enumerate(settings.positions):
            rows = [row for row in results["results"] if row["model"] == model]
            label, line = (model, "-") if rows[0]["learned"] else (f"{model} (failed at the training length)", ":")
            points = [(row["length"], row["accuracy"], row["interval"]) for row in rows]
            charts.draw_curve(by_length, points, index, label, line)
            bands = (band for row in rows if row["length"] == shown for band in enumerate(row["by_depth"]))
            points = [(100 * (at + 0.5) / len(_DEPTHS), share, ()) for at, share in bands if share is not None]
            charts.draw_curve(by_depth, points, index, linestyle=line)
        for axes in (by_length, by_depth):
            axes.axhline(settings.chance, color="grey", linewidth=0.8, label="chance")
            axes.set(ylabel="share of values recalled", ylim=(-0.02, 1.02))
        charts.log_x(by_length, settings.lengths, f"length in tokens (trained at {settings.train_length:,})")
        by_depth.set(xlabel=f"the pair's depth in {shown:,} tokens, % (0 is the farthest)", xlim=(0, 100))
        charts.legend_below(by_length)
