"""The demo and `compare`."""

import json
import re
from pathlib import Path

import pytest
from helpers import alibi_lm, copy_smallest_modules, evaluate, refusal, weights

import alibi_plugin
from alibi_plugin.evaluation.results import Result
from alibi_plugin.experiments import compare, demo
from alibi_plugin.positions import POSITIONS
from alibi_plugin.reporting.comparison import Findings, report_comparison


def test_the_demo_at_reduced_length(tmp_path, capsys, monkeypatch):
    """`make demo` is the full form, whose figures the README shows."""
    monkeypatch.setattr(demo, "_copy_standard_library", copy_smallest_modules)
    alibi_lm("demo --updates 12 --out", tmp_path)
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["variant"], row["length"]) for row in rows] == [
        (p, 64 << n) for p in ("alibi", "sinusoidal", "alibi+pointer") for n in range(5)
    ]
    digits = 2 if min(row["perplexity"] for row in rows) < 100 else 1
    assert all(f"{row['perplexity']:,.{digits}f}" in printed and row["perplexity"] < 1000 for row in rows)
    assert printed.count("fairseq-train ") == 3
    assert (tmp_path / "extrapolation.png").stat().st_size > 10_000
    assert "other --updates" in refusal(capsys, "demo --out", tmp_path)


def test_experiments_do_not_overwrite_other_work(corpus, tmp_path, capsys):
    (tmp_path / "results.json").write_text("mine")
    assert "holds other work" in refusal(capsys, "demo --out", tmp_path)
    assert "holds other results" in refusal(capsys, "compare", corpus, "--out", tmp_path)


def test_compare_resumes_after_an_interruption_and_draws_the_figures(corpus, tmp_path, monkeypatch, capsys):
    flags = "--positions learned --train-length 16 --updates 10 --tokens-per-update 128 --lengths 16,32"
    words = ["compare", corpus, "--out", tmp_path, flags, "--sliding-tokens 100 --sliding-lengths 16"]
    run_commands, started = compare.run_commands, []

    def interrupted_at_scoring(commands, label, *more):
        if label == "scoring" and len(started) == 1:
            started.append("interrupted")
            raise KeyboardInterrupt
        started.extend(label for _ in commands)
        run_commands(commands, label, *more)

    monkeypatch.setattr(compare, "run_commands", interrupted_at_scoring)
    monkeypatch.setattr(compare, "_COST_UPDATES", 20)
    assert "interrupted" in refusal(capsys, *words)
    for _ in range(2):
        alibi_lm(*words)
    assert started == ["training", "interrupted", *["scoring"] * 3, *["measuring"] * 2]
    assert "n/a" in capsys.readouterr().out
    results = json.loads((tmp_path / "results.json").read_text())
    (direct,) = evaluate(tmp_path, corpus, "--path", tmp_path / "learned-16-seed1/checkpoint_last.pt", "--lengths 16")
    assert [row["perplexity"] for row in results["results"]] == [pytest.approx(direct["perplexity"]), None]
    assert [(row["stride"], row["tokens"]) for row in results["first_tokens"]] == [(16, 100), (1, 100)]
    assert min(results["costs"][0][name] for name in ("training_tokens_per_second", "training_peak_bytes")) > 10
    assert {path.stem for path in tmp_path.glob("*.png")} == {"extrapolation", "loss_by_position", "stride", "cost"}
    assert "other settings" in refusal(capsys, *words, "--updates 20")


def test_compare_trains_a_variant_once_and_measures_its_use_of_context_with_each_scoring(corpus, tmp_path, capsys):
    flags = "--train-length 16 --updates 10 --tokens-per-update 128 --lengths 32 --sliding-tokens 0 --no-cost"
    variants = "--positions rotary+base=50+pointer,rotary+pointer+base=50+yarn+cache --context --context-targets 40"
    alibi_lm("compare", corpus, "--out", tmp_path, flags, variants, "--split test")
    (checkpoint,) = tmp_path.glob("*/checkpoint_last.pt")
    rows = json.loads((tmp_path / "results.json").read_text())["context"]
    assert [
        (row["variant"], row["length"], row["tokens"], row["rope_scaling"], bool(row["cache"])) for row in rows
    ] == [
        ("rotary+base=50+pointer", length, 40, *scoring)
        for scoring in ((None, False), ("yarn", True))
        for length in (16, 32)
    ]
    assert "decoder.pointer.sentinel.bias" in weights(checkpoint)
    assert f"{rows[3]['perplexity']:.{2 if rows[3]['perplexity'] < 100 else 1}f}" in capsys.readouterr().out
    assert (tmp_path / "context.png").exists()


def test_compare_does_not_reprint_a_method_whose_source_has_changed(corpus, tmp_path, monkeypatch, capsys):
    source = tmp_path / "edited_method" / "__init__.py"
    source.parent.mkdir()
    source.write_text("from alibi_plugin.positions import Position, register_position\nclass Mine(Position): pass\n")
    source.write_text(source.read_text() + "register_position('mine', Mine)\n")

    def train_and_stop(commands, *_):
        for command in commands:
            command.log.with_name("checkpoint_last.pt").touch()
        raise KeyboardInterrupt

    monkeypatch.setattr(compare, "run_commands", train_and_stop)
    monkeypatch.setitem(POSITIONS, "mine", None)
    del POSITIONS["mine"]  # so that it is unregistered afterwards
    words = ["compare", corpus, "--out", tmp_path / "out", "--user-dir", source.parent, "--positions"]
    for _ in range(2):
        assert "interrupted" in refusal(capsys, *words, "alibi,mine")
    source.write_text(source.read_text().replace("pass", "absolute = True"))
    assert "the source of mine has changed" in refusal(capsys, *words, "alibi,mine")
    assert "interrupted" in refusal(capsys, *words, "alibi")


def test_compare_gives_every_method_the_same_budget_and_seeds(corpus, tmp_path, monkeypatch, capsys):
    commands = []

    def stop(given, *_):
        commands.extend(map(str, given))
        raise KeyboardInterrupt

    monkeypatch.setattr(compare, "run_commands", stop)
    refusal(capsys, "compare", corpus, "--out", tmp_path, "--positions alibi,t5@128 --seeds 4,5 --repeat alibi")
    varying = r"--(?:position|tokens-per-sample|seed|save-dir) (\S+)"
    assert [re.findall(varying, each)[:3] for each in commands] == [
        ["alibi", "64", "4"],
        ["t5", "128", "4"],
        ["alibi", "64", "5"],
    ]
    assert len({re.sub(varying, "", each) for each in commands}) == 1


def test_a_comparison_shows_seeds_with_their_interval_and_tells_a_labels_methods_apart(tmp_path, capsys):
    def row(variant, seed, perplexity):
        hashes = {"settings_sha256": f"of release {seed}", "checkpoint_sha256": f"{variant}{seed}"}
        figures = {"tokens": 99, "perplexity": perplexity, "loss_by_position": [{"last": 8, "nll": 2.0}]}
        return Result("a", variant, 8, 8, 8, **figures, seed=seed, label="deep", **hashes)

    report_comparison(Findings([row("alibi", 1, 10.0), row("t5", 1, 30.0), row("alibi", 2, 12.0)]), tmp_path)
    assert [re.split("  +", line.strip()) for line in capsys.readouterr().out.splitlines()[3:5]] == [
        ["deep (alibi, trained at 8)", "2", "11.00 ± 12.71"],
        ["deep (t5, trained at 8)", "1", "30.00"],
    ]


def test_compare_sweeps_any_flag_under_the_users_labels(corpus, tmp_path, capsys):
    words = ["compare", corpus, "--out", tmp_path, "--updates 4 --tokens-per-update 128 --train-length 16 --lengths 32"]
    words += [
        "--sliding-tokens 0 --no-cost --sweep",
        Path("L=32: --tokens-per-sample 32 --attention-window 4"),
        "--sweep",
    ]
    alibi_lm(*words, Path("steep: --decoder-attention-heads 2 --alibi-slopes 2,1"))
    trained = {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/checkpoint_last.pt")}
    alibi_lm(*words, Path("2 heads: $a_b: --decoder-attention-heads 2 --alibi-slopes 2,1"))
    assert trained == {path: path.stat().st_mtime_ns for path in tmp_path.glob("*/checkpoint_last.pt")}
    rows = [row for row in json.loads((tmp_path / "results.json").read_text())["results"] if row["length"] == 32]
    assert [(row["label"], row["train_length"], row["attention_window"]) for row in rows] == [
        ("L=32", 32, 4),
        ("2 heads: $a_b", 16, None),
    ]
    assert alibi_plugin.load(tmp_path / rows[1]["checkpoint"]).network.config.slopes == (2, 1)
    alibi_lm("report", tmp_path / "results.json")
    assert capsys.readouterr().out.splitlines()[-1].startswith("2 heads: $a_b")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positions alibi,magic", "unknown position method 'magic'"),
        ("--positions alibi@100", "not a multiple of the training length"),
        ("--positions alibi+magic", "adds 'magic'; add the method's key=value options, or any of layer-slopes"),
        ("--positions alibi+yarn", "can't be scored so"),
        ("--context", "too few for 2,048 of context"),
        ("--context-targets 5", "does nothing without --context"),
        ("--repeat t5", "--repeat names a method"),
        ("--train-flags=--seed=3", "compare sets --seed"),
        ("--sweep=--qk-norm", "needs a label"),
        ("--sweep a:--qk-norm --sweep b:--kv-heads=3", "in the --sweep 'b': --decoder-attention-heads 8 must be"),
        ("--sweep a:--magic", "unrecognized arguments: --magic"),
        ("--split dev", "has no split 'dev'"),
    ],
)
def test_compares_mistakes_get_one_line_and_write_nothing(corpus, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, "compare", corpus, "--out", tmp_path / "out", flags)
    assert not (tmp_path / "out").exists()


def test_jobs_share_the_cores_whatever_threads_the_environment_asks_for(tmp_path, monkeypatch):
    monkeypatch.setenv("MKL_NUM_THREADS", "2")
    (tmp_path / "counting").mkdir()
    (tmp_path / "counting/__init__.py").write_text("import torch; print('threads:', torch.get_num_threads())")
    words = ["fairseq-train", "--user-dir", str(tmp_path / "counting"), "--save-dir", str(tmp_path), "--help"]
    command = compare.Command(words, tmp_path / "log")
    compare.run_commands([command], "counting", jobs=2, threads=1)
    assert "threads: 1\n" in command.log.read_text()
