import json
import math
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import (
    ADAPTIVE,
    RELATIVE_METHODS,
    SHARED,
    Unjoined,
    alibi_lm,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    needs_shared,
    random_tokens,
    refusal,
    run,
    small_model,
    words_of,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import naive_losses, perplexity
from pyarrow import parquet

import alibi_plugin
from alibi_plugin import cli
from alibi_plugin.data.corpus import read_split
from alibi_plugin.devices import Ranks
from alibi_plugin.evaluation import results, sweep
from alibi_plugin.evaluation.results import Result, read_results, write_results
from alibi_plugin.evaluation.scoring import Scorer, stream_losses, window_losses
from alibi_plugin.evaluation.statistics import Sample, exp_mean_interval
from alibi_plugin.evaluation.windows import context_sizes, plan_windows
from alibi_plugin.files import only_writer_of
from alibi_plugin.names import short_name
from alibi_plugin.positions import POSITIONS, LayerPosition, Position
from alibi_plugin.reporting.aggregate import by_model

ALONE = Ranks(torch.device("cpu"))


@given(st.integers(1, 300), st.integers(1, 40), st.integers(1, 200), st.data())
def test_windows_score_each_token_once_with_the_right_context(tokens, length, batch_tokens, data):
    stride = data.draw(st.integers(1, length))
    scored = []
    for windows in plan_windows(tokens, length, stride, batch_tokens):
        inputs = torch.arange(tokens)[windows.inputs].unfold(0, windows.width, windows.scored)
        assert inputs.shape == (windows.count, windows.width)
        assert inputs.numel() <= max(length, batch_tokens)
        scored += [(int(target), int(row[0])) for row in inputs for target in row[-windows.scored :]]
    expected = [(target, max(0, target // stride * stride - (length - stride))) for target in range(tokens)]
    assert scored == expected
    assert context_sizes(tokens, length, stride).tolist() == [target - start + 1 for target, start in expected]


@pytest.mark.slow
@settings(max_examples=25)
@given(st.sampled_from([*RELATIVE_METHODS, "sinusoidal", "learned"]), st.integers(1, 90), st.integers(1, 30), st.data())
def test_each_tokens_loss_equals_the_naive_loop(position, tokens, length, data):
    model, ids = small_model(position=position), random_tokens(tokens).numpy()
    stride = data.draw(st.integers(1, length))
    losses = window_losses(model.decoder, ids, length, stride, 64, ALONE, lambda _: None)
    assert losses == pytest.approx(naive_losses(model, ids, length, stride).numpy(), abs=1e-4)


@pytest.mark.parametrize("position", RELATIVE_METHODS)
@pytest.mark.parametrize(("length", "batch_tokens", "ranks"), [(1, 50, 1), (9, 4, 1), (9, 50, 3), (600, 333, 2)])
def test_a_stream_equals_one_pass_with_that_window(position, length, batch_tokens, ranks):
    decoder, ids = small_model(position=position).decoder, random_tokens(1500 if length > 9 else 130).numpy()
    shares = [Unjoined(ALONE.device, rank, ranks) for rank in range(ranks)]
    losses = sum(stream_losses(decoder, ids, length, batch_tokens, share, lambda _: None) for share in shares)
    windowed = small_model(position=position, attention_window=length, attention_backend="reference")
    assert losses == pytest.approx(naive_losses(windowed, ids, len(ids), len(ids)).numpy(), abs=2e-4)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "--position sinusoidal", ADAPTIVE], ids=["alibi", "sinusoidal", "adaptive"])
@pytest.mark.parametrize(("length", "stride"), [(8, 8), (16, 1), (16, 3), (64, 64), (100, 37)])
def test_eval_equals_the_naive_loop_and_fairseq_eval_lm(corpus, trained, tmp_path, flags, length, stride):
    checkpoint, ids = trained(flags), read_split(corpus, "valid").ids
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths", length, "--stride", stride)
    naive = perplexity(naive_losses(alibi_plugin.load(checkpoint).model, ids, length, stride))
    upstream = fairseq_eval_lm(corpus, checkpoint, "--tokens-per-sample", length, "--context-window", length - stride)
    assert row["perplexity"] == pytest.approx(naive, rel=1e-5)
    assert row["perplexity"] == pytest.approx(upstream, rel=1e-5)
    assert (row["tokens"], row["train_length"], row["length"], row["stride"]) == (len(ids), 16, length, stride)
    assert row["nll"] == pytest.approx(math.log(naive), rel=1e-5)


def test_several_checkpoints_give_a_table_json_plots_and_token_scores(corpus, trained, tmp_path, capsys):
    paths = [trained(), trained("--position learned")]
    capsys.readouterr()
    files = ["--plot", tmp_path / "a/b.png", "--position-plot", tmp_path / "c.svg", "--token-log-probs", tmp_path / "d"]
    rows = evaluate(tmp_path, corpus, "--path", *paths, "--lengths 16,64", *files)
    table = capsys.readouterr().out.splitlines()
    assert [(row["position"], row["length"]) for row in rows] == [
        (p, n) for p in ("alibi", "learned") for n in (16, 64)
    ]
    assert f"{rows[0]['perplexity']:.2f}" in table[2]
    assert "n/a" in table[-2]
    assert rows[-1]["perplexity"] is None
    assert rows[2]["ratio_to_first"] == pytest.approx(rows[2]["perplexity"] / rows[0]["perplexity"])
    assert rows[2]["interval"] is rows[2]["ratio_interval"] is None and "no intervals" in table.pop()
    assert (tmp_path / "a/b.png").read_bytes().startswith(b"\x89PNG")
    assert "position in the window" in (tmp_path / "c.svg").read_text()
    scores = parquet.read_table(tmp_path / "d").slice(0, rows[0]["tokens"]).to_pydict()
    assert -np.mean(scores["log_prob"]) == pytest.approx(rows[0]["nll"])
    assert scores["token"][-1] == "</s>"
    assert [row.as_json()["nll"] for row in read_results(tmp_path / "scores.json")] == [row["nll"] for row in rows]


@pytest.mark.parametrize(
    ("flags", "cells"), [("", ["trained", "16", "16"]), ("--max-update 2", ["updates", "30", "2"])]
)
def test_updates_are_shown_if_they_differ(corpus, trained, capsys, flags, cells):
    paths = [trained(), trained(flags or "--position learned")]
    capsys.readouterr()
    alibi_lm("eval", corpus, "--lengths 16 --path", *paths)
    header, _, first, second, *_ = capsys.readouterr().out.splitlines()
    assert [line.split()[2] for line in (header, first, second)] == cells


def test_loss_by_position_groups_the_token_losses(corpus, trained):
    (row,) = alibi_plugin.load(trained()).evaluate(corpus, lengths=[6])
    assert [(each["first"], each["last"]) for each in row.loss_by_position] == [(1, 1), (2, 2), (3, 4), (5, 6)]
    assert row.loss_by_position[0]["nll"] == pytest.approx(row.losses[::6].mean())
    assert row.loss_by_position[2]["nll"] == pytest.approx(np.r_[row.losses[2::6], row.losses[3::6]].mean())


@pytest.mark.slow
def test_the_interval_covers_the_truth_for_losses_that_are_alike_within_articles():
    def losses(articles):
        return 3 + random.normal(0, 0.2, articles).repeat(4000) + random.normal(0, 2.5, 4000 * articles)

    random = np.random.default_rng(0)
    assert exp_mean_interval(losses(24)) is None
    for articles in (25, 100):
        intervals = [exp_mean_interval(losses(articles)) for _ in range(100)]
        assert sum(low < math.exp(3) < high for low, high in intervals) >= 90
    width = np.mean([math.log(high / low) for low, high in intervals])
    assert 1 < width / (2 * 1.96 * 0.2 / math.sqrt(100)) < 2.5  # against one that knows the articles to be independent


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize("name", ["wikitext-2/wiki.[tv][ea]*.tokens", "novels/158_emma.txt"])
def test_intervals_cover_90_percent_of_stretches_of_real_text(name):
    """The losses are those of word counts, which vary with the subject as a model's do."""
    words = re.findall(r"\w+|\S", "".join(map(Path.read_text, sorted(SHARED.glob(name)))))
    _, ids, counts = np.unique(words, return_inverse=True, return_counts=True)
    losses = -np.log(counts[ids] / len(ids))
    for size in (5000, 20_000, 100_000, 140_000):
        found = [exp_mean_interval(losses[first : first + size]) for first in range(0, len(ids) - size, 4000)]
        assert np.mean([each is None or each[0] < math.exp(losses.mean()) < each[1] for each in found]) >= 0.9
        assert (None in found) == (size < 98_304)


@pytest.mark.slow
def test_documents_that_differ_widen_the_interval_wherever_they_end():
    random, ends = np.random.default_rng(0), np.cumsum([150_000, 60_000, 190_000, 100_000])
    sample = Sample.of_every_token(ends[-1], ends)
    books = (random.normal(0, 0.2, 4).repeat(np.diff(ends, prepend=0)) for _ in range(100))
    assert sum(low < 0 < high for low, high in map(sample.interval, books)) >= 90


@pytest.mark.slow
def test_a_long_text_gets_intervals(trained, tmp_path):
    (tmp_path / "text").write_text(chain_text(4600, seed=3))
    _, row = evaluate(tmp_path, "--text", tmp_path / "text", "--path", trained(), trained("--seed 2"), "--lengths 16")
    assert row["ratio_interval"][0] < row["ratio_to_first"] < row["ratio_interval"][1]
    assert row["interval"][0] < row["perplexity"] < row["interval"][1]


@pytest.mark.parametrize("mode", ["", "--stride 5", "--stream"])
def test_isolated_documents_score_as_they_do_alone(trained, tmp_path, capsys, corpus, mode):
    (folder := tmp_path / "texts").mkdir()
    for seed, lines in enumerate((1, 4, 2)):
        (folder / f"{seed}.txt").write_text(chain_text(lines, seed))
    scoring, table = ("--path", trained(), "--lengths 16", mode), tmp_path / "each.json"
    (row,) = evaluate(tmp_path, "--text", folder, *scoring, "--isolate-documents --per-document", table)
    assert row["mode"].endswith("by document") and read_results(tmp_path / "scores.json")[0].isolated
    alone = [evaluate(tmp_path, "--text", path, *scoring)[0] for path in sorted(folder.iterdir())]
    assert [(each["tokens"], each["nll"]) for each in json.loads(table.read_text())["results"]] == [
        (each["tokens"], pytest.approx(each["nll"], rel=1e-6)) for each in alone
    ]
    assert "does not mark its documents" in refusal(capsys, "eval", corpus, *scoring, "--isolate-documents")
    longest = max(each["tokens"] for each in alone)
    lengths = f"--lengths {longest},{longest + 1}"
    rows = evaluate(tmp_path, "--text", folder, "--path", trained(), lengths, mode, "--isolate-documents")
    assert [row["beyond_text"] for row in rows] == [False, True]


@pytest.mark.slow
def test_many_rows_are_not_written_again_after_each_and_a_second_writer_is_refused(
    corpus, trained, tmp_path, monkeypatch, capsys
):
    writes, clock = [], iter(range(10**6))  # each write takes one tick, and each row another
    monkeypatch.setattr(results, "time", SimpleNamespace(monotonic=lambda: next(clock)))
    monkeypatch.setattr(
        results, "write_results", lambda *args, **more: writes.append(1) or write_results(*args, **more)
    )
    lengths = ",".join(map(str, range(1, 101)))
    assert len(evaluate(tmp_path, corpus, "--path", trained(), "--first-tokens 20 --lengths", lengths)) == 100
    assert len(writes) < 15 and [path.name for path in tmp_path.iterdir()] == ["scores.json"]
    with only_writer_of([tmp_path / "scores.json"]):
        assert "another command" in refusal(
            capsys, "eval", corpus, "--path", trained(), "--json", tmp_path / "scores.json"
        )


def test_the_clock_starts_after_the_first_call(corpus, trained, monkeypatch):
    model, calls = alibi_plugin.load(trained()), []
    model.network.embed_tokens.register_forward_hook(lambda *_: calls.append("model"))
    monkeypatch.setattr(sweep, "time", SimpleNamespace(perf_counter=lambda: calls.append("clock") or len(calls)))
    model.evaluate(corpus, lengths=[16])
    assert calls[:3] == ["model", "clock", "model"]


@pytest.mark.slow
def test_results_name_no_folder_of_this_machine(corpus, trained, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(home := tmp_path / "secret_name"))
    data, paths = shutil.copytree(corpus, home / "data"), [home / name / "run/last.pt" for name in "ab"]
    for path in paths:
        path.parent.mkdir(parents=True)
        shutil.copyfile(trained(), path)
    (text := home / "text.txt").write_text(chain_text(9))
    out = tmp_path / "out"
    alibi_lm("eval", data, "--path", *paths, "--lengths 16 --json", out / "a.json", "--plot", out / "a.svg")
    alibi_lm("eval --text", text, "--path", *paths, "--lengths 16 --per-document", out / "b.csv")
    alibi_lm(
        "context", data, "--path", *paths, "--lengths 16,32 --targets 8 --other-text", text, "--json", out / "c.json"
    )
    alibi_lm("inspect", data, "--path", paths[0], "--length 16 --windows 1 --out", out / "page")
    alibi_lm("report", out / "a.json", "--table", out / "table.tex")
    assert [row.checkpoint for row in read_results(out / "a.json")] == ["a/run/last.pt", "b/run/last.pt"]
    assert not [path for path in out.rglob("*.*") if re.search(rb"secret.?_name|pytest-", path.read_bytes())]


def test_text_equals_the_binarized_split(corpus, texts, trained, tmp_path):
    (binarized,) = evaluate(tmp_path, corpus, "--path", trained(), "--split test --lengths 40")
    (text,) = evaluate(tmp_path, "--path", trained(), "--text", texts / "test.txt", "--lengths 40")
    assert (text["tokens"], text["nll"]) == (binarized["tokens"], binarized["nll"])
    score = alibi_plugin.load(trained()).score((texts / "test.txt").read_text(), length=40)
    assert (len(score.tokens), score.nll) == (binarized["tokens"], binarized["nll"])


@pytest.mark.slow
def test_alibi_stays_level_beyond_its_training_length_and_sinusoidal_rises(texts, tmp_path):
    """The README's claim, measured as the demo measures it."""
    (tmp_path / "text").write_text(chain_text(5000, seed=9))
    data, flags = (
        tmp_path / "data",
        "--dropout 0 --tokens-per-sample 64 --max-tokens 1024 --max-update 500 --disable-validation",
    )
    alibi_lm("prepare", tmp_path / "text", "--valid", texts / "valid.txt", "--tokenizer none --destdir", data)
    checkpoints = [
        fairseq_train(data, tmp_path / name, flags, "--decoder-attention-heads 8 --position", name)
        for name in ("alibi", "sinusoidal")
    ]
    rows = evaluate(tmp_path, data, "--path", *checkpoints, "--lengths 64,512")
    alibi, alibi_at_8l, sinusoidal, sinusoidal_at_8l = (row["perplexity"] for row in rows)
    assert max(alibi, sinusoidal) < 30  # guessing scores 70
    assert alibi_at_8l < 1.03 * alibi
    assert sinusoidal_at_8l > 1.3 * sinusoidal


def test_a_stream_is_labelled_as_one(corpus, trained, tmp_path, capsys):
    (row,) = evaluate(tmp_path, corpus, "--path", trained(), "--lengths 16 --stream")
    (one_pass,) = evaluate(tmp_path, corpus, "--path", trained(), "--lengths 9999 --attention-window 16")
    assert (row["mode"], row["stride"]) == ("stream", None)
    assert "stream" in capsys.readouterr().out
    assert row["nll"] == pytest.approx(one_pass["nll"], rel=1e-6)
    assert "no window is 9,999 long" in one_pass["note"]


def test_interpolation_divides_the_slopes_only_beyond_the_training_length(corpus, trained):
    model, ids = alibi_plugin.load(trained()), read_split(corpus, "valid").ids
    short, long = model.evaluate(corpus, lengths=[8, 64], interpolate_slopes=True)
    assert short.perplexity == pytest.approx(perplexity(naive_losses(model.model, ids, 8, 8)), rel=1e-5)
    flatter = model.checkpoint.build(alibi_slopes=",".join(str(4.0**-head / 4) for head in (1, 2, 3, 4)))
    assert long.perplexity == pytest.approx(perplexity(naive_losses(flatter, ids, 64, 64)), rel=1e-5)


class Nested(LayerPosition):
    def __init__(self, settings):
        super().__init__()
        self.alibi, self.rotary = POSITIONS["alibi"](settings), POSITIONS["rotary"](settings)

    def forward(self, x, q, k, place):
        return self.rotary.rotate(q, 0), self.rotary.rotate(k, 0), self.alibi.bias(place.keys, x.device, x.dtype)


class Hybrid(Position):
    def for_layer(self, index):
        return Nested(self.settings) if index else None


@pytest.mark.slow
@pytest.mark.parametrize("change", [{"interpolate_slopes": True}, {"rope_scaling": "linear"}], ids=str)
def test_a_method_inside_a_layer_is_adapted_too(corpus, trained, monkeypatch, change):
    monkeypatch.setitem(POSITIONS, "hybrid", Hybrid)
    model = alibi_plugin.load(trained("--position hybrid"))
    before, changed, after = (
        [row.nll for row in model.evaluate(corpus, lengths=[16, 64], **options)] for options in ({}, change, {})
    )
    assert before == after
    assert before[0] == changed[0] and before[1] != changed[1]


def test_a_user_dir_is_imported_without_fairseq_and_only_under_a_free_name(tmp_path):
    for name in ("mine", "json"):
        (tmp_path / name / "models").mkdir(parents=True)
        (tmp_path / name / "__init__.py").write_text("print('package')")
        (tmp_path / name / "models" / "one.py").write_text("print('model')")
    (tmp_path / "elsewhere").mkdir()
    code = (
        "import sys; sys.modules['fairseq'] = None; from argparse import Namespace as N;"
        "from alibi_plugin.cli.arguments import import_user_dir as use;"
        "[use(N(user_dir=each)) for each in ('alibi_plugin', '../mine', '../mine/', '../json')]"
    )
    printed = run("python", "-u -c", Path(code.replace("/", "\\x2f")), cwd=tmp_path / "elsewhere", status=1)
    assert printed.startswith("package\nmodel\nTraceback")
    assert "json is already imported from elsewhere" in printed


def test_an_interrupted_sweep_keeps_its_finished_rows(corpus, trained, tmp_path, monkeypatch, capsys):
    def stop_at_64(scorer, ids, length, *more, real=Scorer.in_windows):
        if length == 64:
            raise KeyboardInterrupt
        return real(scorer, ids, length, *more)

    monkeypatch.setattr(Scorer, "in_windows", stop_at_64)
    checkpoint = trained()
    capsys.readouterr()
    assert cli.main(words_of("eval", corpus, "--path", checkpoint, "--json", tmp_path / "scores.json")) == 130
    saved = json.loads((tmp_path / "scores.json").read_text())
    assert ([row["length"] for row in saved["results"]], saved["complete"]) == ([16, 32], False)
    assert capsys.readouterr().out.count("alibi ") == 2


def test_running_out_of_memory_names_the_setting(corpus, trained, monkeypatch, capsys):
    monkeypatch.setattr(Scorer, "in_windows", lambda *_: torch.empty(2**58, dtype=torch.uint8))
    assert "out of memory; lower --max-tokens" in refusal(capsys, "eval", corpus, "--path", trained())


def test_a_diverged_model_gets_no_perplexity(corpus, trained, tmp_path, capsys):
    state = torch.load(trained())
    state["model"]["decoder.layers.0.self_attn.q_proj.bias"][0] = math.nan
    torch.save(state, tmp_path / "nan.pt")
    assert "no finite perplexity" in refusal(capsys, "eval", corpus, "--path", tmp_path / "nan.pt")
    with pytest.raises(alibi_plugin.UserError, match="no finite loss"):
        fairseq_eval_lm(corpus, tmp_path / "nan.pt")


@pytest.mark.parametrize(
    ("position", "flags", "message"),
    [
        ("alibi", "--lengths 16,8 --stride 9", "--stride 9 is over the length 8"),
        ("alibi", "--stride 17", "--stride 17 is over the length 16"),
        ("alibi", "--stride 0", "--stride must be between 1"),
        ("alibi", "--lengths 0", "must be between 1 and"),
        ("alibi", "--lengths 99999999999", "must be between 1 and 16,777,216"),
        ("alibi", "--lengths 1k", "not a list of whole numbers"),
        ("alibi", "--lengths 64,1,024", "write 1,024 as 1024"),
        ("alibi", "--split dev", "has no split 'dev'; its splits are: test, train, valid"),
        ("alibi", "--text absent.txt", "absent.txt does not exist"),
        ("alibi", "--path absent.pt", "absent.pt is not a file"),
        ("alibi", "--position magic", "unknown position method 'magic'"),
        ("alibi", "--position rotary", "was trained with --position alibi"),
        ("alibi", "--plot out.txt", "has no known format"),
        ("alibi", "--device tpu9", "can't use --device"),
        ("sinusoidal", "--stream", "--stream needs relative positions"),
        ("sinusoidal", "--interpolate-slopes", "has no slopes"),
        ("learned", "--lengths 17", "learned has a table of 16 positions"),
    ],
)
def test_mistakes_get_one_line_and_write_nothing(corpus, trained, tmp_path, capsys, position, flags, message):
    checkpoint = trained(f"--position {position}".removesuffix("--position alibi"))
    assert message in refusal(capsys, "eval", corpus, "--path", checkpoint, "--json", tmp_path / "out.json", flags)
    assert not list(tmp_path.iterdir())


def test_an_output_may_not_overwrite_the_checkpoint(corpus, trained, capsys):
    assert "would overwrite" in refusal(capsys, "eval", corpus, "--path", trained(), "--json", trained())


def test_checkpoints_with_like_names_are_never_averaged_in_a_plot():
    rows = [Result(f"{run}/{'x' * 50}.pt", "alibi", 16, 16, 16, tokens=99) for run in "ab"]
    assert list(by_model(rows).values()) == [rows[:1], rows[1:]]


@pytest.mark.slow
def test_markup_in_a_file_name_stays_text(corpus, trained, tmp_path, capsys):
    paths = [tmp_path / "[bold]$x^$.pt", trained()]
    paths[0].write_bytes(trained("--seed 3 --lr 0.003").read_bytes())
    alibi_lm("eval", corpus, "--path", *paths, "--lengths 16 --plot", tmp_path / "plot.svg")
    assert "[bold]$x^$.pt" in capsys.readouterr().out
    assert "[bold]$x^$.pt" in (tmp_path / "plot.svg").read_text()


@pytest.mark.parametrize("path", ["/mnt/c/Users/Ann/corpus", "/home/bob/corpus", "/scratch/ALICE/corpus"])
def test_a_short_name_has_nobodys_name(path, monkeypatch):
    monkeypatch.setenv("USER", "alice")
    assert short_name(path) == "corpus"


def test_a_text_that_is_mostly_unknown_is_refused(trained, tmp_path, capsys):
    (tmp_path / "text").write_text("ganz andere Worte w1\n" * 400)
    for command in ("eval", "context"):
        assert "60% of" in refusal(capsys, command, "--text", tmp_path / "text", "--path", trained())
