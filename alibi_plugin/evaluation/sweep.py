"""One model on one text, with a row of results for each length."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.devices import Ranks
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.adapting import adapted, neural_cache_for
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.evaluation.scoring import Scorer, stream_losses, zero_losses
from alibi_plugin.evaluation.statistics import Sample, bits_per_byte, exp_mean_interval, loss_by_position, perplexity
from alibi_plugin.evaluation.windows import context_sizes
from alibi_plugin.files import printable
from alibi_plugin.network import Transformer
from alibi_plugin.network.packing import check_marked
from alibi_plugin.progress import Advance, progress
from alibi_plugin.text.codec import TextCodec, TokenStream

_WARM_UP_TOKENS = 1024


class Scorable(Protocol):
    """A language model, which reads its weights on first use. `LanguageModel` and `Baseline` are the two."""

    name: str
    codec: TextCodec
    device: torch.device
    base_length: int  # the default lengths are its multiples

    @property
    def is_rotary(self) -> bool: ...

    @property
    def network(self) -> Transformer | None:
        """Only a network of ours can stream, or be adapted."""

    def check(self, scoring: Scoring, text: TokenStream) -> None:
        """Refuses what it can without its weights."""

    def check_length(self, length: int) -> None: ...

    def labels(self, text: TokenStream) -> dict[str, Any]:
        """The fields of a `Result` that tell what was scored."""

    def batch_tokens(self) -> int: ...

    def nll(self, inputs: Tensor, target: Tensor) -> Tensor:
        """(B, T) inputs, and the targets of the last N → (B, N) nats."""

    def log_probs(self, inputs: Tensor, last: int) -> Tensor:
        """(B, T) inputs → (B, last, V)."""

    def release(self) -> None:
        """Frees its weights, to make room for the next model."""


def check_text(checkpoint: Checkpoint, text: TokenStream) -> None:
    if checkpoint.config.document_mask:
        check_marked(bool(text.documents), text.name)


def provenance(checkpoint: Checkpoint, text: TokenStream) -> dict[str, Any]:
    """What a result came from, by name and by content."""
    return {
        "checkpoint": checkpoint.name,
        "checkpoint_sha256": checkpoint.sha256,
        "seed": checkpoint.seed,
        "updates": checkpoint.updates,
        "settings_sha256": checkpoint.settings_sha256,
        "training_sha256": checkpoint.training_sha256,
        "finished": checkpoint.finished,
        **text_provenance(text, len(checkpoint.vocabulary.symbols)),
    }


def text_provenance(text: TokenStream, vocabulary_size: int) -> dict[str, str]:
    stored = np.ascontiguousarray(text.ids, "<u2" if vocabulary_size < 65_500 else "<u4")  # as in a .bin file
    return {"data": printable(text.name), "data_sha256": hashlib.sha256(stored.data).hexdigest()}


@dataclass(frozen=True)
class Sweep:
    model: Scorable
    text: TokenStream
    scoring: Scoring
    ranks: Ranks
    tuning_text: TokenStream | None = None  # on which a neural cache's settings are chosen
    control_text: TokenStream | None = None  # for `context`
    shows_progress: bool = False

    def rows(self) -> Iterator[Result]:
        for row in self.empty_rows():
            is_refused = bool(row.note)
            yield row if is_refused else self._scored(row)

    def empty_rows(self) -> Iterator[Result]:
        """One for each length. Those that the model can't take have a note."""
        scoring, labels = self.scoring, self.model.labels(self.text)
        for length in scoring.lengths_for(self.model.base_length):
            row = Result(
                **labels,
                length=length,
                stride=None if scoring.stream else scoring.stride or length,
                strided=scoring.stride is not None,
                isolated=scoring.isolate_documents,
                interpolated_slopes=scoring.interpolate_slopes,
                rope_scaling=scoring.rope_scaling if scoring.rope_scaling and self.model.is_rotary else None,
            )
            try:
                self.model.check_length(length)
            except UserError as refusal:
                row = row.noted(str(refusal))
            yield row

    @contextmanager
    def ready_for(self, row: Row) -> Iterator[tuple[Row, Scorer]]:
        """Adapts the model to the row's length. The row that it yields has the neural cache's settings."""
        # GPUs differ in free memory, and ranks that cut different batches would score some tokens twice.
        batch_tokens = self.ranks.least(self.scoring.batch_tokens or self.model.batch_tokens())
        scorer = Scorer(self.model.nll, self.model.codec.start_id, getattr(torch, row.dtype), batch_tokens, self.ranks)
        network, tuning = self.model.network, self.tuning_text
        with out_of_memory_advice("--max-tokens" if batch_tokens > row.length else "--lengths"):
            if network is None:
                yield row, scorer
                return
            cache = None
            if self.scoring.cache:
                cache = neural_cache_for(
                    network, self.scoring, row.length, tuning.ids if tuning else None, batch_tokens
                )
                chosen_on = printable(tuning.name) if tuning else None
                row = replace(row, cache={"sharpness": cache.sharpness, "share": cache.share, "chosen_on": chosen_on})
            if self.scoring.tunes_cache and tuning is None:
                row = row.noted("the cache has its default settings; to choose them, give --other-text")
            with adapted(network, self.scoring, row.length, cache):
                yield row, scorer

    def _scored(self, empty: Result) -> Result:
        text, tokens = self.text, len(self.text.ids)
        with self.ready_for(empty) as (row, scorer):
            self._warm_up(row.length)
            started = time.perf_counter()
            with progress(f"{row.method} at {row.length}", tokens, self.shows_progress) as advance:
                losses = self._losses(row, scorer, advance)
            seconds = time.perf_counter() - started
        check_finite(row, losses)
        total = float(losses.sum(dtype=np.float64))
        sample = Sample.of_every_token(tokens, [end for _, end in text.documents])
        sizes = [len(ids) for ids in self._parts()]
        contexts = [context_sizes(size, row.length, row.stride or 1) for size in sizes]
        row = replace(row, tokens=tokens, longest_document=max(sizes) if row.isolated else None)
        return replace(
            row.noted(*self._caveats(row)),
            nll=total / tokens,
            perplexity=perplexity(total, tokens),
            tokens_per_second=tokens / seconds,
            interval=exp_mean_interval(losses, sample),
            word_perplexity=perplexity(total, text.words) if text.lossless_size else None,
            bits_per_byte=bits_per_byte(total, text.lossless_size),
            unknown_rate=unknown_rate(text, self.model.codec),
            loss_by_position=loss_by_position(losses, np.concatenate(contexts), sample),
            losses=losses,
            sample=sample,
        )

    def _caveats(self, row: Result) -> Iterator[str]:
        if row.beyond_text:
            text = "the longest document" if row.isolated else "the text"
            yield f"{text} has only {row.longest_document or row.tokens:,} tokens, so no window is {row.length:,} long"
        if self.text.lossless_size != self.text.size:
            yield (
                "bits per byte and perplexity per word are withheld, since the tokens leave out some of the text; "
                "they need a tokenizer that drops nothing, and no unknown token"
            )

    def _parts(self) -> list[np.ndarray]:
        """Each is scored as if it were all the text."""
        ends = [end for _, end in self.text.documents[:-1]] if self.scoring.isolate_documents else []
        return np.split(self.text.ids, ends)

    @torch.inference_mode()
    def _warm_up(self, length: int) -> None:
        """A kernel's first call may compile it and check it, which is no part of the model's speed."""
        ids = np.array(self.text.ids[None, : min(length, _WARM_UP_TOKENS)], np.int64)
        tokens = torch.from_numpy(ids).to(self.ranks.device)
        self.model.nll(tokens, tokens).cpu()

    def _losses(self, row: Result, scorer: Scorer, advance: Advance) -> np.ndarray:
        """The ranks share the batches of one text, or take whole documents in turn."""

        def score(ids: np.ndarray, ranks: Ranks) -> np.ndarray:
            if row.stride is not None:
                return replace(scorer, ranks=ranks).in_windows(ids, row.length, row.stride, advance)
            assert self.model.network is not None
            return stream_losses(self.model.network, ids, row.length, scorer.batch_tokens, ranks, advance)

        parts, ranks = self._parts(), self.ranks
        if len(parts) == 1:
            return score(parts[0], ranks)
        losses = zero_losses(len(self.text.ids), torch.device("cpu"), scorer.dtype)
        places = losses.split([*map(len, parts)])
        for index in range(ranks.rank, len(parts), ranks.size):
            places[index].numpy()[:] = score(parts[index], Ranks(ranks.device))
        return ranks.total(losses.to(ranks.device)).numpy()


def unknown_rate(text: TokenStream, codec: TextCodec) -> float:
    return 0.0 if text.is_lossless else float(np.mean(text.ids == codec.unknown_id))


def check_finite(row: Result, losses: np.ndarray) -> None:
    if perplexity(float(losses.sum(dtype=np.float64)), losses.size) is None:
        remedy = "the model has diverged" if row.dtype == "float32" else "try --dtype float32"
        raise UserError(f"{row.checkpoint} gives no finite perplexity at length {row.length}; {remedy}")
