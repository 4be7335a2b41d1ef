"""Does a model gain from more context? It predicts the same targets after more and more of the text before them."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.jobs import compared
from alibi_plugin.evaluation.passages import Passages, spread
from alibi_plugin.evaluation.results import ContextResult, Needle, Result
from alibi_plugin.evaluation.scoring import Scorer
from alibi_plugin.evaluation.statistics import bits_per_byte, exp_mean_interval, loss_by_position
from alibi_plugin.evaluation.sweep import Sweep, check_finite
from alibi_plugin.progress import progress

_WINDOWS_BY_POSITION = 128

RowLosses = Callable[[np.ndarray, int], np.ndarray]  # (N, T + 1) rows, and how many to score of each → those nats


def context_rows(sweeps: list[Sweep], targets: int, depths: Sequence[float] = ()) -> Iterator[ContextResult]:
    """All models get the first one's lengths, and with that its targets."""
    lengths = sorted(sweeps[0].scoring.lengths_for(sweeps[0].model.base_length))
    sweeps = [replace(each, scoring=replace(each.scoring, lengths=lengths)) for each in sweeps]
    passages = {each.model: Passages.of(each.text, each.control_text, lengths, targets) for each in sweeps}
    return compared(sweeps, lambda sweep: _rows(sweep, passages[sweep.model], depths))


def rows_of(sweep: Sweep, targets: int, depths: Sequence[float]) -> Iterator[ContextResult]:
    """For one model, which stays loaded."""
    lengths = sorted(sweep.scoring.lengths_for(sweep.model.base_length))
    passages = Passages.of(sweep.text, sweep.control_text, lengths, targets)
    return _rows(replace(sweep, scoring=replace(sweep.scoring, lengths=lengths)), passages, depths)


def _rows(sweep: Sweep, passages: Passages, depths: Sequence[float]) -> Iterator[ContextResult]:
    rows = [ContextResult(**vars(replace(row, stride=passages.block))) for row in sweep.empty_rows()]
    if rows[0].note:
        raise UserError(rows[0].note)
    longest = max(row.length for row in rows if not row.note)
    size = passages.size_of_targets(sweep.model.codec)
    first_losses = None
    for empty in rows:
        if empty.note:
            yield empty
            continue
        with sweep.ready_for(empty) as (row, scorer):
            score = partial(_losses, scorer, row, sweep.shows_progress)
            losses = score(passages.windows(row.length), passages.block)
            first_losses = losses if first_losses is None else first_losses
            row = _same_targets(row, passages, losses, first_losses - losses, size)
            if passages.control_data:
                control = losses if losses is first_losses else score(passages.controls(row.length), passages.block)
                gains = first_losses - control
                row = replace(
                    row, control_gain=float(gains.mean()), control_gain_interval=passages.sample.interval(gains)
                )
            row = _repeated_span(row, passages, score)
            row = replace(row, needles=list(_needles(sweep, scorer, row, passages, depths)))
            if row.length == longest:
                row = _by_position(row, passages, score)
        yield row


def _losses(scorer: Scorer, row: Result, shows_progress: bool, texts: np.ndarray, scored: int) -> np.ndarray:
    with progress(f"{row.method} at {row.length}", len(texts), shows_progress) as advance:
        losses = scorer.in_rows(texts, scored, advance)
    check_finite(row, losses)
    return losses.astype(np.float64)


def _same_targets(
    row: ContextResult, passages: Passages, losses: np.ndarray, gains: np.ndarray, size: int | None
) -> ContextResult:
    sample, far = passages.sample, passages.far_bigrams
    return replace(
        row.noted(passages.note),
        tokens=losses.size,
        nll=float(losses.mean()),
        perplexity=math.exp(losses.mean()),
        interval=exp_mean_interval(losses, sample),
        bits_per_byte=bits_per_byte(float(losses.mean()) * losses.size, size),
        gain=float(gains.mean()),
        gain_interval=sample.interval(gains),
        control_data=passages.control_data,
        first_length=passages.shortest,
        targets_sha256=hashlib.sha256(passages.rows[:, -passages.block :].tobytes()).hexdigest(),
        far_bigram_tokens=int(far.sum()),
        far_bigram_nll=float(losses[far].mean()) if far.any() else None,
        far_bigram_gain=float(gains[far].mean()) if far.any() else None,
        far_bigram_gain_interval=sample[far.nonzero()[0]].interval(gains[far]),
        losses=losses,
        sample=sample,
    )


def _repeated_span(row: ContextResult, passages: Passages, score: RowLosses) -> ContextResult:
    """Only the span's second half is scored, since its first shows which span it is."""
    repeated, new, sample = passages.repeats(row.length)
    again, unseen = (score(rows, math.ceil(passages.span / 2)).mean(1) for rows in (repeated, new))
    return replace(
        row,
        repeat_gap=row.length + 1 - 2 * passages.span,
        repeat_nll=float(again.mean()),
        repeat_gain=float((unseen - again).mean()),
        repeat_gain_interval=sample.interval(unseen - again),
    )


def _needles(
    sweep: Sweep, scorer: Scorer, row: Result, passages: Passages, depths: Sequence[float]
) -> Iterator[Needle]:
    """The repeated span with its first copy at each depth. Without that copy, the depth makes no difference."""
    scored = math.ceil(passages.span / 2)

    def losses_and_hits(inputs: Tensor, target: Tensor) -> Tensor:
        log_probs = sweep.model.log_probs(inputs, scored)
        return torch.cat([-log_probs.gather(2, target[..., None])[..., 0], log_probs.argmax(2) == target], dim=1)

    without = None
    for depth in depths:
        repeated, new, _ = passages.repeats(row.length, depth)
        if without is None:
            without = float(_losses(scorer, row, sweep.shows_progress, new, scored).mean())
        with progress(f"{row.method} at {row.length}, depth {depth:g}", len(repeated), sweep.shows_progress) as advance:
            both = replace(scorer, nll=losses_and_hits).in_rows(repeated, scored, advance, measures=2)
        losses, hits = np.hsplit(both.astype(np.float64), 2)
        check_finite(row, losses)
        yield Needle(row.checkpoint, row.length, depth, float(hits.mean()), float(losses.mean()), without, hits.size)


def _by_position(row: ContextResult, passages: Passages, score: RowLosses) -> ContextResult:
    chosen = spread(np.arange(len(passages.rows)), _WINDOWS_BY_POSITION)
    losses = score(passages.windows(row.length)[chosen], row.length).ravel()
    context = np.tile(np.arange(1, row.length + 1), len(chosen))
    return replace(row, loss_by_position=loss_by_position(losses, context, passages.sample[chosen.repeat(row.length)]))
