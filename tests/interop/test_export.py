import json
import os
import re
import resource
import sys
from pathlib import Path
from types import SimpleNamespace
from unicodedata import normalize

import pytest
import random_models
import torch
import transformers
from helpers import ROOT, TRAIN_LENGTH, alibi_lm, refusal, run
from hypothesis import given, settings
from hypothesis import strategies as st
from random_models import TEXT, our_checkpoint, their_model

import alibi_plugin
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.interop.export import Format, export
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer
from alibi_plugin.interop.formats import FORMATS, common
from alibi_plugin.network import Decoding, generate
from alibi_plugin.options import EOS
from alibi_plugin.positions import POSITIONS
from alibi_plugin.text.codec import TextCodec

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
    "hybrid": {"position": "rotary/t5", "attention_window": "9/0", "position_options": "base=50"},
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
    run(
        "python",
        ROOT / "tests/support/export_user.py",
        tmp_path / "jobs.json",
        tmp_path / "found.json",
        env=environment,
    )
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
    files |= {"tokenizer.json", "tokenizer_config.json"}
    assert {*folder.iterdir()} - {*folder.glob("alibi_plugin_*.py")} == {folder / name for name in files}
    code = "".join(path.read_text() for path in folder.glob("*.py"))
    imported = re.findall(r"(?m)^\s*(?:from (\w+)[\w.]* import|import (\w+))", code)
    assert {a or b for a, b in imported} - sys.stdlib_module_names == {"torch", "transformers"}
    assert [path.name for path in folder.glob("*kernels*")] == ["alibi_plugin_kernels_common.py"]  # and no operator
    assert "already exists" in refusal(capsys, "export --path", trained(), "--out", folder)


class Sizes(torch.overrides.TorchFunctionMode):
    largest = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.largest = max(self.largest, result.numel() if isinstance(result, torch.Tensor) else 0)
        return result


def test_the_check_of_a_bloom_holds_no_square_table(tmp_path):
    checkpoint = Checkpoint.open(our_checkpoint(tmp_path / "a.pt", heads=1, tokens_per_sample=2048))
    with Sizes() as sizes:
        assert re.search(r"on 2,\d+ tokens", export(checkpoint, "bloom", tmp_path / "out"))
    assert 2048 * 48 <= sizes.largest <= 2048**2 / 8


def test_an_exported_model_holds_no_square_table_and_trains(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.delitem(sys.modules, "transformers_modules", raising=False)  # it may be another test's
    monkeypatch.syspath_prepend(tmp_path / "modules")
    alibi_lm("export --path", our_checkpoint(tmp_path / "a.pt", pointer=True, dropout=0.0), "--out", tmp_path / "out")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out", trust_remote_code=True)
    ids = torch.randint(4, 400, (1, 4096))
    with Sizes() as sizes, torch.inference_mode():
        model(ids, logits_to_keep=1)
    assert 4096 * 48 <= sizes.largest <= 4096**2 / 8
    model.train()(ids[:, :40], labels=ids[:, :40]).loss.backward()
    assert all(weight.grad.any() for weight in model.parameters())
    model.save_pretrained(tmp_path / "again")
    again = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "again", trust_remote_code=True)
    assert torch.equal(again(ids[:, :40]).logits, model.eval()(ids[:, :40]).logits)


@pytest.mark.parametrize("name", [name for name in random_models.TOKENIZERS if name != "moses"])
def test_the_fast_tokenizer_gives_our_ids_and_text(name, tmp_path):
    codec = TextCodec(random_models.vocabulary(name))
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


@pytest.mark.parametrize(
    ("format", "flags", "reason"),
    [
        ("bloom", {"position": "rotary"}, "--position rotary"),
        ("bloom", {"pointer": True}, "--pointer"),
        ("bloom", {"attention_window": 8}, "--attention-window"),
        ("bloom", {"activation_fn": "silu"}, "--activation-fn silu"),
        ("bloom", {"alibi_slopes": "1,1,1,1"}, "--alibi-slopes"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(format, flags, reason, tmp_path, capsys):
    path = our_checkpoint(tmp_path / "a.pt", **flags)
    assert reason in refusal(capsys, "export --format", format, "--path", path, "--out", tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [path]


def test_a_new_format_is_one_record_and_one_entry(tmp_path, capsys, monkeypatch):
    saved = Format(
        holds=("plain",),
        write=lambda checkpoint, network, path: torch.save(common.gelu_model_weights(network), path),
        is_folder=False,
    )
    monkeypatch.setitem(sys.modules, "new_format", SimpleNamespace(SAVED=saved))
    monkeypatch.setitem(FORMATS, "saved", "new_format:SAVED")
    alibi_lm("export --format saved --path", our_checkpoint(tmp_path / "a.pt", kv_heads=2), "--out", tmp_path / "out")
    assert "not checked, since no program runs this format" in capsys.readouterr().out
    assert torch.load(tmp_path / "out")["layers.1.self_attn.qkv.weight"].shape == (3, 4, 12, 48)
    path = our_checkpoint(tmp_path / "b.pt", norm="rms")
    assert "--norm rms" in refusal(capsys, "export --format saved --path", path, "--out", tmp_path / "other")


def test_the_help_lists_the_formats_without_torch(tmp_path):
    script = "import sys\nsys.modules['torch'] = None\nfrom alibi_plugin.cli import main\nmain(['export', '--help'])"
    (tmp_path / "help.py").write_text(script)
    assert "{transformers,bloom,gguf}" in run("python", tmp_path / "help.py", env=os.environ | {"PYTHONPATH": ""})


def test_an_export_that_differs_never_takes_its_name(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(common, "_RELU_FACTOR", 1)
    path = our_checkpoint(tmp_path / "a.pt")
    assert "differ by" in refusal(capsys, "export --format bloom --path", path, "--out", tmp_path / "new" / "out")
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", ["transformers", "bloom"])
def test_a_missing_tool_is_said_and_a_missing_extra_named(format, tmp_path, capsys, monkeypatch):
    words = ("export --format", format, "--path", our_checkpoint(tmp_path / "a.pt"), "--out")
    monkeypatch.setitem(sys.modules, "transformers", None)
    alibi_lm(*words, tmp_path / "out")
    assert re.search("not checked, since .* is not installed", capsys.readouterr().out)
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    assert "alibi-plugin[transformers]" in refusal(capsys, *words, tmp_path / "other")
    assert not (tmp_path / "other").exists()


@pytest.mark.parametrize("room", [100, 30_000, 90_000])
def test_a_full_disk_is_one_line_that_names_the_output(room, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # or the limit would cut those files short too
    their_model(tmp_path / "theirs", "bloom")
    path, out = our_checkpoint(tmp_path / "a.pt"), tmp_path / "new" / "out"
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    for words in (("export --path", path), ("convert --path", tmp_path / "theirs")):
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, before[1]))
        try:
            message = refusal(capsys, *words, "--out", out)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)
        assert f"could not write {out} (" in message and not out.parent.exists()


def test_exports_and_conversions_hold_no_local_path(trained, tmp_path):
    (home := tmp_path / "some-user").mkdir()
    for format in ("transformers", "bloom"):
        alibi_lm("export --path", trained(), "--format", format, "--out", home / format)
    alibi_lm("convert --path", home / "bloom", "--out", home / "back.pt")
    private = [str(each).encode() for each in (home.name, tmp_path.parent, trained().parent, ROOT, sys.prefix)]
    files = [path for path in home.rglob("*") if path.is_file()]
    assert len(files) > 30 and not [path for path in files if any(each in path.read_bytes() for each in private)]


OWN_PACKAGE = {
    "__init__": """
import alibi_plugin
from alibi_plugin.positions import register_position
from . import unrelated
from .method import Layer

register_position("root", Layer)
""",
    "method": """
import torch
import alibi_plugin
from alibi_plugin.positions import Position
from .numbers import RATE as _tail

class Layer(Position):
    def bias(self, length, device, dtype):
        from .numbers import (
            power,
        )
        return -dict(_tail=_tail)["_" + "tail"] * power(torch.arange(length, device=device))[None]
""",
    "numbers": "RATE = 0.5\n\ndef power(x):\n    return x.sqrt()\n",
    "unrelated": "PRIVATE = 1\n",
}


@pytest.fixture
def own_method(tmp_path, monkeypatch):
    """Makes the package, with one change to its text, and returns a checkpoint that uses it."""

    def make(old="", new=""):
        (package := tmp_path / "roots").mkdir()
        for name, text in OWN_PACKAGE.items():
            (package / f"{name}.py").write_text(text.replace(old, new))
        monkeypatch.syspath_prepend(tmp_path)
        __import__("roots")
        return our_checkpoint(tmp_path / "a.pt", position="root")

    yield make
    del POSITIONS["root"]
    for name in [name for name in sys.modules if name.partition(".")[0] == "roots"]:
        del sys.modules[name]


def test_a_users_own_method_travels_without_the_rest_of_its_package(own_method, tmp_path):
    assert export(Checkpoint.open(own_method()), "transformers", tmp_path / "out").startswith("checked")
    assert {path.name for path in (tmp_path / "out").glob("roots*")} == {"roots_method.py", "roots_numbers.py"}


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("RATE = 0.5", f"RATE = 0.5  # from {Path.home()}/notes.txt", "home folder"),
        ("(Position)", "(alibi_plugin.positions.Position)", "import each name"),
        ("from .numbers import RATE as _tail", "from . import numbers\n_tail = numbers.RATE", "roots.numbers"),
        ("x.sqrt()", "x.sqrt() if __name__ == 'roots.numbers' else 1 / 0", "fails on a sample text (division by zero)"),
    ],
)
def test_a_method_that_cannot_be_copied_is_refused(old, new, reason, own_method, tmp_path, capsys):
    assert reason in refusal(capsys, "export --path", own_method(old, new), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()
