"""A network's distribution of the next token at T positions, reduced in whichever way its caller needs."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from alibi_plugin.kernels.common import is_free_to_read
from alibi_plugin.network.loss import Choice, loss_with_copying, nll_of, summed_linear_nll
from alibi_plugin.network.pointer import CopyAttention
from alibi_plugin.options import PAD


@dataclass(frozen=True)
class Prediction:
    """The output layer's softmax. A pointer or a neural cache takes a share of it, for the tokens that it copies."""

    features: Tensor  # (B, T, C)
    softmax: Callable[[Tensor], Tensor]  # (…, C) features → (…, V) log-probabilities
    choices: Callable[..., list[Choice]]  # the same, as the steps that lead to (N,) targets
    copy_attentions: tuple[CopyAttention, ...] = ()
    pad_id: int = PAD

    def log_probs(self) -> Tensor:
        """(B, T, V), in at least float32."""
        log_probs = self.softmax(self.features)
        for attention in self.copy_attentions:
            left, copied = attention.of_words(log_probs.size(-1))
            # Not logaddexp, whose second derivative is NaN for a word that is not copied.
            log_probs = torch.stack([left + log_probs, copied]).logsumexp(0)
        return log_probs

    @torch.no_grad()
    def nll(self, target: Tensor) -> Tensor:
        """(B, T) nats of the targets, with 0 for padding. This and `loss` never hold all the logits."""
        scored = target != self.pad_id
        nll = nll_of(self.choices(self.features[scored], target[scored]))
        if self.copy_attentions:
            left, copied = self._copying(target)
            nll = -torch.logaddexp(left[scored] - nll, copied[scored])
        return nll.new_zeros(target.shape).masked_scatter_(scored, nll)

    def loss(self, target: Tensor, band_sizes: list[int] | None = None) -> Tensor:
        """The sum of `nll`, with gradients."""
        is_padding = target == self.pad_id
        # Leaving the padding out would make the host wait for a GPU, so there it is only given no weight.
        drops_padding = is_free_to_read(target)

        def flat(x: Tensor) -> Tensor:
            return x[~is_padding] if drops_padding else x.flatten(0, 1)

        head, *tails = choices = self.choices(flat(self.features), flat(target.masked_fill(is_padding, 0)), band_sizes)
        if self.copy_attentions:
            left, copied = self._copying(target)
            copy_log_prob = (copied - left).masked_fill(is_padding, torch.inf)
            return loss_with_copying(choices, flat(copy_log_prob)) - flat(left.masked_fill(is_padding, 0)).sum()
        masking = None if drops_padding else flat(torch.where(is_padding, torch.inf, -torch.inf))
        losses = [summed_linear_nll(head.x, head.weight, head.target, masking)]
        losses += [summed_linear_nll(tail.x, tail.weight, tail.target) for tail in tails]
        return torch.stack(losses).sum()

    def _copying(self, target: Tensor) -> tuple[Tensor, Tensor]:
        """`CopyAttention.of_targets` of all of them together."""
        left, copied = self.copy_attentions[0].of_targets(target)
        for later_left, later_copied in (each.of_targets(target) for each in self.copy_attentions[1:]):
            terms = torch.stack([copied + later_left, later_copied])
            never = terms.isinf().all(0)  # where the gradient of their sum would be NaN
            left, copied = left + later_left, terms.masked_fill(never, 0).logsumexp(0).masked_fill(never, -torch.inf)
        return left, copied
