import json
import math
import sys
from statistics import fmean

import pytest
import tokenizers
from helpers import alibi_lm, chain_text, evaluate, refusal
from random_models import TEXT, ids_of, naive_losses, our_checkpoint, their_model

from alibi_plugin.data import corpus
from alibi_plugin.evaluation.texts import Source
from alibi_plugin.interop.baselines import Repository
from alibi_plugin.text import hf_tokenizer as whole
from alibi_plugin.text.codec import TextCodec

AS_SAVED = TEXT + "e\u0301 <unk> with no last line end"
ONLY_EOS = {"eos_token": "<|endoftext|>"}


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(AS_SAVED)
    return tmp_path / "text.txt"


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("gpt2", {"n_positions": 64, "specials": ONLY_EOS}),
        ("llama", {"max_position_embeddings": 64, "intermediate_size": 32, "spare_ids": 7}),
        ("mpt", {"max_seq_len": 64, "spare_ids": 2, "specials": ONLY_EOS | {"pad_token": "madeupword0000"}}),
    ],
)
def test_a_model_of_transformers_scores_as_in_a_naive_loop(kind, options, text, tmp_path):
    model, tokenizer = their_model(tmp_path / "model", kind, **options)
    ours, ids = our_checkpoint(tmp_path / "a.pt"), ids_of(tokenizer, AS_SAVED)
    words = ("--text", text, "--lengths 16,64,128 --plot", tmp_path / "plot.png")
    rows = evaluate(tmp_path, "--path", ours, tmp_path / "model", *words)
    assert [row["position"] for row in rows] == ["alibi"] * 3 + [kind] * 3
    for row in rows[3:5]:
        losses = naive_losses(model, ids, row["length"])
        assert (row["tokens"], row["nll"]) == (len(losses), pytest.approx(fmean(losses), abs=1e-5))
        assert row["bits_per_byte"] == pytest.approx(sum(losses) / len(AS_SAVED.encode()) / math.log(2), abs=1e-5)
        assert row["ratio_to_first"] is None
    assert rows[5]["nll"] is None and "at most 64" in rows[5]["note"]


def test_it_gets_the_same_text_however_that_is_given(text, tmp_path):
    model, tokenizer = their_model(tmp_path / "model", "gpt2", n_positions=64)
    words = ("--path", tmp_path / "model", "--lengths 32")
    (clean,) = evaluate(tmp_path, *words, "--text", text)
    text.write_bytes(AS_SAVED.replace("\n", "\r\n").encode("utf-16"))
    assert evaluate(tmp_path, *words, "--text", text)[0]["nll"] == clean["nll"]
    (first,) = evaluate(tmp_path, *words, "--text", text, "--first-tokens 50")
    ids = ids_of(tokenizer, AS_SAVED)[:51]
    assert first["bits_per_byte"] == pytest.approx(
        sum(naive_losses(model, ids, 32)) / len(tokenizer.decode(ids[1:])) / math.log(2)
    )

    (texts := tmp_path / "texts").mkdir()
    (texts / "train.txt").write_text(chain_text(200, 7))
    (texts / "valid.txt").write_text(TEXT)
    alibi_lm("prepare", texts, "--vocab-size 400 --unwrap no --destdir", tmp_path / "data")
    (split,) = evaluate(tmp_path, tmp_path / "data", *words)
    assert split["nll"] == pytest.approx(fmean(naive_losses(model, ids_of(tokenizer, TEXT), 32)))

    (texts / "train.txt").write_text(TEXT)
    evaluate(tmp_path, *words, "--text", texts, "--per-document", tmp_path / "documents.json")
    documents = json.loads((tmp_path / "documents.json").read_text())["results"]
    assert [each["tokens"] for each in documents] == [split["tokens"]] * 2


def test_the_first_tokens_of_a_split_are_those_of_the_whole_and_the_rest_is_not_read(tmp_path, monkeypatch):
    _, tokenizer = their_model(tmp_path / "model", "gpt2")
    (texts := tmp_path / "texts").mkdir()
    (texts / "train.txt").write_text(TEXT * 40)
    (texts / "valid.txt").write_text(chain_text(9, 7))
    alibi_lm("prepare", texts, "--vocab-size 400 --unwrap no --destdir", tmp_path / "data")
    vocabulary = whole.whole_text_vocabulary(Repository(tmp_path / "model").tokenizer(), len(tokenizer), "model")
    wanted = ids_of(tokenizer, TEXT * 40)[1:]
    decode, decoded = TextCodec.decode, {}
    monkeypatch.setattr(corpus, "_DECODED_AT_ONCE", 7)
    for first in (None, 1, 3000):
        seen = decoded[first] = []
        monkeypatch.setattr(TextCodec, "decode", lambda self, ids, seen=seen: seen.extend(ids) or decode(self, ids))
        stream = Source(tmp_path / "data", "train", first_tokens=first).tokens(vocabulary)
        assert stream.ids.tolist() == wanted[:first]
    assert len(decoded[1]) < len(decoded[3000]) < len(decoded[None]) / 2


def test_the_weights_are_read_once_and_their_hash_does_not_depend_on_the_dtype(text, tmp_path, monkeypatch):
    their_model(tmp_path / "model", "gpt2")
    loads, load = [], Repository.model
    monkeypatch.setattr(Repository, "model", lambda *args: loads.append(1) or load(*args))
    words = ("--path", tmp_path / "model", "--text", text, "--lengths 16,32")
    full, _ = evaluate(tmp_path, *words)
    assert len(loads) == 1
    half, _ = evaluate(tmp_path, *words, "--dtype bfloat16")
    assert (half["dtype"], half["checkpoint_sha256"]) == ("bfloat16", full["checkpoint_sha256"])
    assert half["nll"] != full["nll"] == pytest.approx(half["nll"], rel=0.02)


def test_context_takes_it_beside_a_checkpoint(text, tmp_path):
    model, tokenizer = their_model(tmp_path / "model", "gpt2", n_positions=32)
    words = ("--text", text, "--lengths 16,32,64 --targets 4 --json", tmp_path / "a.json", "--plot", tmp_path / "a.png")
    alibi_lm("context --path", our_checkpoint(tmp_path / "a.pt"), tmp_path / "model", *words)
    rows = json.loads((tmp_path / "a.json").read_text())["results"]
    ids = ids_of(tokenizer, AS_SAVED)
    stops = range(64, len(ids), 4)
    stop = stops[len(stops) // 2]
    for row in rows[3:5]:
        losses = naive_losses(model, ids[stop - row["length"] : stop + 1], row["length"])[-4:]
        assert row["nll"] == pytest.approx(fmean(losses), abs=1e-5)
        size = len(tokenizer.decode(ids[stop - 3 : stop + 1]))
        assert row["bits_per_byte"] == pytest.approx(sum(losses) / size / math.log(2), abs=1e-5)
    assert rows[0]["bits_per_byte"] and rows[5]["nll"] is None


def test_what_cannot_be_scored_is_refused(text, tmp_path, capsys, monkeypatch):
    their_model(tmp_path / "gpt2", "gpt2")
    their_model(tmp_path / "bert", "bert", intermediate_size=32)
    alibi_lm("export --path", our_checkpoint(tmp_path / "a.pt"), "--out", tmp_path / "coded")
    words = ("eval --lengths 16 --text", text, "--path")
    assert "sees later tokens" in refusal(capsys, *words, tmp_path / "bert")
    assert "--trust-remote-code" in refusal(capsys, *words, tmp_path / "coded")
    for option in ("--stream", "--cache", "--interpolate-slopes", "--attention-window 8"):
        assert option.split()[0] in refusal(capsys, *words, tmp_path / "gpt2", option)
    their_model(tmp_path / "bloom", "bloom")
    assert "half precision" in refusal(capsys, *words, tmp_path / "bloom", "--dtype bfloat16")
    assert "gpt2, llama" in refusal(capsys, "convert --path", tmp_path / "bert", "--out", tmp_path / "b.pt")
    assert "not a file" in refusal(capsys, *words, tmp_path / "gpt2" / "typo")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (tmp_path / "gpt2" / name).unlink()
    assert "tokenizer" in refusal(capsys, *words, tmp_path / "gpt2")
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "alibi-plugin[transformers]" in refusal(capsys, *words, tmp_path / "bert")


def test_an_export_scores_as_its_checkpoint(tmp_path):
    (text := tmp_path / "text.txt").write_text(TEXT + "a <pad> <unk>\n")
    alibi_lm("export --format bloom --path", our_checkpoint(tmp_path / "a.pt"), "--out", tmp_path / "bloom")
    alibi_lm("convert --path", tmp_path / "bloom", "--out", tmp_path / "back.pt")
    paths = (tmp_path / name for name in ("a.pt", "bloom", "back.pt"))
    rows = evaluate(tmp_path, "--text", text, "--lengths 128 --path", *paths)
    first, *others = (row["bits_per_byte"] for row in rows)
    assert not any(row["note"] for row in rows)
    assert others == pytest.approx([first] * 2, abs=1e-5)


@pytest.mark.parametrize("kind", ["ByteLevelBPETokenizer", "SentencePieceBPETokenizer"])
def test_a_long_text_gets_the_ids_of_one_call_though_it_is_tokenized_in_pieces(kind, monkeypatch):
    text = chain_text(60) + " " * 700 + "é中" * 300 + "w" * 900 + chain_text(60, seed=1)
    library = getattr(tokenizers, kind)()
    library.train_from_iterator([text], 330, special_tokens=["<e>"], show_progress=False)
    their = whole.PretrainedTokenizer(library.to_str().encode(), 0, None, None, False)
    codec = whole.WholeTextCodec(whole.whole_text_vocabulary(their, library.get_vocab_size(), "a"))
    monkeypatch.setattr(whole, "_PIECE", 256)
    monkeypatch.setattr(whole, "_OVERLAP", 64)
    stream = codec.read_text(text)
    assert stream.ids.tolist() == library.encode(text).ids
    assert stream.lossless_size == len(text.encode())


def test_documents_get_no_bits_per_byte_where_the_models_read_different_texts(text, tmp_path):
    their_model(tmp_path / "model", "gpt2")
    text.write_text(TEXT + "e\u0301 " * 20)  # which only our tokenizers compose
    paths, table = (our_checkpoint(tmp_path / "a.pt"), tmp_path / "model"), tmp_path / "documents.json"
    rows = evaluate(tmp_path, "--path", *paths, "--text", text, "--lengths 16 --per-document", table)
    assert [row["bits_per_byte"] for row in rows + json.loads(table.read_text())["results"]] == [None] * 4


def test_a_model_whose_tokenizer_adds_a_bos_gets_one_in_every_window(text, tmp_path):
    model, tokenizer = their_model(tmp_path / "model", "llama", intermediate_size=32)
    ids, bos = ids_of(tokenizer, AS_SAVED), tokenizer.bos_token_id
    adding = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", bos)])
    tokenizer.backend_tokenizer.post_processor = adding
    tokenizer.save_pretrained(tmp_path / "model")
    (row,) = evaluate(tmp_path, "--path", tmp_path / "model", "--text", text, "--lengths 16")
    windows = ([bos, *ids[first : first + 16]] for first in range(1, len(ids), 16))
    losses = [loss for window in windows for loss in naive_losses(model, window, 16)]
    assert row["nll"] == pytest.approx(fmean(losses), abs=1e-5)
    assert row["nll"] != pytest.approx(fmean(naive_losses(model, ids, 16)), abs=1e-4)
