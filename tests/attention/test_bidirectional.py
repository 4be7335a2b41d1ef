"""`causal=False`. The oracle is one softmax over a dense bias, in float64."""

import math
import random

import pytest
import torch
from attention_problems import Problem
from helpers import needs_interpreter
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention import alibi_attention, backends
from alibi_plugin.attention.backends import Backend

BACKENDS = ["native", "sdpa", "reference", pytest.param("triton", marks=needs_interpreter)]


def random_problem(seed, longest):
    draw = random.Random(seed)
    return Problem(
        *(draw.choice(each) for each in ([1, 2], [1, 2], [1, 3], [1, 2, 17, 130, longest])),
        size=draw.choice([8, 16, 40]),
        window=draw.choice([None, None, 1, 2, 50]),
        padded=draw.choice([0, 0.3]),
        documents=draw.choice([0, 0.02, 0.5]),
        scale=draw.choice([None, None, -0.3]),
        interleaved=draw.random() < 0.5,
        seed=seed,
        causal=False,
    )


@pytest.mark.usefixtures("larger_blocks")
@pytest.mark.parametrize("backend", BACKENDS)
def test_outputs_and_gradients_match_the_formula(backend):
    for seed in range(8 if backend == "triton" else 40):
        random_problem(seed, 150 if backend == "triton" else 700).check(backend)


@pytest.mark.parametrize("backend", ["native", "sdpa"])
@pytest.mark.parametrize(("size", "dtype", "tolerance"), [(1, torch.float16, 4e-3), (3000, torch.float32, 1e-4)])
def test_the_public_function_takes_half_precision_huge_scores_and_nan_in_padding(backend, size, dtype, tolerance):
    q, v = torch.randn(2, 1, 2, 90, 16, generator=torch.Generator().manual_seed(0)).to(dtype)
    q, places = size * q, torch.arange(90)
    scores = q.double() @ q.double().mT / 4 - torch.tensor([0.5, 0.1])[:, None, None] * (places[:, None] - places).abs()
    expected = scores[..., :70, :70].softmax(-1) @ v[:, :, :70].double()
    v[:, :, 70:] = math.nan
    out = alibi_attention(q, q, v, [0.5, 0.1], key_padding_mask=places[None] >= 70, causal=False, backend=backend)
    assert out.dtype == dtype and not out[:, :, 70:].any()
    assert_close(out[:, :, :70].double(), expected, atol=tolerance, rtol=0)


def test_dropout_drops_each_weight_once():
    torch.manual_seed(0)
    q, values = torch.randn(50, 1, 16, 16), torch.eye(16).expand(50, 1, -1, -1)
    whole, dropped = (alibi_attention(q, q, values, causal=False, dropout=share) for share in (0, 0.5))
    assert_close(dropped, 2 * whole * (dropped != 0))
    assert (dropped == 0).float().mean().item() == pytest.approx(0.5, abs=0.03)


def test_what_would_be_wrong_is_refused(monkeypatch):
    q = torch.zeros(1, 2, 5, 4)
    with pytest.raises(UserError, match="as many queries as keys"):
        alibi_attention(q[:, :, 1:], q, q, causal=False)
    monkeypatch.setitem(backends._registry, "own", Backend(lambda call: call.q))
    with pytest.raises(UserError, match="strictly causal"):
        alibi_attention(q, q, q, causal=False, backend="own")
