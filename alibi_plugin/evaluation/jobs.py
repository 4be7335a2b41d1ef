"""Several checkpoints on one text, each compared with the first."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.checkpoints.reading import may_hide_its_position, read_checkpoint
from alibi_plugin.devices import Ranks
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.context import ContextResult, context_rows
from alibi_plugin.evaluation.passages import Passages
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.evaluation.sweep import Sweep, check_rope_scaling, check_scorable, check_text, paired
from alibi_plugin.evaluation.texts import Source
from alibi_plugin.interop.baselines import Pretrained, Repository, is_pretrained
from alibi_plugin.names import short_names
from alibi_plugin.options import ModelOptions
from alibi_plugin.text.codec import TokenStream

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Job:
    checkpoint: Checkpoint
    tokens: TokenStream
    other: TokenStream | None = None  # for controls
    unseen: TokenStream | None = None  # for the cache's settings
    note: str = ""

    def has_same_tokens(self, other: "Job") -> bool:
        same_words = self.checkpoint.vocabulary.symbols == other.checkpoint.vocabulary.symbols
        return same_words and np.array_equal(self.tokens.ids, other.tokens.ids)

    def sweep(self, protocol: Protocol, options: ModelOptions, ranks: Ranks) -> Sweep:
        """It alone holds the network, which so leaves the device before the next one comes."""
        network = self.checkpoint.network(**options.changes).to(ranks.device, getattr(torch, options.dtype))
        return Sweep(self.checkpoint, network, self.tokens, protocol, ranks, ranks.rank == 0, self.unseen)


def checked_jobs(
    paths: list[Path],
    position: str | None,
    source: Source,
    protocol: Protocol,
    needs_other: bool = False,
    trusts_code: bool = False,
) -> list[Job]:
    """Reads every checkpoint and the text before any is scored, so that a mistake costs no time."""
    ours, names = _opened([path for path in paths if not is_pretrained(path)], position, source), short_names(paths)
    shortest = next((each.config.tokens_per_sample for each in ours.values()), None)
    jobs: list[Job] = []
    for path in dict.fromkeys(paths):
        checkpoint = replace(ours.get(path) or Pretrained.of(Repository(path, trusts_code), shortest), name=names[path])
        check_scorable(checkpoint, protocol)
        alike = next((job for job in jobs if job.checkpoint.vocabulary.files == checkpoint.vocabulary.files), None)
        jobs.append(
            replace(alike, checkpoint=checkpoint) if alike else job_for(checkpoint, source, protocol, needs_other)
        )
        check_text(checkpoint, jobs[-1].tokens)
    check_rope_scaling([job.checkpoint for job in jobs], protocol)
    if all(job.has_same_tokens(jobs[0]) for job in jobs[1:]):
        return jobs
    logger.warning("these models have different vocabularies, so compare bits per byte, not perplexities")
    return _without_sizes_of_other_texts(jobs)


def _opened(paths: list[Path], position: str | None, source: Source) -> dict[Path, Checkpoint]:
    """--position is for the checkpoints that don't record their method. If there are none, each must agree with it."""
    if position and not paths:
        raise UserError("--position can't change a model that transformers runs; drop it")
    unsure = [path for path in paths if position and may_hide_its_position(read_checkpoint(path, verify=False))]
    vocabulary = source.vocabulary()
    return {path: Checkpoint.open(path, position if path in (unsure or paths) else None, vocabulary) for path in paths}


def _without_sizes_of_other_texts(jobs: list[Job]) -> list[Job]:
    """A corpus's tokenizer may unwrap lines or drop blank ones, and --first-tokens cuts each at another place."""
    sizes = [job.tokens.size for job in jobs if job.tokens.size]
    if not sizes or max(sizes) <= 1.001 * min(sizes):
        return jobs
    note = (
        f"bits per byte are withheld, since these models read different texts, of {min(sizes):,} to {max(sizes):,} "
        "bytes; score a split of a prepared corpus, without --first-tokens"
    )
    return [replace(job, tokens=replace(job.tokens, size=None), note=note) for job in jobs]


def job_for(checkpoint: Checkpoint, source: Source, protocol: Protocol, needs_other: bool = False) -> Job:
    tokens = replace(source, isolates_documents=protocol.isolate_documents).tokens(checkpoint.vocabulary)
    if protocol.isolate_documents and not tokens.documents:
        raise UserError(f"{tokens.name} does not mark its documents; prepare it with --mark-documents, or use --text")
    if source.text and (unknown := np.mean(tokens.ids == checkpoint.codec.unknown_id)) > 0.5 and not tokens.is_lossless:
        raise UserError(
            f"{unknown:.0%} of {tokens.name} is unknown to {checkpoint.name}, and <unk> is easy to predict; "
            "tokenize the text as the training text was, or score a model of `prepare`'s default tokenizer"
        )
    longest = max(protocol.lengths_for(checkpoint.config.tokens_per_sample))
    other = source.other_tokens(checkpoint.vocabulary, tokens, longest) if needs_other else None
    unseen = (
        source.other_tokens(checkpoint.vocabulary, tokens, longest, unseen=True) if protocol.chooses_cache else None
    )
    if protocol.chooses_cache and source.data and unseen is None:
        raise UserError(
            "--cache needs other text to choose its settings on, and the model has learned the train split; "
            "score --split test, or give --other-text or --cache-settings"
        )
    return Job(checkpoint, tokens, other, unseen)


def scored_rows(
    jobs: list[Job], protocol: Protocol, options: ModelOptions, ranks: Ranks
) -> Iterator[tuple[Result, Job]]:
    first_rows: dict[int, Result] = {}
    for job in jobs:
        for row in job.sweep(protocol, options, ranks):
            noted = replace(row, note="; ".join(filter(None, [row.note, job.note])))
            yield _beside_first(noted, job, jobs[0], first_rows), job


def context_results(
    jobs: list[Job], protocol: Protocol, targets: int, options: ModelOptions, ranks: Ranks
) -> Iterator[ContextResult]:
    """All models get the first one's lengths, and with that its targets."""
    lengths = sorted(protocol.lengths_for(jobs[0].checkpoint.config.tokens_per_sample))
    passages = [Passages.of(job.tokens, job.other, lengths, targets) for job in jobs]
    first_rows: dict[int, ContextResult] = {}
    for job, own in zip(jobs, passages, strict=True):
        for row in context_rows(job.sweep(replace(protocol, lengths=lengths), options, ranks), own):
            yield _beside_first(row, job, jobs[0], first_rows)


def _beside_first(row: Row, job: Job, first: Job, first_rows: dict[int, Row]) -> Row:
    if job is first:
        first_rows[row.length] = row
    elif row.length in first_rows and job.has_same_tokens(first):
        return paired(row, first_rows[row.length])
    return row
