"""What a run refuses before its first update, the text that it reads, and the numbers that it reports."""

import json
import math
import os
import re
import shutil
import sys
import tracemalloc
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fairseq import options
from fairseq.data import TokenBlockDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.trainer import Trainer
from fairseq_cli import train
from helpers import (
    ADAPTIVE,
    UPSTREAM_WIDTHS,
    alibi_lm,
    assert_same_weights,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    metrics_of,
    parsed,
    prepare_text,
    refusal,
    run_fairseq_train,
    train_words,
    updates_of,
    upstream_preprocess,
    weights,
    words_of,
)
from oracles import naive_losses
from torch.testing import assert_close

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.attention import linear_bias
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.data.corpus import read_split
from alibi_plugin.positions import POSITIONS, Position
from alibi_plugin.training import sizes
from alibi_plugin.training.text import shared_vocabulary

UPSTREAM = f"--arch transformer_lm {UPSTREAM_WIDTHS}"


@pytest.fixture
def batches(monkeypatch):
    """The targets of each batch that is trained on."""
    seen, step = [], Trainer.train_step

    def train_step(self, samples, **options):
        seen.extend(sample["target"] for sample in samples)
        return step(self, samples, **options)

    monkeypatch.setattr(Trainer, "train_step", train_step)
    return seen


@pytest.fixture
def refused(batches, tmp_path, capsys):
    """By the check and by the run, with the same line, before any update or file."""

    def both(data, *flags):
        words = train_words(data, tmp_path / "run", *flags)
        line = refusal(capsys, "doctor --train", *words)
        with pytest.raises(UserError) as error:
            run_fairseq_train(words)
        assert line.endswith(f"error: {error.value}")
        assert not batches and not (tmp_path / "run").exists()
        return line

    return both


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lr -0.01", "--lr -0.01 must be at least 0"),
        ("--clip-norm nan", "--clip-norm nan must"),
        ("--weight-decay -1", "--weight-decay -1.0 must"),
        ("--update-freq 2,0", "--update-freq 0 must be at least 1"),
        ("--seed 4294967295", "plus the updates must stay below"),
        (f"--max-tokens {10**30}", "must be at most"),
        ("--save-interval 0", "--save-interval 0 must"),
        ("--adam-betas (0.9,1)", "two numbers from 0 to below 1"),
        ("--store-ema --ema-decay 2", "--ema-decay 2.0 must"),
        ("--checkpoint-suffix _b --keep-best-checkpoints 2", "without an underscore"),
        ("--store-ema --ema-seed-model absent.pt", "has no EMA weights"),
        ("--optimizer-overrides {", "not a plain dictionary"),
        ("--best-checkpoint-metric valid_loss", "choose from loss, ppl"),
        ("--best-checkpoint-metric loss_64", "add 64 to --valid-lengths"),
        ("--lr-scheduler cosine --warmup-updates 4", "below --max-update"),
        ("--lr-scheduler inverse_sqrt --warmup-updates 0", "--warmup-updates above 0"),
        ("--lr-scheduler cosine --lr-period-updates 1 --t-mult 0.5", "can't give a rate"),
        ("--lr-scheduler triangular --max-lr 1 --lr-period-updates 1", "can't give a rate"),
        ("--lr-scheduler wsd --decay-share 1.5", "from 0 to 1"),
        ("--lr-scheduler wsd --max-update 0", "a --max-update at which"),
        ("--max-tokens-valid 8 --skip-invalid-size-inputs-valid-test", "longer than a whole batch"),
        ("--valid-lengths 16;64", "not a list of lengths"),
        ("--valid-lengths 0", "between 1 and"),
        ("--valid-lengths 99999", "over the valid split's"),
        ("--valid-lengths 64 --position learned", "table of 16 positions"),
        ("--valid-lengths 64 --add-bos-token", "without --add-bos-token"),
        ("--decoder-embed-dim 1000000", "lower --decoder-layers"),
        (f"--decoder-embed-dim {10**12}", "lower --decoder-layers"),
        ("--decoder-layers 100000000", "lower --decoder-layers"),
        (f"{UPSTREAM} --decoder-layers 100000000", "lower --decoder-layers"),
        ("--save-dir run-${JOB}", "expand it in the shell"),
        ("--fp16 --amp", "Cannot use fp16 and AMP together"),
        (
            "--arch transformer_lm_wiki103 --position alibi",
            "has no --position; use --arch transformer_lm_alibi_wiki103",
        ),
        ("--arch=transformer_lm --qk-norm", "has no --qk-norm; use --arch transformer_lm_alibi"),
    ],
)
def test_what_would_fail_later_is_refused_before_the_first_update(corpus, refused, flags, message):
    assert message in refused(corpus, flags)


def test_wsd_rises_stays_and_falls(corpus, tmp_path, monkeypatch):
    rates, step = [], Trainer.train_step
    monkeypatch.setattr(
        Trainer, "train_step", lambda self, *x, **y: rates.append(self.optimizer.get_lr()) or step(self, *x, **y)
    )
    fairseq_train(corpus, tmp_path, "--lr-scheduler wsd --lr 0.004 --warmup-updates 2 --max-update 10")
    assert rates == pytest.approx([0.002, *[0.004] * 6, 0.003, 0.002, 0.001])


def test_a_folder_that_cannot_be_written_or_is_full_is_refused(corpus, refused, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "access", lambda *_: False)
        assert "is not a writable folder" in refused(corpus)
    monkeypatch.setattr(sizes.shutil, "disk_usage", lambda _: SimpleNamespace(free=300_000))
    assert "a save needs" in refused(corpus)


def test_a_corrupt_shard_is_refused_before_the_first_update(corpus, refused, tmp_path):
    second = shutil.copytree(corpus, tmp_path / "second")
    data, index = Path(f"{corpus}:{second}"), (corpus / "train.idx").read_bytes()
    (second / "train.idx").write_bytes(index[:-8] + np.int64(-2).tobytes())  # the last line's offset
    assert "train.idx has wrong offsets" in refused(data)
    (second / "train.idx").write_bytes(index)
    (second / "train.bin").write_bytes((corpus / "train.bin").read_bytes()[:-2] + b"\xff\xff")
    assert "ids beyond its dictionary" in refused(data)
    (second / "train.idx").unlink()
    assert "second has no split 'train'" in refused(data)


@pytest.mark.parametrize(
    "flags", ["--sample-break-mode eos", "--sample-break-mode complete", f"{UPSTREAM} --sample-break-mode complete_doc"]
)
def test_long_lines_are_cut_and_every_token_is_trained_on_and_validated(corpus, batches, tmp_path, flags):
    last = fairseq_train(corpus, tmp_path, flags, "--max-tokens 1024 --max-update 0 --max-epoch 1")
    assert max(each.size(1) for each in batches) == 16 and max(each.numel() for each in batches) <= 1024
    seen = Counter(word for each in batches for word in each.flatten().tolist() if word != 1)
    assert seen == Counter(read_split(corpus, "train").ids.tolist())
    if "eos" in flags:
        ids, model = read_split(corpus, "valid").ids, alibi_plugin.load(last).model
        lines = np.split(ids, np.flatnonzero(ids == 2)[:-1] + 1)
        naive = torch.cat([naive_losses(model, line, 16, 16) for line in lines])
        assert metrics_of(tmp_path)[-1]["nll"] == pytest.approx(naive.mean().item(), abs=1e-5)


def test_a_line_of_over_65_535_tokens_keeps_its_size(tmp_path):
    lines = MMapIndexedDataset(str(prepare_text(tmp_path, "a b\n" + "a " * 65_540 + "\n", "a\n") / "train"))
    assert TokenBlockDataset(lines, lines.sizes, 32, 1, 2, "eos").sizes.tolist() == [3, 65_541]


@pytest.mark.parametrize(
    "flags",
    [
        *(f"--position {name}" for name in POSITIONS if name != "learned"),
        "--position learned --max-target-positions 100 --pointer",
        f"{ADAPTIVE} --criterion adaptive_loss --ddp-backend legacy_ddp",
        f"{UPSTREAM} {ADAPTIVE} --criterion adaptive_loss --ddp-backend legacy_ddp",
        "--criterion label_smoothed_cross_entropy --label-smoothing 0.2",
    ],
)
def test_the_losses_at_each_length_are_those_of_eval_and_change_no_weight(corpus, tmp_path, caplog, flags):
    caplog.set_level("INFO")
    last = fairseq_train(corpus, tmp_path / "run", flags, "--valid-lengths 7,100 --validate-interval-updates 2")
    scored = [row["nll"] for row in evaluate(tmp_path, corpus, "--path", last, "--lengths 16,7,100")]
    assert [(row["length"], row["nll"]) for row in metrics_of(tmp_path / "run")[-3:]] == [
        (length, pytest.approx(nll, abs=1e-5)) for length, nll in zip((16, 7, 100), scored, strict=True)
    ]
    logged = float(re.findall(r'"valid_loss_100": "([\d.]+)"', caplog.text)[-1])
    assert logged == pytest.approx(scored[2] / math.log(2), abs=1e-4)
    assert_same_weights(last, fairseq_train(corpus, tmp_path / "plain", flags, "--disable-validation"))


def test_a_longer_length_can_choose_the_best_checkpoint(corpus, tmp_path, caplog):
    caplog.set_level("INFO")
    flags = "--position sinusoidal --valid-lengths 400 --save-interval-updates 4 --max-update 48 --lr 0.03"
    fairseq_train(corpus, tmp_path, flags, "--best-checkpoint-metric loss_400")
    best = {
        length: min((row["nll"], row["updates"]) for row in metrics_of(tmp_path, "valid") if row["length"] == length)[1]
        for length in (16, 400)
    }
    assert updates_of(tmp_path / "checkpoint_best.pt") == best[400] != best[16]
    assert f"checkpoint_best.pt is from update {best[400]}\n" in caplog.text


def test_training_rows_hold_the_mean_loss_since_the_last_one(corpus, tmp_path):
    for interval in (1, 3):
        fairseq_train(corpus, tmp_path / f"{interval}", "--max-update 7 --log-interval", interval)
    each, grouped = (metrics_of(tmp_path / name, "train") for name in "13")
    assert [(row["updates"], row["tokens"], row["length"]) for row in grouped] == [(n, 256 * n, 16) for n in (3, 6, 7)]
    means = [np.mean([row["nll"] for row in each[first : first + 3]]) for first in (0, 3, 6)]
    assert [row["nll"] for row in grouped] == pytest.approx(means)
    assert each[0]["nll"] == pytest.approx(math.log(80), abs=1)
    seconds = [json.loads(line)["seconds"] for line in (tmp_path / "1/metrics.jsonl").read_text().splitlines()]
    assert seconds == sorted(seconds) and seconds[0] > 0


def test_validation_leaves_out_the_start_token(corpus, tmp_path):
    last = fairseq_train(corpus, tmp_path, "--add-bos-token")
    perplexity = fairseq_eval_lm(corpus, last, "--add-bos-token --tokens-per-sample 16")
    assert metrics_of(tmp_path)[-1]["nll"] == pytest.approx(math.log(perplexity), abs=1e-5)


def test_validation_reads_every_shard_and_repeated_text_once(corpus, tmp_path):
    other = prepare_text(tmp_path, chain_text(30, 5), "w1 w1 w1\n" * 40, "--srcdict", corpus / "dict.txt")
    data = Path(f"{corpus}:{other}:{shutil.copytree(corpus, tmp_path / 'copy')}")
    last = fairseq_train(data, tmp_path / "run", "--valid-lengths 50")
    scored = evaluate(tmp_path, data, "--path", last, "--lengths 16,50")
    assert [row["nll"] for row in metrics_of(tmp_path / "run", "valid")] == pytest.approx(
        [row["nll"] for row in scored]
    )


@pytest.mark.parametrize("file", ["shard0/train.bin", "shard1/train.bin", "shard0/valid.bin"])
def test_a_corpus_that_changes_stops_the_run_which_resumes_once_it_is_restored(texts, tmp_path, monkeypatch, file):
    alibi_lm("prepare", texts, "--tokenizer none --shards 2 --destdir", tmp_path / "data")
    data, flags = Path(f"{tmp_path}/data/shard0:{tmp_path}/data/shard1"), "--max-tokens 1024 --max-update 9"
    whole, path, step = fairseq_train(data, tmp_path / "whole", flags), tmp_path / "data" / file, Trainer.train_step
    ids, stop = path.read_bytes(), 6 if "shard1" in file else 2  # an epoch has 6 updates

    def train_step(self, *args, **options):
        if self.get_num_updates() in (0, 1):  # the same text again is no change
            (tmp_path / "new").write_bytes(ids[2:4] + ids[:2] + ids[4:] if self.get_num_updates() else ids)
            (tmp_path / "new").replace(path)
        return step(self, *args, **options)

    with monkeypatch.context() as patch, pytest.raises(UserError, match=f"changed during the run, at update {stop};"):
        patch.setattr(Trainer, "train_step", train_step)
        fairseq_train(data, tmp_path / "run", flags)
    path.write_bytes(ids)
    assert_same_weights(whole, fairseq_train(data, tmp_path / "run", flags))


def test_only_one_shards_dictionary_is_held_at_a_time(tmp_path):
    (tmp_path / "dict.txt").write_text("".join(f"{word:01000d} 1\n" for word in range(1000)))
    tracemalloc.start()
    shared_vocabulary(":".join([str(tmp_path)] * 100))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5 * (tmp_path / "dict.txt").stat().st_size


@pytest.mark.parametrize(
    "flags", ["--share-decoder-input-output-embed --pointer", f"{ADAPTIVE} --ema-fp32", f"{ADAPTIVE} --bf16"]
)
def test_each_weights_average_moves_once_and_convert_takes_it(corpus, tmp_path, flags):
    fairseq_train(corpus, tmp_path, flags, "--store-ema --ema-decay 0.999 --save-interval-updates 1 --max-update 3")
    steps, ema = [weights(tmp_path / f"checkpoint_1_{n}.pt") for n in (1, 2, 3)], tmp_path / "ema.pt"
    alibi_lm("convert --ema --path", tmp_path / "checkpoint_last.pt", "--out", ema)
    for name, average in weights(ema).items():
        first, second, third = (each[name].double() for each in steps)
        assert_close(average.double(), 0.999 * (0.999 * first + 0.001 * second) + 0.001 * third, atol=1e-6, rtol=0)


def test_convert_averages_checkpoints_into_a_small_file_that_scores_and_fine_tunes(corpus, trained, tmp_path, capsys):
    last, mean = fairseq_train(corpus, tmp_path, "--save-interval-updates 1 --max-update 3"), tmp_path / "mean.pt"
    paths = [tmp_path / f"checkpoint_1_{n}.pt" for n in (3, 1, 2)]
    alibi_lm("convert --path", *paths, corpus, "--out", mean)
    assert_close(weights(mean), {name: sum(weights(path)[name] for path in paths) / 3 for name in weights(last)})
    assert "last_optimizer_state" not in read_checkpoint(mean) and mean.stat().st_size < last.stat().st_size / 2.5
    (row,) = evaluate(tmp_path, corpus, "--path", mean, "--lengths 16")
    assert fairseq_eval_lm(corpus, mean, "--tokens-per-sample 16") == pytest.approx(row["perplexity"], rel=1e-5)
    for start in ("--finetune-from-model", "--restore-file"):
        assert_same_weights(mean, fairseq_train(corpus, tmp_path / start[2:], "--lr 1e-12", start, mean), 1e-9)
    out = "--out", tmp_path / "other.pt"
    assert "--position alibi and none" in refusal(capsys, "convert --path", trained(), trained("--position none"), *out)
    assert "--seed 1 and 2" in refusal(capsys, "convert --path", trained(), trained("--seed 2"), *out)
    assert "no EMA weights" in refusal(capsys, "convert --ema --path", last, *out)


def even_slopes(default):
    class Even(Position):
        @dataclass
        class Options:
            slope: float = default
            unused: bool = False

        def bias(self, length, device, dtype):
            return linear_bias([self.options.slope] * self.settings.heads, length, device, dtype)

    return Even


def test_a_checkpoint_computes_as_it_was_trained_after_its_methods_default_is_edited(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(POSITIONS, "even", even_slopes(2.0))
    last = fairseq_train(corpus, tmp_path, "--position even --position-options unused=true")
    alibi_lm("convert --path", last, "--out", tmp_path / "small.pt")
    (before,) = evaluate(tmp_path, corpus, "--path", last, "--lengths 16")
    monkeypatch.setitem(POSITIONS, "even", even_slopes(0.01))
    for after in evaluate(tmp_path, corpus, "--path", last, tmp_path / "small.pt", "--lengths 16"):
        assert (after["nll"], after["variant"]) == (before["nll"], f"{before['variant']}+slope=2.0")
    assert fairseq_eval_lm(corpus, last, "--tokens-per-sample 16") == pytest.approx(before["perplexity"], rel=1e-5)
    with pytest.raises(UserError, match=r"another run .--position-options"):
        fairseq_train(corpus, tmp_path, "--position even --position-options unused=true --max-update 5")


def test_the_authors_architecture_says_that_it_is_not_alibi_here(corpus, tmp_path, capsys, caplog):
    flags = (
        f"--arch transformer_lm_wiki103 {UPSTREAM_WIDTHS} {ADAPTIVE} --criterion adaptive_loss --ddp-backend legacy_ddp"
    )
    notice = r"THIS IS NOT ALiBi.*sinusoidal positions.*use --arch transformer_lm_alibi_wiki103"
    alibi_lm("doctor --train", *train_words(corpus, tmp_path, flags))
    assert re.search(notice, capsys.readouterr().out.splitlines()[-1])
    caplog.clear()
    assert alibi_plugin.load(fairseq_train(corpus, tmp_path, flags)).network.config.position == "sinusoidal"
    assert re.search(notice, caplog.text)


@pytest.mark.parametrize("flags", ["", "--fp16 --fp16-init-scale 1"])
def test_fp16_on_a_cpu_is_called_slow(corpus, tmp_path, caplog, flags):
    fairseq_train(corpus, tmp_path, flags)
    assert ("--fp16 is usually many times slower" in caplog.text) == bool(flags)


def test_timing_makes_real_updates_writes_nothing_and_counts_the_validations(corpus, batches, tmp_path, capsys):
    flags = (
        "--max-tokens 2304 --max-update 1000 --save-interval-updates 100 --valid-lengths 64 --tensorboard-logdir",
        tmp_path / "board",
    )
    alibi_lm(
        "doctor --json", tmp_path / "found.json", "--train", *train_words(corpus, tmp_path / "run", *flags), "--time 5"
    )
    assert len(batches) == 5 and [path.name for path in tmp_path.iterdir()] == ["found.json"]
    (found,) = json.loads((tmp_path / "found.json").read_text())["results"]
    assert found["tokens_per_second"] * found["seconds_an_update"] == pytest.approx(
        np.mean([(x != 1).sum() for x in batches[1:]])
    )
    each_save = found["seconds_a_validation"] + found["seconds_a_save"]
    assert found["hours"] * 3600 == pytest.approx(
        1000 * found["seconds_an_update"] + (10 + 1000 // found["updates_an_epoch"]) * each_save
    )
    assert re.search(r"tokens a second\n.*GB at the peak.*\n.*hours", capsys.readouterr().out)


def test_a_run_that_bypasses_the_plugins_steps_is_refused(corpus, tmp_path):
    with pytest.raises(UserError, match="would lack the plugin's checks"):
        train.main(parsed(options.get_training_parser, train_words(corpus, tmp_path)))


def test_another_tasks_job_runs_as_in_upstream_fairseq(texts, corpus, tmp_path):
    fairseq_train(corpus, tmp_path / "ours")
    upstream_preprocess(
        "--trainpref", texts / "valid.txt", "--validpref", texts / "test.txt", "--destdir", tmp_path / "data"
    )
    flags = (
        "--task masked_lm --criterion masked_lm --arch roberta --encoder-layers 1 --encoder-embed-dim 16 --bf16 --cpu"
    )
    flags += (
        " --encoder-ffn-embed-dim 16 --encoder-attention-heads 2 --tokens-per-sample 16 --max-tokens 64 --num-workers 0"
    )
    (run := tmp_path / "run").mkdir()
    (run / "checkpoint1.pt").touch()
    run_fairseq_train(words_of(tmp_path / "data", flags, "--optimizer adam --lr 0.001 --max-update 2 --save-dir", run))
    assert {path.name for path in run.iterdir()} <= {"checkpoint1.pt", "checkpoint_best.pt", "checkpoint_last.pt"}
    state = read_checkpoint(run / "checkpoint_last.pt")
    assert not state["task_state"] and state["last_optimizer_state"].keys() == {"state", "param_groups"}
    assert (
        train.Trainer is Trainer and "alibi" not in sys.modules["fairseq.data.iterators"].EpochBatchIterator.__module__
    )
