"""GGUF files in the real llama.cpp."""

import getpass
import re
import shutil
import subprocess

import pytest
import torch
from helpers import TRAIN_LENGTH, alibi_lm, chain_text, fairseq_train, refusal, words_of
from random_models import TEXT, our_checkpoint, sentencepiece_model

import alibi_plugin
from alibi_plugin.interop.formats.gguf import GGUF
from alibi_plugin.options import EOS

needs_llama = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp on the PATH")

LONG, NEW_TOKENS = 8 * TRAIN_LENGTH, 8
BANDS = {"adaptive_input": True, "adaptive_input_cutoff": "50,100", "adaptive_input_factor": 2}
PLAIN = {
    "6 heads": {"heads": 6, "share_decoder_input_output_embed": True},
    "8 heads": {"heads": 8, "kv_heads": 2, "decoder_ffn_embed_dim": 300, "decoder_output_dim": 32} | BANDS,
    "normalised": {"layernorm_embedding": True, "activation_fn": "gelu_accurate", "decoder_input_dim": 32},
    "1 head": {"heads": 1, "layernorm_embedding": True, "decoder_ffn_embed_dim": 200},
}


def llama(program, *parts, text=()):
    words = [f"llama-{program}", *words_of(*parts), *text]
    return subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=True)


def exported(path):
    alibi_lm("export --format gguf --path", path, "--out", out := path.with_suffix(".gguf"))
    return alibi_plugin.load(path), out


@needs_llama
@pytest.mark.parametrize("name", PLAIN)
def test_llama_cpp_gives_the_checkpoints_logits_and_text(name, tmp_path, capsys):
    model, out = exported(our_checkpoint(tmp_path / "a.pt", **PLAIN[name]))
    assert "checked in llama.cpp" in capsys.readouterr().out
    text = model.codec.decode(model.codec.prompt_ids(TEXT)[:LONG])
    ids, found = [EOS, *model.codec.prompt_ids(text)], GGUF.tool.run(out, text)
    assert found.ids == ids and len(ids) > LONG
    tolerance = 5e-3 if "activation_fn" in PLAIN[name] else 1e-4  # its GELU is a table in float16
    wanted = model.network(torch.tensor([ids]))[0, -1:]
    torch.testing.assert_close(found.logits.log_softmax(1), wanted, atol=tolerance, rtol=0)
    written = llama("simple", "-m", out, "-n", NEW_TOKENS, text=["It was"]).stdout
    assert written.strip() == model.generate("It was", NEW_TOKENS).strip()


@needs_llama
def test_llama_cpp_reads_and_prints_text_as_it_is(tmp_path):
    model, out = exported(our_checkpoint(tmp_path / "a.pt"))
    text = "while it:\n    was(late)\n\n * <s>東京</s> <unk> <pad>\n\tthe  end"
    assert llama("simple", "-m", out, "-n 1", text=[text]).stdout.startswith("\n" + text)
    ids = llama("tokenize", "-m", out, "--ids --prompt", text=[text]).stdout
    assert ids.strip() == str([EOS, *model.codec.prompt_ids(text)])
    assert not re.search(rf"{re.escape(tmp_path.name)}|\b{getpass.getuser()}\b".encode(), out.read_bytes())


@pytest.fixture(scope="module")
def wide(texts, tmp_path_factory):
    """A trained ReLU model whose rows fill Q6_K's blocks of 256."""
    folder = tmp_path_factory.mktemp("wide")
    alibi_lm("prepare", texts, "--vocab-size 400 --workers 1 --destdir", folder / "data")
    sizes = "--decoder-layers 1 --decoder-embed-dim 256 --decoder-ffn-embed-dim 256 --activation-fn relu"
    return exported(fairseq_train(folder / "data", folder, sizes, "--max-update 40 --lr 0.002 --disable-validation"))


@needs_llama
@pytest.mark.parametrize("kind", ["F32", "F16", "Q8_0", "Q6_K"])
def test_a_quantised_file_keeps_its_perplexity_under_the_default_settings(kind, wide, tmp_path):
    model, full = wide
    (tmp_path / "text").write_text(text := chain_text(400, seed=5))
    llama("quantize", full, tmp_path / "small.gguf", kind, 1)
    done = llama("perplexity", "-m", tmp_path / "small.gguf", "-f", tmp_path / "text", "--threads 1")
    theirs = float(re.search(r"\[2\]([\d.]+)", done.stdout)[1])  # after two chunks, since its last lines can get lost
    chunks = torch.tensor([EOS, *model.codec.prompt_ids(text)][:1024]).view(2, 512)
    chunks[:, 0] = EOS  # it starts each chunk anew, and scores the second half
    losses = -model.network(chunks[:, :-1]).detach().gather(2, chunks[:, 1:, None])[:, 256:]
    assert theirs == pytest.approx(float(losses.mean().exp()), rel=0.02)
    assert theirs < 100  # of 400 symbols


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"attention_window": 8}, "--attention-window"),
        ({"activation_fn": "silu"}, "--activation-fn silu"),
        ({"tokenizer": "none"}, "the tokenizer none"),
        ({"tokenizer": "unigram"}, "not BPE"),
        ({"tokenizer": "bpe with nfkc"}, "normalises text"),
        ({"tokenizer": "bpe without bytes"}, "can't spell bytes"),
    ],
)
def test_what_llama_cpp_would_get_wrong_is_refused(flags, reason, tmp_path, capsys):
    path = our_checkpoint(tmp_path / "a.pt", **flags)
    assert reason in refusal(capsys, "export --format gguf --path", path, "--out", tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [path]


def test_a_tokenizer_with_a_space_before_each_line_is_refused(texts, tmp_path, capsys):
    as_given = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    (tmp_path / "t.model").write_bytes(sentencepiece_model(model_type="bpe", byte_fallback=True, **as_given))
    alibi_lm("prepare", texts, "--tokenizer-model", tmp_path / "t.model", "--workers 1 --destdir", tmp_path / "data")
    path = fairseq_train(tmp_path / "data", tmp_path / "run", "--max-update 1 --disable-validation")
    assert "adds a space" in refusal(capsys, "export --format gguf --path", path, "--out", tmp_path / "a.gguf")
