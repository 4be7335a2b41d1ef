import itertools
import json
import math
import re
from fractions import Fraction
from html.parser import HTMLParser

import pytest
import torch
from helpers import METHODS, alibi_lm, fairseq_train, random_tokens, refusal, small_model
from torch import Generator
from torch.testing import assert_close

from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.probes import measures
from alibi_plugin.probes.bayes import divergences, new_learner
from alibi_plugin.probes.inspection import inspect_model
from alibi_plugin.probes.measures import estimate
from alibi_plugin.probes.position_bias import RetrievalNetwork, RetrievalTask, measure
from alibi_plugin.probes.settings import BayesSettings, PositionBiasSettings
from alibi_plugin.probes.wind_tunnels import new_tunnel

SYMBOLS = [str(token) for token in range(60)]
BRIEF = "--steps 3 --test-size 20 --seeds 1 --workers 1"


def retrieval_network(**settings):
    return RetrievalNetwork(PositionBiasSettings(**{"features": 8, "labels": 4} | settings))


def bijection(symbols, **settings):
    return new_tunnel(BayesSettings(task="bijection", symbols=symbols, train_length=2, **settings))


def hmm(**settings):
    return new_tunnel(BayesSettings(task="hmm", **settings))


def seeded(seed=0):
    return Generator().manual_seed(seed)


def content_free_attention(**settings):
    calls = []
    retrieval_network(**settings).double()(torch.zeros(1, 17, 8, dtype=torch.float64), calls.append)
    return [attention_weights(call)[0, 0] for call in calls]


def probed(tmp_path, *flags):
    alibi_lm("probe", *flags, "--json", tmp_path / "out.json")
    return json.loads((tmp_path / "out.json").read_text())


@pytest.mark.parametrize(("layers", "to_first"), [(1, 0.0588), (2, 0.2023), (4, 0.5831), (6, 0.8413)])
def test_rollout_matches_the_closed_form(layers, to_first):
    closed = [
        math.comb(16, j - 1)
        * sum(Fraction((-1) ** (k - j) * math.comb(17 - j, k - j), k**layers) for k in range(j, 18))
        for j in range(1, 18)
    ]
    rolled = measures.rollout(content_free_attention(pe="no", layers=layers)).tolist()
    assert rolled == pytest.approx(list(map(float, closed)), abs=1e-15)
    assert rolled[0] == pytest.approx(to_first, abs=5e-5)


@pytest.mark.parametrize(("layers", "to_first"), [(1, 0.0058), (2, 0.0305), (4, 0.1800), (6, 0.4345)])
def test_decay_really_decays(layers, to_first):
    assert measures.rollout(content_free_attention(pe="decay", layers=layers))[0].item() == pytest.approx(
        to_first, abs=5e-5
    )


def test_rollout_multiplies_the_top_layer_first():
    lower, upper = torch.rand(2, 5, 5, generator=seeded()).softmax(-1)
    assert_close(measures.rollout([lower, upper]), (upper @ lower)[-1])
    assert_close(
        measures.rollout([lower, upper], residual=True), ((upper + torch.eye(5)) @ (lower + torch.eye(5)))[-1] / 4
    )


@pytest.mark.parametrize(
    ("settings", "sees", "first_sink"),
    [
        ({}, lambda i, j: j <= i, 4 / 17),
        ({"mask": "window"}, lambda i, j: i - 5 < j <= i, 0.8),
        ({"mask": "prefix", "num_prefixes": 3}, lambda i, j: j <= i or j < 3, 4 / 17),
        ({"mask": "full"}, lambda i, j: True, 0),
    ],
    ids=["causal", "window", "prefix", "full"],
)
def test_masks_and_their_uniform_sinks(settings, sees, first_sink):
    (weights,) = content_free_attention(pe="no", layers=1, **settings)
    assert (weights > 0).tolist() == [[sees(i, j) for j in range(17)] for i in range(17)]
    assert measures.uniform_sink_scores(weights > 0)[0].item() == pytest.approx(first_sink)
    assert_close(measures.sink_scores(weights, weights > 0), measures.uniform_sink_scores(weights > 0))


def test_the_papers_network_has_its_parameters_and_sinusoid():
    network = RetrievalNetwork(PositionBiasSettings(pe="sin", preset="paper"))
    assert sum(weight.numel() for weight in network.parameters()) == 39_136
    angle = 5 * 10_000 ** (-6 / 64)
    assert network.position.embed(torch.tensor([5]))[0, 6:8].tolist() == pytest.approx(
        [math.sin(angle), math.cos(angle)]
    )


@pytest.mark.parametrize("pe", ["sin", "decay", *(name for name in METHODS if name != "nape")])
def test_computing_only_the_last_row_changes_nothing(pe):
    network = retrieval_network(pe=pe, mask="prefix", num_prefixes=3)
    x = torch.randn(3, 17, 8, generator=seeded())
    assert_close(network(x), network(x, observer=[].append))


def test_sequences_have_bursts_of_distinct_classes_and_ask_about_the_biased_slots():
    settings = PositionBiasSettings(
        classes=4, labels=1000, items=9, burst=3, data_type="fixed", train_bias=True, index=[-1]
    )
    task = RetrievalTask(settings, seeded())
    inputs, target = task.training_batch(200, seeded())
    for row in inputs:
        assert row[:-1:2].unique(dim=0, return_counts=True)[1].tolist() == [3, 3, 3]
    assert torch.equal(inputs[:, -1], inputs[:, -3])
    assert torch.equal(task._label_vectors[target], inputs[:, -2])
    assert len(target.unique()) == 4


@pytest.mark.parametrize(("slot", "gaps"), [(0, [0.554, 0.554, 0]), (4, [-0.554, 0, 0.554]), (7, [0, -0.554, -0.554])])
def test_always_answering_from_one_slot_gives_the_derived_gaps(slot, gaps):
    task = RetrievalTask(PositionBiasSettings(labels=32, features=16, test_size=10_000), seeded())

    class OneSlot(RetrievalNetwork):
        def forward(self, x, observer=None):
            if observer is not None:
                super().forward(x[:9], observer)
            return -torch.cdist(x[:, 2 * slot + 1], task._label_vectors)

    measured = measure(OneSlot(task.settings), task, seed=1)
    assert [measured[name].mean().item() for name in ("first_middle", "first_last", "middle_last")] == pytest.approx(
        gaps, abs=0.025
    )
    assert measured["accuracy"].mean().item() == pytest.approx(task.settings.chance, abs=0.02)
    assert task.settings.chance == pytest.approx(0.516, abs=1e-3)


@pytest.mark.slow
def test_the_originals_command_line_learns_its_biased_task(tmp_path, capsys):
    flags = "--mask causal --num_attn_layers 2 --pe no --train_bias --index 0 --iter 500 --test_size 500 --seeds 1"
    results = probed(tmp_path, "position-bias", flags, "--plot", tmp_path / "plot.png")
    assert results["train_accuracy"] > 0.8 > results["chance"] == 0.5625
    assert results["gaps"]["first_last"] > 0.2
    assert len(results["sinks"]) == len(results["uniform_sinks"]) == len(results["rollout"]) == 17
    assert "guessing: 0.562" in capsys.readouterr().out
    assert (tmp_path / "plot.png").exists()


@pytest.mark.slow
def test_both_spellings_and_any_number_of_workers_give_the_same_results(tmp_path):
    theirs = "--mask window --window_size 4 --num_attn_layers 3 --not_res --data_type fixed --lamb 0.5 --bs 8"
    one = probed(tmp_path, "position-bias", BRIEF, theirs, "--seeds 1,2")
    two = probed(tmp_path, "position-bias", BRIEF, theirs.replace("_", "-"), "--seeds 1,2 --workers 2")
    assert one == two
    assert one["settings"].items() >= {"layers": 3, "residual": False, "mask": "window", "window_size": 4}.items()


@pytest.mark.parametrize("repeats", [False, True])
@pytest.mark.parametrize("memory", [None, 2])
def test_the_bijections_posterior_equals_enumeration(repeats, memory):
    tunnel = bijection(5, repeats=repeats)
    tokens, answers = tunnel.draw(12, 5, seeded())
    assert torch.equal(tokens[:, 1::2] - 5, answers[:, :-1])
    for row, posterior in zip(tokens.tolist(), tunnel.posterior(tokens, memory), strict=True):
        for step in range(5):
            seen = [(row[2 * i], row[2 * i + 1] - 5) for i in range(max(0, step - (memory or step)), step)]
            maps = [each for each in itertools.permutations(range(5)) if all(each[key] == value for key, value in seen)]
            assert posterior[step].tolist() == pytest.approx(
                [sum(each[row[2 * step]] == value for each in maps) / len(maps) for value in range(5)]
            )


@pytest.mark.parametrize(
    "tunnel", [hmm(), hmm(states=3, symbols=4, floor=0.01, stickiness=0.9, preset="paper")], ids=["plain", "sticky"]
)
@pytest.mark.parametrize("memory", [None, 2])
def test_the_hmms_posterior_equals_enumeration(tunnel, memory):
    tokens, _ = tunnel.draw(6, 5, seeded())
    for moves, emits, symbols, posterior in zip(
        *(each.tolist() for each in (*tunnel.parse(tokens), tunnel.posterior(tokens, memory))), strict=True
    ):
        for step in range(5):
            seen, totals = symbols[max(0, step + 1 - (memory or 9)) : step + 1], [0, 0, 0]
            for path in itertools.product(range(3), repeat=len(seen)):
                emitted = math.prod(emits[state][symbol] for state, symbol in zip(path, seen, strict=True))
                totals[path[-1]] += emitted * math.prod(moves[a][b] for a, b in itertools.pairwise(path))
            assert posterior[step] == pytest.approx([total / sum(totals) for total in totals])


@pytest.mark.parametrize(
    "tunnel", [hmm(), hmm(floor=0.01, stickiness=0.9), bijection(4, repeats=True)], ids=["plain", "sticky", "bijection"]
)
def test_sampled_answers_follow_the_posterior(tunnel):
    tokens, answers = tunnel.draw(20_000, 6, seeded())
    posterior = tunnel.posterior(tokens)
    loss = -posterior.gather(2, answers[..., None]).log().mean()
    assert loss.item() == pytest.approx(torch.special.entr(posterior).sum(-1).mean().item(), abs=0.01)


def test_the_papers_hmms_have_its_layout_and_known_baselines():
    tunnel = hmm(preset="paper")
    tokens, _ = tunnel.draw(4000, 20, seeded())
    assert (tokens.size(1), tunnel.vocabulary, list(tunnel.read_at(20))) == (
        93,
        105,
        [52 + 2 * t for t in range(1, 21)],
    )
    for matrix in tunnel.parse(tokens)[:2]:
        assert_close(matrix.sum(-1), torch.ones(4000, 5, dtype=torch.float64))
        assert matrix.min() == 0.05
    truth = tunnel.posterior(tokens)
    guesses = [torch.full_like(truth, 0.2), tunnel.posterior(tokens, 1), tunnel.posterior(tokens, 2)]
    assert [divergences(truth, each)["kl_bits"].mean().item() for each in guesses] == pytest.approx(
        [0.418, 0.114, 0.012], rel=0.07
    )
    renamed = divergences(truth, truth.roll(1, -1))
    assert renamed["entropy_mae_bits"].max() < 1e-12
    assert renamed["kl_bits"].mean().item() == pytest.approx(1.14, rel=0.05)


def test_sticky_hmms_need_long_memory():
    def forgetting(tunnel):
        tokens, _ = tunnel.draw(1000, 25, seeded())
        return divergences(tunnel.posterior(tokens), tunnel.posterior(tokens, 4))["kl_bits"].mean()

    assert forgetting(hmm(floor=0.01, stickiness=0.95)) > 0.1 > 0.01 > forgetting(hmm())


@pytest.mark.parametrize("name", ["lstm", "mlp", *METHODS])
def test_every_learner_is_causal_and_sees_the_whole_prefix(name):
    model = new_learner(BayesSettings(task="bijection", width=16, train_length=5), name, seed=0)
    tokens = torch.arange(9)[None]
    moved = (model(tokens) - model(tokens + (tokens == 2) * 20)).abs().amax(-1)[0] > 1e-6
    assert moved.tolist() == [False] * 2 + [True] * 7


def test_intervals_are_over_seeds_or_else_over_sequences():
    assert estimate([torch.tensor([1.0, 1.0]), torch.tensor([2.0]), torch.tensor([3.0])]) == pytest.approx(
        (2, 4.303 / 3**0.5)
    )
    assert estimate([torch.arange(10_000) % 2]) == pytest.approx((0.5, 1.96 * 0.005), rel=1e-3)


@pytest.mark.slow
def test_the_bayes_probe_learns_and_reports_every_control(tmp_path, capsys):
    flags = "--task bijection --symbols 6 --train-length 4 --position none --steps 300 --targets soft --test-size 200"
    rows = probed(tmp_path, "bayes", flags, "--workers 1 --plot", tmp_path / "plot.svg")["results"]
    kl = {(row["model"], row["length"]): row["kl_bits"] for row in rows}
    assert {model for model, _ in kl} == {"none", "lstm", "mlp", "last_1", "last_2", "last_4", "untrained", "uniform"}
    assert kl["uniform", 4] == pytest.approx(sum(math.log2(6 / left) for left in (6, 5, 4, 3)) / 4)
    assert max(kl[model, 4] for model in ("none", "lstm", "mlp")) < 0.05 < kl["last_1", 4] < kl["untrained", 4]
    assert kl["last_4", 4] == 0 < kl["last_4", 6]
    assert ("mlp", 6) not in kl
    assert "n/a" in capsys.readouterr().out


BRIEF_PAPER = "--preset paper --steps 1 --batch-size 2 --test-size 2 --seeds 1 --workers 1"


def test_the_retrieval_probe_has_the_papers_sizes(tmp_path):
    results = probed(tmp_path, "position-bias", BRIEF_PAPER)
    assert [results["settings"][name] for name in ("classes", "labels", "features")] == [2048, 32, 64]
    assert results["chance"] == pytest.approx(1 / 2 + 1 / 64)
    assert sum(results["rollout"]) == pytest.approx(1, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(("task", "layers", "width", "length"), [("bijection", 6, 192, 19), ("hmm", 9, 256, 20)])
def test_the_wind_tunnels_have_the_papers_sizes(tmp_path, task, layers, width, length):
    results = probed(tmp_path, "bayes --targets sampled --task", task, BRIEF_PAPER)
    assert results["parameters"]["alibi"] == pytest.approx(12 * layers * width**2, rel=0.02)
    assert min(row["length"] for row in results["results"]) == length


@pytest.mark.parametrize(
    ("task", "preset", "values"),
    [
        ("bijection", "small", [1, 64, 2, 64, 2500, 1e-2, 50, 20, "sampled", [12, 18, 20]]),
        ("bijection", "paper", [6, 192, 6, 128, 100_000, 3e-4, 2000, 20, "sampled", [19, 20]]),
        ("hmm", "small", [3, 32, 4, 32, 2500, 3e-3, 50, 3, "soft", [10, 15, 25]]),
        ("hmm", "paper", [9, 256, 8, 64, 7850, 3e-4, 1000, 5, "soft", [20, 30, 50]]),
    ],
)
def test_a_preset_fills_in_only_what_is_not_typed(task, preset, values):
    names = ["layers", "width", "heads", "batch_size", "steps", "lr", "warmup", "symbols", "targets", "lengths"]
    assert [getattr(BayesSettings(task=task, preset=preset), name) for name in names] == values
    assert BayesSettings(task=task, preset=preset, steps=2500).steps == 2500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("position-bias --pe decya", "unknown --pe 'decya'"),
        ("position-bias --pe nape", "needs at least 2"),
        ("position-bias --mask casual", "invalid choice"),
        ("position-bias --gamma 0.5", "--gamma does nothing without --pe decay"),
        ("position-bias --pe decay --gamma 1", "for attention to decay"),
        ("position-bias --mask window --window_size 20", "hides none of the 17 tokens"),
        ("position-bias --train_bias --index 8", "--index counts the 8 items"),
        ("position-bias --burst 3", "--burst times 2 or more"),
        ("position-bias --lr 1e30", "training diverged"),
        ("position-bias --mask decay --pe rope", "drop --pe"),
        ("position-bias --window-size 5", "--window-size does nothing without --mask window"),
        ("position-bias --train-bias --index first", "invalid slots value"),
        ("position-bias --wd -1", "--wd must be at least 0"),
        ("bayes --task hmm --repeats", "does nothing without --task bijection"),
        ("bayes --task bijection --lengths 21", "pass --repeats"),
        ("bayes --task bijection --stickiness 0.9", "does nothing without --task hmm"),
        ("bayes --task hmm --floor 0.5", "--floor from 0.01"),
        ("bayes --task hmm --position magic", "unknown position method"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(tmp_path, capsys, flags, message):
    assert message in refusal(capsys, "probe", flags, BRIEF, "--json", tmp_path / "out.json")
    assert not list(tmp_path.iterdir())


def test_inspection_of_content_free_heads_gives_the_geometric_distances():
    model = small_model(alibi_slopes="2,1,0.5,0.25")
    for layer in model.decoder.layers:
        torch.nn.init.zeros_(layer.self_attn.q_proj.weight)
        torch.nn.init.zeros_(layer.self_attn.q_proj.bias)
    for head in inspect_model(model.decoder, SYMBOLS, random_tokens(300).numpy(), 200, 2)["heads"]:
        slope = head["slope"]
        assert head["mean_distance"] == pytest.approx(1 / math.expm1(slope), rel=1e-3)
        assert head["tokens_for_99_percent"] == math.ceil(math.log(100) / slope)
        assert head["reach"] == math.ceil((24 * math.log(2) - math.log(1 - math.exp(-slope))) / slope)


@pytest.mark.parametrize("position", METHODS)
def test_the_receptive_field_ends_where_the_windows_do(position):
    curves = inspect_model(
        small_model(position=position, attention_window=4).decoder, SYMBOLS, random_tokens(99).numpy(), 30, 3
    )
    rounding = 1e-7 if position == "fox" else 0  # its bias is a difference of running sums, in which far gates cancel
    for shares in curves["by_distance"].values():
        assert [share > rounding for share in shares] == [True] * 7 + [False] * 23
        assert sum(shares) == pytest.approx(1, abs=1e-5)
    assert curves["receptive_field"] <= 7


@pytest.mark.slow
def test_the_report_is_self_contained_and_its_text_stays_text(tmp_path):
    words = '<script>alert(1)</script> "><img &amp; {{7*7}} plain\n'
    (tmp_path / "text").write_text(words * 200)
    (valid := tmp_path / "held").write_text("plain\n")
    alibi_lm("prepare", tmp_path / "text", "--valid", valid, "--tokenizer none --destdir", tmp_path / "data")
    checkpoint = fairseq_train(tmp_path / "data", tmp_path / "<i>run")
    alibi_lm("inspect --text", tmp_path / "text", "--path", checkpoint, "--windows 2 --out", tmp_path / "report")
    page, parser, tags, text = (tmp_path / "report/report.html").read_text(), HTMLParser(), set(), []
    parser.handle_starttag, parser.handle_data = (lambda tag, _: tags.add(tag)), text.append
    parser.feed(page)
    assert not tags & {"script", "i", "link"}
    assert set(words.split()) < set(text)
    assert set(re.findall(r'(?:src|href)="(.{5})', page)) == {"data:"}
    assert json.loads((tmp_path / "report/inspection.json").read_text())["length"] == 64
