"""The pointer and the neural cache. test_network.py has the pointer's formula, decoding, beams and streams too."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ADAPTIVE,
    TRAIN_LENGTH,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    random_tokens,
    refusal,
    small_model,
    weights,
)
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import cache_mixture, naive_losses, pointer_mixture
from torch.autograd.graph import saved_tensors_hooks
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.data.corpus import read_split
from alibi_plugin.evaluation import adapting
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.network import DecodingState, pointer
from alibi_plugin.network.pointer import NeuralCache

PAD, EOS = 1, 2
BANDS = {"adaptive_softmax_cutoff": "10,30", "adaptive_softmax_factor": 2}
each_output = pytest.mark.parametrize("flags", [{}, BANDS], ids=["plain", "adaptive"])


def copying(kind, **flags):
    network = small_model(pointer=kind != "cache", **flags).decoder
    network.neural_cache = None if kind == "pointer" else NeuralCache(7.0, 0.3, TRAIN_LENGTH)
    return network


def by_hand(network, tokens):
    """(T, V) probabilities."""
    prediction = network.predict(tokens[None])
    features = prediction.features[0]
    mixed = prediction.softmax(features).exp()
    mixed = mixed if network.pointer is None else pointer_mixture(network, features, mixed, tokens)
    return mixed if network.neural_cache is None else cache_mixture(features, mixed, tokens, 7, 0.3, TRAIN_LENGTH)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setitem(pointer._SCORES_AT_ONCE, "cpu", 1)


@each_output
@pytest.mark.parametrize("kind", ["pointer", "cache", "both"])
@torch.no_grad()
def test_the_distribution_is_the_formulas_and_sums_to_one(kind, flags, small_blocks):
    network, tokens = copying(kind, **flags).double(), random_tokens(71, words=20)
    prediction, exact = network.predict(tokens[None, :-1]), by_hand(network, tokens[:-1])
    assert_close(prediction.log_probs()[0], exact.log())
    assert_close(prediction.log_probs().exp().sum(-1), torch.ones(1, 70, dtype=torch.float64))
    assert_close(prediction.nll(tokens[None, 1:])[0], F.nll_loss(exact.log(), tokens[1:], reduction="none"))


@each_output
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_fused_gradients_are_the_formulas(flags, dtype, small_blocks):
    network, exact = copying("pointer", **flags).to(dtype), copying("pointer", **flags).double()
    tokens = random_tokens(2, 50)
    tokens[1, 40:] = PAD
    wanted = sum(
        F.nll_loss(by_hand(exact, row[:-1]).log(), row[1:], reduction="sum") for row in (tokens[0], tokens[1, :40])
    )
    got = network.loss(tokens[:, :-1], tokens[:, 1:])
    pairs = [
        (loss, *torch.autograd.grad(loss, list(each.parameters()))) for loss, each in [(got, network), (wanted, exact)]
    ]
    assert_close(*pairs, atol=2e-4 if dtype == torch.float32 else 1e-9, rtol=1e-4, check_dtype=False)


@each_output
def test_the_second_derivative_is_right(flags):
    network, tokens = copying("pointer", attention_backend="reference", **flags).double(), random_tokens(2, 20)
    weight, log_probs = network.embed_tokens.weight, network.predict(tokens).log_probs()
    losses = network.loss(tokens, tokens), F.nll_loss(log_probs.mT, tokens, reduction="sum")
    grads = (torch.autograd.grad(loss, weight, create_graph=True)[0] for loss in losses)
    assert_close(*(torch.autograd.grad(grad.square().sum(), weight) for grad in grads))


@pytest.mark.slow
@settings(max_examples=25)
@given(
    st.sampled_from(["pointer", "cache", "both"]),
    st.sampled_from([None, 1, 2, 9]),
    st.integers(1, 30),
    st.integers(0, 99),
)
@torch.no_grad()
def test_packed_padded_steps_equal_each_document_alone_and_never_see_the_future(kind, window, step, seed):
    network = copying(kind, document_mask=True, attention_window=window).double()
    first, second = (F.pad(random_tokens(20, words=12, seed=seed + each), (1, 1), value=EOS) for each in (0, 100))
    row, state = F.pad(torch.cat([first, second]), (seed % 5, 0), value=PAD)[None], DecodingState(2, 1)
    in_steps = torch.cat([network.predict(part, state).log_probs() for part in row.split(step, 1)], 1)
    alone = torch.cat([network.predict(each[None]).log_probs() for each in (first, second)], 1)
    assert_close([in_steps[:, -44:], network.predict(row).log_probs()[:, -44:]], [alone, alone])


@pytest.mark.parametrize("kind", ["pointer", "cache"])
@torch.no_grad()
def test_nothing_is_copied_from_beyond_the_window(kind):
    network, tokens = copying(kind, attention_window=5), torch.arange(4, 40)
    prediction = network.predict(tokens[None])
    copied = prediction.copy_attentions[0].of_words(60)[1][0, -1]
    assert copied.isfinite().nonzero().flatten().tolist() == [36, 37, 38, 39]


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.elements = max([self.elements, *(each.numel() for each in tree_leaves(result) if torch.is_tensor(each))])
        return result


@pytest.mark.slow
def test_loss_and_scoring_hold_no_table_of_the_length_by_itself_or_by_the_vocabulary():
    tokens, kept = random_tokens(1, 3000), {False: [], True: []}
    for has_pointer, saved in kept.items():
        network = small_model(words=20_000, pointer=has_pointer).decoder
        with Largest() as largest, saved_tensors_hooks(lambda x, saved=saved: saved.append(x) or x, lambda x: x):
            network.loss(tokens, tokens).backward()
        assert largest.elements < 3000 * 20_000 / 3
    assert sum(map(torch.numel, kept[True])) - sum(map(torch.numel, kept[False])) < 3000**2 / 5
    network.neural_cache = NeuralCache(7.0, 0.3, TRAIN_LENGTH)
    with Largest() as largest, torch.no_grad():
        network.predict(tokens).nll(tokens)
    assert largest.elements < 3000**2 / 10


def test_features_alone_are_refused_as_they_would_bypass_the_pointer():
    network, tokens = copying("pointer"), random_tokens(1, 5)
    with pytest.raises(UserError, match="needs the tokens"):
        network.output_layer(network.predict(tokens).features)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", f"{ADAPTIVE} --criterion fused_cross_entropy --fp16"], ids=["plain", "adaptive"])
def test_upstream_eval_lm_and_ours_score_the_mixture_beyond_the_training_length(corpus, trained, tmp_path, flags):
    checkpoint = trained(f"--pointer {flags}")
    assert weights(checkpoint)["decoder.pointer.log_sharpness"] != 0
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths 64 --stride 40")
    naive = naive_losses(alibi_plugin.load(checkpoint).model, read_split(corpus, "valid").ids, 64, 40)
    window = "--tokens-per-sample 64 --context-window 24"
    upstream = [
        fairseq_eval_lm(corpus, checkpoint, window, more) for more in ("", "--model-overrides {'tokens_per_sample':64}")
    ]
    assert [row["perplexity"], *upstream] == pytest.approx([math.exp(naive.mean())] * 3, rel=1e-5)
    assert row["variant"] == "alibi+pointer"


def test_upstream_generation_uses_the_pointer(corpus, trained):
    from fairseq.models.transformer_lm import TransformerLanguageModel

    checkpoint, prompt = trained("--pointer "), "w1 w5 w9 w1 w5"
    hub = TransformerLanguageModel.from_pretrained(str(checkpoint.parent), checkpoint.name, str(corpus)).eval()
    (best,) = hub.generate(hub.encode(prompt), beam=1, max_len_b=12, min_len=12)
    model, tokens = alibi_plugin.load(checkpoint).network, best["tokens"]
    with torch.no_grad():
        exact = by_hand(model, F.pad(tokens[:-1], (1, 0), value=EOS)).log()
    assert_close(best["positional_scores"], exact.gather(1, tokens[:, None])[:, 0], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_both_criteria_train_it_alike(corpus, tmp_path):
    runs = [
        fairseq_train(corpus, tmp_path / name, "--pointer --optimizer sgd --lr 0.1 --dropout 0 --criterion", name)
        for name in ("label_smoothed_cross_entropy", "fused_cross_entropy")  # the first is fairseq's, with no smoothing
    ]
    assert_close(*map(weights, runs), atol=1e-5, rtol=0)


def test_words_that_it_could_not_predict_are_refused(corpus, tmp_path):
    with pytest.raises(UserError, match="would copy words beyond"):
        fairseq_train(corpus, tmp_path, "--pointer --output-dictionary-size 20")


@pytest.mark.slow
def test_a_warm_start_adds_a_pointer_and_a_new_training_length_moves_it(corpus, trained, tmp_path):
    start = "--pointer --scalable-softmax --max-update 1 --lr 1e-9 --finetune-from-model"
    added = fairseq_train(corpus, tmp_path / "added", start, trained())
    longer = fairseq_train(corpus, tmp_path / "longer", start, added, "--tokens-per-sample 32")
    name, length = "decoder.embed_tokens.weight", "decoder.pointer.train_length"
    assert_close(weights(longer)[name], weights(trained())[name])
    assert_close(*(weights(each)["decoder.pointer.projection.weight"] for each in (added, longer)))
    assert [weights(each)[length] for each in (added, longer)] == [TRAIN_LENGTH, 32]


@pytest.mark.parametrize("mode", ["", "--stride 20", "--stream"])
def test_eval_with_a_cache_is_the_naive_loop(corpus, trained, tmp_path, mode):
    (row,) = evaluate(tmp_path, corpus, "--path", trained(), "--lengths 48 --cache --cache-settings 9,0.25", mode)
    model, ids = alibi_plugin.load(trained(), attention_window=48).model, read_split(corpus, "valid").ids
    model.decoder.neural_cache = NeuralCache(9, 0.25, TRAIN_LENGTH)
    length, stride = {"": (48, 48), "--stride 20": (48, 20), "--stream": (len(ids), len(ids))}[mode]
    assert row["nll"] == pytest.approx(naive_losses(model, ids, length, stride).mean().item(), abs=1e-5)
    assert row["cache"] == {"sharpness": 9, "share": 0.25, "chosen_on": None}


@pytest.mark.parametrize("flags", ["", "--pointer "])
def test_the_chosen_settings_are_the_best_on_the_other_text(trained, tmp_path, monkeypatch, flags):
    monkeypatch.setattr(adapting, "_SHARPNESSES", (2.0, 30.0))
    monkeypatch.setattr(adapting, "_SHARES", (0.0, 0.1, 0.7))
    other, text, model = tmp_path / "other.txt", tmp_path / "text.txt", alibi_plugin.load(trained(flags))
    other.write_text("w3 w60 w9 w41 w17\n" * 30)
    text.write_text(chain_text(9, seed=5))
    (row,) = model.evaluate(text=text, lengths=[40], cache=True, other_text=other)
    losses = {
        (sharpness, share): model.evaluate(text=other, lengths=[40], cache=True, cache_settings=(sharpness, share))[
            0
        ].nll
        for sharpness in (2, 30)
        for share in (0, 0.1, 0.7)
    }
    assert (row.cache["sharpness"], row.cache["share"]) == min(losses, key=losses.get)
    assert row.cache["share"] > 0
    assert model.network.neural_cache is None


@pytest.mark.slow
def test_the_settings_never_come_from_the_scored_text_or_the_train_or_test_split(
    corpus, texts, trained, tmp_path, capsys
):
    def chosen_on(*words):
        return evaluate(tmp_path, *words, "--path", trained(), "--lengths 32 --cache")[0]["cache"]["chosen_on"]

    assert chosen_on(corpus, "--split test").startswith("the valid split")
    for scored in ([], ["--text", texts / "valid.txt"]):
        assert "give --other-text" in refusal(capsys, "eval", corpus, *scored, "--path", trained(), "--cache")
    assert chosen_on("--text", texts / "valid.txt") is None
    words = ["eval", corpus, "--path", trained(), "--other-text", texts / "valid.txt"]
    assert "repeats much of the valid split" in refusal(capsys, *words, "--cache")
    assert "only for choosing" in refusal(capsys, *words)


@pytest.mark.parametrize("given", [(15, 1), (-1, 0.1), (np.nan, 0.1)])
def test_settings_that_give_no_distribution_are_refused(given):
    with pytest.raises(UserError, match="a share under 1"):
        Scoring(cache=True, cache_settings=given)


def test_a_pointer_and_a_cache_together_have_the_gradients_of_their_distribution():
    network, tokens = small_model(pointer=True).decoder, random_tokens(2, 12)
    network.neural_cache = NeuralCache(15, 0.2, 16)
    inputs, target = tokens[:, :-1], tokens[:, 1:]
    losses = network.loss(inputs, target), -network.predict(inputs).log_probs().gather(2, target[..., None]).sum()
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, network.embed_tokens.weight) for loss in losses), atol=1e-4, rtol=0
    )
