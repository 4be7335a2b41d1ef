"""An export's tokenizer reads text as the checkpoint does, and gives it back."""

import json

import pytest
import random_models
import transformers
from helpers import alibi_lm, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import our_checkpoint, their_model
from tokenizer_files import merging_json

import alibi_plugin
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer
from alibi_plugin.options import EOS
from alibi_plugin.text.codec import TextCodec

CODE = "while it:\n    was(late)\n\n * <s>東京 ø ù ÿ</s> <unk> <pad>\n\tthe  end\n"


def exported(path, format="bloom"):
    alibi_lm("export --format", format, "--path", path, "--out", out := path.with_suffix(".out"))
    return out


def loaded_tokenizer(folder):
    return transformers.PreTrainedTokenizerFast.from_pretrained(folder)


@pytest.mark.parametrize("name", ["bpe", "byte-level"])
def test_text_comes_back_as_it_went_in(name, tmp_path):
    tokenizer = loaded_tokenizer(exported(path := our_checkpoint(tmp_path / "a.pt", name)))
    start, *ids = tokenizer(CODE).input_ids
    assert [start, *ids] == [EOS, *alibi_plugin.load(path).codec.prompt_ids(CODE)]
    assert tokenizer.decode(ids, skip_special_tokens=True) == CODE
    for cut in (place + 1 for place, token in enumerate(ids) if token == EOS):
        assert tokenizer.decode(ids[:cut]) + tokenizer.decode(ids[cut:]) == CODE


def test_the_pipeline_continues_a_line_end_as_the_checkpoint_does(tmp_path):
    write = transformers.pipeline("text-generation", str(exported(path := our_checkpoint(tmp_path / "a.pt"))))
    for prompt in ("while it:\n", "while it:\n    was", "It was "):
        found = write(prompt, max_new_tokens=6, do_sample=False)[0]["generated_text"]
        assert found == alibi_plugin.load(path).generate(prompt, 6)


@pytest.mark.parametrize("name", [*(name for name in random_models.TOKENIZERS if name != "moses"), "llama"])
def test_a_continuation_decodes_by_itself(name, monkeypatch):
    monkeypatch.setitem(
        random_models.TOKENIZERS, "llama", lambda: random_models.HuggingFace(merging_json("llama").to_str().encode())
    )
    codec = TextCodec(random_models.vocabulary(name))
    tokenizer, ids = fast_tokenizer(codec, EOS), codec.prompt_ids("a w1 a\n    w1 a\nw1")
    for cut in (place for place in range(1, len(ids)) if EOS not in ids[place - 1 : place + 1]):
        if codec.decode(ids[:cut])[-1:].strip():
            assert codec.decode(ids[:cut]) + tokenizer.decode(ids[cut:], False) == codec.decode(ids)


@pytest.mark.parametrize("name", ["bpe", "unigram", "none", "wordpiece", "byte-level"])
def test_the_eos_is_one_token_that_ends_generation(name, tmp_path):
    tokenizer = loaded_tokenizer(folder := exported(our_checkpoint(tmp_path / "a.pt", name)))
    generation = transformers.GenerationConfig.from_pretrained(folder)
    assert tokenizer("the" + tokenizer.eos_token).input_ids == [*tokenizer("the").input_ids, generation.eos_token_id]
    assert tokenizer.eos_token_id == generation.eos_token_id not in generation.suppress_tokens


@pytest.mark.parametrize("name", ["bpe", "spaced", "none", "byte-level"])
def test_a_model_that_masks_documents_gets_no_blank_line_there_either(name, monkeypatch):
    as_given = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "model_type": "bpe"}
    monkeypatch.setitem(
        random_models.TOKENIZERS,
        "spaced",
        lambda: random_models.SentencePiece(random_models.sentencepiece_model(**as_given)),
    )
    codec = TextCodec(random_models.vocabulary(name))
    codec.drops_blank_lines = True
    tokenizer = fast_tokenizer(codec, EOS)

    @settings(max_examples=60)
    @given(st.lists(st.sampled_from([*"a \t\n", "\r\n", "\n\n", "w1", "the "]), max_size=12).map("".join))
    def check(text):
        assert tokenizer.encode(text).ids == [EOS, *codec.prompt_ids(text)]

    check()
    assert tokenizer.encode("w1\n\n \nw2").ids == tokenizer.encode("w1\nw2").ids


@pytest.mark.parametrize("origin", ["ours", "theirs"])
def test_a_converted_model_is_exported_with_its_text_and_its_eos(origin, tmp_path):
    if origin == "ours":
        source = exported(our_checkpoint(tmp_path / "a.pt"))
    else:
        their_model(source := tmp_path / "bloom", "bloom")
    alibi_lm("convert --path", source, "--out", tmp_path / "back.pt")
    folder = exported(tmp_path / "back.pt", "transformers")
    first, again = loaded_tokenizer(source), loaded_tokenizer(folder)
    text = CODE.replace("<pad>", "").replace("<s>", "").replace("</s>", "").replace("<unk>", "")
    assert again.tokenize(text) == first.tokenize(text)
    assert again.decode(again(text, add_special_tokens=False).input_ids, skip_special_tokens=True) == text
    assert again.eos_token == first.eos_token
    assert json.loads((folder / "generation_config.json").read_text())["eos_token_id"] == again.eos_token_id


@pytest.mark.parametrize(
    ("flags", "reason"),
    [({"tokenizer": "moses"}, "Moses"), ({"tokenizer": "wordpiece", "document_mask": True}, "--document-mask")],
)
def test_a_tokenizer_that_would_read_otherwise_is_refused(flags, reason, tmp_path, capsys):
    path = our_checkpoint(tmp_path / "a.pt", **flags)
    assert reason in refusal(capsys, "export --path", path, "--out", tmp_path / "out")
    assert list(tmp_path.iterdir()) == [path]
