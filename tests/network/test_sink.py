"""The attention sink and slopes for each layer. The oracle is a softmax over one more key, in float64."""

import math
from dataclasses import replace

import pytest
import torch
from attention_problems import Problem
from helpers import needs_interpreter, random_tokens, small_model
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.attention.call import Sink
from alibi_plugin.attention.functional import run_attention
from alibi_plugin.evaluation import adapting
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.network import Decoding, DecodingState, NetworkConfig, generate
from alibi_plugin.positions.alibi import LEAST_SLOPE

PROBLEMS = {
    "slopes": Problem(2, 1, 2, keys=600),
    "a window and padding": Problem(2, 2, keys=300, queries=170, window=40, padded=0.2, kind="none"),
    "a sharpened decay in documents": Problem(kind="decay", keys=150, multipliers=(0.5, 2), documents=0.02),
    "one query": Problem(2, 1, 3, keys=90, queries=1, kind="table"),
}
VARIANTS = {
    "slopes by layer": {"layer_slopes": True, "kv_heads": 2},
    "QK-norm": {"layer_slopes": True, "qk_norm": True, "alibi_slopes": "2,1,1,3"},
    "late, rotary": {"position": "rotary", "late_sink": True, "attention_window": 9, "head_size": 6},
    "sharpened, in a window": {"scalable_softmax": True, "attention_window": 9},
}


def with_sink(problem):
    call, leaves = problem.build()
    generator = torch.Generator().manual_seed(2)
    scores = 3 * torch.randn(call.q.shape[:3], generator=generator)
    value = torch.randn(1, problem.key_heads, 1, problem.size, generator=generator)
    leaves += [scores.requires_grad_(), value.requires_grad_()]
    hidden = torch.arange(scores.size(2)) % 5 == 4
    return call._replace(sink=Sink(scores.masked_fill(hidden, -math.inf), value)), leaves


@pytest.mark.usefixtures("larger_blocks")
@pytest.mark.parametrize("backend", ["native", "sdpa", "reference", pytest.param("triton", marks=needs_interpreter)])
@pytest.mark.parametrize("problem", PROBLEMS.values(), ids=PROBLEMS)
def test_every_back_end_matches_the_formula(backend, problem):
    call, leaves = with_sink(problem)
    scores, real = problem.scores(call, leaves)
    weights = torch.cat([scores, call.sink.scores[..., None]], dim=3).softmax(-1) * real
    values = torch.cat([call.v, call.sink.value.expand(problem.batch, -1, -1, -1)], dim=2).double()
    outs = run_attention(call, backend).double(), weights @ values.repeat_interleave(problem.group, 1)
    results = ([out, *torch.autograd.grad(out.sin().sum(), leaves, retain_graph=True)] for out in outs)
    for got, wanted in zip(*results, strict=True):
        assert_close(got, wanted, atol=1e-4 * max(1, wanted.abs().max().item()), rtol=0)


def test_a_back_end_without_a_sink_refuses_it():
    with pytest.raises(UserError, match="no attention sink"):
        run_attention(with_sink(Problem())[0], "flex")


@pytest.mark.parametrize("flags", VARIANTS.values(), ids=VARIANTS)
@torch.no_grad()
def test_cached_steps_padding_and_beams_equal_whole_passes(flags):
    network, tokens = small_model(attention_sink=True, **flags).decoder, random_tokens(2, 60)
    whole, state = network.predict(tokens).log_probs(), DecodingState(2, 2)
    padded = torch.cat([tokens[:1], torch.cat([torch.full((1, 7), network.config.pad_id), tokens[1:, :-7]], dim=1)])
    steps = torch.cat([network.predict(part, state).log_probs() for part in padded.split([11, 1, 30, 1, 1, 16], 1)], 1)
    assert_close((steps[0], steps[1, 7:]), (whole[0], whole[1, :-7]), atol=1e-4, rtol=0)
    prompts, beams = [tokens[0, :20].tolist(), tokens[1, :3].tolist()], Decoding(12, beam=3)
    assert generate(network, prompts, beams) == [generate(network, [prompt], beams)[0] for prompt in prompts]


@torch.no_grad()
def test_a_late_sink_begins_where_the_first_token_leaves_the_window():
    network, tokens = small_model(attention_sink=True, **VARIANTS["late, rotary"]).decoder, random_tokens(1, 20)
    with_it = network.predict(tokens).features
    for layer in network.layers:
        layer.self_attn.sink = None
    differs = (with_it - network.predict(tokens).features).abs().amax(2)[0] > 1e-5
    assert differs.tolist() == [False] * 9 + [True] * 11


def test_each_layer_learns_its_own_slopes_above_the_least_and_still_skips_keys():
    network, tokens = small_model(attention_sink=True, layer_slopes=True).decoder, random_tokens(1, 3000)
    parts, calls = [layer.self_attn.position for layer in network.layers], []
    network.loss(tokens[:, :50], tokens[:, 1:51]).backward()
    assert all(part.log_factor.grad.all() for part in parts)
    assert all(weight.grad.any() for layer in network.layers for weight in layer.self_attn.sink.parameters())
    parts[0].set_slopes(torch.tensor([1, 0.5, 0.1, LEAST_SLOPE / 2]))
    assert parts[0].current_slopes(torch.float32).tolist() == pytest.approx([1, 0.5, 0.1, 2 * LEAST_SLOPE])
    with torch.no_grad():
        network.predict(tokens, observer=calls.append)
        assert calls[0].bias.slopes != calls[1].bias.slopes
        assert fused_attention(calls[0], "native").firsts[0, :2, -1].min() > 2700


def test_settings_that_do_not_go_together_are_refused():
    config = NetworkConfig(50)
    for changes in ({"late_sink": True}, {"layer_slopes": True, "position": "t5"}, {"head_size": 0}):
        with pytest.raises(UserError, match=next(iter(changes)).replace("_", "-")):
            replace(config, **changes)


@torch.no_grad()
def test_interpolation_divides_each_layers_slopes():
    network, calls = small_model(layer_slopes=True).decoder, []
    network.layers[1].self_attn.position.set_slopes(torch.tensor([1, 0.5, 0.1, 0.02]))
    with adapting.adapted(network, Scoring(interpolate_slopes=True), 4 * network.config.tokens_per_sample):
        network.predict(random_tokens(1, 9), observer=calls.append)
    assert list(calls[1].bias.slopes) == pytest.approx([0.25, 0.125, 0.025, 0.005])
