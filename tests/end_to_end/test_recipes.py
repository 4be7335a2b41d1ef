"""The scripts, the recipes, the demo and `compare`."""

import json
import math
import os
import random
import re
import subprocess
from pathlib import Path

import pytest
from helpers import BIN, ROOT, SMALL, alibi_lm, evaluate, refusal, weights, words_of

import alibi_plugin
from alibi_plugin.experiments import compare, demo
from alibi_plugin.positions import POSITIONS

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


@pytest.fixture(scope="module")
def many_words(tmp_path_factory):
    """So many that an untrained model's loss on one real batch is beyond float16's range."""
    folder, draw = tmp_path_factory.mktemp("many"), random.Random(0)
    for split, lines in (("train", 1200), ("valid", 300)):
        (folder / f"{split}.txt").write_text(
            "".join(" ".join(f"w{draw.randrange(1500)}" for _ in range(63)) + "\n" for _ in range(lines))
        )
    alibi_lm("prepare", folder, "--tokenizer none --destdir", data := tmp_path_factory.mktemp("words") / "data")
    return data


@pytest.mark.parametrize(
    ("recipe", "precision", "batch", "flags"),
    [
        ("wikitext103", "fp16", 9216, "--adaptive-input-cutoff 500,1000 --adaptive-softmax-cutoff 500,1000"),
        ("bookcorpus", "fp16", 9216, "--position rotary"),
        ("large", "fp16", 8192, ""),
        ("current", "bf16", 16_384, "--position fox"),
        ("laptop", "fp32", 1024, ""),
    ],
)
def test_recipes_train_at_reduced_size_in_their_precision_and_batches(
    many_words, tmp_path, recipe, precision, batch, flags
):
    tiny = "--decoder-layers 1 --decoder-embed-dim 16 --decoder-attention-heads 2 --log-format json --log-interval 1"
    options = f"--precision {precision} --tokens-per-update {2 * batch if batch > 1024 else batch} --gpus 1"
    printed = script(f"examples/{recipe}.sh", many_words, tmp_path, options, "--", SHORT, tiny, flags)
    assert f"--max-tokens {batch} " in printed and (f"--{precision}" in printed) == (precision != "fp32")
    (row,) = evaluate(
        tmp_path, many_words, "--path", tmp_path / "checkpoint_last.pt", "--lengths 64 --first-tokens 2000"
    )
    losses = [float(each) for each in re.findall(r'"(?:valid_)?loss": "(\S+)"', printed)]
    assert len(losses) > 2 and all(7.11 < loss * math.log(2) < 20 for loss in losses)
    assert losses[-1] == pytest.approx(math.log2(row["perplexity"]), abs=0.5)


def test_a_recipe_checks_its_real_size_without_training(many_words, tmp_path):
    printed = script("examples/current.sh", many_words, tmp_path / "run", "--check --gpus 8")
    layer = 4 * 768 * 769 + 3 * 768 * 2048 + 2 * 2048 + 5 * 768
    assert re.findall(r"(?:parameters|tokens an update): +(\S+)", printed) == [
        f"{12 * layer + 1505 * 768:,}",
        "524,288",
    ]
    assert "in bf16" in printed and not (tmp_path / "run").exists()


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


def test_the_demo_at_reduced_length(tmp_path, capsys, monkeypatch):
    """`make demo` is the full form, whose figures the README shows."""

    def smaller_modules(folder, copy=demo._copy_standard_library):
        copy(folder)
        for module in sorted(folder.iterdir(), key=lambda each: each.stat().st_size)[60:]:
            module.unlink()

    monkeypatch.setattr(demo, "_copy_standard_library", smaller_modules)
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
        ("--positions alibi+magic", "adds 'magic'; add the method's key=value options, or any of key-shift"),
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
