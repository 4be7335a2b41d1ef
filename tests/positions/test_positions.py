import math
import re

import pytest
import torch
from helpers import METHODS, ROOT, evaluate, fairseq_train, random_tokens, run, small_model, train_words
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.evaluation.adapting import adapted
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.network import DecodingState
from alibi_plugin.positions import POSITIONS, Position, PositionSettings, register_position

CPU = torch.device("cpu")


def method(name, **settings):
    torch.manual_seed(0)
    return POSITIONS[name](PositionSettings(heads=4, width=32, length=16, **settings))


def table(position, length=300):
    return position.bias(length, CPU, torch.float32).table[:, :length]


def test_rotary_matches_transformers():
    from transformers.models.gptj import modeling_gptj as gptj

    x = torch.randn(2, 4, 50, 8)
    sin, cos = gptj.create_sinusoidal_positions(60, 8)[None, 10:].chunk(2, dim=-1)
    expected = gptj.apply_rotary_pos_emb(x.transpose(1, 2), sin, cos).transpose(1, 2)
    assert_close(method("rotary").rotate(x, start=10), expected, atol=1e-5, rtol=0)


def test_rotary_scores_depend_only_on_distance_even_a_billion_tokens_in():
    rotary, (q, k) = method("rotary"), torch.randn(2, 1, 4, 20, 8)
    near, far = (rotary.rotate(q, start) @ rotary.rotate(k, start).mT for start in (0, 10**9))
    assert_close(far, near, atol=1e-5, rtol=0)


def test_t5_matches_transformers():
    from transformers import T5Config
    from transformers.models.t5.modeling_t5 import T5Attention

    ours = method("t5")
    theirs = T5Attention(T5Config(num_heads=4, is_decoder=True), has_relative_attention_bias=True, layer_idx=0)
    theirs.relative_attention_bias.weight = ours.weight
    assert torch.equal(table(ours), theirs.compute_bias(300, 300)[0, :, -1].flip(-1))


def test_options_reach_their_method():
    assert method("t5", options="buckets=8, max-distance=20").weight.shape == (8, 4)
    turned = method("rotary", options="base=100").rotate(torch.tensor([1.0, 0]).repeat(1, 1, 1, 4), start=1)
    assert turned[0, 0, 0, 1::2].tolist() == pytest.approx([math.sin(100 ** (-pair / 4)) for pair in range(4)])


def test_kerple_is_the_log_form():
    kerple = method("kerple")
    for head, (r1, r2) in enumerate(zip(kerple.r1.tolist(), kerple.r2.tolist(), strict=True)):
        assert table(kerple)[head].tolist() == pytest.approx([-r1 * math.log(1 + r2 * d) for d in range(300)], rel=1e-5)


def test_custom_slopes_and_interpolation():
    alibi = method("alibi", slopes=(1.0, 0.5, 0.0, -0.25))
    assert table(alibi)[:, 8].tolist() == [-8, -4, 0, 2]
    alibi.interpolate(4)
    assert table(alibi)[:, 8].tolist() == [-2, -1, 0, 0.5]


def test_trainable_slopes_start_as_the_papers_and_get_gradients():
    alibi = method("alibi", trainable_slopes=True)
    assert_close(table(alibi), table(method("alibi")))
    assert torch.autograd.grad(table(alibi).sum(), alibi.log_factor)[0].lt(0).all()


def test_half_precision_does_not_round_the_slopes():
    slopes = (0.3, 0.07, 0.011, 0.0013)
    assert method("alibi", slopes=slopes).bfloat16().bias(9, CPU, torch.bfloat16).slopes == slopes


def test_learned_refuses_lengths_beyond_its_table():
    with pytest.raises(UserError, match="learned has a table of 700 positions and can't take 701"):
        small_model(position="learned")(random_tokens(1, 701))


@pytest.mark.parametrize("position", [name for name in METHODS if name != "learned"])
@torch.no_grad()
def test_long_inputs_need_no_full_matrix(position):
    model, time = small_model(position=position, decoder_layers=1), 5000
    with torch.profiler.profile(profile_memory=True) as profile:
        assert model.decoder.predict(random_tokens(1, time)).features.isfinite().all()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < time * time / 4


def test_a_name_can_be_taken_only_once():
    with pytest.raises(UserError, match="already exists"):
        register_position("alibi", Position)


@pytest.mark.slow
@pytest.mark.parametrize(("example", "name"), [(0, "sqrt"), (1, "gated")])
def test_the_docs_examples_of_new_methods_train_and_score(corpus, tmp_path, example, name):
    page = (ROOT / "docs" / "adding-a-method.md").read_text()
    (tmp_path / "my_methods").mkdir()
    (tmp_path / "my_methods" / "__init__.py").write_text(re.findall(r"```python\n(.*?)```", page, re.S)[example])
    run("fairseq-train", *train_words(corpus, "run", "--user-dir my_methods --position", name), cwd=tmp_path)
    scored = run("alibi-lm", "eval", corpus, "--user-dir my_methods --path run/checkpoint_last.pt", cwd=tmp_path)
    assert len(re.findall(rf"{name} +16 +\d+", scored)) == 5
    with pytest.raises(UserError, match="pass the --user-dir that registers it"):
        fairseq_train(corpus, tmp_path / "again", "--position sqrt")


@pytest.mark.parametrize("kind", ["linear", "ntk", "yarn"])
@pytest.mark.parametrize(
    ("size", "base", "trained", "length"), [(16, 1e4, 64, 1024), (64, 500, 512, 1300), (8, 1e4, 4, 9)]
)
def test_rope_scaling_gives_the_attention_scores_of_transformers(kind, size, base, trained, length):
    llama = pytest.importorskip("transformers.models.llama.modeling_llama")
    rope = {"rope_type": "dynamic" if kind == "ntk" else kind, "rope_theta": base}
    rope |= {"factor": 1.0 if kind == "ntk" else length / trained}
    rope |= {"original_max_position_embeddings": trained} if kind == "yarn" else {}
    limit = trained if kind == "ntk" else length
    config = llama.LlamaConfig(
        hidden_size=size, num_attention_heads=1, max_position_embeddings=limit, rope_parameters=rope
    )
    q, k = torch.randn(2, 1, 1, length, size, generator=torch.Generator().manual_seed(0))
    halves = [torch.cat([x[..., 0::2], x[..., 1::2]], -1) for x in (q, k)]  # its pairs are half a head apart
    theirs = llama.apply_rotary_pos_emb(*halves, *llama.LlamaRotaryEmbedding(config)(q, torch.arange(length)[None]))
    sizes = {"decoder_embed_dim": size, "decoder_attention_heads": 1, "tokens_per_sample": trained}
    network = small_model(position="rotary", position_options=f"base={base}", **sizes).decoder
    with adapted(network, Scoring(rope_scaling=kind), length):
        ours = [network.embed_positions.rotate(x, 0) for x in (q, k)]
    torch.testing.assert_close(ours[0] @ ours[1].mT, theirs[0] @ theirs[1].mT, atol=5e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["linear", "ntk", "yarn"])
def test_rope_scaling_changes_only_rotary_models_beyond_their_training_length(corpus, trained, tmp_path, kind):
    words = [corpus, "--path", trained("--position rotary"), trained(), "--lengths 64,16"]
    plain, scaled = (evaluate(tmp_path, *words, flags) for flags in ("", f"--rope-scaling {kind}"))
    assert [a["nll"] != b["nll"] for a, b in zip(plain, scaled, strict=True)] == [True, False, False, False]
    assert [row["rope_scaling"] for row in scaled] == [kind, kind, None, None]


@pytest.mark.parametrize("exponent", [-9.0, -1.0, 2.0])
@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_bam_keeps_its_gradients_where_its_bias_is_enormous(exponent, backend):
    grads, tokens = [], random_tokens(2, 200)
    for dtype, name in ((torch.float32, backend), (torch.float64, "reference"), (torch.float16, backend)):
        network = small_model(position="bam", scalable_softmax=True, attention_backend=name).decoder.to(dtype)
        power_law = network.layers[0].self_attn.position
        torch.nn.init.constant_(power_law.exponent, exponent)
        grads.append(torch.autograd.grad(network.loss(tokens, tokens) / 400, list(power_law.parameters())))
    torch.testing.assert_close(grads[0], grads[1], atol=1e-5, rtol=1e-3, check_dtype=False)
    torch.testing.assert_close(grads[2], grads[1], atol=5e-3, rtol=0, check_dtype=False)


@torch.no_grad()
def test_fox_keeps_its_nearest_keys_apart_after_a_long_stream():
    network, tokens = small_model(position="fox", attention_window=8).decoder, random_tokens(1, 40)
    state = DecodingState(2, 1)
    network.predict(tokens, state)
    for cache in state.kv_caches:
        cache.slots["sums"].latest(8).sub_(1e7)
    torch.testing.assert_close(
        network.predict(tokens, state).features, network.predict(tokens.repeat(1, 2)).features[:, 40:]
    )
