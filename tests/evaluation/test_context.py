"""`alibi-lm context`, and the intervals on its curves."""

import json
import math
from functools import partial

import numpy as np
import pytest
import torch
from helpers import Unjoined, alibi_lm, chain_text, random_tokens, refusal, small_model
from hypothesis import given, settings
from hypothesis import strategies as st

import alibi_plugin
from alibi_plugin.attention import alibi_bias, alibi_slopes
from alibi_plugin.data.corpus import read_split
from alibi_plugin.evaluation.passages import Passages
from alibi_plugin.evaluation.results import ContextResult, read_results
from alibi_plugin.evaluation.scoring import Scorer, network_nll
from alibi_plugin.evaluation.statistics import grouped_interval
from alibi_plugin.text.codec import TokenStream

EOS = 2


def context(tmp_path, *parts):
    alibi_lm("context", *parts, "--json", tmp_path / "context.json")
    return json.loads((tmp_path / "context.json").read_text())["results"]


def counting(tokens, ends=(), start=10):
    """A text in which each token tells its place."""
    return TokenStream("text", np.arange(start, start + tokens), documents=tuple(("", end) for end in ends))


@settings(max_examples=60)
@given(st.lists(st.integers(1, 120), min_size=1, max_size=14), st.integers(1, 24), st.integers(1, 400), st.booleans())
def test_targets_are_distinct_and_inside_their_documents_and_controls_are_foreign(sizes, shortest, targets, has_other):
    ends, longest = np.cumsum([*sizes, 150]).tolist(), 3 * shortest
    other = counting(300, start=10_000) if has_other else None
    passages = Passages.of(counting(ends[-1], ends), other, [shortest, longest], targets)
    places = np.where(passages.rows == EOS, -1, passages.rows - 10)
    assert (np.diff(places) == 1).all()
    scored = places[:, -passages.block :]
    assert 0 < len(set(scored.flat)) == scored.size < targets + passages.block
    documents = np.searchsorted(ends, places[:, 1:], side="right")
    assert (documents == documents[:, :1]).all()
    controls = passages.controls(longest)
    assert (controls[:, -shortest - 1 :] == passages.windows(shortest)).all()
    assert not any(
        set(control[: -shortest - 1]) & set(row) - {EOS} for control, row in zip(controls, passages.rows, strict=True)
    )
    assert ("--other-text" in passages.note) != has_other


def test_far_bigrams_are_those_of_a_naive_search():
    passages = Passages.of(TokenStream("text", random_tokens(900, words=12).numpy()), None, [16, 80], 10_000)

    def is_far(row, at):
        earlier = [before for before in range(1, at) if (row[before - 1], row[before]) == (row[at - 1], row[at])]
        return bool(earlier) and at - earlier[-1] > 16

    wanted = [[is_far(row, at) for at in range(77, 81)] for row in passages.rows.tolist()]
    assert passages.far_bigrams.tolist() == wanted
    assert 0.2 < np.mean(wanted) < 0.8


def test_a_repeated_span_has_the_gap_that_is_reported():
    passages = Passages.of(counting(500), counting(500, start=10_000), [16, 64], 40)
    repeated, new, _ = passages.repeats(64)
    assert repeated.shape == new.shape == (10, 65)
    assert (repeated[:, :4] == repeated[:, -4:]).all()
    assert (repeated[:, 4:] == new[:, 4:]).all()
    assert ((new[:, 1:] < 10_000).sum(1) == 4).all()


def test_intervals_cover_95_percent_with_few_unequal_and_correlated_groups():
    random, groups = np.random.default_rng(0), np.repeat(np.arange(8), [5, 10, 10, 20, 20, 40, 60, 90])
    intervals = [grouped_interval(random.normal(size=8)[groups] + random.normal(size=255), groups) for _ in range(2000)]
    assert 0.92 < np.mean([low < 0 < high for low, high in intervals]) < 0.98
    assert grouped_interval(np.array([1.0, 2, 6]), np.arange(3)) == pytest.approx((-3.573, 9.573), abs=1e-3)
    assert grouped_interval(np.ones(5), np.zeros(5, int)) is None


@pytest.mark.slow
def test_every_figure_equals_a_naive_loop(corpus, trained, tmp_path, capsys):
    checkpoint = trained("--pointer ")
    rows = context(tmp_path, corpus, "--path", checkpoint, "--lengths 64,16 --targets 60 --plot", tmp_path / "a.png")
    model = alibi_plugin.load(checkpoint).model
    passages = Passages.of(read_split(corpus, "valid"), read_split(corpus, "train"), [16, 64], 60)

    @torch.no_grad()
    def losses(texts):
        texts = torch.tensor(texts)
        return -model(texts[:, :-1])[0].gather(2, texts[:, 1:, None])[..., 0].double().numpy()

    short, long, control = (losses(x)[:, -4:] for x in (passages.rows[:, -17:], passages.rows, passages.controls(64)))
    again, new = (losses(each)[:, -2:].mean() for each in passages.repeats(64)[:2])
    wanted = {"length": 64, "tokens": 60, "nll": long.mean(), "perplexity": math.exp(long.mean()), "repeat_gap": 57}
    wanted |= {"gain": (short - long).mean(), "control_gain": (short - control).mean(), "repeat_gain": new - again}
    wanted |= {"far_bigram_nll": long[passages.far_bigrams].mean(), "repeat_nll": again}
    assert {name: rows[1][name] for name in wanted} == pytest.approx(wanted, abs=1e-4)
    assert (rows[0]["nll"], rows[0]["gain"], rows[0]["control_gain"]) == pytest.approx((short.mean(), 0, 0), abs=1e-5)
    assert rows[1]["gain_interval"] is None  # the text is short
    assert rows[1]["loss_by_position"][-1]["nll"] == pytest.approx(losses(passages.rows)[:, 32:].mean(), abs=1e-5)
    assert f"{rows[1]['perplexity']:.2f}" in capsys.readouterr().out
    assert (tmp_path / "a.png").stat().st_size > 10_000


@pytest.mark.slow
def test_a_model_that_cannot_see_further_gains_nothing_and_a_cache_finds_a_far_repeat(trained, tmp_path):
    random = np.random.default_rng(0)
    lines = [" ".join(f"w{word}" for word in random.integers(70, size=25)) for _ in range(1000)]
    (text := tmp_path / "text.txt").write_text("".join(f"{line}\n" * 4 for line in lines))
    words = ["--text", text, "--path", trained(), "--lengths 16,64 --targets 600"]
    alone = context(tmp_path, *words)[1]
    assert alone["control_gain"] is None and "give --other-text" in alone["note"]
    (tmp_path / "other.txt").write_text(chain_text(40))
    words += ["--other-text", tmp_path / "other.txt"]
    blind = context(tmp_path, *words, "--attention-window 4")[1]
    assert (blind["gain"], blind["control_gain"], blind["repeat_gain"]) == pytest.approx((0, 0, 0), abs=1e-5)
    cached = context(tmp_path, *words, "--cache --cache-settings 30,0.5")[1]
    assert cached["gain_interval"][0] > 0.5 > cached["control_gain_interval"][1]
    assert cached["gain_interval"][0] < cached["gain"] < cached["gain_interval"][1]
    assert read_results(tmp_path / "context.json", ContextResult)[1].gain_interval == tuple(cached["gain_interval"])
    assert cached["far_bigram_gain"] > cached["gain"]


@pytest.mark.slow
def test_several_models_share_the_targets_and_a_length_that_one_cannot_take_is_noted(corpus, trained, tmp_path):
    learned = trained("--position learned")
    rows = context(tmp_path, corpus, "--path", trained(), learned, "--targets 40 --plot", tmp_path / "a.svg")
    assert [row["length"] for row in rows] == [16, 32, 64, 128, 256] * 2
    assert [row["tokens"] for row in rows] == [40] * 6 + [0] * 4
    assert rows[5]["ratio_to_first"] == pytest.approx(rows[5]["perplexity"] / rows[0]["perplexity"])
    assert "has a table of 16 positions" in rows[6]["note"]


def test_ranks_share_the_rows():
    network, rows = small_model(pointer=True).decoder, random_tokens(7, 20).numpy()
    ranks = (Unjoined(network.device, *rank) for rank in ((0, 1), (0, 2), (1, 2)))
    scorers = (Scorer(partial(network_nll, network), EOS, network.dtype, 40, each) for each in ranks)
    whole, *shares = (scorer.in_rows(rows, 3, lambda _: None) for scorer in scorers)
    assert sum(shares) == pytest.approx(whole)


@settings(max_examples=30)
@given(st.integers(0, 999), st.booleans())
def test_no_document_ends_between_a_span_and_its_repeat_or_in_a_control(seed, has_other):
    def documents(sizes):
        lines = [[*random.integers(4, 99, random.integers(1, 4)), EOS] for _ in range(sum(sizes))]
        texts = [
            np.concatenate([*lines[stop - size : stop], [EOS]])
            for size, stop in zip(sizes, np.cumsum(sizes), strict=True)
        ]
        ends = tuple(("", end) for end in np.cumsum([*map(len, texts)]))
        return TokenStream("text", np.concatenate(texts), documents=ends, marks_documents=True)

    random = np.random.default_rng(seed)
    passages = Passages.of(documents([40] * 4), documents([2] * 60) if has_other else None, [16, 64], 200)
    for rows in (*passages.repeats(64)[:2], passages.controls(64)[:, :-15]):
        assert not ((rows[:, 1:] == EOS) & (rows[:, :-1] == EOS)).any()


def test_short_documents_are_crossed_with_a_note():
    assert "across documents" in Passages.of(counting(90, [30, 60, 90]), None, [8, 40], 20).note


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lengths 16,100000", "too few for 100,000 of context; lower --lengths"),
        ("--rope-scaling yarn", "not rotary"),
        ("--cache-settings 9,0.1", "does nothing without --cache"),
        ("--cache --cache-settings 9", "not two numbers"),
        ("--cache", "the model has learned the train split"),
        ("--plot a.gif", "no known format"),
    ],
)
def test_mistakes_get_one_line(corpus, trained, capsys, flags, message):
    assert message in refusal(capsys, "context", corpus, "--path", trained(), flags)


@pytest.mark.parametrize(("depth", "first"), [(0, 0), (0.5, 24), (1, 49)])
def test_the_first_copy_stands_at_its_depth(depth, first):
    passages = Passages.of(counting(500), counting(300, start=10_000), [32, 64], 16)
    repeated, new, _ = passages.repeats(64, depth)
    assert repeated.shape == (2, 65) and (repeated[:, first : first + 8] == repeated[:, -8:]).all()
    assert np.flatnonzero((repeated != new).any(0)).tolist() == [*range(first, first + 8)]
    assert (new == passages.repeats(64)[1]).all()


def test_the_grid_of_needles_is_that_of_a_naive_loop(corpus, trained, tmp_path, capsys):
    paths, plot = [trained("--pointer"), trained("--attention-window 8")], tmp_path / "grid.png"
    rows = context(tmp_path, corpus, "--path", *paths, "--lengths 32,128 --depths 1,0,0.5 --depth-plot", plot)
    needles = json.loads((tmp_path / "context.json").read_text())["needles"]
    assert [(each["length"], each["depth"]) for each in needles] == [(x, y) for x in (32, 128) for y in (0, 0.5, 1)] * 2
    assert "at 0.5" in capsys.readouterr().out and plot.stat().st_size
    assert needles[3]["nll"] == pytest.approx(rows[1]["repeat_nll"], abs=1e-5)
    assert needles[9]["nll"] == pytest.approx(needles[9]["nll_without"], abs=1e-5)  # beyond its windows
    passages = Passages.of(read_split(corpus, "valid"), read_split(corpus, "train"), [32, 128], 2**13)
    tokens = torch.from_numpy(passages.repeats(128, 0.5)[0])
    log_probs = alibi_plugin.load(paths[0]).network(tokens[:, :-1])[:, -4:]
    assert needles[4]["accuracy"] == pytest.approx((log_probs.argmax(2) == tokens[:, -4:]).float().mean().item())
    assert needles[4]["nll"] == pytest.approx(-log_probs.gather(2, tokens[:, -4:, None]).mean().item(), abs=1e-5)
    assert "from 0 to 1" in refusal(capsys, "context", corpus, "--path", paths[0], "--depths 0,2")


def test_python_gives_what_the_command_does(corpus, trained, tmp_path):
    alibi_lm("context", corpus, "--lengths 16,64 --targets 64 --depths 0,1 --path", trained(), "--json", tmp_path / "a")
    saved, model = json.loads((tmp_path / "a").read_text()), alibi_plugin.load(trained())
    network, rows = model.network, model.context(corpus, lengths=[64, 16], targets=64, depths=[0, 1])
    for name in ("nll", "gain", "control_gain", "repeat_gain"):
        assert [getattr(row, name) for row in rows] == pytest.approx([row[name] for row in saved["results"]])
    assert [x.nll for row in rows for x in row.needles] == pytest.approx([x["nll"] for x in saved["needles"]])
    assert model.network is network
    with pytest.raises(alibi_plugin.UserError, match="drop stride"):
        model.context(corpus, stride=1)


def test_a_trace_has_each_layers_output_and_weights(trained):
    model = alibi_plugin.load(trained())
    trace, network = model.trace("w1 w2 w3"), model.network
    assert trace.tokens == ["</s>", "w1", "w2", "w3"] and len(trace.hidden_states) == len(trace.attention_weights) == 2
    log_probs = network.output_projection(network.layer_norm(trace.hidden_states[1])).log_softmax(1)
    assert log_probs[2, model.codec.symbols.index("w3")].item() == pytest.approx(model.score("w1 w2 w3").log_probs[2])
    layer = network.layers[1]
    x = layer.self_attn_layer_norm(trace.hidden_states[0])
    q, k = (each(x).view(4, 4, -1).transpose(0, 1) for each in (layer.self_attn.q_proj, layer.self_attn.k_proj))
    expected = (q @ k.mT / q.size(2) ** 0.5 + alibi_bias(alibi_slopes(4), 4)).softmax(2)
    torch.testing.assert_close(trace.attention_weights[1], expected)


@pytest.mark.parametrize(
    "wrong", [{"lengths": 64}, {"lengths": [16.0]}, {"depths": 0.5}, {"depths": "0,1"}, {"targets": 1e2}]
)
def test_an_argument_of_the_wrong_type_is_named(corpus, trained, wrong):
    model = alibi_plugin.load(trained())
    with pytest.raises(alibi_plugin.UserError, match=next(iter(wrong))):
        model.context(corpus, **wrong)
    with pytest.raises(alibi_plugin.UserError, match="one string"):
        model.trace(["w1", "w2"])
