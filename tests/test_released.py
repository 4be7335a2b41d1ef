"""Programs written against the first release, and the files that it wrote, keep working."""

import importlib
import json
import shutil

import pytest
import released
import torch
from helpers import run_fairseq_train, words_of
from released import FINISHED, FORMAT_1, HALF_WAY, RUNS, SHAPE, VALIDATED
from torch.testing import assert_close

RECORDED = json.loads((FORMAT_1 / "interface.json").read_text())
EXPECTED = torch.load(FORMAT_1 / "runs/log-probs.pt")
# Inner helpers that were never offered, and were deleted rather than moved.
DELETED = {
    "attention.trial": "flex_is_trusted distrust_flex",
    "data.choosing": "choose_tokenizer trained inherits_tokenizer",
    "data.decoding": "decoded",
    "data.spool": "spool",
    "evaluation.command": "Outputs evaluate",
    "models.config": "resolve custom_slopes cutoffs",
    "models.layer": "dropout_rate dropped AlibiLayer",
}
DELETED_MODULES = [f"alibi_plugin.attention.{name}" for name in ("bands", "memo", "tiled", "tiles", "views")]
NOW = json.loads(json.dumps(released.interface()))


def assert_takes_the_same_calls(old, new, label):
    """Positional parameters keep their places, all keep their names and defaults, and new ones are optional."""
    positional = [each for each in old if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert new[: len(positional)] == positional, label
    assert [each for each in old if each not in new] == [], label
    assert all(default is not None or "VAR" in kind for _, kind, default in (x for x in new if x not in old)), label


@pytest.mark.parametrize("module", RECORDED["names"])
def test_offered_names_take_the_same_calls(module):
    for name, members in RECORDED["names"][module].items():
        now = NOW["names"][module][name]
        assert members.keys() <= now.keys(), name
        for member, parameters in members.items():
            if parameters is not None:
                assert_takes_the_same_calls(parameters, now[member], f"{name}.{member}")


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_offered_flags_take_the_same_values(command):
    for flag, old in RECORDED["flags"][command].items():
        new = NOW["flags"][command][flag]
        assert new["nargs"] == old["nargs"] or (old["nargs"], new["nargs"]) == (None, "+"), flag
        assert new["required"] <= old["required"], flag
        assert not new["choices"] or set() < set(old["choices"]) <= set(new["choices"]), flag


def test_architectures_keep_their_sizes():
    assert RECORDED["architectures"].items() <= NOW["architectures"].items()


@pytest.mark.parametrize("module", [name for name in RECORDED["modules"] if name not in DELETED_MODULES])
def test_old_import_paths_work(module):
    imported = importlib.import_module(module)
    missing = [name for name in RECORDED["modules"][module] if not hasattr(imported, name)]
    assert missing == DELETED.get(module.removeprefix("alibi_plugin."), "").split()


@pytest.mark.parametrize("name", RUNS)
def test_checkpoints_give_the_same_log_probabilities(name):
    assert_close(released.log_probs(FORMAT_1 / f"runs/{name}.pt"), EXPECTED[name, HALF_WAY], atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.parametrize("resumed", [True, False], ids=["resumed", "from the seed"])
def test_a_run_ends_where_it_did(name, resumed, tmp_path):
    last = tmp_path / "checkpoint_last.pt"
    if resumed:
        shutil.copyfile(FORMAT_1 / f"runs/{name}.pt", last)
    flags = f"{SHAPE} {RUNS[name]} --max-update {FINISHED} --save-dir"
    run_fairseq_train(words_of(FORMAT_1 / "runs/corpus", flags, tmp_path))
    assert_close(released.log_probs(last), EXPECTED[name, FINISHED], atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", VALIDATED)
def test_a_half_finished_run_with_a_best_checkpoint_ends_where_it_did(name, tmp_path, monkeypatch):
    monkeypatch.chdir(FORMAT_1 / "runs")
    for file in ("checkpoint_best.pt", "checkpoint_last.pt"):
        shutil.copyfile(f"validated/{name}-half-way.pt", tmp_path / file)
    flags = SHAPE.replace("--disable-validation", ""), VALIDATED[name], "--max-update 20 --save-dir"
    run_fairseq_train(words_of("corpus", *flags, tmp_path))
    expected = torch.load("validated/log-probs.pt")[name]
    assert_close(
        released.log_probs(tmp_path / "checkpoint_best.pt"), expected, atol=0.03 if name == "bf16" else 1e-4, rtol=0
    )
    assert not list(tmp_path.glob("*superseded*"))
