"""Several checkpoints on one text, each compared with the first."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.data.corpus import Source
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.ranks import Ranks
from alibi_plugin.evaluation.results import Result
from alibi_plugin.evaluation.sweep import Sweep, check_scorable, check_text, paired
from alibi_plugin.options import ModelOptions
from alibi_plugin.text.codec import TokenStream

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    tokens: TokenStream

    def has_same_tokens(self, other: "Job") -> bool:
        same_words = self.checkpoint.vocabulary.symbols == other.checkpoint.vocabulary.symbols
        return same_words and np.array_equal(self.tokens.ids, other.tokens.ids)


def checked_jobs(paths: list[Path], position: str | None, source: Source, protocol: Protocol) -> list[Job]:
    """Reads every checkpoint and the text before any is scored, so that a mistake costs no time."""
    vocabulary = source.vocabulary()
    jobs: list[Job] = []
    for path in dict.fromkeys(paths):
        checkpoint = Checkpoint.open(path, position, vocabulary)
        check_scorable(checkpoint, protocol)
        alike = [job.tokens for job in jobs if job.checkpoint.vocabulary.files == checkpoint.vocabulary.files]
        jobs.append(Job(checkpoint, alike[0] if alike else source.tokens(checkpoint.vocabulary)))
        check_text(checkpoint, jobs[-1].tokens)
    if not all(job.has_same_tokens(jobs[0]) for job in jobs[1:]):
        logger.warning("these models have different vocabularies, so compare bits per byte, not perplexities")
    return jobs


def scored_rows(
    jobs: list[Job], protocol: Protocol, options: ModelOptions, ranks: Ranks
) -> Iterator[tuple[Result, Job]]:
    first_rows: dict[int, Result] = {}
    for job in jobs:
        network = job.checkpoint.network(**options.changes).to(ranks.device, getattr(torch, options.dtype))
        for row in Sweep(job.checkpoint, network, job.tokens, protocol, ranks, show_progress=ranks.rank == 0):
            if job is jobs[0]:
                first_rows[row.length] = row
            elif row.length in first_rows and job.has_same_tokens(jobs[0]):
                row = paired(row, first_rows[row.length])
            yield row, job
        del network  # before the next one takes its place on the device
