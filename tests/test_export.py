import json
import os
import re
import shutil
import subprocess
import sys
from unicodedata import normalize

import pytest
import torch
import transformers
import travel
from helpers import ROOT, TRAIN_LENGTH, alibi_lm, refusal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from travel import TEXT, our_checkpoint

import alibi_plugin
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.interop import plain
from alibi_plugin.interop.export import export
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer
from alibi_plugin.interop.flattening import Name, flattened
from alibi_plugin.interop.formats import gguf
from alibi_plugin.network import Decoding, generate
from alibi_plugin.options import EOS
from alibi_plugin.positions import POSITIONS
from alibi_plugin.text.codec import TextCodec

needs_llama = pytest.mark.skipif(not shutil.which("llama-debug"), reason="needs llama.cpp on the PATH")

LONG, NEW_TOKENS = 8 * TRAIN_LENGTH, 8
PROMPTS = ["It was late in the autumn when the two travellers came\n\ndown from the", "w1 w2"]
BANDS = {"adaptive_input": True, "adaptive_input_cutoff": "50,100", "adaptive_input_factor": 2}
TIED_BANDS = {"adaptive_softmax_cutoff": "50,100", "adaptive_softmax_factor": 2, "tie_adaptive_weights": True}
NEW_PARTS = {
    "qk_norm": True,
    "key_shift": True,
    "norm": "rms",
    "gated_ffn": True,
    "activation_fn": "silu",
    "kv_heads": 2,
}
OWN_CODE = {
    **{name: {"position": name, "heads": 6 + index % 2 * 2} for index, name in enumerate([*POSITIONS][:10])},
    "learned": {"position": "learned", "max_target_positions": LONG + 1},
    "8 heads": {"heads": 8, "share_decoder_input_output_embed": True, "tokenizer": "none"},
    "pointer": {"pointer": True, "document_mask": True, "heads": 6},
    "parts": NEW_PARTS | {"scalable_softmax": True, "attention_window": 20, "alibi_trainable_slopes": True},
    "adaptive": BANDS | TIED_BANDS | {"tie_adaptive_proj": True, "pointer": True, "tokenizer": "bpe without bytes"},
    "post-norm": {"post_norm": True, "layernorm_embedding": True, "decoder_input_dim": 32},
}
PLAIN = {
    "6 heads": {"heads": 6, "share_decoder_input_output_embed": True},
    "8 heads": {"heads": 8, "kv_heads": 2, "decoder_ffn_embed_dim": 300, "decoder_output_dim": 32} | BANDS,
    "normalised": {"layernorm_embedding": True, "activation_fn": "gelu_accurate", "decoder_input_dim": 32},
    "1 head": {"heads": 1, "layernorm_embedding": True, "decoder_ffn_embed_dim": 200},
}
MODELS = {f"transformers {name}": flags for name, flags in OWN_CODE.items()}
MODELS |= {f"bloom {name}": flags for name, flags in PLAIN.items()}


def long_text(codec):
    return codec.decode(codec.prompt_ids(TEXT)[:LONG])


def own_loss(model, ids):
    return float(model.network.predict(torch.tensor([ids[:-1]])).nll(torch.tensor([ids[1:]])).mean())


def test_exports_give_the_checkpoints_loss_and_text_without_the_plugin(tmp_path):
    models, jobs = {}, {}
    for index, (name, flags) in enumerate(MODELS.items()):
        path, folder = our_checkpoint(tmp_path / f"{index}.pt", **flags), tmp_path / f"model{index}"
        models[name] = alibi_plugin.load(path)
        assert export(models[name].checkpoint, name.split()[0], folder).startswith("checked in transformers")
        jobs[name] = {"folder": str(folder), "text": long_text(models[name].codec), "prompts": PROMPTS}
        jobs[name]["new_tokens"] = NEW_TOKENS
    (tmp_path / "jobs.json").write_text(json.dumps(jobs))
    environment = os.environ | {"HF_HOME": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1", "PYTHONPATH": ""}
    run("python", ROOT / "tests" / "outside.py", tmp_path / "jobs.json", tmp_path / "found.json", env=environment)
    for name, found in json.loads((tmp_path / "found.json").read_text()).items():
        model = models[name]
        ids, prompts = [EOS, *model.codec.prompt_ids(jobs[name]["text"])], [*map(model.codec.prompt_ids, PROMPTS)]
        assert found["class"] == ("BloomForCausalLM" if name.startswith("bloom") else "AlibiForCausalLM")
        assert found["ids"] == ids and len(ids) > LONG, name
        assert found["loss"] == pytest.approx(own_loss(model, ids), abs=1e-4), name
        assert found["greedy"] == found["uncached"] == generate(model.network, prompts, Decoding(NEW_TOKENS)), name
        assert found["beam"] == generate(model.network, prompts, Decoding(NEW_TOKENS, beam=3)), name
        assert found["text"] == model.generate(PROMPTS[0], NEW_TOKENS), name


def test_a_trained_model_is_exported_by_the_command(trained, tmp_path, capsys):
    (folder := tmp_path / "empty").mkdir()
    alibi_lm("export --path", trained(), "--out", folder)
    tokens = int(re.search(r"checked in transformers on (\d+) tokens: the same ids", capsys.readouterr().out)[1])
    assert tokens > TRAIN_LENGTH
    files = {"README.md", "config.json", "generation_config.json", "model.safetensors", "modeling_alibi.py"}
    assert {path.name for path in folder.iterdir()} == files | {"tokenizer.json", "tokenizer_config.json"}
    imported = re.findall(
        r"(?m)^\s*(?:from (\w+)[\w.]* import|import (\w+))", (folder / "modeling_alibi.py").read_text()
    )
    assert {a or b for a, b in imported} - sys.stdlib_module_names == {"torch", "transformers"}
    assert "already exists" in refusal(capsys, "export --path", trained(), "--out", folder)


def test_an_exported_model_holds_no_square_table_and_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    alibi_lm("export --path", our_checkpoint(tmp_path / "a.pt", pointer=True, dropout=0.0), "--out", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    ids, sizes = torch.randint(4, 400, (1, 4096)), []

    class Sizes(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            sizes.append(result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Sizes(), torch.inference_mode():
        model(ids, logits_to_keep=1)
    assert 4096 * 48 <= max(sizes) <= 4096**2 / 8
    model.train()(ids[:, :40], labels=ids[:, :40]).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    with pytest.raises(ValueError, match="packed examples"):
        model(ids[:, :6], position_ids=torch.tensor([[0, 1, 2, 0, 1, 2]]))
    model.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert torch.equal(again(ids[:, :40]).logits, model.eval()(ids[:, :40]).logits)


@pytest.mark.parametrize("name", travel.TOKENIZERS)
def test_the_fast_tokenizer_gives_our_ids_and_text(name, tmp_path):
    codec = TextCodec(travel.vocabulary(name))
    tokenizer = fast_tokenizer(codec, EOS)
    tokenizer.encode_special_tokens = True
    parts = [
        *"abcw12.,é \t\n",
        "  ",
        "\r\n",
        "the ",
        "travellers",
        "a.b",
        "e\u0301",
        "東",
        "Ⅳ",
        "<unk>",
        " </s> ",
        "<0x41>",
    ]

    @settings(max_examples=80)
    @given(st.lists(st.sampled_from(parts), max_size=14).map("".join))
    def check(text):
        if name == "moses":
            text = text.replace("</s>", "")
        ids = codec.prompt_ids(text)
        given_text = " ".join(codec.tokenizer.tokenize(normalize("NFC", text).replace("\r", ""))).replace("\0", "\n")
        assert tokenizer.encode(given_text if name == "moses" else text).ids == [EOS, *ids]

    check()
    if name != "moses":
        ids = codec.prompt_ids("the w1 w2\n\nw3 the\n w1")
        assert tokenizer.decode([EOS, *ids], skip_special_tokens=False) == "\n" + codec.decode(ids)
    path = our_checkpoint(tmp_path / "a.pt", name)
    assert export(Checkpoint.open(path), "transformers", tmp_path / "out").startswith("checked")


@needs_llama
@pytest.mark.parametrize("name", PLAIN)
def test_llama_cpp_gives_the_checkpoints_logits_and_text(name, tmp_path, capsys):
    path, out = our_checkpoint(tmp_path / "a.pt", **PLAIN[name]), tmp_path / "a.gguf"
    alibi_lm("export --format gguf --path", path, "--out", out)
    assert "checked in llama.cpp" in capsys.readouterr().out
    model = alibi_plugin.load(path)
    text = long_text(model.codec)
    ids, found = [EOS, *model.codec.prompt_ids(text)], gguf.answer(out, text)
    assert found.ids == ids and len(ids) > LONG
    tolerance = 5e-3 if "activation_fn" in PLAIN[name] else 1e-4  # its GELU is a table in float16
    wanted = model.network(torch.tensor([ids]))[0, -1:]
    torch.testing.assert_close(found.logits.log_softmax(1), wanted, atol=tolerance, rtol=0)
    written = subprocess.run(
        ["llama-simple", "-m", out, "-n", str(NEW_TOKENS), "It was"], capture_output=True, text=True
    )
    assert written.stdout.strip() == model.generate("It was", NEW_TOKENS).strip()


@pytest.mark.parametrize(
    ("format", "flags", "reason"),
    [
        ("bloom", {"position": "rotary"}, "--position rotary"),
        ("bloom", {"pointer": True}, "--pointer"),
        ("bloom", {"alibi_slopes": "1,1,1,1"}, "--alibi-slopes"),
        ("gguf", {"attention_window": 8}, "--attention-window"),
        ("gguf", {"activation_fn": "silu"}, "--activation-fn silu"),
        ("gguf", {"tokenizer": "none"}, "the tokenizer none"),
        ("gguf", {"tokenizer": "unigram"}, "not BPE"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, flags, reason, tmp_path, capsys):
    path = our_checkpoint(tmp_path / "a.pt", **flags)
    assert reason in refusal(capsys, "export --format", format, "--path", path, "--out", tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [path]


def test_an_export_that_differs_never_takes_its_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(plain, "_RELU_FACTOR", 1)
    path = our_checkpoint(tmp_path / "a.pt")
    assert "differ by" in refusal(capsys, "export --format bloom --path", path, "--out", tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", ["transformers", "bloom", "gguf"])
def test_a_missing_tool_is_said_and_a_missing_extra_named(format, tmp_path, capsys, monkeypatch):
    words = ("export --format", format, "--path", our_checkpoint(tmp_path / "a.pt"), "--out")
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setenv("PATH", "")
    alibi_lm(*words, tmp_path / "out")
    assert re.search("not checked, since .* is not installed", capsys.readouterr().out)
    for library in ("gguf", "safetensors.torch"):
        monkeypatch.setitem(sys.modules, library, None)
    extra = "gguf" if format == "gguf" else "transformers"
    assert f"alibi-plugin[{extra}]" in refusal(capsys, *words, tmp_path / "other")
    assert not (tmp_path / "other").exists()


OWN_METHOD = """
import torch
from alibi_plugin.positions import Position, register_position
from .numbers import RATE as _tail

class Layer(Position):
    def bias(self, length, device, dtype):
        return -_tail * torch.arange(length, device=device).sqrt()[None]

register_position("root", Layer)
"""


def test_a_users_own_method_travels_too(tmp_path, monkeypatch):
    (package := tmp_path / "roots").mkdir()
    (package / "__init__.py").write_text(OWN_METHOD)
    (package / "numbers.py").write_text("RATE = 0.5\nUNUSED = 1\n\ndef late():\n    from . import Layer\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setitem(POSITIONS, "root", None)
    del POSITIONS["root"]
    __import__("roots")
    path = our_checkpoint(tmp_path / "a.pt", position="root")
    assert export(Checkpoint.open(path), "transformers", tmp_path / "out").startswith("checked")
    assert "UNUSED = 1" not in (tmp_path / "out" / "modeling_alibi.py").read_text()
    with pytest.raises(alibi_plugin.UserError, match="inside a function"):
        flattened([Name("roots.numbers", "late")], {})
