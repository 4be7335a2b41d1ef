"""The machine code that Triton makes of the kernels for each generation of GPU."""

import json

import pytest
from helpers import ROOT, TRITON, needs_triton, run

pytestmark = [pytest.mark.slow, needs_triton]
SHARED_KB = {86: 99, 90: 227, 100: 227}  # an RTX 30, an H100 and a B200. An A100 has more than the first.
PRODUCTS = {86: ["HMMA"], 90: ["HGMMA"], 100: ["UTCHMMA"]}


@pytest.fixture
def compiled(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))

    def results(capability, cases):
        printed = run("python", ROOT / "tests/support/compile_triton.py", capability, cases)
        return [json.loads(line) for line in printed.splitlines() if line.startswith(("{", "[["))]

    return results


def fits(kernel, capability):
    return kernel["shared"] <= 1024 * SHARED_KB[capability] and kernel["tensor memory"] <= 512


@pytest.mark.parametrize("capability", SHARED_KB)
@pytest.mark.parametrize(
    ("case", "most_instructions"),
    [("bfloat16:64:slope", 30), ("float16:128:slope+dropout", 60)],
    ids=["current.sh", "wikitext103.sh"],
)
def test_a_recipes_loops_use_tensor_cores_and_load_ahead_without_spills(compiled, capability, case, most_instructions):
    kernels = compiled(capability, case)
    assert [each["kernel"] for each in kernels] == ["attend", "differentiate_queries", "differentiate_keys"]
    for each in kernels:
        assert fits(each, capability) and each["products"] == PRODUCTS[capability], each
        if TRITON >= (3, 7):
            assert (each["warps across"], each["spills"], each["waiting loads"]) == (1, 0, 0), each
            assert each["instructions a score"] <= most_instructions, each
            assert each["barriers"] <= 2 or capability == 100, each  # whose tensor memory needs many


@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (86, "bfloat16:128:table+learned+multiplier+padding+documents float32:128:slope+padding"),
        (86, "bfloat16:256:decay+learned float32:256:slope+generating float16:128:slope+generating+padding"),
        (90, "float32:64:slope bfloat16:256:table+learned"),
        (100, "float32:64:slope"),
    ],
)
def test_the_largest_kernels_fit(compiled, capability, cases):
    kernels = compiled(capability, cases)
    assert {each["case"] for each in kernels} == set(cases.split())
    assert [each for each in kernels if not (fits(each, capability) and each["products"])] == []
    assert capability != 90 or kernels[0]["warps across"] == 1  # `eval` runs this one by default


def test_lengths_and_batch_sizes_need_no_new_kernels(compiled):
    (kernels,) = compiled(90, "count")
    names = {activity: [name for each, name in kernels if each == activity] for activity, _ in kernels}
    assert len(names["first check"]) == 4 and "training" not in names
    # For a prompt and for one token, each with and without padding.
    assert sum(name.endswith("attend") for name in names["scoring and generating"]) == 4
    assert len(names["scoring and generating"]) <= 8
