"""Models of `transformers` as checkpoints. The oracle is the same model in `transformers`."""

import json
import sys
from statistics import fmean

import pytest
import tokenizers
import torch
import transformers
from helpers import alibi_lm, evaluate, refusal, run
from random_models import LINES, TEXT, ids_of, naive_losses, their_model

import alibi_plugin
from alibi_plugin.interop.export import export

AS_SAVED = TEXT + "e\u0301 <unk> with no last line end"
PROMPT = "It was late in the autumn when the two travellers came\n\ndown from the"
ONLY_EOS = {"eos_token": "<|endoftext|>"}
LLAMA = {"intermediate_size": 64, "num_key_value_heads": 2, "max_position_embeddings": 512}
FALCON_RW = {"alibi": True, "multi_query": False, "parallel_attn": False, "max_position_embeddings": 512}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(AS_SAVED)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("bloom", {}),
        ("bloom", {"num_attention_heads": 8, "tie_word_embeddings": False, "layer_norm_epsilon": 0.01, "spare_ids": 5}),
        ("mpt", {"specials": ONLY_EOS, "attn_config": {"softmax_scale": 0.9}}),
        ("mpt", {"attn_config": {"clip_qkv": 0.5}}),
        ("gpt2", {"specials": ONLY_EOS, "n_positions": 512, "n_inner": 80}),
        ("llama", LLAMA | {"rope_parameters": {"rope_theta": 500.0}, "attention_bias": True, "mlp_bias": True}),
        ("llama", LLAMA | {"tie_word_embeddings": True, "head_dim": 12, "hidden_act": "gelu_pytorch_tanh"}),
        ("mistral", LLAMA | {"sliding_window": 37}),
        ("qwen2", LLAMA | {"specials": ONLY_EOS}),
        ("qwen3", LLAMA | {"specials": ONLY_EOS, "head_dim": 16, "rms_norm_eps": 0.01}),
        ("falcon", FALCON_RW | {"bias": True}),
    ],
)
def test_a_converted_model_equals_transformers(kind, options, text, tmp_path, capsys, monkeypatch):
    theirs, tokenizer = their_model(tmp_path / "model", kind, **options)
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    assert "checked in transformers" in capsys.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
    # Falcon would round slope × position to bfloat16. Its six slopes here are powers of two.
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda x: x)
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
    assert model.generate("It was\nlate", 8) == tokenizer.decode(written[0, 1:]).split(tokenizer.eos_token)[0]
    alibi_lm("export --path", tmp_path / "a.pt", "--out", tmp_path / "again")


def test_mpts_own_slopes_are_kept_and_what_we_lack_is_refused(tmp_path, capsys):
    their_model(tmp_path / "steep", "mpt", num_attention_heads=4, attn_config={"alibi_bias_max": 16})
    alibi_lm("convert --path", tmp_path / "steep", "--out", tmp_path / "a.pt")
    assert "ignores this model's alibi_bias_max" in capsys.readouterr().out
    assert alibi_plugin.load(tmp_path / "a.pt").network.config.slopes == (2**-4, 2**-8, 2**-12, 2**-16)
    their_model(tmp_path / "normed", "mpt", attn_config={"qk_ln": True})
    assert "qk_ln" in refusal(capsys, "convert --path", tmp_path / "normed", "--out", tmp_path / "b.pt")
    assert not (tmp_path / "b.pt").exists()


@pytest.mark.parametrize(
    ("kind", "options", "named"),
    [
        ("llama", LLAMA | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}, "rope_type"),
        ("llama", LLAMA | {"hidden_act": "mish"}, "mish"),
        ("qwen2", LLAMA | {"use_sliding_window": True}, "use_sliding_window"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx"),
        ("falcon", FALCON_RW | {"parallel_attn": True}, "parallel_attn"),
        ("gpt_neox", {"intermediate_size": 64}, "gpt_neox"),
    ],
)
def test_a_setting_that_we_lack_is_refused_by_name(kind, options, named, tmp_path, capsys):
    their_model(tmp_path / "model", kind, **options)
    assert named in refusal(capsys, "convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    assert not (tmp_path / "a.pt").exists()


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


def llama_2_tokenizer():
    """Three special tokens, none for padding, and 256 bytes. Text can have each other id."""
    trained = tokenizers.SentencePieceBPETokenizer()
    trained.train_from_iterator(LINES, 150, special_tokens=[], show_progress=False)
    model = json.loads(trained.to_str())["model"]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"]]
    ids = {piece: index for index, piece in enumerate(pieces)}
    return transformers.LlamaTokenizer(ids, [*map(tuple, model["merges"])], add_bos_token=True)


def test_a_tokenizer_without_spare_ids_converts(tmp_path):
    tokenizer = llama_2_tokenizer()
    assert tokenizer.pad_token is None and tokenizer.bos_token_id == 1  # which is fairseq's padding
    theirs, _ = their_model(tmp_path / "model", "bloom", vocab_size=len(tokenizer))
    tokenizer.save_pretrained(tmp_path / "model")
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    model, text = alibi_plugin.load(tmp_path / "a.pt"), "It was <s> late in 東京 </s> <unk>\n"
    ids = tokenizer(text).input_ids
    assert {0, 1, 2} <= {*ids[1:]} and model.codec.prompt_ids(text) == ids[1:]
    assert [-each for each in model.score(text).log_probs] == pytest.approx(naive_losses(theirs, ids, 512), abs=1e-4)


@pytest.mark.parametrize("format", ["transformers", "bloom"])
@pytest.mark.parametrize(
    ("kind", "specials", "padding"), [("bloom", None, "<pad>"), ("mpt", ONLY_EOS, "<|endoftext|>")]
)
@torch.no_grad()
def test_its_exports_pad_and_generate_as_the_original(format, kind, specials, padding, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)  # it may be another test's
    monkeypatch.syspath_prepend(tmp_path / "modules")
    theirs, their_tokenizer = their_model(tmp_path / "model", kind, specials)
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    alibi_lm("export --format", format, "--path", tmp_path / "a.pt", "--out", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out", trust_remote_code=True)
    assert tokenizer.pad_token == padding
    texts = [PROMPT, f"w1 {tokenizer.eos_token} w2"]
    rows = [torch.tensor([ids_of(their_tokenizer, text)]) for text in texts]
    wanted = torch.cat([theirs(row).logits[0].log_softmax(-1) for row in rows])
    for side in ("right", "left"):
        batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
        found = model(**batch).logits[batch.attention_mask.bool()].log_softmax(-1)
        tolerance = 5e-3 if (kind, format) == ("mpt", "bloom") else 1e-4  # BLOOM has no exact GELU
        torch.testing.assert_close(found, wanted, atol=tolerance, rtol=0)
    for beams in (1, 3):
        options = {"max_new_tokens": 6, "min_new_tokens": 6, "num_beams": beams}
        ending = options | {"eos_token_id": tokenizer.eos_token_id}
        alone = [theirs.generate(row, attention_mask=torch.ones_like(row), **ending)[0, -6:] for row in rows]
        assert torch.equal(model.generate(**batch, **options)[:, -6:], torch.stack(alone))
    assert torch.equal(model.generate(rows[1], **options)[0, -6:], alone[1])  # with no mask, no token is padding


WITHOUT_FAIRSEQ = """
import sys

sys.modules.update(dict.fromkeys(["fairseq", "fairseq_cli", "hydra", "omegaconf"]))
from alibi_plugin.cli import main

for kind in ("bloom", "mpt"):
    assert main(f"convert --path {kind} --out {kind}.pt".split()) == 0
assert main("export --format bloom --path mpt.pt --out again".split()) == 0
"""


def test_converting_needs_no_fairseq(tmp_path):
    for kind in ("bloom", "mpt"):
        their_model(tmp_path / kind, kind)
    (tmp_path / "script.py").write_text(WITHOUT_FAIRSEQ)
    assert run("python", "script.py", cwd=tmp_path).count("checked in transformers") == 3
