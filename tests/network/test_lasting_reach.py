"""With QK-norm and ALiBi, the KV cache drops the keys that no later query can need."""

import math

import pytest
import torch
from helpers import random_tokens
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention.reach import lasting_reach
from alibi_plugin.network import Decoding, DecodingState, NetworkConfig, SelfAttention, Transformer, generate
from alibi_plugin.options import PAD
from alibi_plugin.positions.alibi import Alibi
from alibi_plugin.probes.inspection import describe_kv_cache, inspect_model

SETTINGS = {"decoder_layers": 2, "decoder_embed_dim": 32, "decoder_ffn_embed_dim": 32, "decoder_attention_heads": 4}
SETTINGS |= {"qk_norm": True, "alibi_slopes": "2,1.5,1,0.5"}


@torch.no_grad()
def network(**settings):
    torch.manual_seed(0)
    made = Transformer(NetworkConfig(60, **SETTINGS | settings)).eval()
    for weight in made.parameters():
        weight += 0.2 * torch.randn_like(weight)
    return made


def held_bytes(state):
    buffers = [history._buffer for each in state.kv_caches for history in (each._keys, each._values)]
    return sum(each.nbytes for each in [*buffers, state.bias.table])


@pytest.mark.parametrize("seed", range(5))
def test_the_worst_keys_beyond_it_weigh_under_float32s_rounding_and_it_is_nearly_tight(seed):
    """The query lies along its largest gain. Its near keys all point away from it, and its far keys towards it."""
    draw = torch.Generator().manual_seed(seed)
    q_gain, k_gain = torch.randn(4, 16, generator=draw), torch.randn(2, 16, generator=draw)
    slopes = (0.02 + torch.rand(4, generator=draw)).tolist()
    reach, distance = lasting_reach(q_gain, k_gain, slopes), torch.arange(20_000, dtype=torch.float64)

    def dropped_weight(head, kept):
        best = 16 * (q_gain[head] * k_gain[head // 2]).abs().max().item() / math.sqrt(16)
        return (torch.where(distance < kept, -best, best) - slopes[head] * distance).softmax(0)[kept:].sum()

    assert max(dropped_weight(head, reach) for head in range(4)) < 2**-24
    assert max(dropped_weight(head, int(0.8 * reach)) for head in range(4)) > 2**-24


@pytest.mark.parametrize(
    "parts",
    [
        {},
        {"kv_heads": 2, "key_shift": True, "alibi_trainable_slopes": True},
        {"document_mask": True, "attention_backend": "sdpa"},
        {"pointer": True, "attention_backend": "reference"},
    ],
)
@torch.inference_mode()
def test_the_cache_stops_growing_and_gives_a_full_pass(parts):
    model, tokens, state = network(**parts), random_tokens(2, 500), DecodingState(2, 2)
    tokens[0, :7] = PAD
    steps = [model(part, state) for part in tokens[:, :200].split(50, dim=1)]
    sizes = []
    for half in tokens[:, 200:].split(150, dim=1):
        steps += [model(token, state) for token in half.split(1, dim=1)]
        sizes.append(held_bytes(state))
    assert sizes[1] <= sizes[0] and [len(each) for each in state.kv_caches] == model.lasting_reaches()
    assert_close(torch.cat(steps, dim=1)[tokens != PAD], model(tokens)[tokens != PAD], atol=1e-4, rtol=0)


def test_beams_are_those_of_a_whole_cache(monkeypatch):
    model, prompts = network(), [random_tokens(1, size)[0].tolist() for size in (130, 150)]
    found = generate(model, prompts, Decoding(60, beam=3))
    monkeypatch.setattr(SelfAttention, "lasting_reach", lambda *_: None)
    assert found == generate(model, prompts, Decoding(60, beam=3))


@pytest.mark.parametrize(
    "settings",
    [
        {"qk_norm": False},
        {"scalable_softmax": True},
        {"alibi_slopes": "2,1,1,0"},
        {"position": "rotary", "alibi_slopes": None},
        {"position": "fox", "alibi_slopes": None},
    ],
)
@torch.inference_mode()
def test_without_a_proof_every_key_is_kept(settings):
    network(**settings)(random_tokens(1, 1), state := DecodingState(2, 1))
    assert [each.reach for each in state.kv_caches] == [None, None]


@torch.inference_mode()
def test_a_step_builds_no_table_and_the_first_copies_no_prompt(monkeypatch):
    model, state = network(qk_norm=False), DecodingState(2, 1)
    model(random_tokens(1, 400), state)
    buffer = state.kv_caches[0]._keys._buffer
    monkeypatch.delattr(Alibi, "current_slopes")
    for token in random_tokens(1, 90).split(1, dim=1):
        model(token, state)
    assert state.kv_caches[0]._keys._buffer is buffer


@torch.inference_mode()
def test_a_long_prompts_buffer_is_given_back():
    model, state = network(), DecodingState(2, 1)
    for part in random_tokens(1, 2001).split(2000, dim=1):
        model(part, state)
    assert [each._keys._buffer.size(2) for each in state.kv_caches] == [reach + 64 for reach in model.lasting_reaches()]


def test_a_cache_goes_on_in_another_mode_and_passes_gradients_back():
    model, tokens = network(), random_tokens(2, 110)
    tokens[0, :3] = PAD
    whole = model(tokens)[:, 100:]
    with torch.inference_mode():
        model(tokens[:, :100], state := DecodingState(2, 2))
    with torch.no_grad():
        state.reorder(torch.tensor([1, 0]))
        assert_close(model(tokens[:, 100:].flip(0), state), whole.flip(0))
    model(tokens[:, :100], state := DecodingState(2, 2))
    ends, weights = (model(tokens[:, 100:], state), whole), list(model.parameters())
    assert_close(*(torch.autograd.grad(each[..., 5].mean(), weights) for each in ends), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_slopes_that_change_in_mid_text_apply_or_are_refused():
    def last_step(model):
        model(tokens[:, :20], state := DecodingState(model.num_layers, 1))
        model.embed_positions.interpolate(4)
        return model(tokens[:, 20:], state)

    tokens = random_tokens(1, 21)
    one_layer = network(qk_norm=False, decoder_layers=1)  # no bias has gone into its keys
    assert_close(last_step(one_layer), one_layer(tokens)[:, 20:])
    with pytest.raises(UserError, match="interpolate before it begins"):
        last_step(network())


def test_inspect_reports_the_size_that_generation_holds():
    model, state = network(kv_heads=2), DecodingState(2, 1)
    with torch.inference_mode():
        for part in random_tokens(1, 301).split(300, dim=1):
            model(part, state)
    held = sum(2 * each._keys.latest(301).nbytes for each in state.kv_caches)
    found = inspect_model(model, [*map(str, range(60))], random_tokens(1, 40)[0].numpy(), 16, 1)["kv_cache"]
    assert (found["bytes_per_token"], found["most_bytes"]) == (2 * 2 * 16 * 4, held)
    assert f"no layer keeps over {max(map(len, state.kv_caches))} tokens" in describe_kv_cache(found)


def test_inspect_counts_only_the_global_layers_of_a_hybrid_as_growing():
    described = describe_kv_cache({"bytes_per_token": 1000, "most_tokens": [8, 8, 8, None], "most_bytes": None})
    assert "0.25 kB a token after 8 tokens: all tokens are kept in 1 of the 4 layers" in described
