"""Pretrained models in fairseq's own commands, and `retrofit`. The oracle is the model in `transformers`."""

import json
import math
import re
import shlex
from statistics import fmean

import numpy as np
import pytest
import torch
from helpers import alibi_lm, chain_text, evaluate, fairseq_eval_lm, refusal, run_fairseq_train, words_of
from random_models import TEXT, ids_of, naive_losses, our_checkpoint, their_model

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.attention import Call, linear_bias
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.data import binarizing
from alibi_plugin.data.corpus import read_manifest, read_split
from alibi_plugin.network import DecodingState, retrofitting

ONLY_EOS = {"eos_token": "<|endoftext|>"}
KINDS = {
    "gpt2": {"specials": ONLY_EOS, "n_positions": 64},
    "llama": {"max_position_embeddings": 64, "intermediate_size": 64, "num_key_value_heads": 2, "adds_bos": True},
}
DOCUMENTS = [f'!"#$ {chain_text(30, seed + 1)}\n\n  after blank lines, café {seed}' for seed in range(12)]


@pytest.fixture(scope="module")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("documents")
    for number, text in enumerate(DOCUMENTS):
        (folder / f"{number:02}.txt").write_text(text)
    return folder


@pytest.fixture(scope="module", params=KINDS)
def converted(request, texts, tmp_path_factory):
    """A folder with the model, its checkpoint and a corpus for it; the model itself; and its tokenizer."""
    folder = tmp_path_factory.mktemp(request.param)
    theirs, tokenizer = their_model(folder / "model", request.param, **KINDS[request.param])
    alibi_lm("convert --path", folder / "model", "--out", folder / "a.pt")
    (folder / "valid.txt").write_text(TEXT)
    alibi_lm(
        "prepare", texts, "--valid", folder / "valid.txt", "--srcdict", folder / "a.pt", "--destdir", folder / "data"
    )
    return folder, theirs, tokenizer


def with_ends(tokenizer, text):
    start, *ids = ids_of(tokenizer, text)
    return [*ids, *dict.fromkeys([tokenizer.eos_token_id, start])]


def test_a_corpus_has_the_ids_that_the_model_would_read(converted, texts, tmp_path, monkeypatch):
    folder, _, tokenizer = converted
    documents = [with_ends(tokenizer, text) for text in DOCUMENTS]
    monkeypatch.setattr(binarizing, "CHUNK_BYTES", 300)  # which is less than a document
    alibi_lm(
        "prepare", texts, "--valid", folder / "valid.txt", "--srcdict", folder / "a.pt", "--destdir", tmp_path / "data"
    )
    for data in (folder / "data", tmp_path / "data"):
        train = read_split(data, "train")
        assert train.ids.tolist() == [token for ids in documents for token in ids]
        assert [end for _, end in train.documents] == np.cumsum([*map(len, documents)]).tolist()
        assert train.lossless_size == len("".join(DOCUMENTS).encode())
        assert read_manifest(data)["splits"]["train"]["unknown"] == 0


def test_both_scorers_give_the_loss_of_transformers(converted, tmp_path):
    folder, theirs, tokenizer = converted
    start = ids_of(tokenizer, "")[0]
    losses = naive_losses(theirs, [start, *with_ends(tokenizer, TEXT)], 64, start if tokenizer("").input_ids else None)
    ours, baseline = evaluate(tmp_path, folder / "data", "--lengths 64 --path", folder / "a.pt", folder / "model")
    assert (ours["nll"], baseline["nll"]) == pytest.approx([fmean(losses)] * 2, abs=1e-5)
    printed = fairseq_eval_lm(folder / "data", folder / "a.pt", "--tokens-per-sample 64")
    assert math.log(printed) == pytest.approx(fmean(losses), abs=1e-4)


def fine_tune(folder, save_dir, *flags):
    position = Checkpoint.open(folder / "a.pt").config.position
    settings = (
        f"--user-dir alibi_plugin --task language_modeling --arch transformer_lm_alibi --position {position} --cpu"
    )
    settings += " --tokens-per-sample 32 --max-tokens 256 --optimizer adam --lr 3e-3 --max-update 12 --num-workers 0"
    start = "--finetune-from-model", folder / "a.pt", "--save-dir", save_dir
    run_fairseq_train(words_of(folder / "data", settings, *start, *flags))
    return save_dir / "checkpoint_last.pt"


def test_it_fine_tunes_exports_and_converts_back(converted, texts, tmp_path, capsys):
    folder, *_ = converted
    tuned = fine_tune(folder, tmp_path / "run", "--attention-sink --freeze-embeddings --valid-lengths 32")
    alibi_lm("export --path", tuned, "--out", tmp_path / "export")
    alibi_lm("convert --path", tmp_path / "export", "--out", tmp_path / "back.pt")
    assert capsys.readouterr().out.count("checked in transformers") == 2
    before, after, back = evaluate(
        tmp_path, folder / "data", "--lengths 32 --path", folder / "a.pt", tuned, tmp_path / "back.pt"
    )
    assert back["nll"] == pytest.approx(after["nll"]) and after["nll"] < before["nll"] - 0.1
    validations = [json.loads(line) for line in (tmp_path / "run" / "metrics.jsonl").read_text().splitlines()]
    assert validations[-1]["split"] == "valid" and validations[-1]["nll"] == pytest.approx(after["nll"], abs=1e-4)
    assert torch.equal(*(alibi_plugin.load(path).network.embed_tokens.weight for path in (folder / "a.pt", tuned)))
    with pytest.raises(UserError, match="--freeze-embeddings"):
        fine_tune(folder, tmp_path / "run", "--attention-sink --max-update 20")
    # It has now been trained on this text, so none of it can be held out.
    for path in (tuned, tmp_path / "back.pt"):
        assert "might be held out" in refusal(capsys, "prepare", texts, "--srcdict", path, "--destdir", tmp_path / "d")
    alibi_lm("inspect", folder / "data", "--path", tuned, "--length 16 --out", tmp_path / "inspected")


@pytest.mark.parametrize(
    "flags",
    ["--add-bos-token", "--document-mask", "--output-dictionary-size 20", "--criterion label_smoothed_cross_entropy"],
)
def test_flags_that_need_fairseqs_own_ids_are_refused(converted, tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        fine_tune(converted[0], tmp_path, flags)


def test_one_of_our_own_exports_converts(tmp_path, capsys):
    flags = {"position": "fox", "pointer": True, "adaptive_input": True, "tie_adaptive_weights": True}
    our_checkpoint(tmp_path / "a.pt", adaptive_input_cutoff="50", adaptive_softmax_cutoff="50", **flags)
    alibi_lm("export --path", tmp_path / "a.pt", "--out", tmp_path / "export")
    (tmp_path / "export" / "modeling_alibi.py").write_text("raise SystemExit('its own code ran')")
    alibi_lm("convert --path", tmp_path / "export", "--out", tmp_path / "back.pt")
    first, back = (alibi_plugin.load(tmp_path / name).score(TEXT) for name in ("a.pt", "back.pt"))
    assert back.log_probs == pytest.approx(first.log_probs, abs=1e-4)


def test_retrofit_takes_any_length_and_repeats_nothing(converted, texts, tmp_path, capsys):
    folder, theirs, _ = converted
    is_rotary = theirs.config.model_type == "llama"
    words = ["retrofit --path", folder / "model", "--text", texts, "--out", tmp_path / "out"]
    words += [] if is_rotary else ["--length 32 --updates 20 -- --lr 3e-3 --cpu"]
    alibi_lm(*words)
    printed, model = capsys.readouterr().out, alibi_plugin.load(tmp_path / "out" / "model.pt")
    before, after = (json.loads((tmp_path / "out" / f"{x}.json").read_text())["results"] for x in ("before", "after"))
    assert after[-1]["length"] >= 256 and f"{after[-1]['perplexity']:,.2f}" in printed
    if is_rotary:  # within its window, nothing has changed
        assert after[0]["nll"] == pytest.approx(before[0]["nll"], abs=1e-5)
        with torch.inference_mode():
            model.network(torch.full((1, 500), 5), state := DecodingState(2, 1))
            model.network(torch.full((1, 1), 5), state)
        assert len(state.kv_caches[0]) == 64
    else:
        assert after[-1]["nll"] < before[-1]["nll"] and "got worse" not in printed
        assert model.checkpoint.labels["variant"] == "alibi+layer-slopes+attention-sink"
    written = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*.pt")}
    alibi_lm(*words)
    assert capsys.readouterr().out == printed
    assert written == {path: path.stat().st_mtime_ns for path in written}
    assert "other --length, --updates" in refusal(capsys, *words[:6], "--length 16")
    assert "as it is" in refusal(capsys, "retrofit --path", tmp_path / "out/model.pt", *words[2:5], tmp_path / "again")
    assert "other work" in refusal(capsys, *words[:5], folder)


@torch.no_grad()
def test_a_rotary_models_sink_is_its_first_token_at_the_windows_far_end(tmp_path):
    """In the first layer, keys depend on nothing but their token."""
    theirs, _ = their_model(tmp_path / "model", "llama", **KINDS["llama"] | {"num_hidden_layers": 1})
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    network, tokens = alibi_plugin.load(tmp_path / "a.pt").network, torch.randint(4, 300, (1, 200))
    ours = retrofitting.with_window(network, tokens[:, :30], 16).predict(tokens, last=1).log_probs()
    seen = torch.cat([torch.tensor([[network.config.eos_id]]), tokens[:, -16:]], dim=1)
    logits = theirs(seen, position_ids=torch.tensor([[0, *range(16)]]), attention_mask=torch.ones_like(seen)).logits
    torch.testing.assert_close(ours, logits[:, -1:].log_softmax(-1), atol=1e-4, rtol=0)


def test_slopes_are_recovered_from_the_attention_that_they_cause():
    zeros, slopes = torch.zeros(1, 3, 256, 4), [1.0, 0.1, 0.01]
    fitted = retrofitting._fitted_slopes(Call(zeros, zeros, zeros, linear_bias(slopes, 256, zeros.device, zeros.dtype)))
    assert fitted.tolist() == pytest.approx(slopes, rel=0.02)


def test_an_added_pointer_tells_apart_features_that_share_a_large_mean(tmp_path, texts):
    theirs, _ = their_model(tmp_path / "model", "gpt2", **KINDS["gpt2"])
    theirs.transformer.ln_f.bias.data[0] = 100  # as in the published GPT-2
    theirs.save_pretrained(tmp_path / "model")
    out = tmp_path / "out"
    alibi_lm("retrofit --path", tmp_path / "model", "--text", texts, "--out", out, "--updates 1 -- --pointer --cpu")
    tokens = torch.from_numpy(read_split(out / "data", "valid").ids[None, :65].astype(np.int64))
    (pointer,) = alibi_plugin.load(out / "model.pt").network.predict(tokens[:, :-1]).copy_attentions
    assert (pointer.keys @ pointer.keys.mT).mean() < 0.9  # a random projection gives over 0.999
    assert pointer.of_targets(tokens[:, 1:])[0].exp().mean() > 0.5  # the share that is left to the model


def test_it_says_when_the_model_got_worse(tmp_path, texts, capsys):
    theirs, tokenizer = their_model(tmp_path / "model", "gpt2", **KINDS["gpt2"])
    rows = torch.tensor(tokenizer("".join(DOCUMENTS)).input_ids).unfold(0, 64, 64)[:16]
    optimizer = torch.optim.Adam(theirs.parameters(), 0.01)
    for _ in range(30):
        optimizer.zero_grad()
        theirs(rows, labels=rows).loss.backward()
        optimizer.step()
    theirs.save_pretrained(tmp_path / "model")
    flags = "--updates 4 -- --lr 1 --warmup-updates 1 --cpu"
    alibi_lm("retrofit --path", tmp_path / "model", "--text", texts, "--out", tmp_path / "out", flags)
    assert "The model got worse" in capsys.readouterr().out


def scores(out, name):
    return {row["length"]: row["nll"] for row in json.loads((out / f"{name}.json").read_text())["results"]}


def test_fine_tuning_keeps_the_limit_and_a_retrofit_remembers_it(converted, texts, tmp_path, capsys):
    folder, theirs, _ = converted
    tuned, out = fine_tune(folder, tmp_path / "run"), tmp_path / "out"
    alibi_lm("retrofit --path", tuned, "--text", folder / "data", "--updates 0 --out", out)
    assert max(scores(out, "before")) == 64 < max(scores(out, "after"))
    assert Checkpoint.open(out / "model.pt").config.attention_window == {"llama": 64}.get(theirs.config.model_type)
    held_out = refusal(capsys, "prepare", texts, "--srcdict", out / "model.pt", "--destdir", tmp_path / "data")
    assert "might be held out" in held_out
    (out / "model.pt").unlink()
    alibi_lm("retrofit --path", tuned, "--text", folder / "data", "--updates 0 --length 16 --out", out)
    assert 16 in scores(out, "before") and 16 in scores(out, "after")


def test_training_reaches_beyond_the_limit_or_the_window(converted, tmp_path, capsys):
    folder, theirs, _ = converted
    length = 16 if theirs.config.model_type == "llama" else 100
    flags = f"--length {length} --updates 3 -- --warmup-updates 1 --cpu"
    alibi_lm("retrofit --path", folder / "a.pt", "--text", folder / "data", "--out", tmp_path / "out", flags)
    start, end = (alibi_plugin.load(tmp_path / "out" / name).network for name in ("start.pt", "model.pt"))
    assert not torch.equal(start.layers[0].self_attn.sink.value, end.layers[0].self_attn.sink.value)
    before, after = scores(tmp_path / "out", "before"), scores(tmp_path / "out", "after")
    change = math.expm1(after[max(after)] - min(before.values()))
    assert length in after and f"{change:+.1%} at {max(after):,}" in capsys.readouterr().out


def test_a_short_run_reaches_its_rate_and_the_suggested_command_runs(tmp_path, texts, capsys):
    their_model(tmp_path / "model", "gpt2", **KINDS["gpt2"])
    out = tmp_path / "out"
    alibi_lm("retrofit --path", tmp_path / "model", "--text", texts, "--out", out, "--length 16 --updates 10 -- --cpu")
    assert re.search(r'\blr[="]+(: ")?0\.0001\b', (out / "log.txt").read_text())
    program, *words = shlex.split(capsys.readouterr().out.splitlines()[-1])
    alibi_lm(*words)
    assert program == "alibi-lm" and "depth" in capsys.readouterr().out


def test_it_says_when_the_text_is_too_short_to_pass_the_limit(tmp_path, texts, capsys):
    their_model(tmp_path / "model", "llama", **KINDS["llama"] | {"max_position_embeddings": 40_960})
    alibi_lm("retrofit --path", tmp_path / "model", "--text", texts, "--out", tmp_path / "out")
    assert "Nothing beyond the original's limit was measured" in capsys.readouterr().out


def test_generation_stops_at_every_listed_end_also_after_an_export(tmp_path):
    theirs, tokenizer = their_model(tmp_path / "model", "llama", **KINDS["llama"])
    prompt = torch.tensor([ids_of(tokenizer, "a b")])
    written = theirs.generate(prompt, max_new_tokens=20, min_new_tokens=20, do_sample=False)[
        0, prompt.size(1) :
    ].tolist()
    theirs.generation_config.eos_token_id = ends = [tokenizer.eos_token_id, written[3]]
    theirs.save_pretrained(tmp_path / "model")
    alibi_lm("convert --path", tmp_path / "model", "--out", tmp_path / "a.pt")
    expected = tokenizer.decode([*prompt[0, 1:], *written[: written.index(written[3])]])
    assert alibi_plugin.load(tmp_path / "a.pt").generate("a b", 20) == expected
    alibi_lm("export --path", tmp_path / "a.pt", "--out", tmp_path / "export")
    assert json.loads((tmp_path / "export" / "generation_config.json").read_text())["eos_token_id"] == ends
