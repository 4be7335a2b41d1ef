"""Which tokenizer a corpus gets, and where its model comes from."""

import random
import textwrap
from collections.abc import Iterator
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.data.options import DEFAULT_SUBWORDS, PrepareOptions
from alibi_plugin.data.spool import Span
from alibi_plugin.errors import UserError
from alibi_plugin.text.tokenizers import (
    TOKENIZERS,
    Moses,
    SentencePiece,
    Tokenizer,
    WordPiece,
    recorded_tokenizer,
    train_sentencepiece,
)
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary

SAMPLE_BYTES = 32 * 2**20  # of the train split, to train SentencePiece on

_SAMPLE_PART_BYTES = 2**16
_MAX_SAMPLE_LINE_CHARS = 4000  # SentencePiece skips longer lines


def choose_tokenizer(options: PrepareOptions, usual: str) -> Tokenizer:
    """Ready for use, except for a SentencePiece model that has yet to be trained."""
    if options.srcdict and inherits_tokenizer(options):
        return _tokenizer_beside(options.srcdict, options)
    if options.tokenizer_model is not None:
        usual = WordPiece.name if options.tokenizer_model.suffix == ".txt" else SentencePiece.name
    elif options.srcdict is not None:
        usual = Tokenizer.name
    kind = TOKENIZERS[options.tokenizer or usual]
    _check_flags(kind, options)
    model = options.tokenizer_model.read_bytes() if options.tokenizer_model else b""
    if kind is WordPiece and options.tokenizer_model is None:
        model = hub.fetch_bert_vocabulary()
    tokenizer = kind(model, options.language or "en")
    if options.tokenizer_model and not (model and tokenizer.symbols()):
        raise UserError(f"--tokenizer-model {options.tokenizer_model} is empty; check the path")
    return tokenizer


def trained(tokenizer: Tokenizer, train: list[Span], options: PrepareOptions) -> Tokenizer:
    if tokenizer.model or not tokenizer.subwords:
        return tokenizer
    return SentencePiece(train_sentencepiece(_sample(train, options.seed), options.vocab_size or DEFAULT_SUBWORDS))


def inherits_tokenizer(options: PrepareOptions) -> bool:
    """A dictionary from `prepare` is of use only with the tokenizer that lies beside it."""
    path = options.srcdict
    return path is not None and path.name == DICTIONARY and path.with_name(TOKENIZER_SETTINGS).is_file()


def _tokenizer_beside(path: Path, options: PrepareOptions) -> Tokenizer:
    tokenizer = recorded_tokenizer(Vocabulary.from_folder(path.parent).files, str(path))
    same_model = options.tokenizer_model is None or options.tokenizer_model.read_bytes() == tokenizer.model
    same_language = options.language in (None, tokenizer.language)
    if not (same_model and same_language and options.tokenizer in (None, tokenizer.name)):
        raise UserError(f"{path} comes with its own {tokenizer.name} tokenizer; drop the other tokenizer flags")
    return tokenizer


def _check_flags(kind: type[Tokenizer], options: PrepareOptions) -> None:
    if options.tokenizer_model and not kind.subwords:
        raise UserError(f"the tokenizer {kind.name} has no model; drop --tokenizer-model")
    if options.language and kind is not Moses:
        raise UserError(f"--language is for the moses tokenizer, not {kind.name}; drop it")
    if options.vocab_size and kind is WordPiece:
        raise UserError("wordpiece uses BERT's fixed vocabulary; drop --vocab-size")
    if options.srcdict and kind is SentencePiece and not options.tokenizer_model:
        raise UserError("a newly trained tokenizer would not match --srcdict; pass its model as --tokenizer-model")


def _sample(train: list[Span], seed: int) -> Iterator[str]:
    share, draw = SAMPLE_BYTES / sum(span.size for span in train), random.Random(seed).random
    for part in (part for span in train for part in span.cut(_SAMPLE_PART_BYTES) if draw() < share):
        for line in part.read().split("\n"):
            if len(line) > _MAX_SAMPLE_LINE_CHARS:
                yield from textwrap.wrap(line, _MAX_SAMPLE_LINE_CHARS)
            elif line:
                yield line
