"""Programs written against the first release, and the files that it wrote, keep working."""

import importlib
import inspect
import json
import shutil

import pytest
import released
import torch
from helpers import run_fairseq_train, words_of
from released import FINISHED, FORMAT_1, HALF_WAY, RUNS, SHAPE, VALIDATED
from torch.testing import assert_close

import alibi_plugin

RECORDED = json.loads((FORMAT_1 / "interface.json").read_text())
EXPECTED = torch.load(FORMAT_1 / "runs/log-probs.pt")
# The names that the manuals of 0.1.0 show, each with the keywords that they show.
DOCUMENTED = {
    "alibi_plugin": {"load": "position data device dtype attention_backend attention_window", "UserError": ""},
    "alibi_plugin.attention": {
        "alibi_attention": "q k v slopes window key_padding_mask dropout backend scale documents",
        "attend": "q k v bias window padding dropout backend scale documents",
        "alibi_bias": "slopes length",
        "alibi_slopes": "heads",
        "linear_bias": "slopes length device dtype",
        "DistanceBias": "table multiplier",
        "DecayBias": "levels multiplier",
        "register_backend": "name backend",
        "Backend": "run obstacle pays",
        "Call": "q k v bias window padding dropout key_norm prefix scale documents",
    },
    "alibi_plugin.positions": {"Position": "settings", "LayerPosition": "", "register_position": "name method"},
    "alibi_plugin.network": {
        "Transformer": "config",
        "NetworkConfig": "vocabulary decoder_layers kv_heads norm",
        "Decoding": "max_new_tokens beam sample temperature top_k top_p seed stop_at_newline",
        "generate": "prompts decoding",
    },
    "alibi_plugin.interop.harness": {"HarnessModel": "model max_length"},
}
NOW = json.loads(json.dumps(released.interface()))


@pytest.mark.parametrize("module", DOCUMENTED)
def test_documented_names_take_their_keywords(module):
    for name, keywords in DOCUMENTED[module].items():
        offered = getattr(importlib.import_module(module), name)
        if keywords:
            inspect.signature(offered).bind_partial(**dict.fromkeys(keywords.split()))


@pytest.mark.parametrize("command", RECORDED["flags"])
def test_offered_flags_take_the_same_values(command):
    for flag, old in RECORDED["flags"][command].items():
        new = NOW["flags"][command][flag]
        assert new["nargs"] == old["nargs"] or (old["nargs"], new["nargs"]) == (None, "+"), flag
        assert new["required"] <= old["required"], flag
        assert not new["choices"] or set() < set(old["choices"]) <= set(new["choices"]), flag


def test_architectures_keep_their_sizes():
    assert RECORDED["architectures"].items() <= NOW["architectures"].items()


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


def test_a_converted_model_with_renumbered_tokens_gets_its_own_ids_back():
    model, expected = alibi_plugin.load(FORMAT_1 / "converted-bloom.pt"), FORMAT_1 / "converted-bloom.json"
    expected = json.loads(expected.read_text())
    assert model.score("w1 w2 café </s> <unk>\nw3").log_probs == pytest.approx(expected["log_probs"], abs=1e-5)
    assert model.generate("w1 w2", 8) == expected["text"]
    assert model.codec.prompt_ids("w1 w2") == model.codec.tokenizer.library.encode("w1 w2").ids
