"""The loss of the output layer and its gradients, without holding all the logits."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from alibi_plugin.kernels import output_layer


class Choice(NamedTuple):
    """One softmax of the output layer. A plain layer has one, and an adaptive layer several."""

    x: Tensor  # (N, C)
    weight: Tensor  # (choices, C)
    target: Tensor  # (N,)
    tokens: Tensor | slice  # which of all the tokens face this choice


def log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))


def nll_of(choices: list[Choice]) -> Tensor:
    """(N,) nats, of which the first choice concerns all."""
    nll, *later_nlls = (output_layer.linear_nll(each.x, each.weight, each.target) for each in choices)
    for later, later_nll in zip(choices[1:], later_nlls, strict=True):
        nll[later.tokens] += later_nll
    return nll


def loss_with_copying(choices: list[Choice], copy_log_prob: Tensor) -> Tensor:
    """The sum of −log(e^−nll + e^copy_log_prob), with gradients."""
    head, rest = choices[0], torch.zeros_like(copy_log_prob)
    for later in choices[1:]:
        rows = output_layer.rows_at_once(later.weight)
        if torch.compiler.is_compiling():  # which can't count the parts of a band whose size it does not know
            parts = [(later.x, later.target)]
        else:
            parts = list(zip(later.x.split(rows), later.target.split(rows), strict=True))
        nll = [checkpoint(_plain_nll, x, later.weight, target, use_reentrant=False) for x, target in parts]
        rest[later.tokens] += torch.cat(nll)
    return summed_linear_nll(head.x, head.weight, head.target, copy_log_prob + rest) + rest.sum()


def _plain_nll(x: Tensor, weight: Tensor, target: Tensor) -> Tensor:
    return F.nll_loss(log_softmax(x @ weight.T), target, reduction="none")


def summed_linear_nll(x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None = None) -> Tensor:
    """The summed nats, with gradients. e^copy_log_prob is added to a target's probability; +∞ leaves the target out."""
    device = x.device.type
    if torch.is_autocast_enabled(device):
        x, weight = (each.to(torch.get_autocast_dtype(device)) for each in (x, weight))
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad):
            return _SummedNll.apply(x, weight, target, copy_log_prob)
        return _total(output_layer.linear_nll(x, weight, target), copy_log_prob)


def _total(nll: Tensor, copy_log_prob: Tensor | None) -> Tensor:
    if copy_log_prob is None:
        return nll.sum()
    return -torch.logaddexp(-nll, copy_log_prob).masked_fill(copy_log_prob == torch.inf, 0).sum()


class _SummedNll(torch.autograd.Function):
    """The gradients are worked out with the loss, so that no logit is computed twice.

    They stay in float32 until the loss scale has come, without which float16 would lose the small ones.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, target: Tensor, copy_log_prob: Tensor | None) -> Tensor:
        nll, *grads = output_layer.nll_and_gradients(x, weight, target, copy_log_prob)
        ctx.save_for_backward(x, weight, target, copy_log_prob, nll, *grads)
        return _total(nll, copy_log_prob)

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, target, copy_log_prob, nll, *grads = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative, which needs all the logits
            log_probs = log_softmax(x @ weight.T)
            nll = F.nll_loss(log_probs, target, reduction="none")
            errors = scale * (log_probs.exp() - F.one_hot(target, len(weight)))
            if copy_log_prob is not None:
                errors = errors * output_layer.softmax_share(nll, copy_log_prob)
            grads = [errors.to(x.dtype) @ weight, errors.to(x.dtype).T @ x]
        else:
            grads = [(grad * scale).to(x.dtype) for grad in grads]
        grad_weight = grads[1] if ctx.needs_input_grad[1] else None
        return grads[0], grad_weight, None, None if copy_log_prob is None else -scale * (nll + copy_log_prob).sigmoid()
