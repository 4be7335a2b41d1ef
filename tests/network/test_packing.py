"""`--document-mask`: documents that share a row are computed as if each had its own."""

import pytest
import torch
import user_method  # noqa: F401
from helpers import (
    METHODS,
    Unjoined,
    alibi_lm,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    random_tokens,
    refusal,
    small_model,
)
from oracles import naive_beam, naive_losses, perplexity
from torch.testing import assert_close

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.evaluation.scoring import stream_losses
from alibi_plugin.network import Decoding, DecodingState, generate
from alibi_plugin.probes.inspection import inspect_model

PAD, EOS = 1, 2
MODELS = {method: {"position": method} for method in METHODS} | {
    "gates": {"position": "forgetting", "position_options": "sharpen=true", "key_shift": True, "kv_heads": 2},
    "window": {"attention_window": 6, "key_shift": True},
    "sdpa": {"attention_backend": "sdpa"},
}
each_model = pytest.mark.parametrize("flags", MODELS.values(), ids=MODELS)


def documents(*lengths, seed=0):
    """Each as a model is given it: </s> first and last, and between its lines."""
    parts = [random_tokens(length, seed=seed + number) for number, length in enumerate(lengths)]
    for part in parts:
        part[::9] = part[-1] = EOS
        part[-2] = 7
    return parts


@each_model
def test_packed_documents_have_the_outputs_and_gradients_of_separate_ones(flags):
    packed, separate = (small_model(**flags, document_mask=masked).decoder.train() for masked in (True, False))
    parts = documents(20, 3, 150, 70)
    outs = packed(torch.cat(parts)[None])[0], torch.cat([separate(part[None])[0] for part in parts], dim=1)
    got, wanted = (
        (out, *torch.autograd.grad(out.square().mean(), list(network.parameters())))
        for out, network in zip(outs, (packed, separate), strict=True)
    )
    assert_close(got, wanted, atol=1e-4, rtol=1e-4)


@each_model
@pytest.mark.parametrize("step", [1, 7])
@torch.no_grad()
def test_cached_decoding_with_left_padding_equals_each_rows_full_pass(flags, step):
    network = small_model(**flags, document_mask=True).decoder
    padded = torch.cat([torch.full((12,), PAD), *documents(5, 25, seed=5)])
    tokens, state = torch.stack([torch.cat(documents(14, 7, 21)), padded]), DecodingState(2, 2)
    cached = torch.cat([network.predict(part, state).features for part in tokens.split(step, dim=1)], dim=1)
    for row, together, in_steps in zip(tokens, network.predict(tokens).features, cached, strict=True):
        alone = network.predict(row[None, row != PAD]).features[0]
        assert_close([together[row != PAD], in_steps[row != PAD]], [alone, alone], atol=1e-4, rtol=0)


@pytest.mark.slow
def test_beams_that_end_a_document_keep_their_own_boundaries():
    model, prompts = small_model(words=6, document_mask=True, key_shift=True), [[4, 5, EOS], [5, EOS, EOS, 4, 4], []]
    assert generate(model.decoder, prompts, Decoding(9, beam=12)) == [naive_beam(model, x, 9, 12) for x in prompts]


@pytest.mark.parametrize(("length", "batch_tokens", "ranks"), [(3, 4, 3), (40, 33, 2)])
def test_a_stream_equals_one_pass_with_that_window(length, batch_tokens, ranks):
    flags, ids = MODELS["gates"] | {"document_mask": True}, torch.cat(documents(30, 4, 60, 37))[1:].numpy()
    network = small_model(**flags).decoder
    shares = [Unjoined(network.device, rank, ranks) for rank in range(ranks)]
    losses = sum(stream_losses(network, ids, length, batch_tokens, share, lambda _: None) for share in shares)
    windowed = small_model(**flags, attention_window=length, attention_backend="reference")
    assert losses == pytest.approx(naive_losses(windowed, ids, 130, 130).numpy(), abs=1e-4)


def test_a_sink_score_counts_only_the_queries_of_the_first_document():
    network = small_model(document_mask=True, alibi_slopes="-50,-50,-50,-50").decoder
    inspection = inspect_model(network, ["word"] * 60, torch.cat(documents(16, 16, 33)).numpy(), 64, 1)
    assert [head["sink"] for head in inspection["heads"]] == [1] * 8
    assert inspection["uniform_sink"] == 4 / 16


@pytest.fixture(scope="module")
def masked(tmp_path_factory):
    """A folder with texts, their marked corpus and a run."""
    folder = tmp_path_factory.mktemp("masked")
    for first, (split, count) in enumerate({"train": 60, "valid": 4}.items()):
        (folder / split).mkdir()
        for number in range(count):
            (folder / split / f"{number}.txt").write_text(chain_text(3, 100 * first + number))
    flags = "--tokenizer none --mark-documents --destdir"
    alibi_lm("prepare", folder / "train", "--valid", folder / "valid", flags, folder / "data")
    fairseq_train(folder / "data", folder / "run", "--document-mask --max-update 20")
    return folder


@pytest.mark.slow
def test_both_scorers_mask_documents(masked, tmp_path):
    checkpoint = masked / "run/checkpoint_last.pt"
    packed, from_text = (
        evaluate(tmp_path, *source, "--path", checkpoint, "--lengths 1000")[0]["perplexity"]
        for source in ([masked / "data"], ["--text", masked / "valid"])
    )
    model = alibi_plugin.load(checkpoint)
    scores = [model.score(path.read_text() + "\n") for path in (masked / "valid").iterdir()]
    separate = perplexity(-torch.tensor([each for score in scores for each in score.log_probs]))
    upstream = fairseq_eval_lm(masked / "data", checkpoint, "--tokens-per-sample 1000")
    assert [packed, from_text, upstream] == pytest.approx([separate] * 3, rel=1e-5)


@pytest.mark.slow
def test_an_unmarked_corpus_is_refused(masked, corpus, tmp_path, capsys):
    with pytest.raises(UserError, match="prepare it with --mark-documents"):
        fairseq_train(corpus, tmp_path / "run", "--document-mask")
    flags = "--tokenizer none --destdir"
    alibi_lm("prepare", masked / "train", "--valid", masked / "valid", flags, tmp_path / "data")
    (tmp_path / "data/dict.txt").write_bytes((masked / "data/dict.txt").read_bytes())
    checkpoint = masked / "run/checkpoint_last.pt"
    assert "--mark-documents" in refusal(capsys, "eval", tmp_path / "data", "--path", checkpoint, "--lengths 16")
    assert "--mark-documents" in refusal(
        capsys, "inspect", tmp_path / "data", "--path", checkpoint, "--out", tmp_path / "a"
    )
    with pytest.raises(UserError, match="prepare it with --mark-documents"):
        fairseq_eval_lm(tmp_path / "data", checkpoint)


def test_a_blank_line_within_a_text_hides_nothing(masked):
    model = alibi_plugin.load(masked / "run/checkpoint_last.pt")
    assert model.score("w1 w2\n\n \nw3\n") == model.score("w1 w2\nw3")
    parted, joined, alone = model.log_likelihood([(text, " w4") for text in ("w1\n\n \nw3", "w1\nw3", "w3")])
    assert parted == pytest.approx(joined, abs=1e-6) and parted != pytest.approx(alone, abs=1e-4)
    assert model.generate("w1\n\nw2", 20) == model.generate("w1\nw2", 20).replace("\n", "\n\n", 1)
