"""BLOOM and MPT models as checkpoints. The oracle is the same model in `transformers`."""

import json
from statistics import fmean

import pytest
import torch
import transformers
from helpers import alibi_lm, evaluate, refusal
from random_models import TEXT, naive_losses, their_model

import alibi_plugin
from alibi_plugin.interop.export import export

AS_SAVED = TEXT + "e\u0301 <unk> with no last line end"
PROMPT = "It was late in the autumn when the two travellers came\n\ndown from the"
ONLY_EOS = {"eos_token": "<|endoftext|>"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(AS_SAVED)
    return tmp_path / "text.txt"


def ids_of(tokenizer, text):
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    return [start, *tokenizer(text, add_special_tokens=False).input_ids]


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("bloom", {"num_attention_heads": 8, "tie_word_embeddings": False, "layer_norm_epsilon": 0.01, "spare_ids": 5}),
        ("mpt", {"specials": ONLY_EOS, "attn_config": {"softmax_scale": 0.9}}),
        ("mpt", {"attn_config": {"clip_qkv": 0.5}}),
    ],
)
def test_a_converted_model_equals_transformers(kind, options, text, tmp_path, capsys):
    theirs, tokenizer = their_model(tmp_path / "model", kind, **options)
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    assert "checked in transformers" in capsys.readouterr().out
    model, ids = alibi_plugin.load(tmp_path / "a.pt"), ids_of(tokenizer, AS_SAVED)
    losses = naive_losses(theirs, ids, 512)
    assert len(losses) > 1024
    assert [-each for each in model.score(AS_SAVED, 512).log_probs] == pytest.approx(losses, abs=1e-4)
    assert evaluate(tmp_path, "--text", text, "--lengths 512 --path", tmp_path / "a.pt")[0]["nll"] == pytest.approx(
        fmean(losses)
    )
    never = list(model.network.config.fillers)
    prompt = torch.tensor([ids_of(tokenizer, "It was\nlate")])
    written = theirs.generate(prompt, max_new_tokens=8, suppress_tokens=never, eos_token_id=None)
    assert model.generate("It was\nlate", 8) == tokenizer.decode(written[0, 1:])
    alibi_lm("export --path", tmp_path / "a.pt", "--out", tmp_path / "again")


def test_mpts_own_slopes_are_kept_and_what_we_lack_is_refused(tmp_path, capsys):
    their_model(tmp_path / "steep", "mpt", num_attention_heads=4, attn_config={"alibi_bias_max": 16})
    alibi_lm("convert --path", tmp_path / "steep", "--out", tmp_path / "a.pt")
    assert "ignores this model's alibi_bias_max" in capsys.readouterr().out
    assert alibi_plugin.load(tmp_path / "a.pt").network.config.slopes == (2**-4, 2**-8, 2**-12, 2**-16)
    their_model(tmp_path / "normed", "mpt", attn_config={"qk_ln": True})
    assert "qk_ln" in refusal(capsys, "convert --path", tmp_path / "normed", "--out", tmp_path / "b.pt")
    assert not (tmp_path / "b.pt").exists()


def changed_mpt(folder, attention, **others):
    settings = json.loads((folder / "config.json").read_text()) | others
    settings["attn_config"] |= attention
    (folder / "config.json").write_text(json.dumps(settings))


def test_an_mpt_converts_however_its_numbers_are_spelt(tmp_path, capsys):
    theirs, tokenizer = their_model(tmp_path / "mpt", "mpt", attn_config={"clip_qkv": 1.0})
    attention = {"clip_qkv": 1, "attn_pdrop": 0.1, "alibi_bias_max": 8.0}
    changed_mpt(tmp_path / "mpt", attention, embedding_fraction=1, expansion_ratio=4.0)
    alibi_lm("convert --path", tmp_path / "mpt", "--out", tmp_path / "a.pt")
    wanted = naive_losses(theirs, [tokenizer.bos_token_id, *tokenizer(PROMPT).input_ids], 512)
    assert alibi_plugin.load(tmp_path / "a.pt").score(PROMPT).nll == pytest.approx(fmean(wanted), abs=1e-4)
    words = ("convert --path", tmp_path / "mpt", "--out", tmp_path / "b.pt")
    changed_mpt(tmp_path / "mpt", {"sliding_window_size": 8})
    assert "has sliding_window_size" in refusal(capsys, *words)
    changed_mpt(tmp_path / "mpt", {"clip_qkv": "six"})
    assert "six" in refusal(capsys, *words)


@pytest.mark.parametrize(("kind", "specials"), [("bloom", None), ("mpt", {"eos_token": "<|endoftext|>"})])
def test_a_converted_model_and_its_export_stop_at_its_eos(kind, specials, tmp_path):
    theirs, tokenizer = their_model(tmp_path / "theirs", kind, specials, spare_ids=4)
    start = tokenizer.bos_token or tokenizer.eos_token
    texts = ["It was late", "the two travellers came down"]
    rows = [torch.tensor([tokenizer(f"{start}{text}{tokenizer.eos_token} and more").input_ids]) for text in texts]
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        sum(theirs(row, labels=row).loss for row in rows).backward()
        optimizer.step()
    theirs.save_pretrained(tmp_path / "theirs")
    alibi_lm("convert --path", tmp_path / "theirs", "--out", tmp_path / "a.pt")
    model = alibi_plugin.load(tmp_path / "a.pt")
    for options in ({}, {"beam": 3}, {"temperature": 0.1}, {"stop_at_newline": True}):
        assert model.generate(["It was", "the two"], 30, **options) == texts
    export(model.checkpoint, "bloom", tmp_path / "out")
    writer = transformers.pipeline("text-generation", str(tmp_path / "out"))
    assert writer("It was", max_new_tokens=30, do_sample=False)[0]["generated_text"] == texts[0]
