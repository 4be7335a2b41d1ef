import math

import pytest
import torch
from helpers import needs_interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_matches_formula, formula, random_qkv
from torch.testing import assert_close

from alibi_plugin.attention import Call, DecayBias, alibi_attention, linear_bias
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.attention.reach import call_reach

pytestmark = pytest.mark.usefixtures("larger_blocks")
each_backend = pytest.mark.parametrize("backend", ["native", "sdpa", pytest.param("triton", marks=needs_interpreter)])


def reaches(q, k, v, slopes):
    return call_reach(Call(q, k, v, linear_bias(slopes, k.size(2), q.device, q.dtype)))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.integers(0, 1000), st.sampled_from([0.0, 0.3, 1.0, 4.0]), st.sampled_from([0.07, 0.3, 2.0]), st.booleans())
def test_the_skipped_keys_weigh_less_than_epsilon(seed, scale, slope, own_key_is_worst):
    q, k, v = (x.detach() * scale for x in random_qkv(1, 1, 400, 4, seed))
    if own_key_is_worst:  # the case that the bound is tight for
        q, k = torch.full_like(q, scale), torch.full_like(k, scale)
        k[:, :, 200:] *= -1
    (reach,) = reaches(q, k, v, [slope])
    bias = linear_bias([slope], 400, q.device, torch.float64)
    weights = attention_weights(Call(q.double(), k.double(), v, bias))[0, 0]
    assert weights.tril(-math.ceil(reach)).sum(-1).max() <= 2**-24


@pytest.mark.slow
@given(st.integers(0, 1000), st.sampled_from([0.0, 1.0, 3.0]), st.sampled_from([0.0, 0.3]), st.sampled_from([0.5, 2.0]))
def test_a_decays_skipped_keys_weigh_less_than_epsilon(seed, scale, rise, factor):
    q, k, v = (x.detach() * scale for x in random_qkv(2, 1, 400, 4, seed))
    steps = rise - 2 * torch.rand(2, 1, 400, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    bias = DecayBias(steps.cumsum(2), torch.full((2, 1, 400), factor))
    (reach,) = call_reach(Call(q, k, v, bias))
    assert reach < 300
    assert attention_weights(Call(q.double(), k.double(), v, bias)).tril(-int(reach)).sum(-1).max() <= 2**-24


@pytest.mark.slow
@each_backend
@pytest.mark.parametrize("window", [None, 1100])
def test_a_distant_key_that_outweighs_its_bias_is_not_skipped(backend, window):
    q, k, v = (x.detach() for x in random_qkv(2, 2, 1200, 8))
    q[1, 0, 1000], k[1, 0, 3], v[1, 0, 3] = 14.0, 14.0, 7.0  # a score of 554 against a bias of −498
    inputs = [x.requires_grad_() for x in (q, k, v)]
    assert_close(
        alibi_attention(*inputs, [0.5, 0.5], window=window, backend=backend)[1, 0, 1000], torch.full((8,), 7.0)
    )
    assert_matches_formula(inputs, backend, slopes=[0.5, 0.5], window=window, tolerance=2e-4)


def test_zero_and_negative_slopes_have_no_finite_reach():
    assert reaches(*random_qkv(1, 3, 10, 4), [0.0, -0.1, 5e-324]) == [math.inf] * 3


@each_backend
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("poisoned", [1, 2], ids=["key", "value"])
def test_a_distant_non_finite_value_is_not_hidden(backend, value, poisoned):
    inputs = [x.detach() for x in random_qkv(1, 2, 900, 8)]
    inputs[poisoned][0, 0, 5] = value
    actual, expected = alibi_attention(*inputs, [0.5, 0.5], backend=backend), formula(*inputs, [0.5, 0.5])
    assert not expected[0, 0, 800:].isfinite().all()
    assert torch.equal(actual[0, 0, 5:].isfinite(), expected[0, 0, 5:].isfinite())
    assert_close(actual[0, 1].double(), expected[0, 1], atol=1e-5, rtol=0)


@each_backend
def test_a_non_finite_query_spoils_only_its_own_row(backend):
    q, k, v = (x.detach() for x in random_qkv(1, 1, 900, 8))
    q[0, 0, 600, 0] = math.nan
    assert_close(
        alibi_attention(q, k, v, [0.5], backend=backend).double(),
        formula(q, k, v, [0.5]),
        atol=1e-5,
        rtol=0,
        equal_nan=True,
    )
