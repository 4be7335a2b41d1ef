"""A run that is stopped anywhere, and started again, ends as an unbroken one does."""

import os
import random
import re
import shutil
import signal
from collections import Counter
from pathlib import Path

import pytest
import torch
from fairseq.optim import FP16Optimizer
from fairseq.trainer import Trainer
from helpers import (
    altered,
    assert_same_weights,
    chain_text,
    fairseq_train,
    metrics_of,
    prepare_text,
    updates_of,
    weights,
)

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import run_record

RUNS = int(os.environ.get("ALIBI_TEST_RUNS", 12))
# A run takes the choice of its number from each, after a shuffle, so a dozen runs have every choice.
CHOICES = [
    [
        "--lr-scheduler reduce_lr_on_plateau --lr 0.1 --lr-shrink 0.5",
        "--lr-scheduler reduce_lr_on_plateau --lr 0.1 --lr-patience 1 --warmup-updates 3",
        "--lr-scheduler cosine --warmup-updates 3",
        "--lr-scheduler inverse_sqrt --warmup-updates 3",
        "--lr-scheduler polynomial_decay --total-num-update 30 --optimizer nag",
        "--lr 0.02,0.01,0.005 --force-anneal 4 --lr-shrink 0.5 --stop-min-lr 0.001",
    ],
    [
        "",
        "--patience 3 --validate-interval-updates 2 --weight-decay 8",
        "--valid-lengths 40 --best-checkpoint-metric loss_40",
    ],
    [
        "",
        "--store-ema --ema-decay 0.8 --share-decoder-input-output-embed",
        "--store-ema --ema-decay 0.8 --ema-update-freq 3",
    ],
    ["", "--bf16", "--fp16 --fp16-scale-window 2 --fp16-init-scale 65536", "--amp"],
    ["--save-interval-updates 3 --keep-interval-updates 2", "", "--save-interval 2 --keep-best-checkpoints 2"],
    [
        "",
        "--update-freq 2 --max-tokens 128",
        "--curriculum 2 --log-interval 4",
        "--sample-break-mode eos",
        "--skip-remainder-batch",
    ],
    ["", "", "--finetune-from-model", "--reset-optimizer --reset-dataloader --restore-file"],
    ["one folder", "shards"],
]


class Killed(BaseException):
    """Stands for SIGKILL."""


@pytest.fixture(scope="module")
def short(corpus, tmp_path_factory):
    """An epoch has about five updates."""
    folder, words = tmp_path_factory.mktemp("short"), ("--srcdict", corpus / "dict.txt")
    one = prepare_text(folder / "one", chain_text(55, 3), chain_text(8, 4), *words)
    two = prepare_text(folder / "two", chain_text(45, 5), chain_text(8, 6), *words)
    return {"one folder": one, "shards": Path(f"{one}:{two}")}


def stop_now_and_then(patch, draw, stops):
    """By a signal or a kill in an update, or by a kill before any renaming of a checkpoint."""
    step, rename = Trainer.train_step, Path.replace

    def train_step(*args, **kwargs):
        if draw.random() < 0.12:
            stops.append(kind := draw.choice(["kill", signal.SIGTERM, signal.SIGUSR1, signal.SIGINT]))
            if kind == "kill":
                raise Killed
            os.kill(os.getpid(), kind)
        return step(*args, **kwargs)

    def replace(path, target):
        if Path(target).suffix == ".pt" and draw.random() < 0.12:
            stops.append("kill in a save")
            raise Killed
        return rename(path, target)

    patch.setattr(Trainer, "train_step", train_step)
    patch.setattr(Path, "replace", replace)


def outcome(checkpoint):
    state = read_checkpoint(checkpoint, mmap=False)
    extra, record = state["extra_state"], run_record(state)
    tensors = {"model": state["model"], "ema": extra.get("ema", {}), "moments": state["last_optimizer_state"]["state"]}
    return tensors, (updates_of(checkpoint), extra.get("best"), record.patience, record.tokens, record.finished)


@pytest.mark.parametrize("number", range(RUNS))
def test_a_run_that_is_stopped_at_random_equals_an_unbroken_one(short, trained, tmp_path, monkeypatch, number):
    orders = [random.Random(f"{number // 12} {index}").sample(range(12), 12) for index in range(len(CHOICES))]
    *flags, origin, data = (each[order[number % 12] % len(each)] for each, order in zip(CHOICES, orders, strict=True))
    tied = re.findall("--share-decoder-input-output-embed", " ".join(flags))
    flags = ["--max-update 22", *flags, *([origin, trained(*tied)] if origin else [])]
    whole, broken, stops = tmp_path / "whole", tmp_path / "broken", []
    fairseq_train(short[data], whole, *flags)
    stop_now_and_then(monkeypatch, random.Random(number), stops)
    for _ in range(100):
        try:
            fairseq_train(short[data], broken, *flags)
            break
        except (Killed, SystemExit):
            pass
    assert stops
    for name in ("checkpoint_last.pt", "checkpoint_best.pt"):
        ours, theirs = outcome(broken / name), outcome(whole / name)
        assert ours[1] == theirs[1], (flags, stops)
        torch.testing.assert_close(ours[0], theirs[0], atol=0, rtol=0)
    assert metrics_of(broken) == metrics_of(whole)
    assert not list(broken.glob("*.tmp"))


def test_patience_counts_on_across_restarts(corpus, tmp_path):
    flags = "--lr 1e-12 --save-interval-updates 1 --patience 3 --max-update"
    assert [updates_of(fairseq_train(corpus, tmp_path, flags, limit)) for limit in (2, 3, 9, 9)] == [2, 3, 4, 4]
    assert updates_of(fairseq_train(corpus, tmp_path, flags, "9 --patience 5")) == 6


@pytest.fixture(scope="module")
def numbered(tmp_path_factory):
    """Each word of the text occurs once, so the targets of a batch say which text it is."""
    draw, words = random.Random(0), iter(range(10**6))
    lines = [" ".join(f"w{next(words)}" for _ in range(draw.randrange(1, 25))) + "\n" for _ in range(90)]
    return prepare_text(tmp_path_factory.mktemp("numbered"), "".join(lines), "w0 w2 w1\n")


@pytest.fixture
def trained_on(monkeypatch):
    seen, step = Counter(), Trainer.train_step

    def train_step(self, samples, **options):
        seen.update(word for sample in samples for word in sample["target"].flatten().tolist() if word > 3)
        return step(self, samples, **options)

    monkeypatch.setattr(Trainer, "train_step", train_step)
    return seen


@pytest.mark.parametrize(
    ("changes", "repeats"),
    [
        (["--max-tokens 32 --update-freq 2", "--max-tokens 128"], False),
        (["--update-freq 3", "--update-freq 2"], False),
        (["--seed 5", "--batch-size 3"], False),
        (["--tokens-per-sample 8", "--tokens-per-sample 8 --max-tokens 24"], False),
        (["--tokens-per-sample 24", "--tokens-per-sample 7"], True),
        (["--sample-break-mode eos", "--sample-break-mode complete"], True),
    ],
)
def test_no_text_of_the_epoch_is_skipped_when_the_batches_change(numbered, trained_on, tmp_path, changes, repeats):
    usual = "--max-epoch 1 --max-tokens 64 --required-batch-size-multiple 1 --disable-validation"
    # The third start changes nothing, and goes on in the rest of the epoch that the second made.
    for flags, updates in zip(["", changes[0], changes[0], changes[1]], [5, 7, 8, 999], strict=True):
        fairseq_train(numbered, tmp_path, usual, flags, "--max-update", updates)
    words = [line for line in (numbered / "dict.txt").read_text().splitlines() if line.startswith("w")]
    assert len(trained_on) == len(words)
    assert (max(trained_on.values()) > 1) == repeats
    assert trained_on.total() < 1.4 * len(words)
    trained_on.clear()
    fairseq_train(numbered, tmp_path, usual, changes[1], "--max-update 999 --max-epoch 2")
    assert trained_on.total() == len(trained_on) == len(words)


def test_the_same_batches_in_other_groups_keep_their_order(corpus, tmp_path):
    flags = "--optimizer sgd --dropout 0 --disable-validation --lr 0.1"
    for name, freq in (("whole", "2"), ("changed", "2,5")):  # the second value would hold from epoch 2 on
        fairseq_train(corpus, tmp_path / name, flags, "--update-freq 2")
        fairseq_train(corpus, tmp_path / name, flags, "--max-update 8 --update-freq", freq)
    assert_same_weights(tmp_path / "whole/checkpoint_last.pt", tmp_path / "changed/checkpoint_last.pt")


@pytest.mark.parametrize("precision", ["", "--bf16", "--fp16 --fp16-init-scale 4"])
def test_edited_weights_win_over_the_optimizers_copy(corpus, tmp_path, precision):
    def halve(state):
        state["model"] = {name: value / 2 if value.dim() == 2 else value for name, value in state["model"].items()}

    edited = altered(fairseq_train(corpus, tmp_path / "run", precision), tmp_path / "edited.pt", halve)
    after = fairseq_train(corpus, tmp_path / "next", precision, "--lr 1e-12 --max-update 5 --restore-file", edited)
    assert_same_weights(edited, after, 1e-7)


@pytest.mark.parametrize("order", [(True, False), (False, True)], ids=["from a GPU", "to a GPU"])
def test_flat_and_separate_optimizer_states_convert_exactly(corpus, tmp_path, monkeypatch, order):
    flags, build = "--fp16 --fp16-init-scale 4 --max-update", FP16Optimizer.build_optimizer
    whole = fairseq_train(corpus, tmp_path / "whole", flags, 6)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: None)  # as a CPU tensor's device has no index
    for flat, updates in zip(order, (3, 6), strict=True):

        def as_on_that_device(cfg, parameters, flat=flat):
            cfg.common.fp16_no_flatten_grads = not flat
            return build(cfg, parameters)

        monkeypatch.setattr(FP16Optimizer, "build_optimizer", as_on_that_device)
        parts = fairseq_train(corpus, tmp_path / "parts", flags, updates)
        assert (len(read_checkpoint(parts)["last_optimizer_state"]["state"]) == 1) == flat
    assert_same_weights(whole, parts)
    assert updates_of(fairseq_train(corpus, tmp_path / "parts", "--bf16 --max-update 7")) == 7


@pytest.mark.parametrize("source", ["", "--store-ema --ema-decay 0.99"], ids=["without", "with"])
def test_a_new_average_starts_from_the_weights(corpus, trained, tmp_path, source):
    start = "--finetune-from-model" if source else "--max-update 31 --restore-file"
    last = fairseq_train(corpus, tmp_path, "--store-ema --lr 1e-12", start, trained(source))
    average = {name: read_checkpoint(last)["extra_state"]["ema"][name] for name in weights(last)}
    torch.testing.assert_close(average, weights(last))


def test_the_logs_clock_goes_on(corpus, trained, tmp_path, caplog):
    shutil.copyfile(trained(), last := tmp_path / "checkpoint_last.pt")
    altered(last, last, lambda state: state["extra_state"].update(previous_training_time=5000.0))
    caplog.set_level("INFO")
    fairseq_train(corpus, tmp_path, "--max-update 31")
    assert '"wall": "500' in caplog.text


def test_a_signal_at_any_update_saves_that_update(corpus, tmp_path, monkeypatch):
    """An epoch has 9 updates here, so the stops come before, at and after its end."""
    flags, real = (
        "--max-tokens 512 --update-freq 2 --max-update 14 --lr-scheduler reduce_lr_on_plateau",
        Trainer.train_step,
    )
    whole, stops = fairseq_train(corpus, tmp_path / "whole", flags), []

    def signalled(self, *args, **options):
        os.kill(os.getpid(), (signal.SIGTERM, signal.SIGUSR1)[len(stops) % 2])
        return real(self, *args, **options)

    monkeypatch.setattr(Trainer, "train_step", signalled)
    for updates in range(1, 14):
        with pytest.raises(SystemExit) as stop:
            fairseq_train(corpus, tmp_path, flags)
        stops.append(stop.value.code)
        assert read_checkpoint(tmp_path / "checkpoint_last.pt")["optimizer_history"][-1]["num_updates"] == updates
    assert set(stops) == {128 + signal.SIGTERM, 128 + signal.SIGUSR1}
    assert_same_weights(whole, fairseq_train(corpus, tmp_path, flags))
    assert read_checkpoint(whole)["extra_state"]["train_iterator"]["epoch"] > 1
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL
