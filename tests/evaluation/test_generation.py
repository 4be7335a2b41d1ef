import io
import itertools
import json
import re
import sys
from collections import Counter

import pytest
import torch
from fairseq.models.transformer_lm import TransformerLanguageModel
from helpers import ADAPTIVE, METHODS, alibi_lm, chain_text, random_tokens, refusal, run, small_model
from oracles import naive_beam, next_log_probs

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.network import Decoding, generate

EOS, FIRST_ALLOWED = 2, 2
LONG_PROMPT = " ".join(chain_text(20).split()[:64])  # four times the training length


@pytest.mark.parametrize("position", METHODS)
@pytest.mark.parametrize("beam", [1, 3])
def test_batched_cached_search_equals_a_naive_one(position, beam):
    model, prompts = small_model(position=position), [[], random_tokens(64).tolist(), [7, 9, 2, 5]]
    generated = generate(model.decoder, prompts, Decoding(10, beam=beam))
    assert generated == [naive_beam(model, prompt, 10, beam) for prompt in prompts]


@pytest.mark.slow
def test_a_wide_beam_that_stops_at_line_ends_finds_the_best_line():
    model, steps = small_model(words=7, seed=3), 3
    lines = {}
    for ids in itertools.product(range(FIRST_ALLOWED, 7), repeat=steps):
        line = list(ids[: ids.index(EOS) + 1] if EOS in ids else ids)
        total = sum(next_log_probs(model, [5, *line[:index]])[token] for index, token in enumerate(line))
        lines[tuple(token for token in line if token != EOS)] = total / len(line)
    assert generate(model.decoder, [[5]], Decoding(steps, beam=125, stop_at_newline=True)) == [
        list(max(lines, key=lines.get))
    ]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"sample": True}, {"temperature": 0.5}, {"top_k": 2}, {"top_p": 0.6}], ids=str)
def test_samples_follow_the_models_distribution(options):
    model, draws = small_model(words=8, decoder_layers=1), 500
    expected = (next_log_probs(model, [5]) / options.get("temperature", 1)).softmax(0)
    likelier = expected[None, :] > expected[:, None]
    expected *= (likelier.sum(1) < options.get("top_k", 99)) & ((likelier * expected).sum(1) < options.get("top_p", 2))
    counts = Counter(generate(model.decoder, [[5]], Decoding(1, seed=seed, **options))[0][0] for seed in range(draws))
    assert [counts[token] / draws for token in range(8)] == pytest.approx(
        (expected / expected.sum()).tolist(), abs=0.06
    )
    assert all(expected[token] > 0 for token in counts)


@pytest.mark.parametrize(
    "options", [{}, {"beam": 4}, {"top_k": 20, "seed": 5}, {"sample": True, "stop_at_newline": True}], ids=str
)
@pytest.mark.parametrize("flags", ["", ADAPTIVE], ids=["plain", "adaptive"])
def test_unequal_prompts_give_the_same_text_batched_and_singly(trained, flags, options):
    model, prompts = alibi_plugin.load(trained(flags)), ["w1", LONG_PROMPT, "", "w3 w4\nw5 "]
    batched = model.generate(prompts, 30, **options)
    assert batched == [model.generate(prompt, 30, **options) for prompt in prompts]
    assert all(map(str.startswith, batched, prompts))


def test_the_command_needs_only_the_checkpoint(trained, tmp_path, capsys):
    alone = tmp_path / "model.pt"
    alone.write_bytes(trained().read_bytes())
    capsys.readouterr()
    alibi_lm("generate --path", alone, "--prompt w1 --prompt w2 --max-new-tokens 9 --json-lines")
    rows = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [row["text"] for row in rows] == alibi_plugin.load(trained()).generate(["w1", "w2"], 9)
    assert len(rows[0]["text"].replace("\n", " </s> ").split()) == 10


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--beam 2 --top-k 3", "beam search does not sample"),
        ("--temperature 0", "--temperature must be above 0"),
        ("--top-p 1.5", "--top-p must be"),
        ("--max-new-tokens 0", "--max-new-tokens must be between"),
        ("--max-new-tokens 16", "learned has a table of 16 positions"),
        ("--max-new-tokens 2 --prompt <pad>", "has the word <pad>"),
    ],
)
def test_mistakes_get_one_line(trained, capsys, flags, message):
    assert message in refusal(capsys, "generate --prompt w1 --path", trained("--position learned"), flags)


def test_prompts_come_from_files_and_standard_input_in_their_order(trained, tmp_path, monkeypatch, capsys):
    prompts = ["w1 w2 " * 23_000, "w3", "w4\nw5\n"]  # the first is more than a command line can hold
    (tmp_path / "long").write_text(prompts[0], encoding="utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w4\r\nw5\r\n")))
    checkpoint = trained()
    capsys.readouterr()
    flags = "--prompt w3 --prompt-file - --max-new-tokens 3 --json-lines --attention-window 8 --path"
    alibi_lm("generate --prompt-file", tmp_path / "long", flags, checkpoint)
    rows, model = (
        map(json.loads, capsys.readouterr().out.splitlines()),
        alibi_plugin.load(checkpoint, attention_window=8),
    )
    assert [(row["prompt"], row["text"]) for row in rows] == [(each, model.generate(each, 3)) for each in prompts]


def test_a_long_prompt_does_not_make_its_batch_read_padding(monkeypatch):
    network, read = small_model().decoder, []
    network.embed_tokens.register_forward_hook(lambda _, inputs, out: read.append(inputs[0].numel()))
    generate(network, [[5] * 2000, *[[6, 7]] * 15], Decoding(2))
    assert sum(read) == 2002 + 15 * 4


def test_a_beams_bookkeeping_is_linear_in_the_prompts():
    def largest(prompts):
        with torch.profiler.profile(profile_memory=True) as profile:
            generate(model.decoder, [[5]] * prompts, Decoding(4, beam=1000))
        return max(event.self_cpu_memory_usage for event in profile.events())

    model = small_model(decoder_embed_dim=4, decoder_layers=1)
    assert largest(8) <= 8.1 * largest(1)


@pytest.mark.slow
def test_fairseq_interactive_continues_long_and_batched_prompts(trained, corpus):
    prompts = [LONG_PROMPT, "w3", "w5 w6 w7"]
    flags = "--user-dir alibi_plugin --task language_modeling --beam 1 --max-len-b 8 --batch-size 3 --buffer-size 3"
    printed = run("fairseq-interactive", corpus, "--path", trained(), flags, input="\n".join(prompts))
    expected = alibi_plugin.load(trained()).generate(prompts, 8, stop_at_newline=True)
    assert re.findall(r"^H-\d\t\S+\t(.*)$", printed, re.M) == expected


@pytest.mark.slow
def test_from_pretrained_scores_and_samples_beyond_the_training_length(trained):
    hub, ours = (
        TransformerLanguageModel.from_pretrained(str(trained().parent), trained().name),
        alibi_plugin.load(trained()),
    )
    assert hub.score(LONG_PROMPT)["positional_scores"].tolist() == pytest.approx(
        ours.score(LONG_PROMPT).log_probs[:-1], abs=1e-4
    )
    assert hub.sample(LONG_PROMPT, max_len_b=8) == ours.generate(LONG_PROMPT, 8, stop_at_newline=True)
    assert len(hub.sample("w1", beam=3, min_len=100).split()) >= 100
    with pytest.raises(UserError, match="raise --max-len-b"):
        hub.sample("w1", min_len=100, max_len_b=8)
