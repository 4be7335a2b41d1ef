"""What the C++ and the Triton kernel both promise: the bound on skipping, dropout, and being good torch operators."""

import math
from dataclasses import replace

import pytest
import torch
from attention_problems import Problem
from helpers import needs_interpreter
from hypothesis import given, settings
from hypothesis import strategies as st
from oracles import formula, random_qkv
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.attention import Call, DecayBias, DistanceBias, alibi_attention, attend, linear_bias
from alibi_plugin.attention.backends.fused import fused_attention, kernel_inputs

pytestmark = pytest.mark.usefixtures("larger_blocks")
each_kernel = pytest.mark.parametrize("kernel", ["native", pytest.param("triton", marks=needs_interpreter)])
EPSILON = 2.0**-24


def keys_used(call, kernel):
    """(B, H, T): how many each query's block went back."""
    return torch.arange(call.k.size(2) - call.q.size(2), call.k.size(2)) + 1 - fused_attention(call, kernel).firsts


def sloped(inputs, slopes, **options):
    return Call(*inputs, linear_bias(slopes, inputs[1].size(2), inputs[0].device, torch.float32), **options)


@pytest.mark.slow
@each_kernel
@settings(max_examples=24)
@given(
    kind=st.sampled_from(["slope", "decay"]),
    size=st.sampled_from([0.0, 1.0, 2.0]),
    multipliers=st.sampled_from([None, (0.5, 2.0)]),
    rise=st.sampled_from([0, 0.1]),
    tight=st.booleans(),
    seed=st.integers(0, 99),
)
@torch.no_grad()
def test_the_keys_left_out_weigh_less_than_epsilon(kernel, kind, size, multipliers, rise, tight, seed):
    problem = Problem(keys=900, queries=300, size=4, kind=kind, multipliers=multipliers, rise=rise, seed=seed)
    call, leaves = problem.build()
    if tight:  # every near key is as bad as can be, and every far key as good
        call.q.fill_(1), call.k.fill_(1), call.k[:, :, 400 + 2 * seed :].neg_()
    call.q.mul_(size), call.k.mul_(size)
    left_out = torch.arange(900) < fused_attention(call, kernel).firsts[..., None]
    assert (problem.weights(call, leaves) * left_out).sum(-1).max() <= EPSILON


@each_kernel
@pytest.mark.parametrize("slope", [0.03, 0.1])
def test_far_keys_with_huge_values_move_the_output_within_the_bound(kernel, slope):
    """Their weight then shows in the output, wherever the kernel left them out."""
    q, k, v = torch.zeros(1, 1, 1, 4), *torch.zeros(2, 1, 1, 1400, 4)
    for far in range(int(13 / slope), int(23 / slope), 61):
        v.zero_()[:, :, :-far] = 1 / EPSILON
        expected = formula(q, k, v, [slope])
        assert_close(alibi_attention(q, k, v, [slope], backend=kernel).double(), expected, atol=1, rtol=1e-5)


@each_kernel
@pytest.mark.parametrize("kind", ["slope", "decay"])
def test_the_work_is_linear_in_the_length(kernel, kind):
    call = sloped(random_qkv(1, 1, 1500, 8), [0.2])
    if kind == "decay":
        call = call._replace(bias=DecayBias(call.bias.table[None].double()))
    assert keys_used(call, kernel).max() <= 300


@each_kernel
def test_other_documents_are_not_read(kernel):
    q, k, v = (x.detach() for x in random_qkv(1, 1, 1024, 8))
    k[:, :, :512] = v[:, :, :512] = math.nan
    call = Call(q, k, v, documents=torch.arange(1024)[None] // 256)
    assert keys_used(call, kernel).max() == 256
    assert fused_attention(call, kernel).out[:, :, 512:].isfinite().all()


@each_kernel
def test_padding_does_not_stretch_the_reach(kernel):
    padding = (torch.arange(1000)[None] - 700).abs() < 20
    assert keys_used(sloped(random_qkv(1, 1, 1000, 8), [0.5], padding=padding), kernel).max() <= 300


@each_kernel
def test_a_table_and_flat_or_rising_biases_skip_nothing(kernel):
    inputs = random_qkv(1, 1, 700, 8, queries=20)
    steep = sloped(inputs, [0.5]).bias
    rising = replace(steep, multiplier=torch.full((1, 1, 20), -0.01))
    for bias in (DistanceBias(steep.table), sloped(inputs, [0.0]).bias, sloped(inputs, [-0.01]).bias, rising):
        assert not fused_attention(Call(*inputs, bias), kernel).firsts.any()


@each_kernel
def test_near_keys_stay_exact_after_a_huge_fall_in_the_same_block(kernel):
    problem = Problem(kind="decay", keys=60)
    call, leaves = problem.build()
    with torch.no_grad():
        call.bias.levels[:, :, 5:] -= 1e7
    expected = problem.weights(call, leaves) @ call.v.double()
    assert_close(fused_attention(call, kernel).out.double(), expected, atol=2e-5, rtol=0)


@each_kernel
def test_a_table_may_hide_distances_with_minus_infinity(kernel):
    problem = Problem(kind="table", keys=150)
    call, leaves = problem.build()
    with torch.no_grad():
        call.bias.table[:, 1::2] = call.bias.table[:, 70:] = -math.inf
    outs = fused_attention(call, kernel).out.double(), problem.weights(call, leaves) @ call.v.double()
    assert_close(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in outs), atol=2e-4, rtol=0)


def dropout_mask(kernel, batch, heads, time, rate):
    """(B, H, T, T), from flat attention over one-hot values."""
    zeros, v = torch.zeros(batch, heads, time, time), torch.eye(time).expand(batch, heads, -1, -1)
    return attend(zeros, zeros, v, None, dropout=rate, backend=kernel) > 0


def test_dropout_is_independent_across_rows_keys_heads_and_calls():
    torch.manual_seed(0)
    kept = torch.stack([dropout_mask("native", 4, 4, 256, 0.3) for _ in range(2)])[..., 128:, :128].float()
    assert kept.mean().item() == pytest.approx(0.7, abs=0.002)
    for axis in range(5):
        assert abs(torch.corrcoef(torch.stack([kept.flatten(), kept.roll(1, axis).flatten()]))[0, 1]) < 0.008
    corners = (kept - 0.7) * (kept - 0.7).roll(1, 3)
    assert abs((corners * corners.roll(1, 4)).mean()) < 0.008 * 0.21**2


@needs_interpreter
def test_both_kernels_drop_the_same_weights():
    masks = [(torch.manual_seed(5), dropout_mask(kernel, 2, 2, 100, 0.6))[1] for kernel in ("native", "triton")]
    assert torch.equal(*masks)


@each_kernel
@pytest.mark.parametrize("kind", ["slope", "decay", "table"])
def test_gradients_under_dropout_use_the_forward_passes_mask(kernel, kind):
    problem = Problem(keys=100, kind=kind, multipliers=(0.5, 2))
    call, leaves = problem.build()
    torch.manual_seed(0)
    weights = problem.weights(call, leaves) * dropout_mask(kernel, 1, 2, 100, 0.25) / 0.75
    torch.manual_seed(0)
    outs = fused_attention(call._replace(dropout=0.25), kernel).out.double(), weights @ call.v.double()
    for got, wanted in zip(*([out, *torch.autograd.grad(out.square().sum(), leaves)] for out in outs), strict=True):
        assert_close(got, wanted, atol=1e-4 * wanted.abs().max().item(), rtol=0)


@pytest.mark.slow
@each_kernel
@pytest.mark.parametrize("kind", ["slope", "decay", "table", "none"])
def test_the_operator_passes_torchs_own_checks(kernel, kind):
    call, _ = Problem(
        2, 1, 2, 20, 9, kind=kind, multipliers=(1, 2), padded=0.2, documents=0.1, interleaved=True
    ).build()
    inputs = [
        x.detach().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x for x in kernel_inputs(call, kernel)
    ]
    assert set(torch.library.opcheck(torch.ops.alibi.attention, tuple(inputs)).values()) == {"SUCCESS"}


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["auto", "sdpa", pytest.param("triton", marks=needs_interpreter)])
def test_compiling_needs_no_graph_break_at_any_length(backend):
    torch.compiler.reset()
    slopes = torch.tensor([0.5, 0.01], requires_grad=True)
    compiled = torch.compile(alibi_attention, backend="aot_eager", fullgraph=True)
    for time in (40, 70, 600):
        inputs, padding = random_qkv(1, 2, time, 8), torch.arange(time)[None] < 3
        options = {"window": 550, "key_padding_mask": padding, "documents": padding.long() * 0, "backend": backend}
        outs = compiled(*inputs, slopes, **options).double(), formula(*inputs, slopes, 550, padding)
        results = ([out, *torch.autograd.grad(out.square().sum(), [*inputs, slopes])] for out in outs)
        assert_close(*results, atol=1e-4, rtol=1e-4)


def test_an_exported_program_is_right_at_other_lengths_and_spoils_no_later_call():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return alibi_attention(x, x, x)

    short, long = (random_qkv(1, 4, time, 8)[0].detach() for time in (30, 700))
    program = torch.export.export(Attention(), (short,), dynamic_shapes=({2: torch.export.Dim.DYNAMIC},))
    for attention in (program.module(), Attention()):
        assert_close(attention(long).double(), formula(long, long, long), atol=2e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["native", "sdpa", pytest.param("triton", marks=needs_interpreter)])
@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_gradients_for_each_sample_and_slope_by_torch_func(backend):
    q, k, v = (x.detach() for x in random_qkv(2, 2, 530, 4))
    slopes = torch.tensor([[0.5, 0.2], [0.01, 0.3]])

    def gradients(attention):
        def loss(q, slopes):
            return attention(q[None], k[:1], v[:1], slopes).square().sum()

        return torch.vmap(torch.func.grad(loss, (0, 1)))(q, slopes)

    assert_close(gradients(lambda *x: alibi_attention(*x, backend=backend)), gradients(formula), atol=2e-4, rtol=1e-4)


def test_vmap_follows_its_setting_for_randomness():
    (x, *_), dropping = random_qkv(1, 1, 30, 4), lambda x: alibi_attention(x, x, x, dropout=0.5)
    for randomness, equal in (("same", True), ("different", False)):
        assert torch.equal(*torch.vmap(dropping, randomness=randomness)(x.expand(2, *x.shape))) == equal


@pytest.mark.slow
@each_kernel
def test_second_and_forward_mode_derivatives_are_refused(kernel):
    q, k, v = random_qkv(1, 2, 20, 4)

    def loss(q):
        return alibi_attention(q, k, v, backend=kernel).sum()

    (grad,) = torch.autograd.grad(loss(q), q, create_graph=True)
    for second in (
        lambda: torch.autograd.grad(loss(q) + grad.square().sum(), k),
        lambda: torch.autograd.functional.hvp(loss, q, q),
        lambda: torch.func.grad(lambda q: torch.func.grad(loss)(q).square().sum())(q),
        lambda: torch.func.jvp(loss, (q,), (q,)),
    ):
        with pytest.raises(UserError, match="pass backend='reference'"):
            second()


def test_a_compiled_or_exported_program_refuses_forward_mode_too():
    class Attention(torch.nn.Module):
        def forward(self, x):
            return alibi_attention(x, x, x)

    x = random_qkv(1, 2, 20, 4)[0].detach()
    exported = torch.export.export(Attention(), (x,)).module()
    compiled = torch.compile(lambda x: torch.func.jvp(Attention(), (x,), (x,)), backend="aot_eager", fullgraph=True)
    for derivative in (lambda: torch.func.jvp(exported, (x,), (x,)), lambda: compiled(x)):
        with pytest.raises(Exception, match="no forward-mode derivative"):  # the compiler wraps it in its own
            derivative()


def test_a_changed_table_is_used_in_spite_of_its_slopes():
    q, k, v = (x.detach() for x in random_qkv(3, 2, 1100, 4, queries=3))
    straight, changed = (sloped((q, k, v), [0.5, 0.1]).bias for _ in range(2))
    changed.table[:, 0] -= 2
    for bias in (straight, changed):
        out = attend(q, k, v, bias)
        assert_close(out, attend(q, k, v, bias, backend="reference"))
    assert [bias.without_false_slopes().slopes for bias in (straight, changed)] == [(0.5, 0.1), None]


def test_the_reference_has_second_derivatives():
    inputs = [x.detach().double().requires_grad_() for x in random_qkv(1, 2, 4, 2)]
    assert torch.autograd.gradgradcheck(lambda *x: alibi_attention(*x, backend="reference"), inputs)


def test_autocast_chooses_the_dtype():
    q, k, v = random_qkv(1, 2, 70, 8)
    with torch.autocast("cpu", torch.bfloat16):
        out = alibi_attention(q, k, v.bfloat16(), backend="native")
    assert out.dtype == torch.bfloat16
    assert_close(out.double(), formula(q, k, v), atol=0.03, rtol=0)
