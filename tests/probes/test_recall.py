"""`alibi-lm probe recall`."""

import json

import pytest
import torch
from helpers import alibi_lm, refusal
from hypothesis import given, settings
from hypothesis import strategies as st

from alibi_plugin.probes.recall import draw
from alibi_plugin.probes.settings import RecallSettings


@settings(max_examples=40)
@given(st.integers(1, 12), st.integers(2, 60), st.integers(0, 80))
def test_each_key_stands_once_before_its_question_and_is_followed_by_its_answer(pairs, spare_symbols, spare_length):
    task = RecallSettings(pairs=pairs, symbols=pairs + spare_symbols)
    length = 3 * pairs + spare_length
    tokens, answers, depths = draw(task, 5, length, torch.Generator().manual_seed(0))
    assert tokens.shape == (5, length)
    for row, values, places in zip(tokens.tolist(), answers.tolist(), depths.tolist(), strict=True):
        text, keys = row[:-pairs], row[-pairs:]
        assert [text.count(key) for key in keys] == [1] * len(set(keys))
        assert [text[text.index(key) + 1] for key in keys] == values
        assert [text.index(key) / (len(text) - 1) for key in keys] == pytest.approx(places)
        assert not set(values) & set(keys)


def test_depths_are_uniform_and_no_shortcut_beats_chance_by_much():
    task = RecallSettings()
    tokens, answers, depths = draw(task, 2000, 2048, torch.Generator().manual_seed(0))
    assert (depths.histc(5, 0, 1) / depths.numel()).tolist() == pytest.approx([0.2] * 5, abs=0.015)
    assert (depths[:, 0] < depths[:, 1]).float().mean() == pytest.approx(0.5, abs=0.04)
    commonest = tokens.mode(1, keepdim=True).values
    assert task.chance < (answers == commonest).float().mean() < 0.02


def probe(tmp_path, flags):
    sizes = "--train-length 16 --pairs 4 --symbols 16 --width 32 --layers 1 --heads 2 --test-size 40 --workers 1"
    alibi_lm("probe recall", sizes, flags, "--json", tmp_path / "a.json", "--plot", tmp_path / "a.png")
    return json.loads((tmp_path / "a.json").read_text())


@pytest.mark.slow
def test_recall_is_learnt_and_models_are_ranked_by_how_far_it_carries(tmp_path, capsys):
    results = probe(tmp_path, "--positions rotary,nape --steps 300 --lr 0.01 --lengths 256")
    accuracy = {(row["model"], row["length"]): row["accuracy"] for row in results["results"]}
    assert min(accuracy["rotary", 16], accuracy["nape", 16], accuracy["nape", 256]) > 0.9
    assert accuracy["rotary", 256] < 0.6
    assert results["ranking"] == ["nape", "rotary"]
    assert "by the pair's depth" in capsys.readouterr().out
    assert (tmp_path / "a.png").stat().st_size > 10_000


def test_a_model_that_fails_at_the_training_length_is_not_ranked(tmp_path, capsys):
    results = probe(tmp_path, "--positions learned,bam+scalable-softmax --steps 2 --seeds 1,2")
    assert results["ranking"] == []
    assert [row["length"] for row in results["results"]] == [16, *(16 << step for step in range(7))]
    assert all(row["failed_seeds"] == [1, 2] and row["chance"] == 1 / 12 for row in results["results"])
    assert capsys.readouterr().out.count("failed at 16") == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--positions alibi+magic", "adds 'magic'"),
        ("--positions rotary+size=2", "no option 'size'"),
        ("--positions nape --heads 1", "needs at least 2"),
        ("--lengths 20", "8 pairs need 24 tokens"),
        ("--symbols 9", "no choice of answers"),
        ("--width 30", "multiple of --heads"),
    ],
)
def test_mistakes_get_one_line(capsys, flags, message):
    assert message in refusal(capsys, "probe recall", flags)
