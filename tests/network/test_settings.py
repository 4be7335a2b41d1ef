"""What follows from a setting's declaration, and what a network need not share with fairseq's."""

from argparse import ArgumentParser

import pytest
import torch
from helpers import random_tokens
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.network import Decoding, DecodingState, NetworkConfig, Transformer, generate
from alibi_plugin.network.config import DECLARATIONS, FLAGS, Declaration
from alibi_plugin.options import EOS, PAD, flag

SIZES = {"decoder_layers": 2, "decoder_embed_dim": 32, "decoder_ffn_embed_dim": 32, "decoder_attention_heads": 2}


def network(**settings):
    torch.manual_seed(0)
    return Transformer(NetworkConfig(60, **SIZES | settings)).eval()


def test_each_setting_has_a_flag_with_its_help():
    AlibiLanguageModel.add_args(parser := ArgumentParser())
    for name in set(FLAGS) - {"tokens_per_sample", "max_target_positions", "add_bos_token"}:  # the task has these
        action = parser._option_string_actions[flag(name)]
        assert DECLARATIONS[name].help in (None, action.help)


def test_a_format_holds_only_the_settings_that_are_declared_for_it(monkeypatch):
    config = NetworkConfig(60, kv_heads=2, dropout=0.3, pointer=True)
    assert config.beyond_format("plain") == ["pointer"]
    assert config.beyond_format("a new one") == ["kv_heads", "pointer"]
    monkeypatch.setitem(DECLARATIONS, "pointer", Declaration(formats=("a new one",)))
    assert config.beyond_format("plain", "a new one") == []
    monkeypatch.setitem(DECLARATIONS, "kv_heads", Declaration())
    assert config.beyond_format("plain") == ["kv_heads", "pointer"]


@pytest.mark.slow
@pytest.mark.parametrize("parts", [{}, {"pointer": True, "document_mask": True}])
def test_a_vocabulary_needs_no_spare_ids(parts):
    """Its twin has the usual four, and the same weights in another order."""
    usual, own = network(**parts), network(pad_id=-1, bos_id=None, eos_id=59, **parts)
    usual_ids = torch.arange(60).roll(-3)  # by own id
    assert usual_ids[59] == EOS
    weights = usual.state_dict()
    own.load_state_dict(weights | {name: x[usual_ids] for name, x in weights.items() if len(x.shape) and len(x) == 60})
    tokens = torch.tensor([[-1, -1, 59, 0, 1, 2, 59, 59, 1, 3], [59, 1, 1, 0, 7, 1, 2, 3, -1, -1]])
    twins = usual_ids[tokens].masked_fill(tokens == -1, PAD)
    assert_close(own(tokens)[tokens >= 0], usual(twins)[..., usual_ids][tokens >= 0])
    assert_close(own.loss(tokens[1:, :-1], tokens[1:, 1:]), usual.loss(twins[1:, :-1], twins[1:, 1:]))
    written = generate(own, [[1], [1, 0, 2]], Decoding(400, temperature=50))
    assert {0, 1, 2, 3} <= {*written[0], *written[1]}


@pytest.mark.parametrize("pad_id", [-1, 1, 25])
def test_only_the_padding_has_an_adaptive_embedding_that_does_not_learn(pad_id):
    embedding = network(adaptive_input=True, adaptive_input_cutoff="20,40", pad_id=pad_id).embed_tokens
    embedding(torch.arange(60)).sum().backward()
    learns = torch.cat([words.weight.grad.any(1) for words, _ in embedding.embeddings])
    assert learns.tolist() == [index != pad_id for index in range(60)]


def test_an_adaptive_band_without_dimensions_is_refused():
    with pytest.raises(UserError, match=r"^--adaptive-input-factor 4 leaves the rarest words none of the 32"):
        network(adaptive_input=True, adaptive_input_cutoff="10,20,30")


def test_a_network_that_predicts_only_common_words_generates_them():
    (written,) = generate(network(output_vocabulary=10, fillers=(58, 59)), [[30]], Decoding(200, temperature=50))
    assert {*written} == {*range(2, 10)}


@pytest.mark.parametrize("windows", [(3, 5), (5, 2), (None, 3)])
@pytest.mark.parametrize("parts", [{}, {"position": "fox", "document_mask": True, "key_shift": True}])
def test_each_layer_may_have_its_own_window(windows, parts):
    hybrid, tokens = network(**parts), random_tokens(2, 14)
    tokens[0, :2] = PAD
    for layer, window in zip(hybrid.layers, windows, strict=True):
        layer.self_attn.window = window
    hybrid.predict(tokens, observer=(calls := []).append)
    assert tuple(call.window for call in calls) == windows
    state = DecodingState(2, 2)
    in_steps = torch.cat([hybrid(part, state) for part in tokens.split(1, dim=1)], dim=1)
    assert_close(in_steps[tokens != PAD], hybrid(tokens)[tokens != PAD])
    assert [len(kv_cache) for kv_cache in state.kv_caches] == [window or 14 for window in windows]
