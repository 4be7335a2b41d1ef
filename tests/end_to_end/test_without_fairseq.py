"""Everything but training works where fairseq, hydra and omegaconf can't be imported."""

import json
import os
import shutil
import tomllib

import pytest
import user_method
from helpers import ROOT, assert_same_files, evaluate, fairseq_train, run, words_of
from released import FORMAT_1

BLOCKED = "import sys; sys.modules.update(dict.fromkeys(['fairseq', 'fairseq_cli', 'hydra', 'omegaconf']))"


def without_fairseq(folder, *commands, status=0):
    """Runs each through `alibi-lm`, in one other process."""
    script = folder / "commands.py"
    listed = [words_of(*parts) for parts in commands]
    script.write_text(f"{BLOCKED}\nfrom alibi_plugin.cli import main\nsys.exit(max(map(main, {listed!r})))")
    return run("python", script, status=status, cwd=folder, env=os.environ | {"PYTHONPATH": ""})


def test_every_command_but_training_runs(texts, corpus, trained, tmp_path):
    checkpoint = trained()
    printed = without_fairseq(
        tmp_path,
        ("prepare", texts, "--tokenizer none --destdir data"),
        ("prepare", texts, "--vocab-size 300 --destdir subwords"),
        ("eval data --lengths 16,64 --json eval.json --user-dir alibi_plugin --path", checkpoint),
        ("eval", FORMAT_1 / "runs/corpus", "--lengths 16 --path", FORMAT_1 / "runs/alibi.pt"),
        ("context data --lengths 16,64 --targets 40 --path", checkpoint),
        ("generate --prompt w1 --max-new-tokens 5 --path", checkpoint),
        ("export --out exported --path", checkpoint),
        ("convert --out small.pt --path", checkpoint),
        ("inspect data --windows 1 --out inspected --path small.pt",),
        ("report eval.json --table table.md",),
    )
    assert "checked in transformers" in printed
    assert_same_files(corpus, tmp_path / "data")
    found = json.loads((tmp_path / "eval.json").read_text())["results"]
    expected = evaluate(tmp_path, corpus, "--lengths 16,64 --path", checkpoint)
    assert [row["nll"] for row in found] == pytest.approx([row["nll"] for row in expected])
    assert "| alibi |" in (tmp_path / "table.md").read_text()


def test_a_users_method_is_scored(corpus, tmp_path):
    (package := tmp_path / "method_without_fairseq").mkdir()
    shutil.copyfile(user_method.__file__, package / "__init__.py")
    training = f"--user-dir {package} --task language_modeling --arch transformer_lm_alibi_tiny --position forgetting"
    run(
        "fairseq-train",
        corpus,
        training,
        "--max-tokens 64 --tokens-per-sample 16 --optimizer adam --max-update 1",
        cwd=tmp_path,
    )
    scoring = ("eval", corpus, "--lengths 32 --path checkpoints/checkpoint_last.pt --user-dir", package)
    assert "forgetting" in without_fairseq(tmp_path, scoring)


def test_what_needs_fairseq_says_so_in_one_line(corpus, tmp_path):
    upstream = fairseq_train(corpus, tmp_path / "run", arch="transformer_lm")
    commands = [("eval", corpus, "--path", upstream), ("demo",), ("compare", corpus, "--out compared")]
    lines = without_fairseq(tmp_path, *commands, status=1).splitlines()
    assert len(lines) == len(commands) and all("needs fairseq" in line for line in lines)
    assert not (tmp_path / "demo").exists() and not (tmp_path / "compared").exists()


def test_the_requirements_file_has_every_other_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {*project["dependencies"], *project["optional-dependencies"]["transformers"]} - {"fairseq==0.12.2"}
    lines = (ROOT / "requirements-without-training.txt").read_text().splitlines()
    assert {line for line in lines if not line.startswith("#")} == wanted
