"""The loss of plain and adaptive output layers, without ever holding all the logits."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from fairseq.modules.adaptive_softmax import AdaptiveSoftmax, TiedHeadModule
from torch import Tensor

from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.models.layer import dropped
from alibi_plugin.models.softmax import linear_nll, summed_linear_nll


class _Choice(NamedTuple):
    """One softmax. An adaptive layer chooses a frequent word or a cluster, and then a word in the cluster."""

    x: Tensor  # (N, C)
    weight: Tensor  # (choices, C)
    target: Tensor  # (N,)
    tokens: Tensor | slice  # which of all the tokens face this choice


@torch.no_grad()
def token_nll(decoder: AlibiDecoder, features: Tensor, target: Tensor) -> Tensor:
    """(N, C) features and (N,) targets → (N,) nats."""
    nll = features.new_zeros(len(target), dtype=torch.promote_types(features.dtype, torch.float32))
    for choice in _choices(decoder, features, target):
        nll[choice.tokens] += linear_nll(choice.x, choice.weight, choice.target)
    return nll


def summed_nll(decoder: AlibiDecoder, features: Tensor, target: Tensor) -> Tensor:
    """The sum of `token_nll`, with gradients."""
    choices = _choices(decoder, features, target)
    return torch.stack([summed_linear_nll(each.x, each.weight, each.target) for each in choices]).sum()


def _choices(decoder: AlibiDecoder, features: Tensor, target: Tensor) -> Iterator[_Choice]:
    adaptive: AdaptiveSoftmax | None = decoder.adaptive_softmax
    if adaptive is None:
        yield _Choice(features, decoder.output_projection.weight, target, slice(None))
        return
    features = dropped(adaptive.dropout_module, features)
    starts = adaptive.cutoff[:-1]
    cluster = torch.bucketize(target, target.new_tensor(starts), right=True) - 1  # −1 for frequent words
    head_target = torch.where(cluster < 0, target, adaptive.cutoff[0] + cluster)
    yield _Choice(features, _head_weight(adaptive), head_target, slice(None))
    for index, (project, dropout, words) in enumerate(adaptive.tail):
        tokens = (cluster == index).nonzero().squeeze(1)
        yield _Choice(dropout(project(features[tokens])), words.weight, target[tokens] - starts[index], tokens)


def _head_weight(adaptive: AdaptiveSoftmax) -> Tensor:
    head = adaptive.head
    if isinstance(head, TiedHeadModule):
        return torch.cat([head.word_proj.weight, head.class_proj.weight])
    return head.weight
