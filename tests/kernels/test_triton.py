"""The Triton kernel without a GPU: run in Triton's interpreter, and compiled. test_gpu.py has the rest."""

import json
from dataclasses import replace

import pytest
import torch
from attention_problems import COVERING, Problem
from helpers import ROOT, TRITON, needs_interpreter, needs_triton, run
from hypothesis import given, settings
from oracles import formula, random_qkv
from random_problems import problems
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from alibi_plugin.attention import Call, alibi_attention, backends, linear_bias
from alibi_plugin.attention.backends import fused, trial
from alibi_plugin.kernels import operators

pytestmark = pytest.mark.usefixtures("larger_blocks")
SMALLEST_SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89


@pytest.mark.slow
@needs_interpreter
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float16, 5e-3)])
@pytest.mark.parametrize("problem", COVERING.values(), ids=COVERING)
def test_every_feature_matches_the_formula(problem, dtype, tolerance):
    replace(problem, dtype=dtype).check("triton", tolerance)  # the interpreter can't multiply bfloat16


@pytest.mark.slow
@needs_interpreter
@settings(max_examples=20)
@given(problems(longest=70))
def test_any_problem_matches_the_formula(problem):
    problem.check("triton")


@pytest.mark.slow
@needs_interpreter
@torch.no_grad()
def test_auto_checks_it_first_even_while_compiling(monkeypatch):
    from alibi_plugin.kernels.triton import launch

    monkeypatch.setitem(backends._registry, "triton", backends._registry["triton"]._replace(pays=lambda call: True))
    monkeypatch.setattr(trial, "_verdicts", {})
    lengths, forward = [], launch.forward
    monkeypatch.setattr(launch, "forward", lambda *given: lengths.append(given[0].q.size(2)) or forward(*given))
    inputs = [x.detach().half() for x in random_qkv(1, 1, 50, 16)]
    torch.compiler.reset()
    for attention in (torch.compile(alibi_attention, backend="aot_eager", fullgraph=True), alibi_attention):
        assert_close(attention(*inputs).double(), formula(*inputs), atol=5e-3, rtol=0)
    assert lengths == [trial._LENGTH, 50, 50]


@needs_interpreter
def test_the_check_covers_dropout_and_decoding_and_leaves_the_random_numbers_alone(monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", {})
    call, _ = Problem(key_heads=1, queries=1, multipliers=(1, 2), padded=0.1).build()
    before, checked = torch.get_rng_state(), []

    def triton(call):
        checked.append((call.q.size(2), call.window, call.dropout > 0))
        return fused.fused_attention(call, "triton").out

    assert trial.is_trusted(triton, *trial.Setting.of("triton", call._replace(dropout=0.1)))
    assert checked == [(16, None, True)]
    assert torch.equal(torch.get_rng_state(), before)


@needs_triton
def test_auto_takes_it_for_cuda_tensors(monkeypatch):
    monkeypatch.setattr(backends, "is_trusted", lambda run, name, *_: asked.append(name) or True)
    monkeypatch.setitem(backends._registry, "triton", backends._registry["triton"]._replace(run=lambda call: call.q))
    bias, asked = linear_bias([0.5], 9, torch.device("cpu"), torch.float32), []
    with FakeTensorMode():
        q = torch.empty(1, 1, 9, 64, device="cuda", dtype=torch.bfloat16)
    assert backends.run_backend(Call(q, q, q, bias), "auto") is q
    assert asked == ["triton"]


@needs_triton
@pytest.mark.parametrize("kind", ["slope", "decay", "table"])
def test_the_host_never_reads_a_tensors_values(monkeypatch, kind):
    """Meta tensors have none, so anything around the launches that would make the host wait for a GPU raises."""
    from alibi_plugin.kernels.triton import launch

    monkeypatch.setattr(launch, "_launch", lambda kernel, *_, **__: launched.append(kernel.__name__))
    problem, launched = Problem(keys=5000, kind=kind, multipliers=(1, 2), padded=0.1, documents=0.1, device="meta"), []
    inputs = fused.kernel_inputs(problem.build()[0]._replace(dropout=0.1), "triton")
    results = operators._forward(*inputs)
    operators._backward(*inputs, *results, results[0], True, True)
    assert launched == ["attend", "differentiate_queries", "differentiate_keys"]


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (80, "bfloat16:64:0 float16:128:2 float32:64:4 float16:64:6 bfloat16:256:0"),
        (90, "float16:64:0 bfloat16:128:0 bfloat16:64:4 float32:32:5 bfloat16:128:7"),
    ],
)
def test_it_compiles_within_shared_memory_and_without_spills(monkeypatch, tmp_path, capability, cases):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    printed = run("python", ROOT / "tests/support/compile_triton.py", capability, cases)
    kernels = [json.loads(line) for line in printed.splitlines() if line.startswith("{")]
    assert len(kernels) == 3 * len(cases.split())
    spilt = 0 if TRITON >= (3, 7) else 24  # bytes; the older compiler needs a few more registers at head size 128
    assert [each for each in kernels if each["stack"] > spilt or each["shared"] > SMALLEST_SHARED_MEMORY] == []
    assert {each["products"] for each in kernels[:3]} == {"wgmma" if capability == 90 else "mma.sync"}
