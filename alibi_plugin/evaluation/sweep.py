"""Scores checkpoints at several lengths, one row at a time."""

import hashlib
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.devices import Ranks
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.adapting import adapted, chosen_cache, rope_scaling
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.evaluation.scoring import batch_tokens_for, stream_losses, window_losses
from alibi_plugin.evaluation.statistics import Sample, bits_per_byte, exp_mean_interval, loss_by_position, perplexity
from alibi_plugin.evaluation.windows import context_sizes
from alibi_plugin.files import printable
from alibi_plugin.interop.baselines import Pretrained
from alibi_plugin.network import Transformer
from alibi_plugin.network.packing import check_marked
from alibi_plugin.options import flag
from alibi_plugin.positions import position_class
from alibi_plugin.positions.rotary import Rotary
from alibi_plugin.progress import progress
from alibi_plugin.text.codec import TokenStream

_WARM_UP_TOKENS = 1024


def check_scorable(checkpoint: Checkpoint, protocol: Protocol) -> None:
    """Everything that can be refused before any scoring starts."""
    config, path = checkpoint.config, checkpoint.path
    method = position_class(config.position)
    protocol.lengths_for(config.tokens_per_sample)
    changes = [name for name in ("stream", "cache", "interpolate_slopes") if getattr(protocol, name)]
    if changes and isinstance(checkpoint, Pretrained):
        raise UserError(
            f"{flag(changes[0])} can't change {path}, which transformers runs; drop it, or score that apart"
        )
    if config.add_bos_token:
        raise UserError(f"{path} expects <s> before each window; score it with fairseq-eval-lm --add-bos-token")
    if protocol.stream and method.absolute:
        raise UserError(f"--stream needs relative positions, and {path} is {config.position}; use --stride instead")
    if protocol.interpolate_slopes and not method.has_slopes:
        raise UserError(f"{path} is {config.position} and has no slopes; drop --interpolate-slopes")


def check_rope_scaling(checkpoints: list[Checkpoint], protocol: Protocol) -> None:
    methods = [position_class(each.config.position) for each in checkpoints]
    if protocol.rope_scaling and not any(issubclass(method, Rotary) for method in methods):
        path, position = checkpoints[0].path, checkpoints[0].labels["position"]
        runs_elsewhere = isinstance(checkpoints[0], Pretrained)
        cause = (
            f"--rope-scaling can't change {path}, which transformers runs"
            if runs_elsewhere
            else f"{path} is {position}, not rotary"
        )
        raise UserError(f"{cause}; drop --rope-scaling")


def check_text(checkpoint: Checkpoint, stream: TokenStream) -> None:
    if checkpoint.config.document_mask:
        check_marked(bool(stream.documents), stream.name)


def provenance(checkpoint: Checkpoint, stream: TokenStream) -> dict[str, Any]:
    """What a result came from, by name and by content."""
    stored = np.ascontiguousarray(stream.ids, "<u2" if len(checkpoint.vocabulary.symbols) < 65_500 else "<u4")
    return {
        "checkpoint": checkpoint.name,
        "checkpoint_sha256": checkpoint.sha256,
        "seed": checkpoint.seed,
        "updates": checkpoint.updates,
        "settings_sha256": checkpoint.settings_sha256,
        "training_sha256": checkpoint.training_sha256,
        "finished": checkpoint.finished,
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
    other: TokenStream | None = None  # the text on which a cache's settings are chosen

    def __iter__(self) -> Iterator[Result]:
        for row in self.empty_rows():
            yield row if row.note else self._scored(row)

    def empty_rows(self) -> Iterator[Result]:
        """One for each length. Those that the model can't take have a note."""
        config, origins = self.decoder.config, provenance(self.checkpoint, self.stream)
        for length in self.protocol.lengths_for(config.tokens_per_sample):
            row = Result(
                **origins,
                **self.checkpoint.labels,
                length=length,
                stride=self.protocol.stride_at(length),
                strided=self.protocol.stride is not None,
                isolated=self.protocol.isolate_documents,
                dtype=str(self.decoder.dtype).removeprefix("torch."),
                attention_window=config.attention_window,
                interpolated_slopes=self.protocol.interpolate_slopes,
                rope_scaling=rope_scaling(self.decoder, self.protocol),
            )
            try:
                self.decoder.check_length(length)
            except UserError as refusal:
                row = replace(row, note=str(refusal))
            yield row

    @contextmanager
    def ready_for(self, row: Result) -> Iterator[tuple[Result, int]]:
        """Adapts the model to the row's length. Yields the row with its cache's settings, and the tokens in a batch."""
        # GPUs differ in free memory, and ranks that cut different batches would score some tokens twice.
        batch_tokens = self.ranks.least(self.protocol.batch_tokens or batch_tokens_for(self.decoder))
        with out_of_memory_advice("--max-tokens" if batch_tokens > row.length else "--lengths"):
            other = self.other if self.protocol.chooses_cache else None
            cache = chosen_cache(self.decoder, self.protocol, row.length, other, batch_tokens)
            if cache is not None:
                settings = {"sharpness": cache.sharpness, "share": cache.share}
                row = replace(row, cache=settings | {"chosen_on": other and printable(other.name)})
            if self.protocol.chooses_cache and other is None:
                row = replace(row, note="the cache has its default settings; to choose them, give --other-text")
            with adapted(self.decoder, self.protocol, row.length, cache):
                yield row, batch_tokens

    def _scored(self, empty: Result) -> Result:
        tokens = len(self.stream.ids)
        with self.ready_for(empty) as (row, batch_tokens):
            self._warm_up(row.length)
            started = time.perf_counter()
            losses = self._losses(row, batch_tokens)
            seconds = time.perf_counter() - started
        check_finite(row, losses)
        total, size = float(losses.sum(dtype=np.float64)), self.stream.lossless_size
        sample = Sample.of_every_token(tokens, [end for _, end in self.stream.documents])
        contexts = [context_sizes(len(ids), row.length, row.stride or 1) for ids in self._texts()]
        return replace(
            row,
            tokens=tokens,
            nll=total / tokens,
            perplexity=perplexity(total, tokens),
            tokens_per_second=tokens / seconds,
            interval=exp_mean_interval(losses, sample),
            word_perplexity=perplexity(total, size and self.stream.words),
            bits_per_byte=bits_per_byte(total, size),
            unknown_rate=0.0
            if self.stream.is_lossless
            else float(np.mean(self.stream.ids == self.checkpoint.codec.unknown_id)),
            loss_by_position=loss_by_position(losses, np.concatenate(contexts), sample),
            note="; ".join(filter(None, [row.note, *self._caveats(row)])),
            losses=losses,
            sample=sample,
        )

    def _caveats(self, row: Result) -> Iterator[str]:
        tokens = max(map(len, self._texts()))
        if row.length > tokens:
            text = "the longest document" if self.protocol.isolate_documents else "the text"
            yield f"{text} has only {tokens:,} tokens, so no window is {row.length:,} long"
        if self.stream.lossless_size != self.stream.size:
            yield (
                "bits per byte and perplexity per word are withheld, since the tokens leave out some of the text; "
                "they need a tokenizer that drops nothing, and no unknown token"
            )

    def _texts(self) -> list[np.ndarray]:
        """Each is scored as if it were all the text."""
        ends = [end for _, end in self.stream.documents[:-1]] if self.protocol.isolate_documents else []
        return np.split(self.stream.ids, ends)

    @torch.inference_mode()
    def _warm_up(self, length: int) -> None:
        """A kernel's first call may compile it and check it, which is no part of the model's speed."""
        tokens = torch.from_numpy(np.array(self.stream.ids[None, : min(length, _WARM_UP_TOKENS)], np.int64))
        self.decoder.predict(tokens.to(self.decoder.device)).nll(tokens.to(self.decoder.device)).cpu()

    def _losses(self, row: Result, batch_tokens: int) -> np.ndarray:
        def score(ids: np.ndarray, ranks: Ranks) -> np.ndarray:
            if row.stride is None:
                return stream_losses(self.decoder, ids, row.length, batch_tokens, ranks, advance)
            return window_losses(self.decoder, ids, row.length, row.stride, batch_tokens, ranks, advance)

        texts, ranks = self._texts(), self.ranks
        with progress(f"{row.method} at {row.length}", len(self.stream.ids), self.show_progress) as advance:
            if len(texts) == 1:
                return score(texts[0], ranks)
            own = {
                index: score(texts[index], Ranks(ranks.device)) for index in range(ranks.rank, len(texts), ranks.size)
            }
        kind = np.float64 if self.decoder.dtype == torch.float64 else np.float32
        losses = np.concatenate([own.get(index, np.zeros(len(ids), kind)) for index, ids in enumerate(texts)])
        return ranks.total(torch.from_numpy(losses).to(ranks.device)).numpy()


def check_finite(row: Result, losses: np.ndarray) -> None:
    if perplexity(float(losses.sum(dtype=np.float64)), losses.size) is None:
        remedy = "the model has diverged" if row.dtype == "float32" else "try --dtype float32"
        raise UserError(f"{row.checkpoint} gives no finite perplexity at length {row.length}; {remedy}")


def paired(row: Row, first: Row) -> Row:
    """Adds the ratio of the perplexity to the first model's. Both must have scored the same tokens."""
    if row.losses is None or first.losses is None:
        return row
    difference = row.losses.astype(np.float64) - first.losses
    return replace(
        row, ratio_to_first=math.exp(difference.mean()), ratio_interval=exp_mean_interval(difference, row.sample)
    )
