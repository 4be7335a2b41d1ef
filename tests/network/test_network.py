"""The plain torch network: its optional parts, and position methods with a part in each layer."""

import math
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
import user_method
from helpers import (
    Unjoined,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    random_tokens,
    run,
    small_model,
    train_words,
    weights,
)
from oracles import naive_beam, naive_losses, paper_slopes, pointer_mixture
from torch.testing import assert_close

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.attention import DecayBias, DistanceBias
from alibi_plugin.devices import Ranks
from alibi_plugin.evaluation.scoring import stream_losses, window_losses
from alibi_plugin.network import Decoding, DecodingState, generate
from alibi_plugin.network import Transformer as Network
from alibi_plugin.positions import POSITIONS, LayerPosition, Position
from alibi_plugin.probes.bayes import new_learner
from alibi_plugin.probes.inspection import inspect_model
from alibi_plugin.probes.position_bias import RetrievalNetwork
from alibi_plugin.probes.settings import BayesSettings, PositionBiasSettings

PAD = 1
PARTS = {
    "kv heads": {"kv_heads": 2},
    "qk norm": {"qk_norm": True},
    "key shift": {"key_shift": True},
    "rms": {"norm": "rms"},
    "gated": {"gated_ffn": True, "activation_fn": "silu"},
    "gates": {"position": "forgetting"},
}
PARTS["all"] = {name: value for flags in PARTS.values() for name, value in flags.items()}
PARTS |= {
    "fox": {"position": "fox"},
    "fox from alibi, scalable": {"position": "fox", "position_options": "from-alibi=true", "scalable_softmax": True},
    "bam": {"position": "bam"},
    "bam, scalable": {"position": "bam", "scalable_softmax": True, "kv_heads": 2},
    "nape": {"position": "nape"},
    "alibi, scalable": {"scalable_softmax": True},
    "none, scalable": {"position": "none", "scalable_softmax": True},
    "pointer": {"pointer": True},
}
MORE = {
    "rotary": PARTS["all"] | {"position": "rotary", "scalable_softmax": True, "pointer": True},
    "sharpened": PARTS["all"] | {"position_options": "sharpen=true"},
}
each_part = pytest.mark.parametrize("flags", PARTS.values(), ids=PARTS)
each_model = pytest.mark.parametrize("flags", (PARTS | MORE).values(), ids=PARTS | MORE)


def by_hand(network, tokens):
    """(T, V) log-probabilities from the weights alone, a head at a time."""
    w, config, time = dict(network.named_parameters()), network.config, len(tokens)
    seen = torch.arange(1, time + 1, dtype=torch.float64)[:, None]
    distance = seen - seen.T

    def linear(x, name):
        return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

    def unit(x):
        return x / (x.square().mean(-1, keepdim=True) + 1e-5).sqrt()

    def norm(x, name):
        centred = x if config.norm == "rms" else x - x.mean(-1, keepdim=True)
        return unit(centred) * w[f"{name}.weight"] + w.get(f"{name}.bias", 0)

    def head(x, at, index):
        group = index // (4 // (config.kv_heads or 4))
        q, k, v = (
            linear(x, f"{at}.{r}_proj")[:, 8 * i : 8 * i + 8] for r, i in zip("qkv", (index, group, group), strict=True)
        )
        if config.key_shift:
            share = linear(x, f"{at}.key_shift")[:, group, None].sigmoid()
            k = share * torch.cat([0 * k[:1], k[:-1]]) + (1 - share) * k
        if config.qk_norm:
            q, k = unit(q) * w[f"{at}.q_gain"][index], unit(k) * w[f"{at}.k_gain"][group]
        if config.position == "nape" and index >= 2:
            q = q * (1 + w[f"{at}.position.growth"][index - 2]) * (seen + 1).log()
        scores = q @ k.T / math.sqrt(8) + bias(x, f"{at}.position", index)
        if config.scalable_softmax:
            scores = scores * (1 + w[f"{at}.scalable_softmax.growth"][index]) * seen.log()
        return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v

    def bias(x, at, index):
        if config.position in ("forgetting", "fox"):
            start = -math.log(math.exp(paper_slopes(4)[index]) - 1) if config.position_options else 0
            level = (linear(x, at if config.position == "fox" else f"{at}.gate")[:, index] + start).sigmoid().log()
            return level.cumsum(0)[:, None] - level.cumsum(0)
        if config.position == "bam":
            return -w[f"{at}.log_scale"][index].exp() * (distance.abs() + 1e-5) ** w[f"{at}.exponent"][index]
        return -{"alibi": paper_slopes(4), "nape": [1, 1 / 2, 0, 0], "none": [0] * 4}[config.position][index] * distance

    x = w["embed_tokens.weight"][tokens] * math.sqrt(32)
    for at in ("layers.0", "layers.1"):
        inputs = norm(x, f"{at}.self_attn_layer_norm")
        x = x + linear(torch.cat([head(inputs, f"{at}.self_attn", i) for i in range(4)], 1), f"{at}.self_attn.out_proj")
        inputs = norm(x, f"{at}.final_layer_norm")
        hidden = linear(inputs, f"{at}.fc1")
        hidden = hidden * hidden.sigmoid() * linear(inputs, f"{at}.fc_gated") if config.gated_ffn else hidden.relu()
        x = x + linear(hidden, f"{at}.fc2")
    features = norm(x, "layer_norm")
    ordinary = linear(features, "output_projection").softmax(-1)
    return (pointer_mixture(network, features, ordinary, tokens) if config.pointer else ordinary).log()


@each_part
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_loss_and_gradients_follow_the_formulas(flags, checkpointed):
    network = small_model(**flags, checkpoint_activations=checkpointed).decoder.train()
    exact, tokens = small_model(**flags).decoder.double(), random_tokens(301)
    losses = (
        network.loss(tokens[None, :-1], tokens[None, 1:]) / 300,
        F.nll_loss(by_hand(exact, tokens[:-1]), tokens[1:]),
    )
    got, wanted = (
        (loss, *torch.autograd.grad(loss, list(each.parameters())))
        for loss, each in zip(losses, (network, exact), strict=True)
    )
    assert_close(got, wanted, atol=2e-5, rtol=1e-4, check_dtype=False)


def test_the_second_derivative_of_the_loss_is_right():
    network = small_model(attention_backend="reference", share_decoder_input_output_embed=True).decoder.double()
    tokens, weight = random_tokens(2, 9), network.embed_tokens.weight
    losses = network.loss(tokens, tokens), F.nll_loss(Network.forward(network, tokens).mT, tokens, reduction="sum")
    grads = (torch.autograd.grad(loss, weight, create_graph=True)[0] for loss in losses)
    assert_close(*(torch.autograd.grad(grad.square().sum(), weight) for grad in grads))


@torch.inference_mode()
def test_a_hook_on_the_output_layer_applies_to_any_number_of_tokens():
    model, tokens = small_model(), random_tokens(1, 9)
    for _ in range(2):
        assert_close(model(tokens[:, :2])[0], model(tokens)[0][:, :2], atol=1e-5, rtol=0)
        model.decoder.output_projection.register_forward_hook(lambda module, inputs, logits: logits / 2)


@each_model
@pytest.mark.parametrize("window", [None, 1, 7])
@torch.no_grad()
def test_cached_decoding_with_left_padding_equals_each_rows_full_pass(flags, window):
    network, tokens = small_model(**flags, attention_window=window).decoder, random_tokens(3, 700 if not window else 90)
    tokens[1, :5] = tokens[2, :30] = PAD
    state, sizes = DecodingState(2, 3), [9, 1, 20, 1, 1, tokens.size(1) - 36, 1, 2, 1]
    cached = torch.cat([Network.forward(network, part, state) for part in tokens.split(sizes, dim=1)], dim=1)
    for row, together, in_steps in zip(tokens, Network.forward(network, tokens), cached, strict=True):
        alone = Network.forward(network, row[None, row != PAD])[0]
        assert_close([together[row != PAD], in_steps[row != PAD]], [alone, alone], atol=1e-4, rtol=0)


@each_model
def test_beam_search_equals_a_naive_one(flags):
    model, prompts = small_model(**flags), [[], random_tokens(30).tolist(), [7, 9, 2, 5]]
    assert generate(model.decoder, prompts, Decoding(8, beam=3)) == [naive_beam(model, each, 8, 3) for each in prompts]


@each_model
@pytest.mark.parametrize(("length", "batch_tokens", "ranks"), [(1, 50, 2), (3, 4, 3), (40, 33, 1)])
def test_a_stream_equals_one_pass_with_that_window(flags, length, batch_tokens, ranks):
    network, ids = small_model(**flags).decoder, random_tokens(130).numpy()
    shares = [Unjoined(network.device, rank, ranks) for rank in range(ranks)]
    losses = sum(stream_losses(network, ids, length, batch_tokens, share, lambda _: None) for share in shares)
    windowed = small_model(**flags, attention_window=length, attention_backend="reference")
    assert losses == pytest.approx(naive_losses(windowed, ids, 130, 130).numpy(), abs=1e-4)


@each_model
def test_sliding_windows_equal_the_naive_loop(flags):
    model, ids = small_model(**flags), random_tokens(50).numpy()
    losses = window_losses(model.decoder, ids, 12, 5, 64, Ranks(model.decoder.device), lambda _: None)
    assert losses == pytest.approx(naive_losses(model, ids, 12, 5).numpy(), abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["", "--bf16", "--amp --checkpoint-activations"])
def test_all_parts_go_through_the_commands(corpus, tmp_path, precision):
    flags = "--kv-heads 2 --qk-norm --key-shift --norm rms --gated-ffn --activation-fn silu --position forgetting"
    checkpoint = fairseq_train(corpus, tmp_path, flags, precision, "--position-options sharpen=true --max-update 60")
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths 16")
    assert row["perplexity"] == pytest.approx(fairseq_eval_lm(corpus, checkpoint, "--tokens-per-sample 16"), rel=1e-5)
    assert row["perplexity"] < 50
    assert weights(checkpoint)["decoder.layers.1.self_attn.k_proj.weight"].shape == (16, 32)


@pytest.mark.slow
def test_a_method_with_a_bias_from_the_input_trains_from_a_user_dir(corpus, tmp_path):
    (tmp_path / "mine").mkdir()
    shutil.copyfile(user_method.__file__, tmp_path / "mine/__init__.py")
    run("fairseq-train", *train_words(corpus, "run", "--user-dir mine --position forgetting"), cwd=tmp_path)
    checkpoint = tmp_path / "run/checkpoint_last.pt"
    printed = run("alibi-lm", "generate --user-dir mine --prompt w1 --beam 2 --path", checkpoint, cwd=tmp_path)
    assert printed == alibi_plugin.load(checkpoint).generate("w1", beam=2) + "\n"


def test_the_probes_and_inspect_run_a_methods_layer_parts():
    for probe, inputs in (
        (new_learner(BayesSettings(task="bijection", layers=2, width=16), "forgetting", 0), torch.arange(9)[None]),
        (RetrievalNetwork(PositionBiasSettings(pe="forgetting", features=8)), torch.randn(3, 17, 8)),
    ):
        gates = [weight for name, weight in probe.named_parameters() if name.endswith("gate.weight")]
        assert [grad.abs().sum() > 0 for grad in torch.autograd.grad(probe(inputs).square().sum(), gates)] == [True] * 2
    network = small_model(**PARTS["all"]).decoder
    for attention in (layer.self_attn for layer in network.layers):
        for weight in (attention.q_gain, attention.position.gate.weight, attention.position.gate.bias):
            torch.nn.init.zeros_(weight)
    for head in inspect_model(network, ["word"] * 60, random_tokens(200).numpy(), 100, 1)["heads"]:
        assert (head["slope"], head["mean_distance"]) == pytest.approx((math.log(2), 1), rel=1e-4)


@pytest.mark.slow
def test_a_warm_start_draws_a_new_methods_parts_and_later_loads_keep_the_saved_ones(corpus, trained, tmp_path):
    tuned = fairseq_train(corpus, tmp_path, "--position forgetting --max-update 1 --finetune-from-model", trained())
    decoder, name = (
        (model := small_model(words=80, position="forgetting")).decoder,
        "layers.0.self_attn.position.gate.bias",
    )
    own = decoder.state_dict()[name].clone()
    with decoder.keeping_own_weights({"position"}):
        model.load_state_dict(weights(tuned))
    assert torch.equal(decoder.state_dict()[name], own)
    model.load_state_dict(weights(tuned))
    assert torch.equal(decoder.state_dict()[name], weights(tuned)[f"decoder.{name}"])


def with_method(monkeypatch, **members):
    monkeypatch.setitem(POSITIONS, "mine", type("Mine", (Position,), members))
    return small_model(position="mine").decoder


def part(forward):
    return {"for_layer": lambda *_: type("Part", (LayerPosition,), {"forward": forward})()}


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"embed": lambda _, positions: torch.ones(9, 32)}, r"Mine.embed must be .* \(2, 9, 32\) here, not \(9, 32\)"),
        ({"rotate": lambda _, x, start: x[:, :1]}, r"Mine.rotate must be .* \(2, 4, 9, 8\)"),
        ({"bias": lambda _, length, *more: torch.ones(length, 4)}, r"Mine.bias's table must be .* \(4, 9\)"),
        ({"bias": lambda _, length, *more: DistanceBias(torch.ones(4, 1))}, r"\(4, 9\) here, not \(4, 1\)"),
        ({"bias": lambda _, length, *more: [0.0]}, "must return a table or None"),
        (part(lambda _, x, q, k, place: (q, k)), "must return q, k and a bias"),
        (part(lambda _, x, q, k, place: (q.mT, k, None)), "Part.forward's q must be"),
        (part(lambda _, x, q, k, place: (q, k, DecayBias(q[..., 0]))), "levels must be float64"),
        (part(lambda _, x, q, k, place: (q, k, DecayBias(x.double()))), r"levels must be .* \(2, 4, 9\)"),
        (part(lambda _, x, q, k, place: (q, k, DistanceBias(torch.ones(4, 9), None, x))), "multiplier must be"),
    ],
)
def test_a_methods_wrong_shapes_are_named(monkeypatch, members, message):
    with pytest.raises(UserError, match=message):
        with_method(monkeypatch, **members).predict(random_tokens(2, 9))


def test_a_bare_table_is_a_bias(monkeypatch):
    slopes, tokens = torch.tensor(paper_slopes(4))[:, None], random_tokens(2, 30)
    network = with_method(monkeypatch, bias=lambda _, length, *more: -slopes * torch.arange(length))
    assert_close(network.predict(tokens).features, small_model().decoder.predict(tokens).features)


def test_an_absolute_rotation_does_not_count_left_padding(monkeypatch):
    scaled = lambda _, x, start: x * torch.arange(start, start + x.size(2)).cos()[:, None]  # noqa: E731
    network, prompts = with_method(monkeypatch, absolute=True, rotate=scaled), [[5], random_tokens(20).tolist()]
    assert generate(network, prompts, Decoding(20)) == [generate(network, [each], Decoding(20))[0] for each in prompts]


WITHOUT_FAIRSEQ = """
import sys
sys.modules["fairseq"] = None
import alibi_plugin.attention, alibi_plugin.positions, alibi_plugin.text.codec, torch
from alibi_plugin.network import Decoding, NetworkConfig, Transformer, generate

torch.manual_seed(0)
network = Transformer(NetworkConfig(12, decoder_layers=1, decoder_embed_dim=16, decoder_attention_heads=2, dropout=0))
optimizer, tokens = torch.optim.Adam(network.parameters(), 0.01), torch.tensor([[2, 4, 5, 6, 7, 8, 9]])
for _ in range(40):
    optimizer.zero_grad()
    network.loss(tokens[:, :-1], tokens[:, 1:]).backward()
    optimizer.step()
print(generate(network.eval(), [[4]], Decoding(5, beam=2)))
print(alibi_plugin.load(sys.argv[1]).score("w1 w2").nll)
"""


@pytest.mark.slow
def test_a_network_trains_decodes_and_loads_without_fairseq(trained):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_FAIRSEQ, trained()], text=True).splitlines()
    assert printed[0] == "[[5, 6, 7, 8, 9]]"
    assert float(printed[1]) == pytest.approx(alibi_plugin.load(trained()).score("w1 w2").nll)


@pytest.mark.slow
def test_the_fairseq_module_is_the_one_that_scores(trained):
    model = alibi_plugin.load(trained("--share-decoder-input-output-embed"), dtype="float64")
    before = model.score("w1 w2").nll
    assert model.model.decoder.dtype == torch.float64
    assert model.model.decoder.output_projection.weight is model.model.decoder.embed_tokens.weight
    assert model.score("w1 w2").nll == before
    model.model.decoder.embed_tokens.weight.data.zero_()
    assert model.score("w1 w2").perplexity == pytest.approx(80)


def test_weights_from_before_fairseq_0_9_load(trained, tmp_path):
    state = torch.load(trained())
    saved = state["model"]
    for at in ("decoder.layers.0", "decoder.layers.1"):
        for kind in ("weight", "bias"):
            saved[f"{at}.self_attn.in_proj_{kind}"] = torch.cat(
                [saved.pop(f"{at}.self_attn.{r}_proj.{kind}") for r in "qkv"]
            )
            saved[f"{at}.layer_norms.2.{kind}"] = saved.pop(f"{at}.final_layer_norm.{kind}")
    saved["decoder.embed_out"] = saved.pop("decoder.output_projection.weight")
    torch.save(state, tmp_path / "old.pt")
    old, new = alibi_plugin.load(tmp_path / "old.pt"), alibi_plugin.load(trained())
    assert old.score("w1 w2") == new.score("w1 w2")
    assert_close(old.checkpoint.build().state_dict(), new.model.state_dict())
