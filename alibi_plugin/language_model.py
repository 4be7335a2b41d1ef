"""What `alibi_plugin.load` returns."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any, overload

import torch

from alibi_plugin.data.corpus import TextCodec, TokenStream, first_shard, read_split
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.ranks import Ranks, choose_device
from alibi_plugin.evaluation.results import Result
from alibi_plugin.evaluation.sweep import Sweep, check_scorable
from alibi_plugin.generation import Decoding, generate
from alibi_plugin.models.loading import Checkpoint
from alibi_plugin.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

DTYPES = ("float32", "bfloat16", "float16", "float64")

AnyPath = str | PathLike[str]


@dataclass(frozen=True)
class Score:
    tokens: list[str]  # with a </s> for each line end
    log_probs: list[float]  # natural logarithms
    nll: float
    perplexity: float


class LanguageModel:
    """A trained model with its tokenizer. `model` is the fairseq module itself.

    Args:
        checkpoint: a file from `fairseq-train`, with one of our architectures or stock `transformer_lm`'s.
        position: what a checkpoint with a stock architecture really is; "alibi" for the ALiBi authors'.
        data: a prepared corpus. Only a checkpoint that has no dictionary in it or beside it needs this.
        device: by default a GPU, if there is one.
        dtype: one of `DTYPES`.
        attention_backend: as in training, but "auto" unless given.
        attention_window: replaces the window that the model was trained with.
    """

    def __init__(
        self,
        checkpoint: AnyPath | Checkpoint,
        *,
        position: str | None = None,
        data: AnyPath | None = None,
        device: str | torch.device | None = None,
        dtype: str = "float32",
        attention_backend: str = "auto",
        attention_window: int | None = None,
    ) -> None:
        if dtype not in DTYPES:
            raise UserError(f"unknown dtype {dtype!r}; choose from {', '.join(DTYPES)}")
        self.device = choose_device(None if device is None else str(device))
        if not isinstance(checkpoint, Checkpoint):
            vocabulary = None if data is None else Vocabulary.from_folder(first_shard(Path(data)))
            checkpoint = Checkpoint.open(Path(checkpoint), position, vocabulary)
        self.checkpoint = checkpoint
        self.codec = TextCodec(checkpoint.vocabulary)
        window = {} if attention_window is None else {"attention_window": attention_window}
        self.model = checkpoint.build(attention_backend=attention_backend, **window)
        self.model.to(self.device, getattr(torch, dtype))

    def score(self, text: str, length: int | None = None, stride: int | None = None) -> Score:
        """Each token's log-probability. By default the whole text is one window."""
        stream = self.codec.read_text(text)
        (row,) = self.sweep(stream, Protocol([len(stream.ids) if length is None else length], stride))
        if row.losses is None or row.nll is None or row.perplexity is None:
            raise UserError(row.note)
        tokens = [self.codec.dictionary[token] for token in stream.ids]
        return Score(tokens, (-row.losses).tolist(), row.nll, row.perplexity)

    def evaluate(
        self,
        data: AnyPath | None = None,
        *,
        split: str = "valid",
        text: AnyPath | None = None,
        lengths: Sequence[int] | None = None,
        stride: int | None = None,
        stream: bool = False,
        interpolate_slopes: bool = False,
    ) -> list[Result]:
        """What `alibi-lm eval` gives for a split of the corpus `data`, or for the file `text`."""
        if text is not None and data is None:
            tokens = self.codec.read_file(Path(text))
        elif data is not None and text is None:
            folder = first_shard(Path(data))
            self.checkpoint.vocabulary.check_same_as(Vocabulary.from_folder(folder))
            tokens = read_split(folder, split)
        else:
            raise UserError("give either a prepared corpus as `data`, or a file as `text`")
        return list(self.sweep(tokens, Protocol(lengths, stride, stream, interpolate_slopes)))

    def sweep(
        self, tokens: TokenStream, protocol: Protocol, ranks: Ranks | None = None, show_progress: bool = False
    ) -> Sweep:
        """Results one at a time, as they are iterated over."""
        check_scorable(self.checkpoint, protocol)
        name = str(self.checkpoint.path)
        return Sweep(name, self.model.decoder, tokens, protocol, ranks or Ranks(self.device), show_progress)

    @overload
    def generate(self, prompt: str, max_new_tokens: int = ..., **options: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_new_tokens: int = ..., **options: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str], max_new_tokens: int = 100, **options: Any) -> str | list[str]:
        """The prompt and its continuation, or a list of them for a list. `Decoding` lists the options."""
        if isinstance(prompt, str):
            return self.generate([prompt], max_new_tokens, **options)[0]
        decoding = Decoding(max_new_tokens, **options)
        prompt_ids = [self.codec.prompt_ids(each) for each in prompt]
        if unknown := sum(ids.count(self.codec.dictionary.unk()) for ids in prompt_ids):
            logger.warning("the model does not know %d of the prompt's words, and sees them as <unk>", unknown)
        with out_of_memory_advice("--batch-size, --beam or --max-new-tokens"):
            new_ids = generate(self.model.decoder, prompt_ids, decoding)
        return [self._continued(*each) for each in zip(prompt, prompt_ids, new_ids, strict=True)]

    def _continued(self, prompt: str, prompt_ids: list[int], new_ids: list[int]) -> str:
        """The prompt stays as typed. Both are decoded together, since the first new token may end its word."""
        before, whole = self.codec.decode(prompt_ids), self.codec.decode(prompt_ids + new_ids)
        continuation = whole[len(before) :] if whole.startswith(before) else " " + self.codec.decode(new_ids)
        return prompt + (continuation.removeprefix(" ") if prompt.endswith(" ") else continuation)
