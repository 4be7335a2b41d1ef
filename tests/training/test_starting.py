"""Each way in which a run can start, through `fairseq-train` and through `--check`."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import (
    UPSTREAM_WIDTHS,
    alibi_lm,
    altered,
    assert_same_weights,
    chain_text,
    contents,
    evaluate,
    fairseq_train,
    metrics_of,
    prepare_text,
    refusal,
    run_fairseq_train,
    train_words,
    updates_of,
    weights,
)

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import run_record

STILL = "--lr 1e-12 --max-update 1"


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start(corpus, folder, tmp_path):
    """Checks and then trains. Returns what the check foresaw."""

    def check_and_train(*flags, data=corpus):
        before = contents(folder)
        alibi_lm("doctor --json", tmp_path / "plan.json", "--train", *train_words(data, folder, *flags))
        assert contents(folder) == before
        fairseq_train(data, folder, *flags)
        (plan,) = json.loads((tmp_path / "plan.json").read_text())["results"]
        return f"finished: {plan['finished']}" if plan["finished"] else plan["start"]

    return check_and_train


@pytest.fixture
def refused(corpus, folder, capsys):
    """The line that the check and the run both give. Neither may write."""

    def both(*flags, data=corpus):
        before = contents(folder)
        line = refusal(capsys, "doctor --train", *train_words(data, folder, *flags))
        with pytest.raises(UserError) as error:
            fairseq_train(data, folder, *flags)
        assert line.endswith(f"error: {error.value}")
        assert contents(folder) == before
        return line

    return both


@pytest.fixture
def other_text(corpus, tmp_path):
    return prepare_text(tmp_path / "other", chain_text(60, 7), chain_text(9, 8), "--srcdict", corpus / "dict.txt")


def test_an_empty_folder_starts_afresh(start, folder):
    assert start() == "starts afresh"
    record = run_record(read_checkpoint(folder / "checkpoint_last.pt"))
    assert (record.lengths, record.finished, record.restored_from) == ([16], "--max-update", None)
    assert len(record.train_text) == len(record.valid_text["valid"]) == 64


@pytest.mark.parametrize(
    ("flags", "begins", "first"),
    [
        ("--restore-file", "starts from", 30),
        ("--continue-once", "starts from", 30),
        ("--reset-optimizer --reset-dataloader --reset-meters --restore-file", "starts from", 0),
        ("--finetune-from-model", "starts from the weights of", 0),
    ],
)
def test_a_named_file_is_read_once_and_the_same_command_then_resumes(
    start, corpus, trained, folder, tmp_path, flags, begins, first
):
    base, last = shutil.copyfile(trained(), tmp_path / "base.pt"), folder / "checkpoint_last.pt"
    whole = fairseq_train(corpus, tmp_path / "whole", flags, base, "--max-update", first + 5)
    assert start(flags, base, "--max-update", first + 2) == f"{begins} {base}, at update {first}"
    assert (folder / "checkpoint_best.pt").exists()
    moved = base.rename(tmp_path / "moved.pt")  # known by its content, and then by its name alone
    assert start(flags, moved, "--max-update", first + 3) == f"resumes from {last}, at update {first + 2}"
    assert start(flags, base, "--max-update", first + 5) == f"resumes from {last}, at update {first + 3}"
    assert_same_weights(whole, last)
    assert start(flags, base, "--max-update", first + 1) == "finished: --max-update"
    assert updates_of(last) == first + 5


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        ("", "--max-update"),
        ("--no-save-optimizer-state", "--max-update"),
        ("--max-update 99 --max-tokens 4096 --max-epoch 3 --save-interval 2", "--max-epoch"),
        ("--max-update 99 --stop-time-hours 1e-9", "--stop-time-hours"),
        ("--max-update 99 --lr 1e-12 --validate-interval-updates 1 --patience 2", "--patience"),
    ],
)
def test_a_finished_run_trains_and_writes_nothing(start, folder, flags, limit):
    start(flags)
    assert run_record(read_checkpoint(folder / "checkpoint_last.pt")).finished == limit
    assert updates_of(folder / "checkpoint_last.pt") == metrics_of(folder)[-1]["updates"]
    before = contents(folder)
    assert start(flags) == f"finished: {limit}"
    assert contents(folder) == before


def test_a_run_without_optimizer_state_keeps_its_count(start, folder):
    start("--no-save-optimizer-state")
    assert start("--no-save-optimizer-state --max-update 6").endswith("at update 4")
    assert [row["updates"] for row in metrics_of(folder, "train")] == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (
            "",
            "--weight-decay 0.5 --adam-betas (0.5,0.6) --adam-eps 0.1",
            {"weight_decay": 0.5, "betas": (0.5, 0.6), "eps": 0.1},
        ),
        ("--bf16", "--weight-decay 0.5 --lr 0.002", {"weight_decay": 0.5, "lr": 0.002}),
        ("--optimizer nag", "--momentum 0.5", {"momentum": 0.5}),
        ("--lr-scheduler reduce_lr_on_plateau", "--lr 0.002", {"lr": 0.002}),
        ("", "--lr-scheduler inverse_sqrt --warmup-updates 20", {"lr": 0.0025}),
        ("--lr-scheduler cosine", "--lr-scheduler reduce_lr_on_plateau", {"lr": 0.01}),
    ],
)
def test_other_settings_for_how_to_train_apply(start, folder, caplog, before, after, expected):
    start(before)
    assert start(before, after, "--max-update 5").startswith("resumes")
    (group,) = read_checkpoint(folder / "checkpoint_last.pt")["last_optimizer_state"]["param_groups"]
    assert [group[name] for name in expected] == [pytest.approx(value) for value in expected.values()]
    assert after.split()[0] in caplog.text.rpartition("with other settings")[2].splitlines()[0]


def test_a_best_loss_is_compared_only_at_the_same_length(start, corpus, folder, tmp_path):
    start("--max-update 20")
    earlier = (folder / "checkpoint_best.pt").read_bytes()
    start("--max-update 21 --lr 1 --tokens-per-sample 32")  # which makes the model far worse
    assert updates_of(folder / "checkpoint_best.pt") == 21
    assert (folder / "checkpoint_best.superseded1.pt").read_bytes() == earlier
    (row,) = evaluate(tmp_path, corpus, "--path", folder / "checkpoint_last.pt", "--lengths 16")
    assert (row["earlier_lengths"], row["train_length"]) == ([16], 32)


def test_a_best_loss_at_a_validation_length_outlasts_a_change_of_training_length(start, folder):
    flags = "--valid-lengths 64 --best-checkpoint-metric loss_64"
    start(flags, "--max-update 20")
    start(flags, "--max-update 21 --lr 1 --tokens-per-sample 32")
    assert updates_of(folder / "checkpoint_best.pt") == 20


def test_an_older_checkpoint_copied_over_the_last_spares_the_best(start, folder):
    start("--max-update 20 --save-interval-updates 10")
    best = (folder / "checkpoint_best.pt").read_bytes()
    shutil.copyfile(folder / "checkpoint_1_10.pt", folder / "checkpoint_last.pt")
    start("--max-update 11")
    assert (folder / "checkpoint_best.pt").read_bytes() == best
    assert {path.stat().st_nlink for path in folder.glob("*.pt")} == {1}
    assert metrics_of(folder)[-1]["updates"] == 11


def test_another_model_text_or_origin_is_refused_with_a_command_that_works(
    start, refused, corpus, texts, other_text, trained, folder, tmp_path
):
    start()
    other_valid = prepare_text(
        tmp_path / "third", (texts / "train.txt").read_text(), chain_text(9, 8), "--srcdict", corpus / "dict.txt"
    )
    assert "another run (--position alibi → rotary)" in refused("--position rotary")
    assert "--output-dictionary-size -1 → 20" in refused("--output-dictionary-size 20")
    assert "text of the valid split differs" in refused(data=other_valid)
    assert "training text differs" in refused("--restore-file", trained(), data=other_text)
    assert f"--finetune-from-model None → {trained()}" in refused("--finetune-from-model", trained())
    advice = refused(data=other_text).rpartition("repeat the command with ")[2].replace("NEW", str(tmp_path / "new"))
    fairseq_train(other_text, folder, advice, STILL)
    assert_same_weights(folder / "checkpoint_last.pt", tmp_path / "new/checkpoint_last.pt", 1e-9)


def test_a_copy_of_the_corpus_is_the_same_text(start, corpus, tmp_path):
    start()
    assert start("--max-update 5", data=shutil.copytree(corpus, tmp_path / "copy")).startswith("resumes")


def test_a_step_back_is_recorded_and_the_later_work_keeps_its_files(start, folder):
    saving, earlier = "--save-interval-updates 2 --keep-interval-updates 3", folder / "checkpoint_1_2.pt"
    start(saving, "--max-update 6")
    later = {name: (folder / f"checkpoint_{name}.pt").read_bytes() for name in ("1_4", "1_6", "last")}
    rows = (folder / "metrics.jsonl").read_text()
    assert start(saving, "--lr 0.001 --restore-file", earlier) == f"steps back to {earlier}, at update 2"
    assert {name: (folder / f"checkpoint_{name}.superseded1.pt").read_bytes() for name in later} == later
    assert (folder / "metrics.superseded1.jsonl").read_text() == rows
    assert [row["updates"] for row in metrics_of(folder, "train")] == [1, 2, 3, 4]
    assert start(saving, "--lr 0.001 --max-update 8 --restore-file", earlier).endswith(
        "checkpoint_last.pt, at update 4"
    )
    assert not earlier.exists()
    assert start(saving, "--lr 0.001 --max-update 9 --restore-file", earlier).endswith("at update 8")


@pytest.mark.parametrize("how", ["--reset-dataloader", "copy", "--reset-dataloader --restore-file"])
def test_no_epoch_checkpoint_is_written_over(corpus, folder, how):
    def train(*flags):
        words = train_words(corpus, folder, "--max-tokens 4096 --max-update 0 --max-epoch 3", *flags)
        run_fairseq_train([word for word in words if word != "--no-epoch-checkpoints"])

    train()
    before, rows = {path.read_bytes() for path in folder.glob("checkpoint?.pt")}, (folder / "metrics.jsonl").read_text()
    if how == "copy":
        shutil.copyfile(folder / "checkpoint1.pt", folder / "checkpoint_last.pt")
    train("--lr 0.02", how.removeprefix("copy"), *[folder / "checkpoint2.pt"] * how.endswith("file"))
    assert len(before) == 3 and before < {path.read_bytes() for path in folder.glob("*.pt")}
    assert (folder / "metrics.superseded1.jsonl").read_text() == rows


@pytest.mark.parametrize("origin", ["--finetune-from-model", "--reset-optimizer --reset-dataloader --restore-file"])
def test_a_run_from_another_file_is_not_begun_again_after_damage_or_by_a_step_back(
    start, refused, trained, folder, origin
):
    flags = "--save-interval-updates 2 --arch transformer_lm_alibi", origin, trained()
    start(*flags)
    assert start(*flags, "--restore-file", folder / "checkpoint_1_2.pt").endswith("at update 2")
    (folder / "checkpoint_last.pt").write_bytes(b"half")
    assert "is damaged" in refused(*flags)
    assert start(*flags, "--max-update 5 --restore-file", folder / "checkpoint_1_4.pt").endswith("at update 4")


def test_a_start_that_would_train_nothing_is_refused(refused, trained):
    assert "already reached --max-update" in refused("--restore-file", trained())
    assert "already reached --max-epoch" in refused(
        "--max-epoch 1 --reset-optimizer --restore-file", trained("--max-update 40")
    )


def test_other_validation_text_keeps_the_place_in_the_epoch(start, corpus, texts, trained, folder, tmp_path):
    data = prepare_text(tmp_path, (texts / "train.txt").read_text(), chain_text(9, 8), "--srcdict", corpus / "dict.txt")
    start("--restore-file", trained(), "--max-update 31", data=data)
    assert read_checkpoint(folder / "checkpoint_last.pt")["extra_state"]["train_iterator"]["iterations_in_epoch"] == 31


def test_another_kind_of_model_may_change_its_dropout_and_nothing_else(corpus, folder):
    def train(*flags):
        words = train_words(
            corpus, folder, "--decoder-hidden-size 32 --adaptive-softmax-cutoff 20", *flags, arch="lstm_lm"
        )
        del words[words.index("--decoder-ffn-embed-dim") : words.index("--tokens-per-sample")]
        run_fairseq_train([*words, "--criterion", "adaptive_loss", "--ddp-backend", "legacy_ddp"])

    train()
    train("--dropout 0.3 --max-update 5")
    with pytest.raises(UserError, match="--residuals False → True"):
        train("--residuals --max-update 6")


def test_a_step_back_replaces_a_damaged_last_checkpoint(start, refused, folder):
    start("--save-interval-updates 2")
    (folder / "checkpoint_last.pt").write_bytes(b"half")
    assert "is damaged" in refused()
    assert start("--restore-file", folder / "checkpoint_1_2.pt").startswith("steps back")
    assert_same_weights(folder / "checkpoint_last.pt", folder / "checkpoint_1_4.superseded1.pt")


def test_resetting_the_optimizer_keeps_the_old_run_and_happens_once(start, folder):
    start()
    assert start("--reset-optimizer --max-update 2").endswith("at update 0")
    assert start("--reset-optimizer --max-update 3").endswith("at update 2")
    assert updates_of(folder / "checkpoint_last.superseded1.pt") == 4


def test_checkpoints_without_a_last_one_are_refused_unless_one_is_named(start, refused, other_text, trained, folder):
    start()
    (folder / "checkpoint_last.pt").unlink()
    best = folder / "checkpoint_best.pt"
    for flags in ([], ["--restore-file", trained()], ["--finetune-from-model", trained()]):
        assert refused(*flags).endswith(f"--restore-file {best}")
    assert "training text differs" in refused("--restore-file", best, data=other_text)
    assert start("--max-update 6 --restore-file", best) == f"steps back to {best}, at update 4"
    assert start("--max-update 7 --restore-file", best).endswith("checkpoint_last.pt, at update 6")


def test_a_checkpoint_without_a_record_is_this_runs_as_far_as_it_tells(start, refused, trained, folder):
    start("--restore-file", trained(), "--max-update 32")
    last = folder / "checkpoint_last.pt"
    altered(last, last, lambda state: state["task_state"]["alibi_plugin"].pop("run"))
    assert "another run" in refused("--qk-norm")
    assert start("--restore-file", trained(), "--max-update 33").endswith("at update 32")
    assert metrics_of(folder)[0]["tokens"] == 33 * 256


def test_a_file_from_other_text_begins_a_new_epoch(start, other_text, trained, folder):
    start("--restore-file", trained(), "--max-update 31", data=other_text)
    place = read_checkpoint(folder / "checkpoint_last.pt")["extra_state"]["train_iterator"]
    assert (place["epoch"], place["iterations_in_epoch"]) == (1, 1)


def test_runs_with_other_suffixes_do_not_take_each_others_checkpoints(start, folder):
    start()
    assert start("--checkpoint-suffix _b --position none") == "starts afresh"
    assert updates_of(folder / "checkpoint_last_b.pt") == 4
    (folder / "checkpoint_last_b.pt").unlink()
    for updates, name in ((5, "checkpoint_best_b.pt"), (6, "checkpoint_best.pt")):  # fairseq adds the suffix
        flags = "--checkpoint-suffix _b --position none --restore-file", folder / name
        assert start(*flags, "--max-update", updates).endswith(f"_b.pt, at update {updates - 1}")
    assert metrics_of(folder) != [] and (folder / "metrics_b.jsonl").exists()


def test_fine_tuning_cannot_tie_weights_that_were_trained_apart(refused, trained):
    assert "would lose one" in refused("--share-decoder-input-output-embed --finetune-from-model", trained())


def finetuned(corpus, folder, source, *flags):
    """With no size typed."""
    words = train_words(corpus, folder, STILL, "--finetune-from-model", source, *flags, arch="transformer_lm_alibi")
    del words[words.index("--decoder-layers") : words.index("--tokens-per-sample")]
    run_fairseq_train(words)
    return alibi_plugin.load(folder / "checkpoint_last.pt").network.config


def test_fine_tuning_takes_the_sizes_and_parts_that_are_not_typed(corpus, trained, tmp_path):
    parts = "--qk-norm --key-shift --gated-ffn --pointer --norm rms --kv-heads 2 --attention-window 8 --post-norm"
    source = Path(shutil.copy(trained(f"{parts} --alibi-trainable-slopes --dropout 0.3"), tmp_path / "source.pt"))
    config = finetuned(corpus, tmp_path / "same", source)
    assert config.canonical() == alibi_plugin.load(source).network.config.canonical() | {"dropout": 0.1}
    assert_same_weights(source, tmp_path / "same/checkpoint_last.pt", 1e-9)

    off = "--no-qk-norm --no-key-shift --no-gated-ffn --no-pointer --no-post-norm --attention-window 0"
    for updates in (1, 2):
        config = finetuned(corpus, tmp_path / "fewer", source, off, "--max-update", updates)
        source.unlink(missing_ok=True)
    assert not any([config.qk_norm, config.key_shift, config.gated_ffn, config.pointer, config.post_norm])
    assert (config.attention_window, config.norm, config.kv_heads) == (None, "rms", 2)


def test_fine_tuning_turns_an_upstream_model_into_alibi_and_asks_about_any_other(corpus, trained, tmp_path):
    upstream = trained(UPSTREAM_WIDTHS, arch="transformer_lm")
    config = finetuned(corpus, tmp_path / "upstream", upstream)
    assert (config.position, config.post_norm, config.width) == ("alibi", True, 32)

    t5 = trained("--position t5 --position-options buckets=8,max-distance=20")
    with pytest.raises(UserError, match="trained with --position t5; add that"):
        finetuned(corpus, tmp_path / "t5", t5)
    assert finetuned(corpus, tmp_path / "alibi", t5, "--position alibi").position_options is None
    kept = finetuned(corpus, tmp_path / "t5", t5, "--position t5")
    assert kept.canonical()["position_options"] == {"buckets": 8, "max_distance": 20}
    assert_same_weights(t5, tmp_path / "t5/checkpoint_last.pt", 1e-9)
    mixed = finetuned(corpus, tmp_path / "mixed", t5, "--position t5 --position-options max_distance=30")
    assert mixed.canonical()["position_options"] == {"buckets": 8, "max_distance": 30}

    learned, table = trained("--position learned"), "decoder.embed_positions.weight"
    finetuned(corpus, tmp_path / "learned", learned, "--position learned --tokens-per-sample 8")
    torch.testing.assert_close(weights(tmp_path / "learned/checkpoint_last.pt")[table], weights(learned)[table])


def test_resuming_with_another_loss_names_the_flag(corpus, tmp_path):
    fairseq_train(corpus, tmp_path)
    with pytest.raises(UserError, match="pass --criterion cross_entropy"):
        fairseq_train(corpus, tmp_path, "--criterion fused_cross_entropy --max-update 5")
