"""The output layer's loss by torch's operations, which GPUs and half precision take."""

import pytest
import torch
import torch.nn.functional as F
from oracles import assert_loss_matches_float64
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from alibi_plugin.kernels import output_layer
from alibi_plugin.network.loss import summed_linear_nll


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.bfloat16, 1), (torch.float16, 1), (torch.float16, 256)])
def test_half_precision_matches_float64(dtype, scale, copies):
    assert_loss_matches_float64(dtype, "cpu", scale, copies)


def test_float16_keeps_the_gradients_of_unlikely_words():
    """Their probabilities are 1e-9, far under the least float16. The loss scale then makes their gradients visible."""
    x, weight = torch.ones(200, 1, dtype=torch.float16), torch.tensor([[0.0], [0.0], [-20.0]]).half().requires_grad_()
    (grad,) = torch.autograd.grad(1024 * summed_linear_nll(x, weight, torch.arange(200) % 2), weight)
    assert grad[2].item() == pytest.approx(1024 * 200 * torch.e**-20 / 2, rel=0.01)


def test_float16_does_not_overflow_where_the_gradient_is_in_range():
    x, weight = (
        torch.full((500, 1), 30.0).half().requires_grad_(),
        torch.tensor([[0.5], [-0.5]]).half().requires_grad_(),
    )
    grads = torch.autograd.grad(summed_linear_nll(x, weight, torch.ones(500).long()), (x, weight))
    assert_close(grads, (torch.ones_like(x), torch.tensor([[15_000], [-15_000]]).half()))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_a_target_whose_probability_underflows_has_a_finite_loss(dtype):
    x, weight = torch.ones(1, 1, dtype=dtype, requires_grad=True), torch.tensor([[512.0], [-512.0]], dtype=dtype)
    assert summed_linear_nll(x, weight, torch.tensor([1])).item() == 1024


def test_whole_rows_as_on_a_gpu_match_float64(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setitem(output_layer._LOGITS_AT_ONCE, "cuda", 1)
    assert_loss_matches_float64(torch.bfloat16, "cpu", 1, copies=True)


class Traffic(TorchDispatchMode):
    """Adds up the bytes that operations read and write."""

    moved = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, name = function(*args, **kwargs or {}), function.__name__
        if not (function.is_view or name.startswith(("gather", "index", "nll_loss_forward", "new_empty", "empty"))):
            read = () if name.startswith(("nll_loss_backward", "zero")) else args
            self.moved += sum(x.nbytes for x in tree_leaves((read, result)) if torch.is_tensor(x))
        return result


@pytest.mark.parametrize(
    ("dtype", "tokens", "width", "words"), [(torch.bfloat16, 16_384, 768, 50_000), (torch.float16, 9216, 1024, 30_528)]
)
def test_a_gpu_moves_less_memory_than_for_plain_cross_entropy(monkeypatch, dtype, tokens, width, words):
    """At the sizes of current.sh and bookcorpus.sh. The operator would hide its steps, so its function is called."""
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    x, weight = (torch.empty(rows, width, device="meta", dtype=dtype) for rows in (tokens, words))
    target = torch.zeros(tokens, dtype=torch.long, device="meta")
    with Traffic() as ours:
        _, *grads = output_layer._nll_and_gradients(x, weight, target, torch.empty(tokens, device="meta"), True)
        [(grad * 2).to(dtype) for grad in grads]
    with Traffic() as plain:
        logits = x.requires_grad_() @ weight.requires_grad_().T
        F.nll_loss(logits.float().log_softmax(-1), target, reduction="sum").backward()
    assert 10 * tokens * words < ours.moved < plain.moved
