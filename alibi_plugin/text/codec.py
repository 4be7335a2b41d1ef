"""Ordinary text to a model's token ids, and back."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.names import short_name
from alibi_plugin.options import BOS, DEFAULT_COLUMN, EOS, PAD, SPECIALS, UNK
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import BLANK_LINE, Document, Reader
from alibi_plugin.text.tokenizers import LINE_END, Tokenizer, recorded_tokenizer
from alibi_plugin.text.vocabulary import TOKENIZER_SETTINGS, Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Tokenized:
    """A chunk of text. Each numbers its own symbols, so that worker processes share nothing."""

    symbols: list[str]
    numbers: np.ndarray  # each token's index into `symbols`
    words: int  # between white space, and one for each line end, as WikiText counts
    size: int  # bytes of UTF-8

    def ids(self, vocabulary: Vocabulary) -> np.ndarray:
        return symbol_ids(self.symbols, vocabulary)[self.numbers]


@dataclass(frozen=True)
class TokenStream:
    name: str
    ids: np.ndarray
    words: int | None = None  # of the text behind it, where that is known and its words were split
    size: int | None = None  # the same, in bytes
    documents: tuple[tuple[str, int], ...] = ()  # where they are known: each one's name and end
    is_lossless: bool = False  # it is known that the tokens give back the very text
    marks_documents: bool = False  # each ends with a blank line
    start_id: int = EOS  # what the first token follows

    @property
    def lossless_size(self) -> int | None:
        """`size`, unless the tokens leave out some of the text, as <unk> does. That part would cost no bits."""
        return self.size if self.is_lossless else None


class TextCodec:
    """Treats text as `prepare` treated the model's training text."""

    start_id = EOS  # what a text follows
    unknown_id: int | None = UNK
    end_of_text: str | None = None  # a marker after which a model's writing means nothing
    stop_ids: tuple[int, ...] = ()  # its id, and any others that end a generation
    drops_blank_lines = False  # from texts and prompts, for a model that would see nothing before one

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.symbols = vocabulary.symbols
        self.tokenizer: Tokenizer = recorded_tokenizer(vocabulary.files, vocabulary.origin)

    def reader(self, **options: Any) -> Reader:
        return self.tokenizer.reader(**options)

    def read_file(
        self, path: Path, encoding: str | None = None, column: str = DEFAULT_COLUMN, first_tokens: int | None = None
    ) -> TokenStream:
        """Anything that `prepare` reads."""
        reader = self.reader(encoding=encoding, column=column, finds_articles=True)
        documents = (each for file in files_in(path) for each in reader.documents(file))
        stream = self.read_documents(documents, short_name(path), first_tokens)
        reader.report()
        return stream

    def read_text(self, text: str) -> TokenStream:
        chunks = list(replace(self.reader(), marks_documents=self.drops_blank_lines).text(text, "the text"))
        if self.drops_blank_lines and not re.search(BLANK_LINE + r"\Z", text):
            chunks = chunks[:-1]  # the blank line that ends a document is scored only if the text has it
        return self.read_documents([Document("the text", chunks)], "the text")

    def read_documents(self, documents: Iterable[Document], name: str, most: int | None = None) -> TokenStream:
        """Their first `most` tokens, or all. No more of the text is read than those need."""
        parts = [np.zeros(0, np.int64)]
        ends = {}
        tokens = words = size = 0
        is_lossless = not self.tokenizer.pretokenized
        continues = False
        chunks = ((number, each.name, chunk) for number, each in enumerate(documents) for chunk in each.chunks)
        for number, document, chunk in chunks:
            tokenized = tokenize(self.tokenizer, chunk, continues)
            parts.append(tokenized.ids(self.vocabulary))
            is_lossless = is_lossless and self.decode(parts[-1].tolist()) in (chunk, chunk[continues:])
            continues = chunk[-1:] not in "\n"
            tokens += len(parts[-1])
            words += tokenized.words
            size += tokenized.size
            ends[number] = document, tokens
            if most is not None and tokens > most:
                break
        ids = np.concatenate(parts)
        if (ids == EOS).all():
            raise UserError(f"{name} is empty; give some text to score")
        if TOKENIZER_SETTINGS not in self.vocabulary.files:
            logger.info("no tokenizer is recorded with this model, so %s is only split at white space", name)
        ids = ids[:most]
        if len(ids) == tokens and not self.tokenizer.pretokenized:
            stream = TokenStream(name, ids, words=words, size=size, is_lossless=is_lossless)
        else:
            stream = self.part(name, ids)
        kept = documents_within(ends.values(), len(ids))
        return replace(stream, documents=kept, marks_documents=self.tokenizer.marks_documents)

    def prompt_ids(self, prompt: str) -> list[int]:
        """Without an end of line, unless the prompt has one."""
        text = "".join(Reader(pretokenized=self.tokenizer.pretokenized, ends_line=False).text(prompt, "the prompt"))
        if self.drops_blank_lines:
            text = re.sub(BLANK_LINE, "", text)
        return tokenize(self.tokenizer, text).ids(self.vocabulary).tolist()

    def decode(self, ids: list[int]) -> str:
        lines: list[list[str]] = [[]]
        for token in ids:
            if token == EOS:
                lines.append([])
            else:
                lines[-1].append(self.symbols[token])
        return "\n".join(map(self.tokenizer.detokenize, lines))

    def part(self, name: str, ids: np.ndarray) -> TokenStream:
        """Some of a text's tokens. Only a lossless tokenizer can tell how much text they stand for."""
        if self.tokenizer.pretokenized or not self.tokenizer.lossless:
            return TokenStream(name, ids)
        text, is_known = self.decode(ids.tolist()), self.unknown_id not in ids
        return TokenStream(name, ids, words=count_words(text), size=len(text.encode()), is_lossless=is_known)


def documents_within(ends: Iterable[tuple[str, int]], tokens: int) -> tuple[tuple[str, int], ...]:
    """The name and end of each document that has any of the first `tokens` tokens."""
    names: dict[int, str] = {}
    for name, end in ends:
        names.setdefault(min(end, tokens), name)
    return tuple((name, end) for end, name in names.items() if end)


def tokenize(tokenizer: Tokenizer, text: str, continues: bool = False) -> Tokenized:
    tokens = tokenizer.tokenize(text, continues)
    numbering: dict[str, int] = defaultdict(count().__next__)
    numbers = np.fromiter(map(numbering.__getitem__, tokens), np.uint32, len(tokens))
    words = len(tokens) if tokenizer.pretokenized else count_words(text)
    return Tokenized(symbols=list(numbering), numbers=numbers, words=words, size=len(text.encode()))


def symbol_ids(symbols: list[str], vocabulary: Vocabulary) -> np.ndarray:
    """The ids of distinct symbols from a text."""
    if SPECIALS[PAD] in symbols:
        raise UserError("the tokenized text has the symbol <pad>, which would never be scored; replace it")
    for word in (SPECIALS[BOS], SPECIALS[EOS]):
        if word in symbols:
            logger.warning("the text has the word %s, which becomes that control token, as in fairseq", word)
    end = vocabulary.special_ids.get("eos_id", EOS)
    return np.array([end if symbol == LINE_END else vocabulary.ids.get(symbol, UNK) for symbol in symbols], np.int64)


def count_words(text: str) -> int:
    return len(text.split()) + text.count("\n")
