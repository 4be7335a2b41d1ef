"""A checkpoint with its tokenizer: what `alibi_plugin.load` returns, and what `eval` and `context` score."""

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
from torch import Tensor

from alibi_plugin.attention import Call
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.devices import Ranks, choose_device
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation import adapting, jobs
from alibi_plugin.evaluation.context import rows_of
from alibi_plugin.evaluation.continuations import Request, answers
from alibi_plugin.evaluation.options import DEFAULT_TARGETS, Scoring
from alibi_plugin.evaluation.results import ContextResult, Result
from alibi_plugin.evaluation.scoring import batch_tokens_for, network_nll
from alibi_plugin.evaluation.sweep import Sweep, check_text, provenance
from alibi_plugin.evaluation.texts import Source
from alibi_plugin.network import Transformer, generate
from alibi_plugin.options import DEFAULT_SPLIT, Decoding, ModelOptions, check_length
from alibi_plugin.positions import position_class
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


@dataclass(frozen=True)
class Trace:
    tokens: list[str]  # the T inputs: the token that a text follows, and then the text
    hidden_states: list[Tensor]  # each layer's (T, C) output
    attention_weights: list[Tensor]  # each layer's (H, T, T). What a row lacks of 1 goes to a sink.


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


def _check_one_string(text: object, method: str) -> None:
    if not isinstance(text, str):
        raise UserError(f"{method} takes one string, not a {type(text).__name__}; call it once for each text")


class LanguageModel:
    """A trained model with its tokenizer. `network` is the plain torch module, and `model` the fairseq one."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, options: ModelOptions) -> None:
        self.checkpoint, self.device, self.options = checkpoint, device, options
        self.name = checkpoint.name
        self.codec = checkpoint.codec
        self.base_length = checkpoint.config.tokens_per_sample

    @classmethod
    @_leaving_logging_alone()
    def open(
        cls, path: Path, position: str | None, data: AnyPath | None, device: str | None, options: ModelOptions
    ) -> "LanguageModel":
        opened = cls(Checkpoint.open(path, position, Source(data).vocabulary()), choose_device(device), options)
        opened.network.eval()  # reads the weights, so that a misfit shows here
        return opened

    @cached_property
    def network(self) -> Transformer:
        return self.checkpoint.network(**self.options.changes).to(self.device, getattr(torch, self.options.dtype))

    @cached_property
    @_leaving_logging_alone()
    def model(self) -> "AlibiLanguageModel":
        """Built on first use, since only this needs fairseq. It takes over the network's weights."""
        model = self.checkpoint.build(**self.options.changes).to(self.network.device, self.network.dtype)
        model.decoder.load_state_dict(self.network.state_dict(keep_vars=True), strict=False, assign=True)
        self.network = model.decoder
        return model

    def score(self, text: str, length: int | None = None, stride: int | None = None) -> Score:
        """Each token's log-probability, by default in one window. A last line without a line end gets its </s> too."""
        _check_one_string(text, "score")
        tokens = self.codec.read_text(text)
        scoring = Scoring([len(tokens.ids) if length is None else length], stride)
        self.check(scoring, tokens)
        (row,) = Sweep(self, tokens, scoring, Ranks(self.network.device)).rows()
        if row.losses is None or row.nll is None or row.perplexity is None:
            raise UserError(row.note)
        return Score([self.codec.symbols[each] for each in tokens.ids], (-row.losses).tolist(), row.nll, row.perplexity)

    @torch.no_grad()
    def trace(self, text: str) -> Trace:
        """What each layer computes as it reads the text."""
        _check_one_string(text, "trace")
        ids = [self.network.config.start_token, *self.codec.prompt_ids(text)]
        hiddens, calls = list[Tensor](), list[Call]()
        self.note_unknown([ids], "text's")
        with out_of_memory_advice("the text's length, since attention weights grow with its square"):
            self.network.predict(
                torch.tensor([ids], device=self.network.device), hiddens=hiddens, observer=calls.append
            )
            weights = [attention_weights(call)[0] for call in calls]
        return Trace([self.codec.symbols[each] for each in ids], [x[0] for x in hiddens[1:]], weights)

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
        first_tokens: int | None = None,
        other_text: AnyPath | None = None,
        **scoring: Any,
    ) -> list[Result]:
        """What `alibi-lm eval` gives for a split of the corpus `data`, or the file `text`. `Scoring` lists the rest."""
        return list(self._sweep(data, split, text, first_tokens, other_text, Scoring(**scoring)).rows())

    @_leaving_logging_alone()
    def context(
        self,
        data: AnyPath | None = None,
        *,
        split: str = DEFAULT_SPLIT,
        text: AnyPath | None = None,
        other_text: AnyPath | None = None,
        targets: int = DEFAULT_TARGETS,
        depths: Sequence[float] = (),
        **scoring: Any,
    ) -> list[ContextResult]:
        """What `alibi-lm context` gives. The text is named as in `evaluate`."""
        if unsuited := scoring.keys() & {"stride", "stream", "isolate_documents"}:
            raise UserError(f"`context` cuts its own windows; drop {min(unsuited)}")
        check_length(targets, "`targets`")
        if not isinstance(depths, list | tuple) or not all(0 <= depth <= 1 for depth in depths):
            raise UserError("`depths` must be a list of numbers from 0 to 1, such as [0, 0.5, 1]")
        sweep = self._sweep(data, split, text, None, other_text, Scoring(**scoring), with_control=True)
        return list(rows_of(sweep, targets, depths))

    def _sweep(
        self,
        data: AnyPath | None,
        split: str,
        text: AnyPath | None,
        first_tokens: int | None,
        other_text: AnyPath | None,
        scoring: Scoring,
        with_control: bool = False,
    ) -> Sweep:
        if (text is None) == (data is None):
            raise UserError("give either a prepared corpus as `data`, or a file as `text`")
        if text is not None and not os.path.exists(text):  # noqa: PTH110  # which, unlike a Path, takes any length
            raise UserError(
                f"`text` is the name of a file, and there is no {str(text)[:60]!r}; for a string, use `score`"
            )
        text, other_text = (None if path is None else Path(path) for path in (text, other_text))
        source = Source(data, split, text, first_tokens=first_tokens, other_text=other_text)
        if vocabulary := source.vocabulary():
            self.checkpoint.vocabulary.check_same_as(vocabulary)
        (sweep,) = jobs.planned([self], source, scoring, with_control)
        return replace(sweep, ranks=Ranks(self.network.device))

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
            new_ids = generate(self.network, prompt_ids, decoding, self.codec.stop_ids)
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

    # The rest makes it an `evaluation.sweep.Scorable`.

    @cached_property
    def is_rotary(self) -> bool:
        return bool(adapting.rotaries(adapting.position_parts(self.checkpoint.config)))

    def check(self, scoring: Scoring, text: TokenStream) -> None:
        config, path = self.checkpoint.config, self.checkpoint.path
        if config.add_bos_token:
            raise UserError(f"{path} expects <s> before each window; score it with fairseq-eval-lm --add-bos-token")
        if scoring.stream and position_class(config.position).absolute:
            raise UserError(f"--stream needs relative positions, and {path} is {config.position}; use --stride instead")
        if scoring.interpolate_slopes and not adapting.with_slopes(adapting.position_parts(config)):
            raise UserError(f"{path} is {config.position} and has no slopes; drop --interpolate-slopes")
        check_text(self.checkpoint, text)

    def check_length(self, length: int) -> None:
        self.network.check_length(length)

    def labels(self, text: TokenStream) -> dict[str, Any]:
        return {
            **provenance(self.checkpoint, text),
            **self.checkpoint.labels,
            "dtype": str(self.network.dtype).removeprefix("torch."),
            "attention_window": self.network.config.attention_window,
        }

    def batch_tokens(self) -> int:
        return batch_tokens_for(self.network)

    def nll(self, inputs: Tensor, target: Tensor) -> Tensor:
        return network_nll(self.network, inputs, target)

    def log_probs(self, inputs: Tensor, last: int) -> Tensor:
        return self.network.predict(self.network.as_window(inputs), last=last).log_probs()

    def release(self) -> None:
        del self.network
