"""The C++ kernel, in each build that this processor can run."""

import ctypes
import math
import os
import shutil
import subprocess
import warnings
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_problems import COVERING, Problem
from helpers import ROOT, run
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_matches_formula, formula, random_qkv
from random_problems import problems
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention import alibi_attention
from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.kernels.native import library, output_layer

SANITIZED = os.environ.get("SANITIZED_KERNELS")
BUILDS = {"sanitized": ctypes.CDLL(SANITIZED)} if SANITIZED else library.BUILDS


@pytest.fixture(params=BUILDS, scope="module")
def build(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "BUILDS", {request.param: BUILDS[request.param]})
        yield


@pytest.fixture
def threads():
    yield torch.set_num_threads
    torch.set_num_threads(1)


def test_the_install_built_all_that_the_processor_runs_and_auto_takes_the_fastest():
    expected = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    assert list(library._current_builds()) == [*expected, "portable"]
    with torch.profiler.profile() as profile:
        alibi_attention(*random_qkv(1, 1, 5, 4))
    assert "alibi::attention" in {event.name for event in profile.events()}


@pytest.mark.slow
@settings(max_examples=120)
@given(problems(longest=600))
def test_any_problem_matches_the_formula(build, problem):
    problem.check("native")


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_half_precision_matches_the_formula(build, dtype, tolerance):
    for problem in COVERING.values():
        for learned in (False, True):
            replace(problem, dtype=dtype, learned=learned).check("native", tolerance)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_half_precision_number_is_read_exactly(build, dtype):
    v = torch.arange(-(2**15), 2**15).short().view(dtype).view(1, -1, 1, 64)
    out = alibi_attention(torch.zeros_like(v), torch.zeros_like(v), v)
    assert_close(out, v, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("kind", ["slope", "decay", "table", "none"])
def test_any_number_of_threads_gives_the_same_bits(build, threads, monkeypatch, kind):
    call, leaves = Problem(1, 1, 2, 1300, 1100, 24, kind, multipliers=(0.5, 1), padded=0.1, documents=0.001).build()

    def results(count):
        monkeypatch.setattr(library, "threads", lambda work: library.Threads(library._PARALLEL, count))
        torch.manual_seed(0)
        out = fused_attention(call._replace(dropout=0.1), "native").out
        return out, torch.autograd.grad(out, leaves, call.q.detach(), retain_graph=True)

    expected = results(1)
    for count in (1, 2, 5):
        assert_close(results(count), expected, atol=0, rtol=0)
    monkeypatch.setattr(library, "_PARALLEL", None)  # as where torch has no OpenMP
    assert_close(results(3), expected, atol=0, rtol=0)


def test_it_follows_torchs_number_of_threads(threads):
    for count in (1, 3):
        threads(count)
        assert library.threads(2**30).count == count


def test_any_strides_are_followed(build):
    q, k, v = random_qkv(2, 3, 140, 32)
    inputs = q[:, :, ::2, 3:19], k.mT.contiguous().mT[:, :, :70, :16], v[:1, :1, :70, ::2].expand(2, 3, -1, -1)
    assert_matches_formula(inputs, "native")


def output_problem(tokens, words, width, size=1.0):
    generator = torch.Generator().manual_seed(tokens)
    x, weight = (torch.randn(count, width, generator=generator) for count in (tokens, words))
    return size * x.T.contiguous().T, weight / width**0.5, torch.randint(words, (tokens,), generator=generator)


@settings(max_examples=40)
@given(
    st.integers(1, 300),
    st.integers(1, 1300),
    st.sampled_from([16, 48, 144, 272, 1040]),
    st.sampled_from([1, 50]),
    st.booleans(),
)
def test_the_output_layer_matches_float64(build, tokens, words, width, size, rivalled):
    x, weight, target = output_problem(tokens, words, width, size)
    leaves = [each.double().requires_grad_() for each in (x, weight)]
    nll = F.cross_entropy(F.linear(*leaves), target, reduction="none")
    copy_log_prob = (
        (torch.linspace(-9, 9, tokens) - nll.detach()).float().where(target % 3 > 0, -torch.inf) if rivalled else None
    )
    with mock.patch.object(output_layer, "_LOGITS_AT_ONCE", 1):
        got = output_layer.nll(x, weight, target), *output_layer.nll_and_gradients(x, weight, target, copy_log_prob)
    loss = -torch.logaddexp(-nll, copy_log_prob.double()) if rivalled else nll
    wanted = nll, nll, *torch.autograd.grad(loss.sum(), leaves)
    for ours, exact in zip(got, wanted, strict=True):
        assert_close(ours.double(), exact, atol=2e-6 * size * max(1, exact.abs().max().item()), rtol=0)


def test_the_output_layer_gives_the_same_bits_on_any_threads(build, threads):
    problem = output_problem(200, 3000, 272)
    results = [(threads(count), output_layer.nll_and_gradients(*problem))[1] for count in (1, 2, 5)]
    assert_close(results[1:], results[:1] * 2, atol=0, rtol=0)


def test_the_output_layer_hides_no_bad_value(build):
    x, weight, target = output_problem(70, 700, 16)
    x[3, 0], x[66, 5] = math.nan, math.inf
    assert output_layer.nll(x, weight, target).isnan().nonzero().flatten().tolist() == [3, 66]
    weight[650, 2] = math.nan
    assert output_layer.nll(x, weight, target).isnan().all()
    for wrong in (target + 700, target - 700, target[1:]):
        with pytest.raises(IndexError, match="70 targets, from 0 to 699"):
            output_layer.nll(x, weight, wrong)


def test_without_a_build_it_warns_once_and_still_works(monkeypatch):
    monkeypatch.setattr(library, "BUILDS", {})
    library._warn_once.cache_clear()
    inputs = random_qkv(1, 2, 50, 8)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for _ in range(2):
            assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=2e-5, rtol=0)
    (warning,) = caught
    assert "install a C++ compiler" in str(warning.message)
    with pytest.raises(UserError, match="not built"):
        alibi_attention(*inputs, backend="native")


def test_a_build_of_other_sources_is_not_used(monkeypatch, tmp_path):
    monkeypatch.setattr(library, "_FOLDER", shutil.copytree(library._FOLDER, tmp_path / "native"))
    assert "portable" in library._current_builds()
    with (library._FOLDER / "tile.h").open("a") as header:
        header.write("// edited\n")
    assert not library._current_builds()


@pytest.mark.slow
def test_the_properties_hold_under_address_sanitizer(tmp_path):
    def compiler(*words):
        return subprocess.run(["g++", *map(str, words)], check=True, capture_output=True, text=True).stdout.strip()

    runtimes = (
        [compiler(f"-print-file-name=lib{name}.so") for name in ("asan", "stdc++")] if shutil.which("g++") else []
    )
    if not runtimes or not all(map(os.path.isabs, runtimes)):
        pytest.skip("needs g++ with AddressSanitizer")
    flags = "-std=c++17 -O1 -march=native -fsanitize=address,bounds -fno-sanitize-recover -shared -fPIC -pthread"
    compiler(*flags.split(), "-DSOURCE_CHECKSUM=0", library._FOLDER / "kernels.cpp", "-o", tmp_path / "kernels.so")
    preloaded = {"LD_PRELOAD": " ".join(runtimes), "ASAN_OPTIONS": "detect_leaks=0"}
    environment = os.environ | preloaded | {"SANITIZED_KERNELS": str(tmp_path / "kernels.so")}
    printed = run(
        "pytest", ROOT / "tests/kernels/test_native.py", "-q -s -p no:cacheprovider -k sanitized", env=environment
    )
    assert " passed" in printed
