"""The scripts, the recipes, the demo and `compare`."""

import json
import math
import os
import re
import subprocess

import pytest
from helpers import BIN, ROOT, SMALL, alibi_lm, evaluate, refusal, weights, words_of

from alibi_plugin.experiments import compare

SHORT = f"{SMALL} --max-update 2 --warmup-updates 1 --num-workers 0"


def script(name, *parts, status=0, path=BIN, **options):
    environment = os.environ | {"PATH": f"{path}:{os.environ['PATH']}"}
    words = [ROOT / name, *words_of(*parts)]
    done = subprocess.run(
        words, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=environment, **options
    )
    assert done.returncode == status, done.stdout[-3000:]
    return done.stdout


@pytest.fixture
def eight_gpus(tmp_path):
    """Commands that answer the recipes' question about GPUs."""
    for name in ("alibi-lm", "python"):
        (tmp_path / name).write_text("#!/bin/sh\necho 8\n")
        (tmp_path / name).chmod(0o755)
    return tmp_path


@pytest.mark.parametrize(
    "path", sorted(path for path in ROOT.glob("[es]*/*.sh") if os.access(path, os.X_OK)), ids=lambda path: path.name
)
def test_help_works_from_any_folder(path, tmp_path):
    (tmp_path / path.name).symlink_to(path)
    assert f"Usage: {path.name}" in script(tmp_path / path.name, "--help", cwd=tmp_path)


def test_the_scripts_prepare_and_score_from_any_folder(texts, trained, tmp_path):
    assert "tokenizer: none" in script(
        "scripts/preprocess.sh", texts, tmp_path / "my data", "--tokenizer none", cwd=tmp_path
    )
    printed = script("scripts/eval_extrapolate.sh", tmp_path / "my data", trained(), cwd=tmp_path)
    assert re.findall(r"alibi +16 +(\d+)", printed) == ["16", "32", "64", "128", "256"]


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("wikitext103", "--adaptive-input-cutoff 16,40 --adaptive-softmax-cutoff 16,40"),
        ("bookcorpus", ""),
        ("laptop", ""),
    ],
)
def test_recipes_train_at_reduced_size(corpus, tmp_path, recipe, flags):
    options = "--length 32 --position rotary --tokens-per-update 256 --max-tokens 64 --gpus 1"
    printed = script(f"examples/{recipe}.sh", corpus, tmp_path, options, "--", SHORT, flags, "--log-format json")
    (row,) = evaluate(tmp_path, corpus, "--path", tmp_path / "checkpoint_last.pt", "--lengths 64")
    assert (row["position"], row["train_length"]) == ("rotary", 32)
    assert 200 < float(re.search(r'"train_wpb": "([\d.]+)"', printed)[1]) <= 256


@pytest.mark.parametrize("length", [64, 512, 1024, 3072])
@pytest.mark.parametrize("gpus", [1, 2, 3, 5, 8, 16])
def test_an_update_has_the_papers_tokens_on_any_number_of_gpus(eight_gpus, length, gpus):
    printed = script("examples/wikitext103.sh", "data run --dry-run --length", length, "--gpus", gpus, path=eight_gpus)
    factors = [
        int(re.search(f"--{flag} (\\d+)", printed)[1])
        for flag in ("max-tokens", "update-freq", "distributed-world-size")
    ]
    assert math.prod(factors) == 73_728
    assert factors[0] <= 9216
    assert factors[2] == gpus or f"Using {factors[2]} of {gpus} GPUs" in printed
    assert "--fp16" in printed
    assert {64: "28.46", 512: "19.73", 1024: "18.66", 3072: "17.60"}[length] in printed


def test_a_recipes_precision_can_be_chosen(eight_gpus):
    printed = script("examples/large.sh", "data run --dry-run --precision bf16", path=eight_gpus).split()
    assert "--bf16" in printed
    assert "--fp16" not in printed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--length 1000", "does not divide"),
        ("--nodes 5", "can't share"),
        ("--length x", "whole number"),
        ("--lr 1", "go after --"),
    ],
)
def test_a_recipes_mistakes_get_one_line(eight_gpus, options, message):
    assert message in script("examples/wikitext103.sh", "data run", options, path=eight_gpus, status=1).splitlines()[-1]


def test_the_demo_at_reduced_length(tmp_path, capsys):
    """`make demo` is the full form, whose figures the README shows."""
    alibi_lm("demo --updates 12 --out", tmp_path)
    printed, rows = capsys.readouterr().out, json.loads((tmp_path / "results.json").read_text())["results"]
    assert [(row["variant"], row["length"]) for row in rows] == [
        (p, 64 << n) for p in ("alibi", "sinusoidal", "alibi+pointer") for n in range(5)
    ]
    assert all(f"{row['perplexity']:,.1f}" in printed and row["perplexity"] < 1000 for row in rows)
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
    alibi_lm("compare", corpus, "--out", tmp_path, flags, variants)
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
    assert f"{rows[3]['perplexity']:.2f}" in capsys.readouterr().out
    assert (tmp_path / "context.png").exists()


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


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positions alibi,magic", "unknown position method 'magic'"),
        ("--positions alibi@100", "not a multiple of the training length"),
        ("--positions alibi+magic", "adds 'magic'; add the method's key=value options, or any of key-shift"),
        ("--positions alibi+yarn", "can't be scored so"),
        ("--context", "too few for 2,048 of context"),
        ("--context-targets 5", "does nothing without --context"),
        ("--repeat t5", "--repeat names a method"),
        ("--train-flags=--seed=3", "compare sets --seed"),
        ("--split dev", "has no split 'dev'"),
    ],
)
def test_compares_mistakes_get_one_line_and_write_nothing(corpus, tmp_path, capsys, flags, message):
    assert message in refusal(capsys, "compare", corpus, "--out", tmp_path / "out", flags)
    assert not (tmp_path / "out").exists()
