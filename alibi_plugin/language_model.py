"""What `alibi_plugin.load` returns."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import takewhile
from operator import eq
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.devices import Ranks, choose_device
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.continuations import Request, answers
from alibi_plugin.evaluation.jobs import job_for
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.results import Result
from alibi_plugin.evaluation.sweep import Sweep, check_rope_scaling, check_scorable, check_text
from alibi_plugin.evaluation.texts import Source
from alibi_plugin.network import Transformer, generate
from alibi_plugin.options import DEFAULT_BACKEND, DEFAULT_DTYPE, DEFAULT_SPLIT, Decoding, ModelOptions
from alibi_plugin.text.codec import TokenStream

if TYPE_CHECKING:
    from alibi_plugin.models.model import AlibiLanguageModel

logger = logging.getLogger(__name__)

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Score:
    tokens: list[str]  # with a </s> for each line end
    log_probs: list[float]  # natural logarithms
    nll: float
    perplexity: float


@contextmanager
def _leaving_logging_alone() -> Iterator[None]:
    """Importing fairseq switches every library's INFO lines on, unless the program already has a handler."""
    if stand_in := None if logging.root.handlers else logging.lastResort:
        logging.root.addHandler(stand_in)
    try:
        yield
    finally:
        if stand_in:
            logging.root.removeHandler(stand_in)


class LanguageModel:
    """A trained model with its tokenizer. `network` is the plain torch module, and `model` the fairseq one.

    Args:
        checkpoint: a file from `fairseq-train`, with one of our architectures or stock `transformer_lm`'s.
        position: what a checkpoint with a stock architecture really is; "alibi" for the ALiBi authors'.
        data: a prepared corpus. Only a checkpoint that has no dictionary in it or beside it needs this.
        device: by default a GPU, if there is one.
        dtype: float32, bfloat16, float16 or float64.
        attention_backend: as in training, but "auto" unless given.
        attention_window: replaces the window that the model was trained with.
    """

    @_leaving_logging_alone()
    def __init__(
        self,
        checkpoint: AnyPath | Checkpoint,
        *,
        position: str | None = None,
        data: AnyPath | None = None,
        device: str | torch.device | None = None,
        dtype: str = DEFAULT_DTYPE,
        attention_backend: str = DEFAULT_BACKEND,
        attention_window: int | None = None,
    ) -> None:
        self._options = ModelOptions(dtype, attention_backend, attention_window)
        self.device = choose_device(None if device is None else str(device))
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.open(Path(checkpoint), position, Source(data).vocabulary())
        self.checkpoint = checkpoint
        self.codec = checkpoint.codec
        self._network = checkpoint.network(**self._options.changes).to(self.device, getattr(torch, dtype))

    @property
    def network(self) -> Transformer:
        return self.model.decoder if "model" in vars(self) else self._network

    @cached_property
    @_leaving_logging_alone()
    def model(self) -> "AlibiLanguageModel":
        """Built on first use, since only this needs fairseq. It takes over the network's weights."""
        model = self.checkpoint.build(**self._options.changes).to(self._network.device, self._network.dtype)
        model.decoder.load_state_dict(self._network.state_dict(keep_vars=True), strict=False, assign=True)
        return model

    def score(self, text: str, length: int | None = None, stride: int | None = None) -> Score:
        """Each token's log-probability, by default in one window. A last line without a line end gets its </s> too."""
        if not isinstance(text, str):
            raise UserError(f"score takes one string, not a {type(text).__name__}; call it once for each text")
        stream = self.codec.read_text(text)
        (row,) = self.sweep(stream, Protocol([len(stream.ids) if length is None else length], stride))
        if row.losses is None or row.nll is None or row.perplexity is None:
            raise UserError(row.note)
        tokens = [self.codec.symbols[token] for token in stream.ids]
        return Score(tokens, (-row.losses).tolist(), row.nll, row.perplexity)

    def log_likelihood(self, pairs: Iterable[tuple[str, str]]) -> list[float]:
        """For each (context, continuation), the summed natural log-probability of the continuation.

        The two are tokenized as one text, with no </s> added. A token that spans the join counts as continuation.
        """
        requests = [self.request(pair) for pair in pairs]
        self.note_unknown([each.ids[-each.scored :] for each in requests if each.scored], "continuations'")
        return [answer.log_prob for answer in answers(self.network, requests)]

    def request(self, pair: tuple[str, str]) -> Request:
        if isinstance(pair, str) or len(pair) != 2 or not all(isinstance(each, str) for each in pair):
            raise UserError("log_likelihood takes a list of (context, continuation) strings, such as [('It', ' was')]")
        context, whole = self.codec.prompt_ids(pair[0]), self.codec.prompt_ids(pair[0] + pair[1])
        shared = len([*takewhile(bool, map(eq, context, whole))])
        return Request([self.network.config.start_token, *whole], len(whole) - shared)

    def note_unknown(self, texts: list[list[int]], whose: str) -> None:
        if unknown := sum(token == self.codec.unknown_id for ids in texts for token in ids):
            logger.warning("the model does not know %d of the %s words, and sees them as <unk>", unknown, whose)

    @_leaving_logging_alone()
    def evaluate(
        self,
        data: AnyPath | None = None,
        *,
        split: str = DEFAULT_SPLIT,
        text: AnyPath | None = None,
        lengths: Sequence[int] | None = None,
        stride: int | None = None,
        stream: bool = False,
        interpolate_slopes: bool = False,
        first_tokens: int | None = None,
        rope_scaling: str | None = None,
        cache: bool = False,
        cache_settings: tuple[float, float] | None = None,
        other_text: AnyPath | None = None,
        isolate_documents: bool = False,
    ) -> list[Result]:
        """What `alibi-lm eval` gives for a split of the corpus `data`, or for the file `text`."""
        if (text is None) == (data is None):
            raise UserError("give either a prepared corpus as `data`, or a file as `text`")
        if text is not None and not os.path.exists(text):  # noqa: PTH110  # which, unlike a Path, takes any length
            raise UserError(
                f"`text` is the name of a file, and there is no {str(text)[:60]!r}; for a string, use `score`"
            )
        paths = [None if path is None else Path(path) for path in (text, other_text)]
        source = Source(data, split, paths[0], first_tokens=first_tokens, other_text=paths[1])
        if vocabulary := source.vocabulary():
            self.checkpoint.vocabulary.check_same_as(vocabulary)
        protocol = Protocol(
            lengths, stride, stream, interpolate_slopes, None, rope_scaling, cache, cache_settings, isolate_documents
        )
        job = job_for(self.checkpoint, source, protocol)
        return list(replace(self.sweep(job.tokens, protocol), other=job.unseen))

    def sweep(
        self, tokens: TokenStream, protocol: Protocol, ranks: Ranks | None = None, show_progress: bool = False
    ) -> Sweep:
        """Results one at a time, as they are iterated over."""
        check_scorable(self.checkpoint, protocol)
        check_rope_scaling([self.checkpoint], protocol)
        check_text(self.checkpoint, tokens)
        return Sweep(self.checkpoint, self.network, tokens, protocol, ranks or Ranks(self.device), show_progress)

    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_new_tokens: int = ..., **options: Any) -> list[str]: ...
    def generate(
        self, prompt: str | list[str], max_new_tokens: int = Decoding.max_new_tokens, **options: Any
    ) -> str | list[str]:
        """The prompt and its continuation, or a list of them for a list. `Decoding` lists the options."""
        if isinstance(prompt, str):
            return self.generate([prompt], max_new_tokens, **options)[0]
        decoding = Decoding(max_new_tokens, **options)
        prompt_ids = [self.codec.prompt_ids(each) for each in prompt]
        self.note_unknown(prompt_ids, "prompt's")
        with out_of_memory_advice("--batch-size, --beam or --max-new-tokens"):
            new_ids = generate(self.network, prompt_ids, decoding, self.codec.end_token)
        texts = [self.continuation(*each) for each in zip(prompt, prompt_ids, new_ids, strict=True)]
        if decoding.stop_at_newline:  # a converted model's line ends are ordinary tokens, which don't stop it
            texts = [text.partition("\n")[0] for text in texts]
        return [before + text for before, text in zip(prompt, texts, strict=True)]

    def continuation(self, prompt: str, prompt_ids: list[int], new_ids: list[int]) -> str:
        """What to add to the prompt as typed. Both are decoded together, since the first new token may end its word."""
        before, whole = self.codec.decode(prompt_ids), self.codec.decode(prompt_ids + new_ids)
        continuation = whole[len(before) :] if whole.startswith(before) else " " + self.codec.decode(new_ids)
        dropped_space = prompt.endswith(" ") and not before.endswith(" ")
        return continuation.removeprefix(" ") if dropped_space else continuation
