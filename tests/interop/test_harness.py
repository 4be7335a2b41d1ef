import json
import os
import sys
from types import SimpleNamespace

import lm_eval
import pytest
import torch
from helpers import alibi_lm, refusal, run
from lm_eval.tasks import TaskManager
from random_models import LINES, TEXT, local_task, our_checkpoint, their_model

import alibi_plugin
from alibi_plugin.evaluation import continuations
from alibi_plugin.interop import harness
from alibi_plugin.options import EOS


def naive_log_prob(model, context, continuation):
    before, ids = model.codec.prompt_ids(context), model.codec.prompt_ids(context + continuation)
    assert ids[: len(before)] == before
    steps = range(len(before), len(ids))
    return sum(float(model.network(torch.tensor([[EOS, *ids[:i]]]))[0, -1, ids[i]].detach()) for i in steps)


@pytest.mark.parametrize(
    "flags", [{}, {"position": "sinusoidal"}, {"position": "fox", "pointer": True, "key_shift": True}]
)
def test_log_likelihood_sums_a_naive_loops_log_probs(flags, tmp_path, monkeypatch):
    model = alibi_plugin.load(our_checkpoint(tmp_path / "a.pt", **flags))
    pairs = [("", "It was"), ("It was", " late\n"), (LINES[0] + "\n", "hills"), ("w1", ""), ("", ""), ("a", " 東京")]
    wanted = [naive_log_prob(model, *pair) for pair in pairs]
    assert model.log_likelihood(pairs) == pytest.approx(wanted, abs=1e-4)
    monkeypatch.setattr(continuations, "batch_tokens_for", lambda network: 12)
    assert model.log_likelihood(iter(pairs)) == pytest.approx(wanted, abs=1e-4)
    assert model.log_likelihood([]) == []
    with pytest.raises(alibi_plugin.UserError, match="list of"):
        model.log_likelihood(("It", "is"))


def test_a_token_that_spans_the_join_is_scored(tmp_path):
    model = alibi_plugin.load(our_checkpoint(tmp_path / "a.pt"))
    assert len(model.codec.prompt_ids("in the")) == len(model.codec.prompt_ids("in")) + 1
    found = model.log_likelihood([("in ", "the"), ("in th", "e")])
    assert found == pytest.approx([naive_log_prob(model, "in", " the")] * 2, abs=1e-5)


BOTH = """
import sys

sys.modules.update(dict.fromkeys(["fairseq", "fairseq_cli", "hydra", "omegaconf"]))
from alibi_plugin import cli
from lm_eval.__main__ import cli_evaluate

checkpoint, export, *tasks = sys.argv[1:]
assert cli.main(["export", "--path", checkpoint, "--out", export]) == 0
flags = ["--max-length", "48", "--use_cache", checkpoint + ".cache", "-s", "-o", "ours"]
assert cli.main(["harness", "--path", checkpoint, *flags, "--tasks", *tasks]) == 0
assert cli.main(["harness", "--path", checkpoint, "--model_args", "max_length=8", "--tasks", tasks[0]]) == 1
settings = f"pretrained={export},trust_remote_code=True,prefix_token_id=2,max_length=48"
for more, out, some in ((",add_bos_token=False", "theirs", tasks[:1]), ("", "others", tasks[1:])):
    sys.argv = ["lm-eval", "-M", "hf", "-a", settings + more, "--device", "cpu", "-s", "-o", out, "--tasks", *some]
    cli_evaluate()
"""


def test_the_real_harness_gives_a_checkpoint_and_its_export_the_same_answers_without_fairseq(tmp_path):
    path = our_checkpoint(tmp_path / "a.pt", pointer=True, document_mask=True)
    documents = [{"text": TEXT.replace("\n\n", "\n")[:700]}, {"text": "It was\n"}, {"text": "w1 w2 w3"}]
    asking = {"doc_to_text": "text", "doc_to_target": 0, "num_fewshot": 1, "fewshot_split": "test"}
    words = {"doc_to_text": "text", "doc_to_target": "text"}
    stops = {"until": ["e", "\n"], "max_gen_toks": 9}
    tasks = [
        local_task(tmp_path, "rolling", documents, output_type="loglikelihood_rolling", **words | {"doc_to_text": ""}),
        local_task(
            tmp_path, "choice", documents, output_type="multiple_choice", doc_to_choice=["late", "w4 w5"], **asking
        ),
        local_task(tmp_path, "writing", documents[1:], output_type="generate_until", generation_kwargs=stops, **words),
    ]
    (tmp_path / "both.py").write_text(BOTH)
    offline = os.environ | {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    printed = run("python", "both.py", path, tmp_path / "export", *tasks, cwd=tmp_path, env=offline)
    assert "takes no max_length from --model_args" in printed

    def found(side, name):
        (file,) = (tmp_path / side).rglob(f"{name}_*.json*")
        return json.loads(file.read_text()) if name == "results" else [*map(json.loads, file.read_text().splitlines())]

    ours, theirs = (found(side, "results")["results"]["rolling"]["bits_per_byte,none"] for side in ("ours", "theirs"))
    assert ours == pytest.approx(theirs, abs=1e-5) and ours > 1
    ours, theirs = (
        [x for each in found(side, "samples_choice") for x in each["filtered_resps"]] for side in ("ours", "others")
    )
    assert [float(each[0]) for each in ours] == pytest.approx([float(each[0]) for each in theirs], abs=1e-4)
    assert [each[1] for each in ours] == [each[1] for each in theirs] and len(ours) == 6
    ours, theirs = (
        [each["filtered_resps"][0] for each in found(side, "samples_writing")] for side in ("ours", "others")
    )
    assert ours == theirs and any(ours)
    assert found("ours", "results")["config"]["checkpoint"] == "a.pt"
    assert not any(tmp_path.name in file.read_text() for file in (tmp_path / "ours").rglob("*.json*"))


def test_greedy_continuations_are_known(tmp_path):
    model = alibi_plugin.load(our_checkpoint(tmp_path / "a.pt", pointer=True))
    ids = [EOS, 20, 30]
    for _ in range(3):
        ids.append(int(model.network(torch.tensor([ids]))[0, -1].argmax()))
    requests = [continuations.Request(*each) for each in [(ids, 3), (ids[:4], 1), ([*ids[:-1], ids[-1] + 1], 2)]]
    assert [each.is_greedy for each in continuations.answers(model.network, requests, True)] == [True, True, False]


def test_the_command_names_what_is_wrong(tmp_path, capsys, monkeypatch):
    words = ("harness --path", tmp_path / "a.pt")
    assert "--tasks" in refusal(capsys, *words)
    (tmp_path / "config.json").write_text("{}")
    assert "lm-eval --model hf" in refusal(capsys, "harness --tasks x --path", tmp_path)
    assert "drop --model" in refusal(capsys, *words, "--tasks x --model hf")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "alibi-plugin[harness]" in refusal(capsys, *words, "--tasks x")
    assert "unrecognized" in refusal(capsys, "export --path a --out b --tasks x")


def test_a_converted_model_stops_at_its_eos(tmp_path, monkeypatch):
    their_model(tmp_path / "bloom", "bloom")
    alibi_lm("convert --path", tmp_path / "bloom", "--out", tmp_path / "b.pt")
    model = alibi_plugin.load(tmp_path / "b.pt")
    monkeypatch.setattr(harness, "generate", lambda *_, **__: [model.codec.prompt_ids(" the</s>more")])
    assert harness.HarnessModel(model).generate_until([SimpleNamespace(args=("It", {"until": []}))]) == [" the"]


def adapter(folder, name="a.pt", max_length=None, **flags):
    return harness.HarnessModel(alibi_plugin.load(our_checkpoint(folder / name, **flags)), max_length)


def asked(*args, times=1):
    return [SimpleNamespace(args=args)] * times


def test_each_seed_and_each_repeat_draws_samples_of_its_own(tmp_path):
    settings = {"until": [], "max_gen_toks": 8, "do_sample": True, "temperature": 1}
    words = {"doc_to_text": "text", "doc_to_target": "text", "generation_kwargs": settings, "repeats": 3}
    task = json.loads(local_task(tmp_path, "t", [{"text": "It"}], output_type="generate_until", **words).read_text())
    model, manager = adapter(tmp_path), TaskManager(include_defaults=False)

    def samples(seed):
        results = lm_eval.simple_evaluate(model, tasks=[dict(task)], task_manager=manager, torch_random_seed=seed)
        return results["samples"]["t"][0]["resps"][0]

    first = samples(1)
    assert samples(1) == first and len({*first, *samples(2)}) == 6


@pytest.mark.parametrize("settings", [{}, {"top_k": 0}, {"top_k": 20, "top_p": 0.5}])
def test_samples_come_from_the_tokens_that_the_hf_model_draws(settings, tmp_path):
    from lm_eval.models.huggingface import HFLM

    ours = adapter(tmp_path, tokenizer="none")
    alibi_lm("export --format bloom --path", tmp_path / "a.pt", "--out", tmp_path / "out")
    theirs = HFLM(str(tmp_path / "out"), device="cpu", dtype="float32", batch_size=1500)
    requests = asked("w1", {"until": [], "max_new_tokens": 1, "temperature": 20.0} | settings, times=1500)
    torch.manual_seed(0)
    drawn, wanted = ({*each.generate_until(requests)} for each in (ours, theirs))
    assert len(drawn ^ wanted) <= 2 < len(drawn)  # there, the EOS may be drawn too


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"do_sample": True, "temperature": 0}, "temperature above 0"),
        ({"do_sample": True}, "temperature above 0"),
        ({"do_sample": False, "temperature": 0.7}, "contradicts do_sample"),
        ({"max_gen_toks": 5, "max_new_tokens": 9}, "contradict each other"),
        ({"temperature": 0.7, "num_beams": 2}, "does not sample"),
        ({"repetition_penalty": 1.2}, "no setting repetition_penalty"),
        ({"max_gen_toks": 2047}, "no room"),
    ],
)
def test_settings_that_cannot_all_hold_are_refused(settings, reason, tmp_path):
    with pytest.raises(alibi_plugin.UserError, match=reason):
        adapter(tmp_path).generate_until(asked("It", settings))


@pytest.mark.parametrize("settings", [{"temperature": 0, "top_p": 0.9}, {"do_sample": False, "temperature": 1}])
def test_settings_that_the_harness_calls_greedy_are_greedy(settings, tmp_path):
    model = adapter(tmp_path)
    assert model.generate_until(asked("It", settings | {"max_tokens": 9})) == [model.model.generate("It", 9)[2:]]


def test_a_cache_serves_one_model_and_outlasts_an_interruption(tmp_path, monkeypatch):
    def cached(model):
        return lm_eval.api.model.CachingLM(model, str(tmp_path / "cache"))

    requests, calls, answer = asked("It was late", " in") + asked("It", " was"), [], continuations._answer

    def interrupted_once(network, batch, greedy):
        calls.append(batch)
        if len(calls) == 2:
            raise KeyboardInterrupt
        return answer(network, batch, greedy)

    model = adapter(tmp_path)
    monkeypatch.setattr(continuations, "batch_tokens_for", lambda network: 1)
    wanted = model.loglikelihood(requests)
    monkeypatch.setattr(continuations, "_answer", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        cached(model).loglikelihood(requests)
    assert cached(model).loglikelihood(requests) == wanted and len(calls) == 3
    with pytest.raises(alibi_plugin.UserError, match="repeat samples"):
        cached(model).generate_until(asked("It", {"temperature": 0.5}))
    others = [adapter(tmp_path, "b.pt", heads=2), harness.HarnessModel(model.model, 8)]
    changes = ({"dtype": "bfloat16"}, {"attention_window": 2})
    for other in others + [harness.HarnessModel(alibi_plugin.load(tmp_path / "a.pt", **each)) for each in changes]:
        with pytest.raises(alibi_plugin.UserError, match="--use_cache"):
            cached(other)


@pytest.mark.parametrize(("position", "window"), [("alibi", 2048), ("sinusoidal", 16), ("rotary", 16), ("none", 16)])
def test_only_a_method_that_extrapolates_gets_long_windows_unasked(position, window, tmp_path):
    model = adapter(tmp_path, position=position)
    text = model.model.codec.decode(model.model.codec.prompt_ids(TEXT)[:63]) + "\n"
    assert model.max_length == window
    wanted = sum(model.model.score(text, window).log_probs)
    assert model.loglikelihood_rolling(asked(text)) == pytest.approx([wanted], abs=1e-3)


def test_examples_reach_a_model_that_masks_documents(tmp_path):
    model = adapter(tmp_path, document_mask=True)
    parted, joined, alone = (model.loglikelihood(asked(text, " was"))[0][0] for text in ("w1\n\nIt", "w1\nIt", "It"))
    assert parted == joined != alone


@pytest.mark.parametrize(
    ("flags", "lost"),
    [
        ({"tokenizer": "bpe with nfkc"}, "w1  w2"),
        ({"tokenizer": "none"}, "w1 new"),
        ({"document_mask": True}, "a\n\nb"),
        ({}, "w1\r\nw2"),
        ({}, "cafe\u0301"),
    ],
)
def test_text_that_the_model_never_sees_earns_no_figure(flags, lost, tmp_path):
    model = adapter(tmp_path, **flags)
    assert model.loglikelihood_rolling(asked("w1 w2\nw3"))[0] < 0
    with pytest.raises(alibi_plugin.UserError, match="would flatter"):
        model.loglikelihood_rolling(asked(lost))


def test_an_answer_is_not_scored_as_an_unknown_word(tmp_path):
    model = adapter(tmp_path, tokenizer="none")
    assert model.loglikelihood(asked("new w1", " <unk> w2"))[0][0] < 0
    assert model.loglikelihood(asked("w1", "w2")) == model.loglikelihood(asked("w1", " w2"))
    with pytest.raises(alibi_plugin.UserError, match="lacks a word"):
        model.loglikelihood(asked("w1", " new"))
