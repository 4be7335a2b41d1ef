"""A position method and a window for each layer. The oracle takes each layer from a model that has only its kind."""

from dataclasses import replace

import pytest
import torch
from helpers import alibi_lm, evaluate, fairseq_eval_lm, fairseq_train, random_tokens, small_model, weights
from torch.testing import assert_close

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.evaluation import adapting
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.network import Decoding, DecodingState, NetworkConfig, Transformer, generate
from alibi_plugin.network.layer import SharedInputs

USUAL = {"position": "alibi", "attention_window": "0"}
PATTERNS = {
    "windows": {"attention_window": "5/0"},
    "hybrid": {"position": "alibi/rotary/none", "attention_window": "7/4/0", "position_options": "base=50"},
    "with parts": {"position": "fox/nape", "attention_window": "6/6/0", "key_shift": True},
    "QK-norm": {"position": "none/alibi", "qk_norm": True, "alibi_slopes": "2,1,1,3", "attention_sink": True},
}


def network_of(name):
    return small_model(decoder_layers=4, **PATTERNS[name]).decoder


@pytest.mark.parametrize("name", PATTERNS)
def test_each_layer_computes_what_a_model_of_its_own_kind_does(name):
    network, tokens = network_of(name), random_tokens(2, 30)
    methods, windows = (4 * PATTERNS[name].get(each, usual).split("/") for each, usual in USUAL.items())
    x = network.embed(tokens, torch.arange(30)[None])
    for layer, method, window in zip(network.layers, methods, windows, strict=False):
        own = {"position": method, "attention_window": int(window), "decoder_layers": 1}
        own |= {"position_options": "base=50" if method == "rotary" else None}
        plain = Transformer(replace(network.config, **own | ({} if method == "alibi" else {"alibi_slopes": None})))
        plain.layers[0].load_state_dict(layer.state_dict())
        x = plain.eval().layers[0](x, SharedInputs.whole(plain.embed_positions, x))
    assert_close(network.predict(tokens).features, network.layer_norm(x), atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", PATTERNS)
@torch.no_grad()
def test_cached_steps_padding_and_beams_equal_whole_passes(name):
    network, tokens = network_of(name), random_tokens(2, 90)
    whole, state = network.predict(tokens).log_probs(), DecodingState(4, 2)
    padded = torch.cat([tokens[:1], torch.cat([torch.full((1, 7), network.config.pad_id), tokens[1:, :-7]], dim=1)])
    steps = torch.cat([network.predict(part, state).log_probs() for part in padded.split([11, 1, 60, 17, 1], 1)], 1)
    assert_close((steps[0], steps[1, 7:]), (whole[0], whole[1, :-7]), atol=1e-4, rtol=0)
    kept = {"windows": [5, 90, 5, 90], "hybrid": [7, 4, 90, 7], "with parts": [6, 6, 90, 6]}
    if name in kept:
        assert [*map(len, state.kv_caches)] == kept[name]
    else:
        assert [len(each) < 90 for each in state.kv_caches] == [False, True, False, True]
    prompts, beams = [tokens[0, :20].tolist(), tokens[1, :3].tolist()], Decoding(12, beam=3)
    assert generate(network, prompts, beams) == [generate(network, [prompt], beams)[0] for prompt in prompts]


def test_a_rotation_is_scaled_by_its_own_layers_window():
    network = small_model(position="rotary/rotary", attention_window="32/0").decoder
    with adapting.adapted(network, Scoring(rope_scaling="linear"), 128):
        assert [each.scaling.factor for each in adapting.rotaries(network)] == [2, 8]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"position": "alibi/sinusoidal"}, "absolute"),
        ({"position": "alibi/"}, "unknown position method ''"),
        ({"position": "alibi/none/none"}, "longer than the 2 layers"),
        ({"attention_window": "4/-1"}, "512/512/0"),
        ({"attention_window": "4,0"}, "512/512/0"),
        ({"position": "rotary/none", "alibi_slopes": "1,1,1,1,1,1,1,1"}, "need --position alibi"),
    ],
)
def test_bad_patterns_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        NetworkConfig(50, decoder_layers=2, **settings)


def test_a_hybrid_goes_through_the_commands(corpus, tmp_path):
    flags = "--position t5/rotary --position-options buckets=8,base=99 --attention-window 6/0"
    whole = fairseq_train(corpus, tmp_path / "whole", flags)
    fairseq_train(corpus, tmp_path / "resumed", flags, "--max-update 2")
    assert_close(weights(fairseq_train(corpus, tmp_path / "resumed", flags)), weights(whole), atol=0, rtol=0)
    with pytest.raises(UserError, match="--attention-window 6/0 → 0/6"):
        fairseq_train(corpus, tmp_path / "whole", flags, "--attention-window 0/6")
    with pytest.raises(UserError, match="would shift the pattern"):
        fairseq_train(corpus, tmp_path / "pruned", flags, "--decoder-layers-to-keep 0,1 --finetune-from-model", whole)
    (row,) = evaluate(tmp_path, corpus, "--lengths 64 --path", whole)
    assert (row["position"], row["attention_window"]) == ("t5/rotary", "6/0")
    assert fairseq_eval_lm(corpus, whole, "--tokens-per-sample 64") == pytest.approx(row["perplexity"], rel=1e-4)
    # A stream gives the layer without a window one of its own length.
    (stream,) = evaluate(tmp_path, corpus, "--lengths 16 --stream --path", whole)
    (window,) = alibi_plugin.load(whole, attention_window="6/16").evaluate(corpus, lengths=[10**4])
    assert stream["nll"] == pytest.approx(window.nll, abs=1e-5)


@pytest.mark.slow
def test_compare_takes_patterns(corpus, tmp_path, capsys):
    small = "--updates 2 --train-length 16 --tokens-per-update 64 --lengths 32 --sliding-tokens 0 --no-cost"
    alibi_lm("compare", corpus, small, "--positions alibi/none+interpolate-slopes --out", tmp_path)
    assert "alibi/none" in capsys.readouterr().out and (tmp_path / "alibi_none-16-seed1").is_dir()
