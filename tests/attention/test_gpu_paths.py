"""What attention does differently on a GPU, as far as a CPU can show it."""

import pytest
import torch
import torch.nn.functional as F
from oracles import formula, random_qkv

from alibi_plugin.attention import Call, alibi_attention, alibi_slopes, attend, linear_bias
from alibi_plugin.attention.backends import flex


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], F.scaled_dot_product_attention

    def watched(*args, **options):
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return real(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return calls


def test_sdpa_never_takes_cudnn_and_builds_one_mask(kernel_calls, monkeypatch):
    blocks, real = [], Call.block
    monkeypatch.setattr(Call, "block", lambda *args: blocks.append(args) or real(*args))
    inputs = [x.requires_grad_() for x in random_qkv(1, 4, 300, 16)]
    out = alibi_attention(*inputs, backend="sdpa", window=150)
    out.sum().backward()
    assert kernel_calls == [(False, True)] * 6  # three blocks, each computed again
    assert len(blocks) == 1
    torch.testing.assert_close(out.double(), formula(*inputs, window=150), atol=1e-5, rtol=0)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_slopes_that_learn_alone_avoid_the_efficient_kernel(kernel_calls):
    inputs, slopes = [x.detach() for x in random_qkv(1, 4, 200, 16)], alibi_slopes(4).requires_grad_()
    got, wanted = (
        torch.autograd.grad(alibi_attention(*inputs, slopes, backend=name).square().sum(), slopes)
        for name in ("sdpa", "reference")
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    assert set(kernel_calls) == {(False, False)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_needs_no_huge_score(dtype):
    q, k, v = (x.detach().to(dtype) for x in random_qkv(2, 4, 40, 16))
    padding = torch.arange(40) < torch.tensor([[40], [7]])
    call = Call(q, k, v, linear_bias(alibi_slopes(4), 40, q.device, dtype), padding=padding)
    mask = call.block(slice(0, 40), slice(0, 40))[1].to(dtype)
    assert mask[mask.isfinite()].min() > -100
    assert mask.isfinite().any(-1).all()


@pytest.mark.slow
def test_flex_is_compiled_once_for_all_lengths_and_may_be_compiled_often(monkeypatch):
    graphs, limits, real = [], [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        limits.append(torch._dynamo.config.recompile_limit)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **{"backend": counting} | options))
    monkeypatch.setattr(flex, "_compiled", flex.functools.cache(flex._compiled.__wrapped__))
    torch.compiler.reset()
    with torch.no_grad():
        for length in (300, 400, 500):
            alibi_attention(*(x.detach().float() for x in random_qkv(2, 4, length, 16)), backend="flex")
    torch.compiler.reset()
    assert len(graphs) == 1 and limits[0] > 8


@pytest.mark.parametrize(
    ("dtype", "size", "key_heads"), [(torch.float32, 16, 2), (torch.float64, 16, 4), (torch.float32, 9, 4)]
)
def test_sdpa_gives_a_gpu_no_whole_call_that_only_the_quadratic_kernel_takes(monkeypatch, dtype, size, key_heads):
    """Its other kernels have no float64 or odd head sizes, and group heads only in half precision."""

    def as_on_a_gpu(q, k, v, *args, real=F.scaled_dot_product_attention, **options):
        if k.size(1) < q.size(1) or q.dtype == torch.float64 or q.size(3) % 8:
            assert q.size(2) <= 1024
        return real(q, k, v, *args, **options)

    q, (k, v) = torch.randn(1, 4, 2100, size, dtype=dtype), torch.randn(2, 1, key_heads, 2100, size, dtype=dtype)
    expected = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    monkeypatch.setattr(F, "scaled_dot_product_attention", as_on_a_gpu)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    torch.testing.assert_close(attend(q, k, v, None, backend="sdpa"), expected)
