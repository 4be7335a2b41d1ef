import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import assert_matches_formula, formula, paper_slopes, random_qkv
from random_problems import problems
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from alibi_plugin import UserError
from alibi_plugin.attention import (
    Backend,
    DecayBias,
    DistanceBias,
    alibi_attention,
    alibi_bias,
    alibi_slopes,
    attend,
    backends,
    linear_bias,
    register_backend,
)
from alibi_plugin.attention.backends import trial
from alibi_plugin.attention.backends.reference import reference_attention
from alibi_plugin.network.dropout import drop

CPU_BACKENDS = ["native", "sdpa", "reference"]


def test_slopes_are_the_papers():
    assert alibi_slopes(8).tolist() == [1 / 2, 1 / 4, 1 / 8, 1 / 16, 1 / 32, 1 / 64, 1 / 128, 1 / 256]
    for heads in range(1, 70):
        assert alibi_slopes(heads).tolist() == pytest.approx(paper_slopes(heads))


def test_bias_is_the_papers_matrix():
    slopes = torch.tensor([0.5, 2.0])
    expected = torch.tensor([[0, -math.inf, -math.inf], [-1, 0, -math.inf], [-2, -1, 0]])
    assert torch.equal(alibi_bias(slopes, 3), slopes[:, None, None] * expected)


@pytest.mark.slow
def test_one_callers_edit_never_reaches_anothers_bias():
    first, second = (alibi_bias([0.25], 4) for _ in range(2))
    first.numpy()[:] = 0
    linear_bias([0.25], 4, first.device, first.dtype).table.numpy()[:] = 0
    assert second[0, 3, 0] == alibi_bias([0.25], 4)[0, 3, 0] == -0.75
    assert_matches_formula(random_qkv(1, 1, 4, 8), slopes=[0.25])


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_a_call_in_inference_mode_leaves_nothing_that_training_trips_over(backend):
    inputs = random_qkv(2, 3, 41, 8)
    with torch.inference_mode():
        alibi_attention(*inputs, backend=backend)
    assert_matches_formula(inputs, backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("heads", [1, 6, 8, 12, 16])
@pytest.mark.parametrize("time", [1, 37, 451])
def test_output_and_gradients_match_the_formula(backend, heads, time):
    assert_matches_formula(random_qkv(1, heads, time, 8), backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize("heads", [1, 6, 8, 12, 16])
def test_padding_matches_the_formula(backend, heads):
    padding = torch.zeros(3, 301, dtype=torch.bool)
    padding[0, :170] = padding[1, 99:] = padding[2, 40:260] = True
    assert_matches_formula(random_qkv(3, heads, 301, 4), backend, padding=padding)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_padded_rows_equal_unpadded_ones_whatever_the_padding_holds(backend):
    inputs = [x.detach() for x in random_qkv(1, 4, 300, 8)]
    padded = [torch.nn.functional.pad(x, (0, 0, 70, 30), value=math.nan) for x in inputs]
    out = alibi_attention(*padded, key_padding_mask=padded[0][:, 0, :, 0].isnan(), backend=backend)
    assert_close(out, torch.nn.functional.pad(alibi_attention(*inputs), (0, 0, 70, 30)))


@pytest.mark.slow
@settings(max_examples=40)
@given(st.data())
def test_any_shape_slopes_window_and_padding_match_the_formula(data):
    batch, heads, time = (data.draw(st.integers(1, most)) for most in (2, 4, 900))
    inputs = random_qkv(batch, heads, time, 4, queries=data.draw(st.none() | st.integers(1, time)))
    slope = st.sampled_from([0.0, -0.002, 0.01, 0.1, 0.5, 3.0])
    slopes = torch.tensor(data.draw(st.lists(slope, min_size=heads, max_size=heads)))
    share = data.draw(st.sampled_from([0, 0.3, 0.98]))
    padding = torch.rand(batch, time, generator=torch.Generator().manual_seed(2)) < share if share else None
    window = data.draw(st.none() | st.integers(1, time + 1))
    assert_matches_formula(inputs, "auto", slopes.requires_grad_(data.draw(st.booleans())), window, padding, 1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("backend", ["auto", "sdpa"])
def test_nearest_keys_stay_distinct_in_half_precision_at_16384_tokens(dtype, backend):
    time, nearest, slope = 16_384, 32, 0.125
    q = torch.zeros(1, 1, time if backend == "auto" else 64, nearest, dtype=dtype)
    k, v = torch.zeros(2, 1, 1, time, nearest, dtype=dtype)
    v[0, 0, -nearest:] = torch.eye(nearest)  # so that the output is the last keys' weights
    weights = alibi_attention(q, k, v, [slope], backend=backend)[0, 0, -1].double()
    assert len(weights.unique()) == nearest
    expected = (1 - math.exp(-slope)) * torch.exp(-slope * torch.arange(nearest).flip(0).double())
    assert_close(weights, expected, rtol=0.01, atol=0)


def test_float64_is_exact_to_its_own_rounding():
    inputs = [x.detach().double().requires_grad_() for x in random_qkv(1, 8, 700, 4)]
    assert_matches_formula(inputs, tolerance=1e-12)


@pytest.mark.parametrize("rate", [0.1, 0.5])
def test_dropout_keeps_the_right_share_independently(rate):
    torch.manual_seed(0)
    x = torch.ones(1000, 1001, requires_grad=True)
    out = drop(x, rate)
    kept = (out > 0).flatten().float()
    assert kept.mean().item() == pytest.approx(1 - rate, abs=0.002)
    assert out.mean().item() == pytest.approx(1, abs=0.004)
    for lag in range(1, 5):
        assert abs(torch.corrcoef(torch.stack([kept[lag:], kept[:-lag]]))[0, 1]) < 0.005
    assert torch.equal(torch.autograd.grad(out.sum(), x)[0], out)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_attention_dropout_drops_weights_and_its_gradient_uses_the_same_mask(backend):
    torch.manual_seed(0)
    q, k, _ = random_qkv(1, 2, 300, 300)
    v = torch.eye(300).expand(1, 2, 300, 300).clone().requires_grad_()
    weights = formula(q, k, v, [0.5, 0.01])
    dropped = alibi_attention(q, k, v, [0.5, 0.01], dropout=0.25, backend=backend)
    expected = weights * (dropped.detach() > 0) / 0.75
    assert_close(dropped.double(), expected, atol=1e-5, rtol=0)
    assert (dropped[weights > 1e-6] == 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    upstream = torch.randn(dropped.shape)
    got, wanted = (torch.autograd.grad(out, (q, k), upstream.to(out)) for out in (dropped, expected))
    assert_close(got, wanted, atol=1e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"dropout": 0.1}, {"backend": "sdpa"}, {"backend": "sdpa", "dropout": 0.1}], ids=str
)
def test_nothing_near_a_full_matrix_is_allocated_or_held(options):
    time, held = 6000, {}
    inputs = random_qkv(1, 1, time, 4)

    def hold(tensor):
        held[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.profiler.profile(profile_memory=True) as profile:
        with torch.autograd.graph.saved_tensors_hooks(hold, lambda tensor: tensor):
            out = alibi_attention(*inputs, [0.0], **options)
        out.sum().backward()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < time * time * 4 / 20
    assert sum(held.values()) < time * time * 4 / 20


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"slopes": [0.5]}, "1 slopes for 2 heads"),
        ({"slopes": [0.5, math.nan]}, "finite"),
        ({"window": 0}, "at least 1"),
        ({"dropout": 1.0}, "below 1"),
        ({"backend": "flash"}, "unknown attention back end"),
        ({"key_padding_mask": torch.zeros(1, 5)}, "bool tensor"),
        ({"backend": "flex", "dropout": 0.1}, "no attention dropout"),
        ({"documents": torch.tensor([[0, 0, 1, 0, 0]])}, "must never fall"),
        ({"documents": torch.zeros(1, 5)}, "integer tensor of shape"),
        ({"documents": torch.zeros(1, 5, dtype=torch.int64, device="meta")}, "move them to one device"),
        ({"scale": math.inf}, "finite number"),
        ({"scale": torch.ones((), requires_grad=True)}, "multiply q by it"),
        ({"backend": "flex"}, "head size of at least 16"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(UserError, match=message):
        alibi_attention(*random_qkv(1, 2, 5, 4), **options)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
@pytest.mark.parametrize(("time", "queries"), [(50, None), (900, None), (900, 3)])
def test_grouped_key_heads_equal_repeated_ones(backend, time, queries):
    q, k, v = random_qkv(2, 6, time, 8, queries=queries)
    padding = torch.arange(time) < torch.tensor([[0], [20]])
    out = alibi_attention(
        q, k[:, :2], v[:, :2], [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], key_padding_mask=padding, backend=backend
    )
    repeated = [x[:, [0, 0, 0, 1, 1, 1]] for x in (k, v)]
    expected = formula(q, *repeated, [0.9, 0.8, 0.7, 0.6, 0.5, 0.4], padding=padding)
    assert_close(out.double(), expected, atol=2e-5, rtol=0)
    assert_close(*(torch.autograd.grad(each.square().sum(), (q, k, v)) for each in (out, expected)), atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["sdpa", "reference"])
@settings(max_examples=40)
@given(problems(longest=700))
def test_any_problem_matches_the_formula(backend, problem):
    problem.check(backend)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_packed_documents_equal_separate_ones_and_a_scale_equals_scaled_queries(backend):
    q, k, v = random_qkv(1, 4, 700, 8)
    documents = torch.tensor([-3, 5, 6]).repeat_interleave(torch.tensor([130, 1, 569]))[None]
    apart = zip(*(x.split([130, 1, 569], dim=2) for x in (q * 0.7 * 8**0.5, k, v)), strict=True)
    expected = torch.cat([formula(*each) for each in apart], dim=2)
    actual = alibi_attention(q, k, v, backend=backend, scale=0.7, documents=documents)
    assert_close(actual.double(), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    "bias",
    [
        DistanceBias(torch.zeros(2, 4)),
        DistanceBias(torch.zeros(3, 5)),
        DecayBias(torch.zeros(1, 2, 4).double()),
        DistanceBias(torch.zeros(2, 5), multiplier=torch.ones(1, 2, 4)),
    ],
)
def test_a_bias_of_the_wrong_shape_is_refused(bias):
    with pytest.raises(UserError, match="must have the shape"):
        attend(*random_qkv(1, 2, 5, 4), bias)


@pytest.mark.parametrize(("queries", "tried"), [(20, 709), (9, 16)])
def test_a_registered_back_end_is_checked_and_then_taken_by_auto(monkeypatch, queries, tried):
    monkeypatch.setattr(backends, "_registry", dict(backends._registry))
    lengths, inputs = [], random_qkv(1, 2, queries, 4)
    run = lambda call: lengths.append(call.q.size(2)) or reference_attention(call)  # noqa: E731
    register_backend("mine", Backend(run, pays=lambda call: True))
    assert_close(alibi_attention(*inputs), alibi_attention(*inputs, backend="mine"))
    assert lengths == [tried, queries, queries]
    with pytest.raises(UserError, match="already exists"):
        register_backend("sdpa", Backend(run))


@pytest.fixture
def unproven(monkeypatch):
    """A back end that `auto` must check first, as it does Triton. Its next calls raise what the list holds."""
    faults, calls = [], []

    def run(call):
        calls.append((call.q.size(2), torch.autograd.is_multithreading_enabled()))
        if faults:
            raise faults.pop(0)
        return backends.sdpa_attention(call)

    monkeypatch.setitem(backends._registry, "unproven", backends.Backend(run, pays=lambda call: True))
    monkeypatch.setattr(trial, "_verdicts", {})
    monkeypatch.setattr("alibi_plugin.kernels.common._PAUSES", (0, 0))
    return faults, calls


@pytest.mark.filterwarnings("error:.*back end failed")
@pytest.mark.parametrize("reentrant", [False, True])
def test_an_activation_checkpoint_neither_discredits_a_back_end_nor_waits_for_its_check(unproven, reentrant):
    inputs = [x.detach().float().requires_grad_() for x in random_qkv(1, 2, 30, 16)]
    checkpoint(alibi_attention, *inputs, use_reentrant=reentrant).square().sum().backward()
    wanted = torch.autograd.grad(alibi_attention(*inputs, backend="reference").square().sum(), inputs)
    assert_close([x.grad for x in inputs], list(wanted), atol=1e-4, rtol=0)
    # The check's backward pass stays off autograd's own threads, one of which may be waiting for it.
    assert {threads for length, threads in unproven[1] if length == trial._LENGTH} == {False}


def test_only_a_lasting_fault_discredits_a_back_end(unproven):
    (faults, calls), inputs = unproven, [x.detach().float() for x in random_qkv(1, 2, 30, 16)]
    faults.append(torch.OutOfMemoryError())
    with pytest.raises(torch.OutOfMemoryError):
        alibi_attention(*inputs)
    for _ in ("in the check", "in a call"):
        faults += [OSError(116, "Stale file handle")] * 2
        assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=1e-5, rtol=0)
        assert calls[-1][0] == 30 and list(trial._verdicts.values()) == [True]
    faults += [PermissionError(13, "Permission denied")] * 3
    with pytest.warns(match="back end failed.*Permission denied"):
        assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=1e-5, rtol=0)


@pytest.mark.parametrize("backend", ["sdpa", "native"])
def test_odd_but_valid_calls_equal_the_reference(backend):
    q, k, v = (x.detach().float() for x in random_qkv(2, 2, 700, 8))
    straight = linear_bias([0.5, 0.25], 700, q.device, q.dtype)
    flattened, shared = (
        replace(straight, table=straight.table * 0.002),
        DecayBias(-0.1 * torch.arange(700).double()[None, None]),
    )
    for bias, scale in ((flattened, None), (shared, None), (None, 0.0), (None, -0.2), (straight, -0.2)):
        got, wanted = (attend(q, k, v, bias, scale=scale, backend=name) for name in (backend, "reference"))
        assert_close(got, wanted, atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="its heads a multiple"):
        alibi_attention(q, k[:, :0], v[:, :0], backend=backend)


def test_a_table_that_cannot_be_read_keeps_its_slopes_only_as_it_was_made():
    straight = linear_bias([0.5, 0.25], 9, torch.device("meta"), torch.float32)
    changed = replace(straight, table=straight.table**2)
    assert [bias.without_false_slopes().slopes for bias in (straight, changed)] == [(0.5, 0.25), None]
