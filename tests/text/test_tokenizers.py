"""Text survives the tokenizer, and bits per byte is given only where it is fair."""

import io
import math
import shutil
import unicodedata
from unittest import mock

import pytest
import sentencepiece
import tokenizers
from helpers import alibi_lm, chain_text, evaluate, fairseq_train, refusal, text_of
from hypothesis import given
from hypothesis import strategies as st
from tokenizer_files import INDENTED, merging_json

import alibi_plugin
from alibi_plugin.data import binarizing, prepare, scratch
from alibi_plugin.data.corpus import read_split
from alibi_plugin.text import codec, encoding
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.tokenizers import HuggingFace
from alibi_plugin.text.vocabulary import Vocabulary

AWKWARD = "def f():\n    return  1\t# 10⁶ m²  \n\n \n船到了吗？（东边）ｆｕｌｌ\u200c\u00a0\x0c\u2028 <s> <pad> <unk>\n"


def byte_level_json(path):
    tokenizer = tokenizers.ByteLevelBPETokenizer(dropout=0.5)
    tokenizer.train_from_iterator(
        [chain_text(50)], vocab_size=400, special_tokens=["<s>", "<pad>", "</s>"], show_progress=False
    )
    tokenizer.enable_truncation(5)
    tokenizer.save(str(path))
    return path


@pytest.fixture(scope="module", params=["sentencepiece", "huggingface"])
def lossless(request, texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lossless")
    (folder / "valid.txt").write_text(AWKWARD * 20)
    flags = (
        ["--vocab-size 400"]
        if request.param == "sentencepiece"
        else ["--tokenizer-model", byte_level_json(folder / "t.json")]
    )
    alibi_lm("prepare", texts / "train.txt", "--valid", folder / "valid.txt", *flags, "--destdir", folder / "data")
    return folder / "data"


@pytest.mark.slow
@given(
    st.lists(st.text(" \tw1") | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff▁")), max_size=9),
    st.integers(1, 40),
)
def test_any_text_decodes_to_itself_however_it_is_cut(lossless, parts, chunk):
    model, text = TextCodec(Vocabulary.from_folder(lossless)), unicodedata.normalize("NFC", "".join(parts) + ".\n")
    with mock.patch.object(encoding, "CHUNK_CHARS", chunk):
        assert model.decode(model.read_text(text).ids.tolist()) == text


def test_the_corpus_holds_the_text_as_given_even_where_long_lines_are_cut(lossless, tmp_path, monkeypatch):
    assert text_of(lossless, "valid") == AWKWARD * 20
    monkeypatch.setattr(binarizing, "CHUNK_BYTES", 50)
    monkeypatch.setattr(scratch, "_LOOK_AHEAD", 8)
    (tmp_path / "valid.txt").write_text(text := AWKWARD.replace("\n", " ") * 20 + "\n")
    alibi_lm("prepare", tmp_path, "--srcdict", lossless / "dict.txt", "--workers 1 --destdir", tmp_path / "out")
    assert text_of(tmp_path / "out", "valid") == text


def test_a_tokenizer_json_gives_its_own_pieces_untruncated(texts, tmp_path):
    alibi_lm("prepare", texts, "--tokenizer-model", byte_level_json(tmp_path / "t.json"), "--destdir", tmp_path / "out")
    theirs, symbols = (
        tokenizers.Tokenizer.from_file(str(tmp_path / "t.json")),
        Vocabulary.from_folder(tmp_path / "out").symbols,
    )
    theirs.no_truncation()
    theirs.model.dropout = None
    expected = [
        x for line in (texts / "valid.txt").read_text().splitlines() for x in (*theirs.encode(line).tokens, "</s>")
    ]
    assert [symbols[token] for token in read_split(tmp_path / "out", "valid").ids] == expected


@pytest.mark.parametrize("kind", ["llama", "metaspace", "bytes"])
def test_a_tokenizer_json_keeps_indentation(kind, tmp_path):
    theirs, path = merging_json(kind), tmp_path / "t.json"
    theirs.save(str(path))
    (tmp_path / "train").write_text("a w1\n" * 9)
    (tmp_path / "valid").write_text(INDENTED)
    texts = tmp_path / "train", "--valid", tmp_path / "valid", "--workers 1 --tokenizer-model", path
    alibi_lm("prepare", *texts, "--destdir", tmp_path / "new")
    assert text_of(tmp_path / "new", "valid") == INDENTED

    # A dictionary that exists was made with the file as it is, which gives one space and none the same pieces.
    shutil.copyfile(tmp_path / "new" / "dict.txt", tmp_path / "dict.txt")
    alibi_lm("prepare", *texts, "--srcdict", tmp_path / "dict.txt", "--destdir", tmp_path / "old")
    assert text_of(tmp_path / "old", "valid") == INDENTED.replace(" *", "*")
    recorded = HuggingFace(path.read_bytes())
    assert all(recorded.tokenize(line) == theirs.encode(line).tokens for line in INDENTED.splitlines())


def test_a_model_with_carriage_returns_in_its_pieces_as_llama_2_has(texts, tmp_path):
    lines, model = (texts / "valid.txt").read_text().splitlines(), io.BytesIO()
    options = {
        "vocab_size": 60,
        "normalization_rule_name": "identity",
        "user_defined_symbols": [";\r", "\r"],
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, model_type="bpe", **options
    )
    (tmp_path / "t.model").write_bytes(model.getvalue())
    alibi_lm("prepare", texts, "--tokenizer-model", tmp_path / "t.model", "--destdir", tmp_path / "out")
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    assert len(read_split(tmp_path / "out", "valid").ids) == sum(len(theirs.encode(line)) + 1 for line in lines)
    vocabulary = Vocabulary.from_folder(tmp_path / "out")
    assert vocabulary.symbols == vocabulary.dictionary.symbols
    assert TextCodec(vocabulary).decode([vocabulary.ids["<#3>"]]) == ";\r"


def test_the_old_normalisation_is_an_option(texts, tmp_path):
    (tmp_path / "valid").write_text("  10⁶\t m²！\n")
    flags = "--vocab-size 400 --normalize nfkc --destdir"
    alibi_lm("prepare", texts / "train.txt", "--valid", tmp_path / "valid", flags, tmp_path / "out")
    assert text_of(tmp_path / "out", "valid") == "106 m2!\n"


@pytest.mark.parametrize("text", ["a 1\nb c 2\r\n\u00a0 0\na 3 #fairseq:overwrite\n", "\ufeffx -1 \n 4"])
def test_dictionaries_are_read_as_fairseq_reads_them(text):
    vocabulary = Vocabulary({"dict.txt": text.encode()}, "dict.txt")
    assert (vocabulary.symbols, vocabulary.ids) == (vocabulary.dictionary.symbols, vocabulary.dictionary.indices)


def test_ctrl_c_while_the_sample_is_read_is_an_interruption(texts, tmp_path, monkeypatch, capsys):
    def sample(*_):
        yield "some words"
        raise KeyboardInterrupt

    monkeypatch.setattr(prepare, "_sample", sample)
    assert refusal(capsys, "prepare", texts, "--destdir", tmp_path / "out").endswith("interrupted")


@pytest.mark.slow
def test_bits_per_byte_is_withheld_for_unknown_words(texts, tmp_path, caplog):
    alibi_lm("prepare", texts, "--tokenizer moses --destdir", tmp_path / "data")
    checkpoint = fairseq_train(tmp_path / "data", tmp_path / "run", "--max-update 1")
    (tmp_path / "new").write_text("w1 extraordinarily w2\n")
    (known,), (unknown,) = (
        evaluate(tmp_path, "--text", x, "--path", checkpoint, "--lengths 2")
        for x in (texts / "test.txt", tmp_path / "new")
    )
    assert known["bits_per_byte"] > 1
    assert unknown["bits_per_byte"] is unknown["word_perplexity"] is None
    assert "the tokens leave out some of the text" in caplog.text


@pytest.mark.slow
def test_the_first_tokens_have_bits_per_byte_and_cost_only_their_own_text(lossless, tmp_path, monkeypatch):
    model = alibi_plugin.load(fairseq_train(lossless, tmp_path / "run", "--max-update 1"))
    tokens, read, tokenize = len(model.score(AWKWARD).tokens), [], codec.tokenize
    monkeypatch.setattr(
        codec, "tokenize", lambda tokenizer, text, *more: read.append(len(text)) or tokenize(tokenizer, text, *more)
    )
    (tmp_path / "long").write_bytes(AWKWARD.encode() * 100_000 + b"\xff is never reached")
    for source in ({"data": lossless}, {"text": tmp_path / "long"}):
        (row,) = model.evaluate(**source, lengths=[16], first_tokens=tokens)
        assert row.bits_per_byte == pytest.approx(row.nll * tokens / len(AWKWARD.encode()) / math.log(2))
    assert sum(read) <= encoding.CHUNK_CHARS


def test_a_corpus_from_another_tokenizer_than_the_models_is_refused(lossless, tmp_path, capsys):
    checkpoint = fairseq_train(lossless, tmp_path / "run", "--max-update 1")
    evaluate(tmp_path, lossless, "--path", checkpoint, "--lengths 16")
    settings = shutil.copytree(lossless, tmp_path / "words") / "tokenizer-settings.json"
    settings.write_text('{"format_version": 1, "name": "none", "language": "en", "unwrap": "no"}')
    assert "another tokenizer" in refusal(capsys, "eval", tmp_path / "words", "--path", checkpoint, "--lengths 16")
