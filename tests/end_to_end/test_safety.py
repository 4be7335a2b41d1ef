"""Nothing of the user's is lost, and nothing stale or partial passes as a result."""

import hashlib
import io
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
from helpers import (
    BIN,
    UPSTREAM_WIDTHS,
    alibi_lm,
    assert_same_weights,
    contents,
    evaluate,
    fairseq_train,
    refusal,
    words_of,
)

from alibi_plugin import UserError, cli
from alibi_plugin.data.corpus import read_split
from alibi_plugin.experiments import compare
from alibi_plugin.files import only_writer
from alibi_plugin.training import saving

BRIEF_COMPARE = "--positions alibi --updates 10 --train-length 16 --tokens-per-update 64 --sliding-tokens 0 --no-cost"


@pytest.mark.parametrize(
    "command",
    [
        "eval data --json data/manifest.json",
        "eval data --token-log-probs data/../data/valid.bin",
        "eval data --json link-to-dictionary",
        "eval data --json run/dict.txt",
        "eval data --json same --token-log-probs same",
        "eval --text books --json books/a.txt",
        "eval --text books --per-document books/new.json",
        "eval --text books --json linked-book",
        "inspect --text books --out books",
    ],
)
def test_no_output_replaces_an_input(corpus, trained, tmp_path, monkeypatch, capsys, command):
    shutil.copytree(trained().parent, tmp_path / "run")
    shutil.copytree(corpus, tmp_path / "data")
    monkeypatch.chdir(tmp_path)
    Path("books").mkdir()
    for name in ("books/a.txt", "linked-book"):
        Path(name).write_text("w1 w2\n")
    Path("books/b.txt").symlink_to("../linked-book")
    Path("link-to-dictionary").symlink_to("data/dict.txt")
    before = contents(tmp_path)
    assert "this command" in refusal(capsys, command, "--path run/checkpoint_last.pt")
    assert contents(tmp_path) == before


def test_saving_through_a_link_leaves_its_target(corpus, trained, tmp_path):
    shutil.copyfile(trained(), tmp_path / "pretrained.pt")
    (tmp_path / "checkpoint_last.pt").symlink_to("pretrained.pt")
    assert not fairseq_train(corpus, tmp_path, "--max-update 31").is_symlink()
    assert (tmp_path / "pretrained.pt").read_bytes() == trained().read_bytes()


def test_a_run_does_not_replace_what_it_starts_from_or_a_tokenizer_in_its_folder(texts, trained, tmp_path):
    alibi_lm("prepare", texts, "--vocab-size 60 --destdir", tmp_path / "data")
    shutil.copyfile(trained(), tmp_path / "checkpoint_best.pt")
    with pytest.raises(UserError, match="which it starts from"):
        fairseq_train(tmp_path / "data", tmp_path, "--finetune-from-model", tmp_path / "checkpoint_best.pt")
    (tmp_path / "checkpoint_best.pt").unlink()
    (tmp_path / "tokenizer.model").write_text("mine")
    fairseq_train(tmp_path / "data", tmp_path)
    assert (tmp_path / "tokenizer.model").read_text() == "mine"


def test_two_runs_cannot_share_a_save_folder(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "_SECONDS_FOR_LAST_RUN_TO_END", 0)
    with only_writer(tmp_path, ""), pytest.raises(UserError, match="another run is saving into"):
        fairseq_train(corpus, tmp_path)
    assert not list(tmp_path.glob("*.pt"))
    assert fairseq_train(corpus, tmp_path).exists()


class Unprintable(io.StringIO):
    def write(self, text):
        raise OSError(28, "No space left on device")


@pytest.mark.parametrize("command", ["eval", "probe"])
def test_files_are_written_even_if_the_table_cannot_be_printed(corpus, trained, tmp_path, monkeypatch, command):
    words = ["eval", corpus, "--lengths 16 --path", trained()]
    words = words if command == "eval" else ["probe position-bias --steps 2 --test-size 9 --seeds 1"]
    monkeypatch.setattr(sys, "stdout", Unprintable())
    assert cli.main(words_of(*words, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png")) == 1
    assert json.loads((tmp_path / "a.json").read_text()).get("complete", True)
    assert (tmp_path / "a.png").stat().st_size > 1000


def test_an_ascii_terminal_and_a_latin_1_folder_work(corpus, trained, tmp_path, monkeypatch):
    odd = Path(shutil.copytree(trained().parent, tmp_path / os.fsdecode(b"caf\xe9")), trained().name)
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    files = ["--plot", tmp_path / "a.png", "--token-log-probs", tmp_path / "b"]
    first, second = evaluate(tmp_path, corpus, "--path", trained(), odd, "--lengths 16", *files)
    assert first["nll"] == second["nll"]
    assert all(text in terminal.buffer.getvalue() for text in (b"/ first", b"caf\\xe9"))


@pytest.mark.parametrize("command", ["prepare text --destdir loop", "eval --text text --path a.pt --json loop/a"])
def test_a_loop_of_links_gets_one_line(tmp_path, monkeypatch, capsys, command):
    monkeypatch.chdir(tmp_path)
    Path("loop").symlink_to("loop")
    assert "loop of links" in refusal(capsys, command)


def test_an_output_spares_the_users_files_beside_it(corpus, trained, tmp_path, capsys):
    for name in ("scores.json.tmp", "other.pt"):
        (tmp_path / name).write_text("mine")
    evaluate(tmp_path, corpus, "--path", trained(), "--lengths 16")
    assert "overwrite a checkpoint" in refusal(
        capsys, "eval", corpus, "--path", trained(), "--json", tmp_path / "other.pt"
    )
    assert [(tmp_path / name).read_text() for name in ("scores.json.tmp", "other.pt")] == ["mine"] * 2


def test_convert_gives_the_same_model_and_names_a_full_disk(corpus, trained, tmp_path, capsys):
    upstream, new = trained(UPSTREAM_WIDTHS, arch="transformer_lm"), tmp_path / "new.pt"
    if Path("/dev/full").exists():
        (tmp_path / "new.pt.alibi.tmp").symlink_to("/dev/full")
        assert "could not write" in refusal(capsys, "convert --path", upstream, "--out", new)
    alibi_lm("convert --path", upstream, "--out", new)
    assert_same_weights(upstream, new)
    assert torch.load(new)["cfg"]["model"]["_name"] == "transformer_lm_alibi"
    old_row, new_row = evaluate(tmp_path, corpus, "--path", upstream, new, "--lengths 16")
    assert (new_row["position"], new_row["nll"]) == ("sinusoidal", old_row["nll"])


def test_training_ends_when_compare_is_killed(corpus, tmp_path):
    def is_running(pid):
        return subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True).stdout[:1] not in (b"", b"Z")

    words = words_of("compare", corpus, BRIEF_COMPARE, "--updates 1000000 --out", tmp_path)
    log, deadline = tmp_path / "alibi-16-seed1/train.log", time.monotonic() + 200
    with subprocess.Popen([BIN / "alibi-lm", *words]) as parent:
        while (
            not (log.exists() and "num_updates" in log.read_text())
            and parent.poll() is None
            and time.monotonic() < deadline
        ):
            time.sleep(0.05)
        children = subprocess.run(["pgrep", "-P", str(parent.pid)], capture_output=True, text=True).stdout.split()
        parent.kill()
    (child,) = children
    while is_running(child) and time.monotonic() < deadline:
        time.sleep(0.05)
    if is_running(child):
        os.kill(int(child), signal.SIGKILL)
        pytest.fail("fairseq-train outlived compare")


def test_compare_marks_lengths_beyond_the_text_and_knows_its_data_by_content(
    corpus, tmp_path, capsys, caplog, monkeypatch
):
    data = shutil.copytree(corpus, tmp_path / "data")
    words = ["compare", data, BRIEF_COMPARE, "--lengths 16,4096 --out", tmp_path / "out"]
    alibi_lm(*words)
    assert capsys.readouterr().out.splitlines()[3].split()[2:] == ["n/a"]
    assert "no window is 4,096 long" in caplog.text

    # As the first release recorded it.
    path = tmp_path / "out/alibi-16-seed1/settings.json"
    sizes = [[each.name, each.stat().st_size] for each in sorted(data.glob("*.bin"))]
    old = json.dumps({"flags": json.loads(path.read_text())["flags"], "dictionary": "", "data": sizes})
    path.write_text(old)
    monkeypatch.setattr(compare, "run_commands", lambda commands, *_: pytest.fail("it ran again") if commands else None)
    alibi_lm(*words)

    ids = (data / "valid.bin").read_bytes()
    (data / "valid.bin").write_bytes(ids[2:4] + ids[:2] + ids[4:])
    assert "other settings or data" in refusal(capsys, *words)
    path.write_text(old)
    assert "other settings or data" in refusal(capsys, *words)


def test_every_shard_is_scored_and_a_repeated_split_only_once(texts, corpus, trained, tmp_path):
    alibi_lm("prepare", texts, "--tokenizer none --shards 2 --destdir", tmp_path / "out")
    for split in ("train", "valid"):
        scoring = ("--path", trained(), "--lengths 16 --split", split)
        (whole,) = evaluate(tmp_path, corpus, *scoring)
        for data in (tmp_path / "out", Path(f"{tmp_path}/out/shard0:{tmp_path}/out/shard1")):
            (row,) = evaluate(tmp_path, data, *scoring)
            assert (row["tokens"], row["nll"]) == (len(read_split(corpus, split).ids), whole["nll"])


def test_results_record_what_they_came_from(corpus, texts, trained, tmp_path, capsys):
    checkpoint = trained("--seed 7")
    for source in ([corpus], ["--text", texts / "valid.txt"]):
        row, beyond = evaluate(tmp_path, *source, "--path", checkpoint, "--lengths 16,9999")
        assert json.loads((tmp_path / "scores.json").read_text())["version"] == version("alibi-plugin")
        assert row["seed"] == 7
        assert row["checkpoint_sha256"] == hashlib.sha256(checkpoint.read_bytes()).hexdigest()
        assert row["data_sha256"] == hashlib.sha256((corpus / "valid.bin").read_bytes()).hexdigest()
        assert (row["beyond_text"], beyond["beyond_text"]) == (False, True)
    assert "9999 (beyond the text)" in capsys.readouterr().out


@pytest.mark.parametrize("arch", ["transformer_lm_alibi_tiny", "transformer_lm"])
def test_resuming_as_another_model_is_refused_and_at_another_length_gets_a_warning(
    corpus, trained, tmp_path, caplog, arch
):
    shutil.copyfile(trained(UPSTREAM_WIDTHS, arch=arch), tmp_path / "checkpoint_last.pt")
    for change in (
        "--decoder-attention-heads 4 → 2",
        "--activation-fn relu → gelu",
        "--no-scale-embedding False → True",
    ):
        name, *_, value = change.split()
        with pytest.raises(UserError, match=f"another run .{change}"):
            fairseq_train(corpus, tmp_path, UPSTREAM_WIDTHS, name, value.removeprefix("True"), arch=arch)
    fairseq_train(corpus, tmp_path, UPSTREAM_WIDTHS, "--max-update 31", arch=arch)
    assert "other settings" not in caplog.text
    fairseq_train(corpus, tmp_path, UPSTREAM_WIDTHS, "--max-update 32 --tokens-per-sample 8", arch=arch)
    assert "--tokens-per-sample 16 → 8" in caplog.text


def test_a_warm_start_from_weights_that_do_not_fit_gets_one_line(corpus, trained, tmp_path):
    with pytest.raises(UserError, match=r"don't fit this model.*q_gain"):
        fairseq_train(corpus, tmp_path, "--qk-norm --finetune-from-model", trained())
