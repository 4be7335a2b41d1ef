"""The other tests enlarge Triton's blocks on long inputs, to save the interpreter's time. This one does not."""

import pytest
import torch
from helpers import needs_interpreter
from oracles import formula, random_qkv
from torch.testing import assert_close

from alibi_plugin.attention import Call, linear_bias
from alibi_plugin.attention.backends.fused import fused_attention


@needs_interpreter
@pytest.mark.usefixtures("quick_interpreter")
def test_keys_are_skipped_in_the_blocks_that_a_gpu_gets():
    q, k, v = inputs = random_qkv(1, 1, 700, 16, queries=40)
    results = fused_attention(Call(q, k, v, linear_bias([0.5], 700, q.device, q.dtype)), "triton")
    assert results.firsts.min() > 400
    outs = results.out.double(), formula(q, k, v, [0.5])
    assert_close(*outs, atol=1e-5, rtol=0)
    assert_close(*(torch.autograd.grad(out.square().sum(), inputs) for out in outs), atol=1e-4, rtol=0)
