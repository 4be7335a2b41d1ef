"""The scripts and the recipes."""

import itertools
import math
import os
import random
import re
import shlex
import subprocess

import pytest
from helpers import BIN, ROOT, SMALL, alibi_lm, evaluate, words_of

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import updates_of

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
        ("laptop", "fp32", 2048, ""),
    ],
)
def test_recipes_train_at_reduced_size_in_their_precision_and_batches(
    many_words, tmp_path, recipe, precision, batch, flags
):
    tiny = "--decoder-layers 1 --decoder-embed-dim 16 --decoder-attention-heads 2 --log-format json --log-interval 1"
    options = f"--precision {precision} --tokens-per-update {2 * batch if batch > 2048 else batch} --gpus 1"
    printed = script(f"examples/{recipe}.sh", many_words, tmp_path, options, "--", SHORT, tiny, flags)
    assert f"--max-tokens {batch} " in printed and (f"--{precision}" in printed) == (precision != "fp32")
    (row,) = evaluate(
        tmp_path, many_words, "--path", tmp_path / "checkpoint_last.pt", "--lengths 64 --first-tokens 2000"
    )
    losses = [float(each) for each in re.findall(r'"(?:valid_)?loss": "(\S+)"', printed)]
    assert len(losses) > 2 and all(7.11 < loss * math.log(2) < 20 for loss in losses)
    assert losses[-1] == pytest.approx(math.log2(row["perplexity"]), abs=0.5)


# As release 0.1's recipes had them.
ADAM = {
    "laptop": "--optimizer adam --adam-betas (0.9,0.98) --lr 3e-3 --lr-scheduler cosine --warmup-updates 300 "
    "--max-update 3000 --max-tokens 1024 --update-freq 1",
    "current": "--optimizer adam --adam-betas (0.9,0.95) --lr 6e-4 --lr-scheduler cosine --warmup-updates 250 "
    "--max-update 5000 --max-tokens 16384 --update-freq 32 --min-lr 6e-5 --weight-decay 0.1",
}


def optimizer_flags(words):
    names = re.findall(r"--\S+", ADAM["current"])
    return {name: value.replace(" ", "") for name, value in itertools.pairwise(words) if name in names}


def chosen_by(recipe, *parts):
    printed = script(f"examples/{recipe}.sh", "--dry-run --gpus 1", *parts)
    return optimizer_flags(shlex.split(printed.splitlines()[-1]))


@pytest.mark.parametrize("recipe", ADAM)
def test_our_recipes_take_muon_unless_they_are_asked_for_adam(recipe, tmp_path):
    chosen = chosen_by(recipe, "data", tmp_path)
    assert (chosen["--optimizer"], chosen["--lr-scheduler"]) == ("muon", "wsd")
    assert chosen_by(recipe, "data", tmp_path, "-- --optimizer=adam") == optimizer_flags(ADAM[recipe].split())


def test_a_run_that_began_with_adam_goes_on_with_it(many_words, tmp_path):
    run, flags = tmp_path / "my run", f"{SHORT} --save-interval-updates 1 --disable-validation"
    script("examples/laptop.sh", many_words, run, "--gpus 1 --", ADAM["laptop"], flags)
    script("examples/laptop.sh", many_words, run, "--gpus 1 --", flags, "--max-update 3")
    state = read_checkpoint(run / "checkpoint_last.pt")
    assert (updates_of(state), state["cfg"]["optimizer"]["_name"]) == (3, "adam")
    assert state["cfg"]["dataset"]["max_tokens"] == 1024
    (run / "checkpoint_last.pt").unlink()
    (run / "checkpoint_last.pt").write_text("damaged")
    assert chosen_by("current", many_words, run) == optimizer_flags(ADAM["current"].split())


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
