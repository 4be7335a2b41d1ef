"""The Triton kernel without a GPU: run in Triton's interpreter. test_compiled.py and test_gpu.py have the rest."""

import math
from dataclasses import replace

import pytest
import torch
from attention_problems import COVERING, Problem
from helpers import needs_interpreter, needs_triton
from hypothesis import given, settings
from oracles import formula, random_qkv
from random_problems import problems
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from alibi_plugin.attention import Call, alibi_attention, backends, linear_bias
from alibi_plugin.attention.backends import flex, fused, trial
from alibi_plugin.kernels import operators

pytestmark = pytest.mark.usefixtures("larger_blocks")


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
@pytest.mark.parametrize(("capability", "expected"), [((9, 0), "triton"), ((8, 6), "triton"), ((7, 5), "sdpa")])
def test_auto_takes_it_on_gpus_whose_tensor_cores_it_can_use(monkeypatch, capability, expected):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(backends, "is_trusted", lambda *_: True)
    for name, backend in backends._registry.items():
        monkeypatch.setitem(backends._registry, name, backend._replace(run=lambda call, name=name: name))
    with FakeTensorMode():
        q = torch.empty(1, 1, 512, 64, device="cuda", dtype=torch.float16)
    monkeypatch.setattr(flex, "has_values", lambda x: True)
    bias = linear_bias([0.5], 512, torch.device("cpu"), torch.float32)
    assert backends.run_backend(Call(q, q, q, bias), "auto") == expected


def test_under_autocast_the_check_takes_the_dtype_that_will_run():
    call, _ = Problem(keys=20).build()
    with torch.autocast("cpu", torch.float16):
        assert trial.Setting.of("triton", call).dtype == torch.float16


def test_the_check_notices_a_wrong_gradient_of_the_multiplier(monkeypatch):
    monkeypatch.setattr(trial, "_verdicts", {})
    setting = trial.Setting.of("native", Problem(keys=20, multipliers=(1, 2)).build()[0])

    def faulty(call):
        halved = (call.multiplier + call.multiplier.detach()) / 2
        return fused.native_attention(call._replace(bias=replace(call.bias, multiplier=halved)))

    assert trial.is_trusted(fused.native_attention, *setting)
    with pytest.warns(UserWarning, match="differs from the reference"):
        assert not trial.is_trusted(faulty, *setting._replace(backend="faulty"))


@needs_interpreter
@pytest.mark.parametrize(
    "problem",
    [
        Problem(2, 1, 2, keys=2500, queries=1, seed=1),
        Problem(kind="decay", keys=2200, queries=16, padded=0.2, multipliers=(0.01, 0.1)),
        Problem(kind="table", keys=2600, queries=3, window=2300),
        Problem(kind="none", keys=3000, queries=5, documents=0.002, size=24),
    ],
    ids=lambda problem: problem.kind,
)
def test_few_queries_share_a_long_cache_among_programs(monkeypatch, problem):
    from alibi_plugin.kernels.triton import launch

    def counted(kernel, like, programs, *given, real=launch._launch, **options):
        launched[kernel.__name__] = programs
        real(kernel, like, programs, *given, **options)

    launched = {}
    monkeypatch.setattr(launch, "_launch", counted)
    problem.check("triton")
    assert launched["attend"] >= 4 and "merge_parts" in launched


@needs_interpreter
@pytest.mark.parametrize("spoilt", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_distant_nan_or_infinity_is_not_skipped(spoilt, value):
    inputs = [x.detach() for x in random_qkv(1, 2, 900, 16, queries=20)]
    inputs[spoilt][0, 1, 3] = value
    out = alibi_attention(*inputs, [0.5, 0.5], backend="triton")
    assert out[0, 0].isfinite().all() and not out[0, 1].isfinite().any()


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
    assert launched == ["measure_keys"] * (kind != "table") + ["attend", "differentiate_queries", "differentiate_keys"]
