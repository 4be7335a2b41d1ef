"""All of `alibi-lm eval`: several checkpoints on one text, with the files that report on them."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.data.corpus import Source, TokenStream
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation import report
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.ranks import Ranks, choose_device, joined_ranks
from alibi_plugin.evaluation.results import Result, write_results
from alibi_plugin.evaluation.sweep import Sweep, check_scorable, paired
from alibi_plugin.options import ModelOptions

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Outputs:
    json: Path | None = None
    plot: Path | None = None
    position_plot: Path | None = None
    token_log_probs: Path | None = None


@dataclass(frozen=True)
class _Job:
    checkpoint: Checkpoint
    tokens: TokenStream

    def has_same_tokens(self, other: "_Job") -> bool:
        symbols = (job.checkpoint.vocabulary.symbols for job in (self, other))
        return next(symbols) == next(symbols) and np.array_equal(self.tokens.ids, other.tokens.ids)


def evaluate(
    paths: list[Path],
    position: str | None,
    source: Source,
    protocol: Protocol,
    outputs: Outputs,
    model_options: dict[str, Any],
) -> None:
    """Prints the table and writes the outputs. If it is interrupted, both hold the rows that finished."""
    jobs = _checked_jobs(paths, position, source, protocol)
    finished: list[tuple[Result, _Job]] = []
    with joined_ranks(choose_device(model_options.get("device"))) as ranks:
        try:
            for row, job in _rows(jobs, protocol, ranks, model_options):
                finished.append((row if outputs.token_log_probs else replace(row, losses=None), job))
                if outputs.json and ranks.rank == 0 and row.tokens:
                    write_results(outputs.json, [row for row, _ in finished], complete=False)
        finally:
            results = [row for row, _ in finished]
            if ranks.rank == 0 and any(row.tokens for row in results):
                report.print_results(results)
    if not any(row.tokens for row in results):
        raise UserError(results[0].note)
    if ranks.rank == 0:
        _write(finished, outputs)


def _checked_jobs(paths: list[Path], position: str | None, source: Source, protocol: Protocol) -> list[_Job]:
    """Reads every checkpoint and the text before any is scored, so that a mistake costs no time."""
    vocabulary = source.vocabulary()
    jobs: list[_Job] = []
    for path in dict.fromkeys(paths):
        checkpoint = Checkpoint.open(path, position, vocabulary)
        check_scorable(checkpoint, protocol)
        alike = [job.tokens for job in jobs if job.checkpoint.vocabulary.files == checkpoint.vocabulary.files]
        jobs.append(_Job(checkpoint, alike[0] if alike else source.tokens(checkpoint.vocabulary)))
    if not all(job.has_same_tokens(jobs[0]) for job in jobs[1:]):
        logger.warning("these models have different vocabularies, so compare bits per byte, not perplexities")
    return jobs


def _rows(
    jobs: list[_Job], protocol: Protocol, ranks: Ranks, model_options: dict[str, Any]
) -> Iterator[tuple[Result, _Job]]:
    first_rows: dict[int, Result] = {}
    for job in jobs:
        options = ModelOptions(*(model_options[name] for name in ("dtype", "attention_backend", "attention_window")))
        model = job.checkpoint.network(**options.changes).to(ranks.device, getattr(torch, options.dtype))
        for row in Sweep(job.checkpoint, model, job.tokens, protocol, ranks, show_progress=ranks.rank == 0):
            if job is jobs[0]:
                first_rows[row.length] = row
            elif row.length in first_rows and job.has_same_tokens(jobs[0]):
                row = paired(row, first_rows[row.length])
            yield row, job
        del model  # before the next one takes its place on the device


def _write(finished: list[tuple[Result, _Job]], outputs: Outputs) -> None:
    results = [row for row, _ in finished]
    if outputs.json:
        write_results(outputs.json, results)
    if outputs.plot:
        report.plot_perplexity(report.by_checkpoint(results), outputs.plot)
    if outputs.position_plot:
        report.plot_loss_by_position(report.by_checkpoint(results), outputs.position_plot)
    if outputs.token_log_probs:
        from alibi_plugin.evaluation.token_file import write_token_log_probs

        rows = [(row, job.tokens.ids, job.checkpoint.vocabulary.symbols) for row, job in finished]
        write_token_log_probs(outputs.token_log_probs, rows)
