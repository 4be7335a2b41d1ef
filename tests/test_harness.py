import json
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from helpers import alibi_lm, refusal, run
from travel import LINES, TEXT, local_task, our_checkpoint, their_model

import alibi_plugin
from alibi_plugin.evaluation import continuations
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
from alibi_plugin import cli
from lm_eval.__main__ import cli_evaluate

checkpoint, export, *tasks = sys.argv[1:]
assert cli.main(["harness", "--path", checkpoint, "--max-length", "48", "-s", "-o", "ours", "--tasks", *tasks]) == 0
settings = f"pretrained={export},trust_remote_code=True,prefix_token_id=2,max_length=48"
for more, out, some in ((",add_bos_token=False", "theirs", tasks[:1]), ("", "others", tasks[1:])):
    sys.argv = ["lm-eval", "-M", "hf", "-a", settings + more, "--device", "cpu", "-s", "-o", out, "--tasks", *some]
    cli_evaluate()
"""


def test_the_real_harness_gives_a_checkpoint_and_its_export_the_same_answers(tmp_path):
    path = our_checkpoint(tmp_path / "a.pt", pointer=True)
    alibi_lm("export --path", path, "--out", tmp_path / "export")
    documents = [{"text": TEXT[:700]}, {"text": "It was\n"}, {"text": "w1 w2 w3"}]
    asking, words = {"doc_to_text": "text", "doc_to_target": 0}, {"doc_to_text": "text", "doc_to_target": "text"}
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
    run("python", "both.py", path, tmp_path / "export", *tasks, cwd=tmp_path, env=offline)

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
        [each["filtered_resps"][0].strip() for each in found(side, "samples_writing")] for side in ("ours", "others")
    )
    assert ours == theirs and any(ours)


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
    assert "drop --model" in refusal(capsys, *words, "--tasks x --model hf")
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert "alibi-plugin[harness]" in refusal(capsys, *words, "--tasks x")
    assert "unrecognized" in refusal(capsys, "export --path a --out b --tasks x")


def test_hidden_examples_get_a_warning_and_a_converted_model_stops_at_its_eos(tmp_path, caplog, monkeypatch):
    harness = pytest.importorskip("alibi_plugin.interop.harness")
    masking = harness.HarnessModel(alibi_plugin.load(our_checkpoint(tmp_path / "a.pt", document_mask=True)))
    masking.loglikelihood([SimpleNamespace(args=("an example\n\nIt", " was"))])
    assert "fewshot_delimiter" in caplog.text
    their_model(tmp_path / "bloom", "bloom")
    alibi_lm("convert --path", tmp_path / "bloom", "--out", tmp_path / "b.pt")
    model = alibi_plugin.load(tmp_path / "b.pt")
    monkeypatch.setattr(harness, "generate", lambda *_: [model.codec.prompt_ids(" the</s>more")])
    assert harness.HarnessModel(model).generate_until([SimpleNamespace(args=("It", {"until": []}))]) == [" the"]
