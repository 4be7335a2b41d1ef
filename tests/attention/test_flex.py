"""The flex back end and the first-use check, as far as a CPU can run them. test_gpu.py has the rest."""

import pytest
import torch
from attention_problems import Problem
from oracles import formula, random_qkv
from torch.nn.attention import flex_attention as torch_flex
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention import alibi_attention, backends
from alibi_plugin.attention.backends import flex, trial
from alibi_plugin.attention.functional import run_attention

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")


@pytest.fixture
def uncompiled(monkeypatch):
    """torch's own unfused FlexAttention, which applies our score and mask functions to every score."""
    monkeypatch.setattr(flex, "_compiled", lambda: torch_flex.flex_attention)


@pytest.fixture
def flex_in_auto(monkeypatch):
    flex_first = backends._registry["flex"]._replace(pays=lambda call: True)
    monkeypatch.setattr(backends, "_registry", {"sdpa": backends._registry["sdpa"], "flex": flex_first})
    monkeypatch.setattr(trial, "_verdicts", {})


def listed_blocks(counts, indices):
    listed = torch.arange(indices.size(-1)) < counts[..., None]
    return torch.zeros_like(listed).scatter_(-1, indices.long(), listed)[0]


@pytest.mark.parametrize(("queries", "keys"), [(700, 700), (1, 700), (300, 641)])
def test_the_block_lists_follow_the_mask(queries, keys):
    spans = (1, 130, 256, 700)
    mask = flex.block_mask(queries, keys, spans, torch.device("cpu"))
    partial = listed_blocks(mask.kv_num_blocks, mask.kv_indices)
    full = listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    distance = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
    for head, span in enumerate(spans):
        for row, rows in enumerate(((distance >= 0) & (distance < span)).split(flex.BLOCK)):
            for column, block in enumerate(rows.split(flex.BLOCK, dim=1)):
                assert partial[head, row, column] + full[head, row, column] >= block.any()
                assert full[head, row, column] <= block.all()
    assert not (partial & full).any()
    assert (partial | full)[0].sum() <= 2 * partial.size(1)


@pytest.mark.slow
@torch.no_grad()
def test_flex_matches_the_formula_with_padding_a_window_and_past_keys(uncompiled):
    inputs, padding = (
        random_qkv(2, 6, 333, 16, queries=200),
        torch.arange(333).expand(2, -1) < torch.tensor([[0], [150]]),
    )
    actual = alibi_attention(*inputs, window=170, key_padding_mask=padding, backend="flex")
    assert_close(actual.double(), formula(*inputs, window=170, padding=padding), atol=2e-5, rtol=0)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_flex_matches_the_formula_within_reach_with_documents_and_a_scale():
    problem = Problem(key_heads=8, keys=700, documents=0.003, scale=0.3)
    call, leaves = problem.build()
    expected = problem.weights(call, leaves) @ call.v.double()
    assert_close(flex.flex_attention(call).double(), expected, atol=2e-5, rtol=0)


def test_flex_refuses_to_train_on_a_cpu():
    with pytest.raises(UserError, match="no backward pass on a CPU"):
        alibi_attention(*random_qkv(1, 1, 5, 16), backend="flex")


@pytest.mark.slow
@torch.no_grad()
def test_auto_checks_flex_once_without_using_random_numbers(monkeypatch, flex_in_auto):
    lengths, inputs, before = [], random_qkv(1, 2, 50, 16), torch.get_rng_state()
    monkeypatch.setattr(
        flex,
        "_compiled",
        lambda: lambda q, *more, **_: lengths.append(q.size(2)) or torch_flex.flex_attention(q, *more),
    )
    for _ in range(2):
        assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=2e-5, rtol=0)
    assert lengths == [trial._LENGTH, 50, 50]
    assert torch.equal(torch.get_rng_state(), before)


def drops_the_bias(q, k, v, _, *others, **options):
    return torch_flex.flex_attention(q, k, v, None, *others)


def does_not_compile(*_, **options):
    raise RuntimeError("no compiler")


@pytest.mark.parametrize(
    ("broken", "reason"), [(drops_the_bias, "differs from the reference"), (does_not_compile, "no compiler")]
)
@torch.no_grad()
def test_auto_falls_back_with_a_warning(monkeypatch, flex_in_auto, broken, reason):
    monkeypatch.setattr(flex, "_compiled", lambda: broken)
    inputs = random_qkv(1, 2, 50, 16)
    with pytest.warns(UserWarning, match=f"{reason}.*using a slower one"):
        assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=2e-5, rtol=0)


@pytest.mark.usefixtures("uncompiled")
@pytest.mark.parametrize("window", [None, 150])
@torch.no_grad()
def test_bidirectional_attention_matches_the_formula_and_lists_its_blocks(window):
    problem = Problem(2, 1, 2, keys=700, window=window, padded=0.2, documents=0.004, causal=False)
    call, leaves = problem.build()
    expected = problem.weights(call, leaves) @ call.v.double().repeat_interleave(2, 1)
    assert_close(run_attention(call, "flex").double(), expected, atol=1e-5, rtol=0)
    mask, places = flex.block_mask(768, 768, (window or 768,), torch.device("cpu"), causal=False), torch.arange(768)
    seen = ((places[:, None] - places).abs() < (window or 768)).view(1, 6, 128, 6, 128)
    full = listed_blocks(mask.full_kv_num_blocks, mask.full_kv_indices)
    assert torch.equal(full, seen.all(4).all(2))
    assert torch.equal(full | listed_blocks(mask.kv_num_blocks, mask.kv_indices), seen.any(4).any(2))
