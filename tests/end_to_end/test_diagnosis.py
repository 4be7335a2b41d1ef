"""`doctor`, `--check`, and what an offline install holds."""

import json
import os
import re
import sys

import pytest
from helpers import ROOT, alibi_lm, fairseq_train, refusal, run, run_fairseq_train, train_words

import alibi_plugin
from alibi_plugin import cli
from alibi_plugin.attention import backends
from alibi_plugin.kernels.native import library


def test_doctor_finds_a_sound_installation_sound(tmp_path, capsys):
    alibi_lm("doctor --json", tmp_path / "found.json")
    found = {each["topic"]: each["text"] for each in json.loads((tmp_path / "found.json").read_text())["results"]}
    assert "picks native" in found["back end"] and "not triton" in found["back end"]
    assert found["attention"] in capsys.readouterr().out


def test_doctor_gives_every_problem_its_remedy(capsys, monkeypatch):
    monkeypatch.setattr(library, "BUILDS", {})
    monkeypatch.setitem(
        backends._registry, "sdpa", backends._registry["sdpa"]._replace(run=lambda call: call.q + call.k + call.v)
    )
    monkeypatch.setattr(sys, "meta_path", [each for each in sys.meta_path if each.__module__ != "_alibi_startup"])
    monkeypatch.setenv("ALIBI_NO_STARTUP_HOOK", "1")
    assert cli.main(["doctor"]) == 1
    problems = re.findall(r"(?m)^PROBLEM (.+?): .*; (\w+)", capsys.readouterr().out)
    assert problems == [("start-up hook", "unset"), ("CPU kernels", "install"), ("attention", "pass")]


@pytest.mark.parametrize("flags", ["", "--bf16 --pointer --optimizer nag --share-decoder-input-output-embed"])
def test_a_check_predicts_the_run_and_writes_nothing(flags, corpus, tmp_path):
    def plan():
        alibi_lm("doctor --json", tmp_path / "plan.json", "--train", *train_words(corpus, tmp_path / "run", flags))
        return json.loads((tmp_path / "plan.json").read_text())["results"][0]

    flags += " --decoder-ffn-embed-dim 4096 --update-freq 3"
    before = plan()
    assert not (tmp_path / "run").exists()
    checkpoint = fairseq_train(corpus, tmp_path / "run", flags)
    parameters = sum(each.numel() for each in alibi_plugin.load(checkpoint).network.parameters())
    assert (before["parameters"], before["tokens_per_update"]) == (parameters, 768)
    assert before["checkpoint_bytes"] == pytest.approx(checkpoint.stat().st_size, rel=0.05)
    assert (before["resumes_at"], plan()["resumes_at"]) == (0, 4)


@pytest.mark.parametrize(
    "flags",
    [
        "--no-such-flag",
        "--position magic",
        "--decoder-attention-heads 5",
        "--valid-subset dev",
        "--train-subset more",
        "--max-tokens 8",
        "--document-mask",
        "--arch transformer_lm --adaptive-softmax-cutoff 16,40",
        "--lr-scheduler cosine --lr 0.1,0.2",
        "--adam-betas 7",
        "--zero-sharding os",
        "--restore-file absent.pt",
    ],
)
def test_a_check_fails_where_the_run_would(flags, corpus, tmp_path, capsys):
    words = train_words(corpus, tmp_path / "run", flags)
    with pytest.raises((alibi_plugin.UserError, SystemExit)) as failure:
        run_fairseq_train(words)
    by_argparse = capsys.readouterr().err.rpartition("error: ")[2].strip()
    cause = by_argparse if failure.type is SystemExit else str(failure.value)
    assert cause and cause in refusal(capsys, "doctor --train", *words)
    assert not (tmp_path / "run").exists()


def test_a_check_opens_every_shard_and_the_saved_run(corpus, trained, tmp_path, capsys):
    assert "missing" in refusal(capsys, "doctor --train", *train_words(f"{corpus}:{tmp_path}/missing", tmp_path))
    assert "another run" in refusal(capsys, "doctor --train", *train_words(corpus, trained().parent, "--qk-norm"))
    for flags in ("--bf16", "--optimizer nag"):
        assert "adam in float32" in refusal(capsys, "doctor --train", *train_words(corpus, trained().parent, flags))
    on_gpus = [word for word in train_words(corpus, tmp_path, "--distributed-world-size 8") if word != "--cpu"]
    assert "no-flatten" in refusal(capsys, "doctor --train", *on_gpus, "--fp16 --zero-sharding os")
    assert "can't go with" in refusal(capsys, "doctor --train", *on_gpus, "--bf16 --ddp-backend fully_sharded")
    assert "can't be written" in refusal(capsys, "doctor --train", *train_words(corpus, trained() / "run"))


LEAN = """
import sys
sys.modules.update(dict.fromkeys(sys.argv.pop(1).split(",")))
import conftest, test_gpu
from helpers import alibi_lm, cli, fairseq_train

texts, data, run = sys.argv[1:]
alibi_lm("prepare", texts, "--vocab-size 100 --destdir", data)
scoring = (data, "--lengths", "16,32", "--path", str(fairseq_train(data, run)), "--json", f"{run}/scores.json")
alibi_lm("eval", *scoring)
alibi_lm("context", *scoring, "--targets 16")
assert cli.main(["eval", *scoring, "--plot", f"{run}/plot.png"]) == 1
assert cli.main(["eval", *scoring, "--token-log-probs", f"{run}/tokens.parquet"]) == 1
"""


@pytest.fixture
def wheelhouse(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return __import__("wheelhouse")


def test_training_scoring_and_the_gpu_tests_need_nothing_that_the_wheelhouse_leaves_out(wheelhouse, texts, tmp_path):
    (tmp_path / "lean.py").write_text(LEAN)
    absent = [*(name.replace("-", "_") for name in wheelhouse.LEFT_OUT), "transformers", "hypothesis", "tensorboard"]
    words = (tmp_path / "lean.py", ",".join(absent), texts, tmp_path / "data", tmp_path / "run")
    path = f"{ROOT}/tests:{ROOT}/tests/support:{ROOT}/tests/end_to_end:{os.environ['PYTHONPATH']}"
    printed = run("python", *words, env=os.environ | {"PYTHONPATH": path})
    assert "--plot needs matplotlib" in printed and "this needs pyarrow" in printed


def test_the_wheelhouse_holds_what_the_node_lacks(wheelhouse, tmp_path):
    freeze = "torch==2.11.0+cu130\r\nnumpy @ file:///numpy.whl\r\n# a note\r\n"
    freeze += "Rich==14.0\r\nomegaconf==2.3.0\r\nhydra-core @ file:///x\r\n-e .\r\n"
    (tmp_path / "freeze.txt").write_bytes(freeze.encode("utf-16"))
    packed = wheelhouse.lacking(wheelhouse.read_freeze(tmp_path / "freeze.txt"), ["3.12"])
    assert packed["omegaconf"] == "2.0.6"
    assert packed.keys() >= {"alibi-plugin", "fairseq", "sentencepiece", "pyyaml", "hydra-core", "pytest"}
    assert not packed.keys() & {"torch", "numpy", "rich", "matplotlib", "pyarrow", "torchaudio"}
    with pytest.raises(SystemExit, match="needs its own torch"):
        wheelhouse.lacking({"torch": "2.4.0", "numpy": "2.0"}, ["3.12"])
