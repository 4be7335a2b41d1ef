"""Other people's checkpoints, damaged ones, and those of earlier releases."""

import argparse
import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from fairseq import checkpoint_utils
from fairseq.logging.meters import AverageMeter
from helpers import (
    ADAPTIVE,
    ROOT,
    SHARED,
    UPSTREAM_WIDTHS,
    alibi_lm,
    altered,
    assert_same_weights,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    needs_shared,
    refusal,
    run,
    upstream_preprocess,
    weights,
)
from omegaconf import OmegaConf

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.data.corpus import read_manifest
from alibi_plugin.evaluation.results import read_results

AUTHORS = SHARED / "authors-fork"
FORMAT_1 = ROOT / "tests" / "support" / "format-1"


class Unlisted:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


@pytest.mark.slow
@needs_shared
def test_all_eight_of_the_authors_figures():
    model = alibi_plugin.load(AUTHORS / "checkpoint.pt", position="alibi")
    figures = json.loads((AUTHORS / "expected.json").read_text())
    assert len(figures) == 8
    for figure in figures:
        (row,) = model.evaluate(text=AUTHORS / "valid.txt", lengths=[figure["length"]], stride=figure["stride"])
        assert (row.tokens, row.perplexity) == (4943, pytest.approx(figure["perplexity"], rel=1e-4))


@pytest.mark.slow
@needs_shared
def test_the_authors_checkpoint_is_never_guessed_at_and_converts(tmp_path, capsys):
    original, data, converted = AUTHORS / "checkpoint.pt", tmp_path / "data", tmp_path / "converted.pt"
    text = AUTHORS / "valid.txt"
    upstream_preprocess("--trainpref", text, "--validpref", text, "--srcdict", AUTHORS / "dict.txt", "--destdir", data)
    assert "pass --position alibi" in refusal(capsys, "eval", data, "--path", original)
    with pytest.raises(UserError, match="alibi-lm convert"):
        fairseq_eval_lm(data, original, "--tokens-per-sample 32")
    (as_upstream,) = evaluate(tmp_path, data, "--path", original, "--position sinusoidal --lengths 32")
    assert as_upstream["perplexity"] == pytest.approx(65.39, abs=0.006)

    alibi_lm("convert --position alibi --path", original, "--out", converted)
    assert "already exists" in refusal(capsys, "convert --position alibi --path", original, "--out", converted)
    assert fairseq_eval_lm(data, converted, "--tokens-per-sample 512") == pytest.approx(49.7323, rel=1e-4)
    shape = (
        "--decoder-embed-dim 64 --decoder-ffn-embed-dim 128 --decoder-attention-heads 8 --criterion fused_cross_entropy"
    )
    cutoffs = "--adaptive-input-cutoff 200,800 --adaptive-softmax-cutoff 200,800 --lr 1e-4 --dropout 0"
    tuned = fairseq_train(
        data,
        tmp_path / "tuned",
        shape,
        cutoffs,
        "--finetune-from-model",
        converted,
        arch="transformer_lm_alibi_wiki103",
    )
    assert evaluate(tmp_path, data, "--path", tuned, "--lengths 32")[0]["perplexity"] < 49.99


@pytest.mark.slow
def test_a_checkpoint_with_the_authors_key_asks_for_its_position(corpus, trained, tmp_path, capsys):
    upstream = trained(UPSTREAM_WIDTHS, arch="transformer_lm")
    marked = altered(upstream, tmp_path / "marked.pt", lambda state: state["cfg"]["model"].update(max_tokens=1024))
    assert "pass --position alibi" in refusal(capsys, "eval", corpus, "--path", marked)
    assert evaluate(tmp_path, corpus, "--path", marked, "--position alibi --lengths 16")[0]["position"] == "alibi"
    rows = evaluate(
        tmp_path, corpus, "--path", marked, upstream, trained("--position none"), "--position alibi --lengths 16"
    )
    assert [row["position"] for row in rows] == ["alibi", "sinusoidal", "none"]
    assert "with sinusoidal positions" in refusal(capsys, "eval", corpus, "--path", upstream, "--position alibi")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arch", "flags", "position"),
    [
        ("transformer_lm", UPSTREAM_WIDTHS, "sinusoidal"),  # post-norm
        ("transformer_lm_gpt", "--decoder-learned-pos", "learned"),
        ("transformer_lm_big", "--no-token-positional-embeddings", "none"),
    ],
)
def test_upstream_checkpoints_score_as_what_they_are(corpus, trained, tmp_path, arch, flags, position):
    checkpoint = trained(flags, arch=arch)
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths 16 --stride 5")
    assert row["position"] == position
    assert row["perplexity"] == pytest.approx(
        fairseq_eval_lm(corpus, checkpoint, "--tokens-per-sample 16 --context-window 11"), rel=1e-5
    )


def test_a_flag_that_upstream_fairseq_ignored_is_ignored_in_its_checkpoint(corpus, trained, tmp_path):
    plain = trained("--decoder-learned-pos", arch="transformer_lm_gpt")
    flagged = altered(plain, tmp_path / "flagged.pt", lambda state: state["cfg"]["model"].update(scale_fc=True))
    first, second = evaluate(tmp_path, corpus, "--path", plain, flagged, "--lengths 16")
    assert first["nll"] == second["nll"]


@pytest.mark.slow
def test_eval_equals_fairseq_with_no_plugin_loaded_at_a_longer_length(corpus, trained, tmp_path):
    checkpoint = trained(UPSTREAM_WIDTHS, arch="transformer_lm")
    flags = (
        "--gen-subset valid --tokens-per-sample 50 --context-window 43 --model-overrides {'max_target_positions':50}"
    )
    printed = run("fairseq-eval-lm", corpus, "--path", checkpoint, flags)
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths 50 --stride 7")
    assert float(printed.rpartition("Perplexity: ")[2]) == pytest.approx(row["perplexity"], abs=0.006)


@pytest.mark.slow
def test_old_checkpoints_with_namespaces_meters_and_configs_load(corpus, trained, tmp_path):
    def as_flat_arguments(state):
        cfg = state.pop("cfg")
        state["args"] = argparse.Namespace(
            **cfg["task"] | cfg["model"], arch="transformer_lm", task="language_modeling"
        )
        state["extra_state"]["train_meters"] = {"loss": AverageMeter()}

    upstream = trained(UPSTREAM_WIDTHS, arch="transformer_lm")
    flat = altered(upstream, tmp_path / "flat.pt", as_flat_arguments)
    pickled = altered(upstream, tmp_path / "config.pt", lambda state: state.update(cfg=OmegaConf.create(state["cfg"])))
    rows = evaluate(tmp_path, corpus, "--path", upstream, flat, pickled, "--lengths 16")
    assert rows[0]["nll"] == rows[1]["nll"] == rows[2]["nll"]
    assert fairseq_eval_lm(corpus, flat, "--tokens-per-sample 16") == pytest.approx(rows[0]["perplexity"], rel=1e-5)


@pytest.mark.slow
def test_unlisted_classes_are_never_unpickled(corpus, trained, tmp_path, monkeypatch, capsys):
    path = altered(trained(), tmp_path / "odd.pt", lambda state: state.update(extra=Unlisted()))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    assert "could run code" in refusal(capsys, "eval", corpus, "--path", path)
    with pytest.raises(UserError, match="could run code"):
        fairseq_eval_lm(corpus, path)
    assert not Path("ran").exists()


def flip_a_weights_byte(content, checkpoint):
    weight = weights(checkpoint)["decoder.layers.0.fc1.weight"].numpy().tobytes()
    at = content.index(weight)
    return content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :]


@pytest.mark.parametrize(
    "damage", [lambda content, _: b"", lambda content, _: content[: len(content) // 2], flip_a_weights_byte]
)
def test_a_damaged_checkpoint_is_named_with_the_newest_good_one(corpus, trained, tmp_path, capsys, damage):
    for name in ("checkpoint_1_10.pt", "checkpoint_1_20.pt"):
        shutil.copyfile(trained(), tmp_path / name)
    for name in ("checkpoint_1_30.pt", "checkpoint_last.pt"):
        (tmp_path / name).write_bytes(damage(trained().read_bytes(), trained()))
    with pytest.raises(UserError, match=r"checkpoint_last.pt is damaged.*newest intact.*checkpoint_1_20.pt"):
        fairseq_train(corpus, tmp_path)
    assert "checkpoint_1_20.pt" in refusal(capsys, "eval", corpus, "--path", tmp_path / "checkpoint_last.pt")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda state: state["cfg"]["model"].update(_name="transformer_iwslt_de_en"),
            "holds a transformer_iwslt_de_en model",
        ),
        (lambda state: state.pop("model"), "is not a fairseq checkpoint"),
        (lambda state: state["task_state"]["alibi_plugin"].update(format_version=3), "has format 3"),
        (lambda state: state.pop("task_state"), "records no dictionary"),
        (lambda state: state["cfg"]["model"].update(add_bos_token=True), "expects <s>"),
        (lambda state: state["cfg"]["model"].update(position="t5"), "does not fit --position t5"),
    ],
)
def test_unusable_checkpoints_get_one_line(texts, trained, tmp_path, capsys, change, message):
    path = altered(trained(), tmp_path / "odd.pt", change)
    assert message in refusal(capsys, "eval --text", texts / "test.txt", "--path", path)


@pytest.mark.slow
def test_files_of_format_1_still_open_and_give_their_results(tmp_path):
    """These were written once, and are never written again."""
    recorded = read_results(FORMAT_1 / "results.json")
    assert torch.load(FORMAT_1 / "checkpoint.pt")["task_state"]["alibi_plugin"]["format_version"] == 1
    assert read_manifest(FORMAT_1 / "corpus")["format_version"] == 1
    model = alibi_plugin.load(FORMAT_1 / "checkpoint.pt")
    for source in ({"data": FORMAT_1 / "corpus"}, {"text": FORMAT_1 / "valid.txt"}):
        rows = model.evaluate(**source, lengths=[row.length for row in recorded])
        assert [(row.nll, row.bits_per_byte) for row in rows] == [
            pytest.approx((row.nll, row.bits_per_byte), rel=1e-5) for row in recorded
        ]
    shutil.copyfile(FORMAT_1 / "checkpoint.pt", tmp_path / "checkpoint_last.pt")
    resumed = fairseq_train(
        FORMAT_1 / "corpus", tmp_path, "--decoder-embed-dim 16 --decoder-ffn-embed-dim 16 --max-update 41"
    )
    assert [each["num_updates"] for each in torch.load(resumed)["optimizer_history"]] == [40, 41]


@pytest.mark.slow
def test_a_checkpoint_holds_no_local_path_and_fairseq_still_finds_its_dictionary(
    corpus, trained, tmp_path, monkeypatch
):
    home = tmp_path / "secret_name"
    monkeypatch.setenv("HOME", str(home))
    data, base = shutil.copytree(corpus, home / "data"), shutil.copyfile(trained(), home / "base.pt")
    flags = "--optimizer sgd --log-file", home / "log", "--finetune-from-model", base  # sgd saves every flag once more
    last = fairseq_train(data, home / "run", *flags)
    alibi_lm("convert --path", last, "--out", home / "small.pt")
    for path in (last, home / "small.pt"):
        assert b"secret_name" not in path.read_bytes() and bytes(tmp_path.parent) not in path.read_bytes()
    _, _, task = checkpoint_utils.load_model_ensemble_and_task([str(last)])
    assert len(task.source_dictionary) == 80


def not_zipped(checkpoint, path):
    torch.save(torch.load(checkpoint), path, _use_new_zipfile_serialization=False)
    return path


@pytest.mark.slow
@pytest.mark.parametrize("zipped", [True, False])
def test_the_hash_is_that_of_the_file_that_was_opened(trained, tmp_path, monkeypatch, zipped):
    path = (shutil.copyfile if zipped else not_zipped)(trained(), tmp_path / "checkpoint_last.pt")
    later, content, load = shutil.copyfile(trained(ADAPTIVE), tmp_path / "later.pt"), path.read_bytes(), torch.load

    def load_after_a_save(*args, **options):
        if later.exists():
            later.replace(path)
        return load(*args, **options)

    monkeypatch.setattr(torch, "load", load_after_a_save)
    opened = Checkpoint.open(path)
    assert not later.exists()
    assert opened.sha256 == hashlib.sha256(content).hexdigest()
    torch.testing.assert_close(opened.state["model"], weights(trained()), atol=0, rtol=0)


@pytest.mark.skipif(not Path("/proc/self/io").exists(), reason="needs the kernel's count of bytes read")
def test_opening_reads_a_checkpoint_once(trained, tmp_path):
    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    path = altered(trained(), tmp_path / "large.pt", lambda state: state.update(ballast=torch.zeros(5_000_000)))
    Checkpoint.open(trained())  # which imports all that is needed
    before = bytes_read()
    opened = Checkpoint.open(path)
    assert 1 <= (bytes_read() - before) / path.stat().st_size < 1.2
    assert opened.sha256 == hashlib.sha256(path.read_bytes()).hexdigest()


WITHOUT_FAIRSEQ = """
import sys
sys.modules.update(dict.fromkeys(["fairseq", "fairseq_cli", "hydra", "omegaconf"]))
from alibi_plugin import cli

for index, path in enumerate(sys.argv[1:]):
    print("status", cli.main(["convert", "--path", path, "--out", f"{index}.pt"]), flush=True)
print("status", cli.main(["doctor", "--train", "data"]), flush=True)
print("status", cli.main(["doctor"]))
"""


@pytest.mark.slow
def test_without_fairseq_our_checkpoints_convert_and_the_others_ask_for_it(corpus, trained, tmp_path):
    adaptive = trained(ADAPTIVE)
    ours = [adaptive, not_zipped(adaptive, tmp_path / "plain.pt"), FORMAT_1 / "checkpoint.pt", FORMAT_1 / "runs/t5.pt"]
    metered = altered(adaptive, tmp_path / "metered.pt", lambda state: state.update(meter=AverageMeter()))
    (tmp_path / "script.py").write_text(WITHOUT_FAIRSEQ)
    printed = run("python", "script.py", *ours, metered, trained(UPSTREAM_WIDTHS, arch="transformer_lm"), cwd=tmp_path)
    assert [line[-1] for line in printed.splitlines() if line.startswith("status")] == list("00001110"), printed
    assert printed.count("needs fairseq, which is not installed") == 3 and "needed only to train" in printed
    for converted in (tmp_path / "0.pt", tmp_path / "1.pt"):
        assert_same_weights(adaptive, converted)
        assert fairseq_eval_lm(corpus, converted) == fairseq_eval_lm(corpus, adaptive)
