"""Greedy, sampled and beam decoding of a batch of prompts."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from alibi_plugin.errors import UserError
from alibi_plugin.network.prediction import Prediction
from alibi_plugin.network.state import DecodingState
from alibi_plugin.network.transformer import Transformer
from alibi_plugin.options import Decoding

_PROMPT_TOKENS_AT_ONCE = 2**13


@torch.inference_mode()
def generate(
    network: Transformer,
    prompts: list[list[int]],
    decoding: Decoding,
    ends: Sequence[int] = (),
    seeds: list[int] | None = None,
) -> list[list[int]]:
    """The new token ids of each prompt, before any of `ends`. Up to rounding, they don't depend on the other prompts.

    `seeds` has one for each prompt, in place of the seed of `decoding`.
    """
    seeds = seeds or [decoding.seed] * len(prompts)
    network.check_length(max(map(len, prompts), default=0) + decoding.max_new_tokens)
    ends = [network.config.eos_id] * decoding.stop_at_newline + [*ends]
    generated: dict[int, list[int]] = {}
    for rows in _alike_in_length(prompts, decoding.max_new_tokens):
        batch = _generate_batch(network, [prompts[row] for row in rows], decoding, ends, [seeds[row] for row in rows])
        generated.update(zip(rows, batch, strict=True))
    return [generated[row] for row in range(len(prompts))]


def _alike_in_length(prompts: list[list[int]], new_tokens: int) -> Iterator[list[int]]:
    """Batches in which padding at most doubles the work for any prompt."""
    rows: list[int] = []
    for row in sorted(range(len(prompts)), key=lambda row: len(prompts[row])):
        if rows and len(prompts[row]) > 2 * len(prompts[rows[0]]) + max(64, new_tokens):
            yield rows
            rows = []
        rows.append(row)
    if rows:
        yield rows


def _generate_batch(
    network: Transformer, prompts: list[list[int]], decoding: Decoding, ends: list[int], seeds: list[int]
) -> list[list[int]]:
    state = DecodingState(network.num_layers, len(prompts))
    prediction = _read_prompts(network, prompts, state)
    search = _Search(network, decoding, ends, seeds)
    for step in range(decoding.max_new_tokens):
        parents, tokens = search.step(search.log_probs(prediction))
        if step + 1 == decoding.max_new_tokens or (ends and search.finished.all()):
            break
        if decoding.beam > 1:
            state.reorder(parents)
        prediction = network.predict(tokens[:, None], state)
    return search.best()


def _read_prompts(network: Transformer, prompts: list[list[int]], state: DecodingState) -> Prediction:
    """What follows each prompt's last token. Padding goes on the left, so that all end together."""
    rows = [torch.tensor([network.config.start_token, *prompt], device=network.device) for prompt in prompts]
    tokens = pad_sequence(rows, batch_first=True, padding_value=network.config.pad_id, padding_side="left")
    for part in tokens.split(max(1, _PROMPT_TOKENS_AT_ONCE // len(rows)), dim=1):
        prediction = network.predict(part, state, last=1)
    return prediction


class _Search:
    """Rows are prompts at first, and then prompts × beams."""

    def __init__(self, network: Transformer, decoding: Decoding, ends: list[int], seeds: list[int]) -> None:
        prompts = len(seeds)
        self._decoding, self._prompts = decoding, prompts
        device = network.device
        self._ends = torch.tensor(ends, dtype=torch.int64, device=device)
        never = {*network.config.unwritten_ids} - {*ends}
        self._never = torch.tensor([*never], dtype=torch.int64, device=device)
        # A generator for each prompt, so that batching does not change what is drawn.
        self._generators = [torch.Generator().manual_seed(seed % 2**63) for seed in seeds]
        self._scores = torch.zeros(prompts, dtype=torch.float64, device=device)
        self._lengths = torch.zeros(prompts, dtype=torch.int64, device=device)
        self.finished = torch.zeros(prompts, dtype=torch.bool, device=device)
        self._steps: list[tuple[Tensor, Tensor]] = []

    def log_probs(self, prediction: Prediction) -> Tensor:
        """(rows, V). A finished row can only repeat an end, at no cost."""
        log_probs = prediction.log_probs()[:, 0]
        if log_probs.isnan().any():
            raise UserError("the model's probabilities are not finite; it has diverged, or needs float32")
        log_probs = log_probs.float().index_fill_(1, self._never, -math.inf)
        if len(self._ends):
            log_probs[self.finished] = -math.inf
            log_probs[self.finished, self._ends[0]] = 0
        return log_probs

    def step(self, log_probs: Tensor) -> tuple[Tensor, Tensor]:
        """Each new row's parent row, and its next token."""
        rows, words = log_probs.shape
        if self._decoding.samples:
            parents, tokens = torch.arange(rows, device=log_probs.device), self._draw(log_probs)
        else:
            totals = (self._scores[:, None] + log_probs).view(self._prompts, -1)
            chosen = totals.topk(min(self._decoding.beam, totals.size(1))).indices
            first_rows = torch.arange(0, rows, rows // self._prompts, device=log_probs.device)
            parents, tokens = (first_rows[:, None] + chosen // words).flatten(), (chosen % words).flatten()
        self._scores = self._scores[parents] + log_probs[parents, tokens]
        self._lengths = self._lengths[parents] + ~self.finished[parents]
        self.finished = torch.isin(tokens, self._ends)
        self._steps.append((parents, tokens))
        return parents, tokens

    def best(self) -> list[list[int]]:
        """For each prompt, the row with the highest log-probability per token, without its end."""
        per_token = (self._scores / self._lengths).view(self._prompts, -1)
        rows = per_token.argmax(1) + torch.arange(self._prompts, device=per_token.device) * per_token.size(1)
        lengths = (self._lengths - self.finished.long())[rows].tolist()
        backwards = []
        for parents, tokens in reversed(self._steps):
            backwards.append(tokens[rows])
            rows = parents[rows]
        sequences = torch.stack(backwards[::-1], dim=1).tolist()
        return [sequence[:length] for sequence, length in zip(sequences, lengths, strict=True)]

    def _draw(self, log_probs: Tensor) -> Tensor:
        decoding = self._decoding
        best = log_probs.amax(1, keepdim=True)
        weights, tokens = ((log_probs - best).double() / (decoding.temperature or 1)).exp(), None
        if decoding.top_k or decoding.top_p:
            weights, tokens = weights.topk(min(decoding.top_k or weights.size(1), weights.size(1)))
        if decoding.top_p:
            weights *= weights.cumsum(1) - weights < decoding.top_p * weights.sum(1, keepdim=True)
        cumulative = weights.cumsum(1)
        uniform = torch.stack([torch.rand(1, generator=each, dtype=torch.float64) for each in self._generators])
        drawn = torch.searchsorted(cumulative, uniform.to(weights.device) * cumulative[:, -1:], right=True)
        return (drawn if tokens is None else tokens.gather(1, drawn)).squeeze(1)
