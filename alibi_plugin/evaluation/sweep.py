"""Scores checkpoints at several lengths, one row at a time."""

import hashlib
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.ranks import Ranks
from alibi_plugin.evaluation.results import Result
from alibi_plugin.evaluation.scoring import batch_tokens_for, stream_losses, window_losses
from alibi_plugin.evaluation.statistics import bits_per_byte, exp_mean_interval, loss_by_position, perplexity
from alibi_plugin.evaluation.windows import context_sizes
from alibi_plugin.network import Transformer
from alibi_plugin.network.packing import check_marked
from alibi_plugin.options import UNK
from alibi_plugin.output.files import printable
from alibi_plugin.output.progress import progress
from alibi_plugin.positions import position_class
from alibi_plugin.text.codec import TokenStream


def check_scorable(checkpoint: Checkpoint, protocol: Protocol) -> None:
    """Everything that can be refused before any scoring starts."""
    config, path = checkpoint.config, checkpoint.path
    method = position_class(config.position)
    protocol.lengths_for(config.tokens_per_sample)
    if config.add_bos_token:
        raise UserError(f"{path} expects <s> before each window; score it with fairseq-eval-lm --add-bos-token")
    if protocol.stream and method.absolute:
        raise UserError(f"--stream needs relative positions, and {path} is {config.position}; use --stride instead")
    if protocol.interpolate_slopes and not method.has_slopes:
        raise UserError(f"{path} is {config.position} and has no slopes; drop --interpolate-slopes")


def check_text(checkpoint: Checkpoint, stream: TokenStream) -> None:
    if checkpoint.config.document_mask:
        check_marked(bool(stream.documents), stream.name)


def provenance(checkpoint: Checkpoint, stream: TokenStream) -> dict[str, Any]:
    """What a result came from, by name and by content."""
    stored = np.ascontiguousarray(stream.ids, "<u2" if len(checkpoint.vocabulary.symbols) < 65_500 else "<u4")
    return {
        "checkpoint": printable(checkpoint.path),
        "checkpoint_sha256": checkpoint.sha256,
        "seed": checkpoint.seed,
        "data": printable(stream.name),
        "data_sha256": hashlib.sha256(stored.data).hexdigest(),
    }


@dataclass(frozen=True)
class Sweep:
    """One loaded model on one text."""

    checkpoint: Checkpoint
    decoder: Transformer
    stream: TokenStream
    protocol: Protocol
    ranks: Ranks
    show_progress: bool = False

    def __iter__(self) -> Iterator[Result]:
        config, origins = self.decoder.config, provenance(self.checkpoint, self.stream)
        for length in self.protocol.lengths_for(config.tokens_per_sample):
            row = Result(
                **origins,
                position=config.position,
                train_length=config.tokens_per_sample,
                length=length,
                stride=self.protocol.stride_at(length),
                dtype=str(self.decoder.dtype).removeprefix("torch."),
                attention_window=config.attention_window,
                interpolated_slopes=self.protocol.interpolate_slopes,
            )
            try:
                self.decoder.check_length(length)
            except UserError as refusal:
                yield replace(row, note=str(refusal))
            else:
                yield self._scored(row)

    def _scored(self, row: Result) -> Result:
        tokens, started = len(self.stream.ids), time.perf_counter()
        losses = self._losses(row)
        seconds = time.perf_counter() - started
        total = float(losses.sum(dtype=np.float64))
        if perplexity(total, tokens) is None:
            remedy = "the model has diverged" if row.dtype == "float32" else "try --dtype float32"
            raise UserError(f"{row.checkpoint} gives no finite perplexity at length {row.length}; {remedy}")
        size, notes = self.stream.spelt_size, []
        if row.length > tokens:
            notes.append(f"the text has only {tokens:,} tokens, so no window is {row.length:,} long")
        if size != self.stream.size:
            notes.append("bits per byte and perplexity per word are withheld, since unknown tokens would flatter them")
        elif size and not self.checkpoint.codec.tokenizer.lossless:
            notes.append("the tokenizer drops some text, such as repeated spaces, which flatters bits per byte")
        return replace(
            row,
            tokens=tokens,
            nll=total / tokens,
            perplexity=perplexity(total, tokens),
            tokens_per_second=tokens / seconds,
            interval=exp_mean_interval(losses),
            word_perplexity=perplexity(total, size and self.stream.words),
            bits_per_byte=bits_per_byte(total, size),
            unknown_rate=float(np.mean(self.stream.ids == UNK)),
            loss_by_position=loss_by_position(losses, context_sizes(tokens, row.length, row.stride or 1)),
            note="; ".join(notes),
            losses=losses,
        )

    def _losses(self, row: Result) -> np.ndarray:
        decoder, ids = self.decoder, self.stream.ids
        # GPUs differ in free memory, and ranks that cut different batches would score some tokens twice.
        batch_tokens = self.ranks.least(self.protocol.batch_tokens or batch_tokens_for(decoder))
        decoder.embed_positions.interpolate(max(1, row.length / row.train_length) if row.interpolated_slopes else 1)
        try:
            with (
                progress(f"{row.position} at {row.length}", len(ids), self.show_progress) as advance,
                out_of_memory_advice("--max-tokens" if batch_tokens > row.length else "--lengths"),
            ):
                if row.stride is None:
                    return stream_losses(decoder, ids, row.length, batch_tokens, self.ranks, advance)
                return window_losses(decoder, ids, row.length, row.stride, batch_tokens, self.ranks, advance)
        finally:
            decoder.embed_positions.interpolate(1)


def paired(row: Result, first: Result) -> Result:
    """Adds the ratio of the perplexity to the first model's. Both must have scored the same tokens."""
    if row.losses is None or first.losses is None:
        return row
    difference = row.losses.astype(np.float64) - first.losses
    return replace(row, ratio_to_first=math.exp(difference.mean()), ratio_interval=exp_mean_interval(difference))
