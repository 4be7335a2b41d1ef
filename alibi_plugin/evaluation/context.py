"""Does a model gain from more context? It predicts the same targets after more and more of the text before them."""

import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.passages import Passages
from alibi_plugin.evaluation.results import Result
from alibi_plugin.evaluation.scoring import row_losses
from alibi_plugin.evaluation.statistics import (
    Interval,
    bits_per_byte,
    exp_mean_interval,
    loss_by_position,
)
from alibi_plugin.evaluation.sweep import Sweep, check_finite
from alibi_plugin.progress import progress

_WINDOWS_BY_POSITION = 128

Scorer = Callable[[np.ndarray, int], np.ndarray]  # (N, T + 1) rows, and how many to score of each → those nats


@dataclass(frozen=True)
class ContextResult(Result):
    """docs/context.md describes the fields. Gains are in nats, over the first length on the same targets."""

    gain: float | None = None
    gain_interval: Interval | None = None
    control_gain: float | None = None
    control_gain_interval: Interval | None = None
    control_data: str = ""
    first_length: int | None = None
    targets_sha256: str | None = None
    far_bigram_tokens: int = 0
    far_bigram_nll: float | None = None
    far_bigram_gain: float | None = None
    far_bigram_gain_interval: Interval | None = None
    repeat_gap: int | None = None
    repeat_nll: float | None = None
    repeat_gain: float | None = None  # over the same span where it is new
    repeat_gain_interval: Interval | None = None

    @property
    def beyond_text(self) -> bool:
        return self.gain is None and super().beyond_text


def change(gain: float) -> float:
    """Of the perplexity, in percent."""
    return 100 * math.expm1(-gain) + 0.0


def context_rows(sweep: Sweep, passages: Passages) -> Iterator[ContextResult]:
    rows, first = list(sweep.empty_rows()), None
    if rows[0].note:
        raise UserError(rows[0].note)
    longest = max(row.length for row in rows if not row.note)
    size = passages.size_of_targets(sweep.checkpoint.codec)
    for empty in rows:
        if empty.note:
            yield ContextResult(**vars(replace(empty, stride=passages.block)))
            continue
        with sweep.ready_for(empty) as (ready, batch_tokens):
            score = partial(_score, sweep, ready, batch_tokens)
            row = _same_targets(ContextResult(**vars(ready)), passages, score, first)
            row = replace(row, bits_per_byte=bits_per_byte((row.nll or 0) * row.tokens, size))
            row = _repeated_span(row, passages, score)
            row = _by_position(row, passages, score) if row.length == longest else row
        first = row.losses if first is None else first
        yield row


def _score(sweep: Sweep, row: Result, batch_tokens: int, texts: np.ndarray, scored: int) -> np.ndarray:
    with progress(f"{row.method} at {row.length}", len(texts), sweep.show_progress) as advance:
        losses = row_losses(sweep.decoder, texts, scored, batch_tokens, sweep.ranks, advance)
    check_finite(row, losses)
    return losses.astype(np.float64)


def _same_targets(row: ContextResult, passages: Passages, score: Scorer, first: np.ndarray | None) -> ContextResult:
    losses = score(passages.windows(row.length), passages.block)
    if passages.control_data:
        control = losses if first is None else score(passages.controls(row.length), passages.block)
        row = _with_control(row, passages, (losses if first is None else first) - control)
    sample, far = passages.sample, passages.far_bigrams
    gains = (losses if first is None else first) - losses
    return replace(
        row,
        stride=passages.block,
        tokens=losses.size,
        nll=float(losses.mean()),
        perplexity=math.exp(losses.mean()),
        interval=exp_mean_interval(losses, sample),
        gain=float(gains.mean()),
        gain_interval=sample.interval(gains),
        first_length=passages.shortest,
        targets_sha256=hashlib.sha256(passages.rows[:, -passages.block :].tobytes()).hexdigest(),
        far_bigram_tokens=int(far.sum()),
        far_bigram_nll=float(losses[far].mean()) if far.any() else None,
        far_bigram_gain=float(gains[far].mean()) if far.any() else None,
        far_bigram_gain_interval=sample[far.nonzero()[0]].interval(gains[far]),
        note="; ".join(filter(None, [row.note, passages.note])),
        losses=losses,
        sample=sample,
    )


def _with_control(row: ContextResult, passages: Passages, gains: np.ndarray) -> ContextResult:
    interval = passages.sample.interval(gains)
    return replace(
        row, control_gain=float(gains.mean()), control_gain_interval=interval, control_data=passages.control_data
    )


def _repeated_span(row: ContextResult, passages: Passages, score: Scorer) -> ContextResult:
    """Only the span's second half is scored, since its first shows which span it is."""
    repeated, new, sample = passages.repeats(row.length)
    again, unseen = (score(rows, -(-passages.span // 2)).mean(1) for rows in (repeated, new))
    return replace(
        row,
        repeat_gap=row.length + 1 - 2 * passages.span,
        repeat_nll=float(again.mean()),
        repeat_gain=float((unseen - again).mean()),
        repeat_gain_interval=sample.interval(unseen - again),
    )


def _by_position(row: ContextResult, passages: Passages, score: Scorer) -> ContextResult:
    windows, sample = passages.some(_WINDOWS_BY_POSITION, row.length)
    context = np.tile(np.arange(1, row.length + 1), len(windows))
    losses = score(windows, row.length).ravel()
    return replace(
        row, loss_by_position=loss_by_position(losses, context, sample[np.arange(len(windows)).repeat(row.length)])
    )
