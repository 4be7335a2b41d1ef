"""The log-probabilities of many texts' endings, in batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.scoring import batch_tokens_for
from alibi_plugin.network import Transformer
from alibi_plugin.progress import progress

_LOG_PROBS_AT_ONCE = 2**26


class Request(NamedTuple):
    ids: list[int]  # the first is only an input
    scored: int  # of the last


class Likelihood(NamedTuple):
    log_prob: float
    is_greedy: bool | None  # if that was asked: whether each scored token was the likeliest


def answers(
    network: Transformer,
    requests: Sequence[Request],
    greedy: bool = False,
    show_progress: bool = False,
    keep: Callable[[int, Likelihood], None] = lambda index, answer: None,
) -> list[Likelihood]:
    """Up to rounding, each is independent of the others. `keep` gets each as soon as it is known."""
    network.check_length(max((len(each.ids) - 1 for each in requests), default=0))
    found = [Likelihood(0.0, greedy or None)] * len(requests)
    with progress("scoring", len(requests), show_progress) as advance, out_of_memory_advice("the texts' length"):
        for batch in _batches(network, requests, greedy):
            for index, answer in zip(batch, _answer(network, [requests[i] for i in batch], greedy), strict=True):
                found[index] = answer
                keep(index, answer)
            advance(len(batch))
    return found


def _batches(network: Transformer, requests: Sequence[Request], greedy: bool) -> Iterator[list[int]]:
    """Longest first, so that a lack of memory shows at once."""
    budget = batch_tokens_for(network)
    batch: list[int] = []
    scored = 0
    for index in sorted((i for i, each in enumerate(requests) if each.scored), key=lambda i: -len(requests[i].ids)):
        rows = len(batch) + 1
        scored = max(scored, requests[index].scored)
        too_wide = greedy and rows * scored * network.config.vocabulary > _LOG_PROBS_AT_ONCE
        if batch and (too_wide or rows * len(requests[batch[0]].ids) > budget):
            yield batch
            batch, scored = [], requests[index].scored
        batch.append(index)
    if batch:
        yield batch


@torch.inference_mode()
def _answer(network: Transformer, requests: list[Request], greedy: bool) -> list[Likelihood]:
    """Padding goes on the left, so that only the last positions need an output."""
    inputs, target = (
        pad_sequence([torch.tensor(row) for row in rows], True, network.config.pad_id, "left").to(network.device)
        for rows in ([each.ids[:-1] for each in requests], [each.ids[-each.scored :] for each in requests])
    )
    prediction = network.predict(inputs, last=target.size(1))
    log_probs = -prediction.nll(target).double().sum(1)
    if not log_probs.isfinite().all():
        raise UserError("the model's probabilities are not finite; it has diverged, or needs float32")
    if not greedy:
        return [Likelihood(value, None) for value in log_probs.tolist()]
    agrees = (prediction.log_probs().argmax(2) == target) | (target == prediction.pad_id)
    return [*map(Likelihood, log_probs.tolist(), agrees.all(1).tolist())]
