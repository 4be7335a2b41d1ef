"""A network's distribution of the next token at T positions, reduced in whichever way its caller needs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alibi_plugin.network.loss import Choice, mixed_loss, nll_of, summed_linear_nll
from alibi_plugin.network.pointer import Copier
from alibi_plugin.options import PAD


@dataclass(frozen=True)
class Prediction:
    """The output layer's softmax. Each copier in turn takes a share of it, and gives that to the tokens it copies."""

    features: Tensor  # (B, T, C)
    softmax: Callable[[Tensor], Tensor]  # (…, C) features → (…, V) log-probabilities
    choices: Callable[[Tensor, Tensor], list[Choice]]  # the same, as the steps that lead to (N,) targets
    copiers: tuple[Copier, ...] = ()

    def log_probs(self) -> Tensor:
        """(B, T, V), in at least float32."""
        log_probs = self.softmax(self.features)
        for copier in self.copiers:
            left, copied = copier.of_words(log_probs.size(-1))
            # Not logaddexp, whose second derivative is NaN for a word that is not copied.
            log_probs = torch.stack([left + log_probs, copied]).logsumexp(0)
        return log_probs

    @torch.no_grad()
    def nll(self, target: Tensor) -> Tensor:
        """(B, T) nats of the targets, with 0 for padding. This and `loss` never hold all the logits."""
        scored = target != PAD
        nll = nll_of(self.choices(self.features[scored], target[scored]))
        if self.copiers:
            left, copied = self._copying(target)
            nll = -torch.logaddexp(left[scored] - nll, copied[scored])
        return nll.new_zeros(target.shape).masked_scatter_(scored, nll)

    def loss(self, target: Tensor) -> Tensor:
        """The sum of `nll`, with gradients."""
        scored = target != PAD
        choices = self.choices(self.features[scored], target[scored])
        if not self.copiers:
            return torch.stack([summed_linear_nll(each.x, each.weight, each.target) for each in choices]).sum()
        left, copied = (each[scored] for each in self._copying(target))
        return mixed_loss(choices, copied - left) - left.sum()

    def _copying(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """`Copier.of_targets` of all the copiers together."""
        left, copied = self.copiers[0].of_targets(target)
        for later_left, later_copied in (copier.of_targets(target) for copier in self.copiers[1:]):
            terms = torch.stack([copied + later_left, later_copied])
            never = terms.isinf().all(0)  # where the gradient of their sum would be NaN
            left, copied = left + later_left, terms.masked_fill(never, 0).logsumexp(0).masked_fill(never, -torch.inf)
        return left, copied
