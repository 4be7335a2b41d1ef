"""Ordinary text to a model's token ids, and back."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.names import short_name
from alibi_plugin.options import BOS, DEFAULT_COLUMN, EOS, PAD, SPECIALS, UNK
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import Document, Reader
from alibi_plugin.text.tokenizers import LINE_END, Tokenizer, recorded_tokenizer
from alibi_plugin.text.vocabulary import TOKENIZER_SETTINGS, Vocabulary

logger = logging.getLogger(__name__)

BLANK_LINE = r"(?<=\n)[^\S\n]*\n"


@dataclass(frozen=True)
class Tokenized:
    symbols: list[str]
    ids: np.ndarray  # indices into `symbols`
    words: int  # between white space, and one for each line end, as WikiText counts
    size: int  # bytes of UTF-8


@dataclass(frozen=True)
class TokenStream:
    name: str
    ids: np.ndarray
    words: int | None = None  # of the text behind it, where that is known and its words were split
    size: int | None = None  # the same, in bytes
    documents: tuple[tuple[str, int], ...] = ()  # where they are known: each one's name and end
    is_spelt: bool = False  # it is known that the tokens give back the very text
    marks_documents: bool = False  # each ends with a blank line
    start_id: int = EOS  # what the first token follows

    @property
    def spelt_size(self) -> int | None:
        """`size`, unless the tokens leave out some of the text, as <unk> does. That part would cost no bits."""
        return self.size if self.is_spelt else None


class TextCodec:
    start_id = EOS  # what a text follows
    unknown_id: int | None = UNK
    end_of_text: str | None = None  # a marker after which a model's writing means nothing
    end_token: int | None = None  # its id
    drops_blank_lines = False  # from texts and prompts, for a model that would see nothing before one

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.symbols = vocabulary, vocabulary.symbols
        self.tokenizer: Tokenizer = recorded_tokenizer(vocabulary.files, vocabulary.origin)

    def read_file(
        self, path: Path, encoding: str | None = None, column: str = DEFAULT_COLUMN, first_tokens: int | None = None
    ) -> TokenStream:
        """Anything that `prepare` reads, treated as `prepare` treated the training text."""
        reader = self.tokenizer.reader(encoding=encoding, column=column, finds_articles=True)
        stream = self._stream(
            (each for file in files_in(path) for each in reader.documents(file)), short_name(path), first_tokens
        )
        reader.report()
        return stream

    def read_text(self, text: str) -> TokenStream:
        chunks = [*replace(self.tokenizer.reader(), marks_documents=self.drops_blank_lines).text(text, "the text")]
        if self.drops_blank_lines and not re.search(BLANK_LINE + r"\Z", text):
            chunks = chunks[:-1]  # the blank line that ends a document is scored only if the text has it
        return self._stream([Document("the text", chunks)], "the text")

    def prompt_ids(self, prompt: str) -> list[int]:
        """Without an end of line, unless the prompt has one."""
        text = "".join(Reader(pretokenized=self.tokenizer.pretokenized).text(prompt, "the prompt"))
        text = text if prompt.endswith(("\n", "\r")) else text.removesuffix("\n")
        tokenized = tokenize(self.tokenizer, re.sub(BLANK_LINE, "", text) if self.drops_blank_lines else text)
        return symbol_ids(tokenized.symbols, self.vocabulary)[tokenized.ids].tolist()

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
        text = self.decode(ids.tolist())
        return TokenStream(name, ids, count_words(text), len(text.encode()), is_spelt=not (ids == UNK).any())

    def _stream(self, documents: Iterable[Document], name: str, most: int | None = None) -> TokenStream:
        parts, ends, tokens, words, size, continues = [np.zeros(0, np.int64)], {}, 0, 0, 0, False
        is_spelt = not self.tokenizer.pretokenized
        chunks = ((number, each.name, chunk) for number, each in enumerate(documents) for chunk in each.chunks)
        for number, document, chunk in chunks:
            tokenized = tokenize(self.tokenizer, chunk, continues)
            parts.append(symbol_ids(tokenized.symbols, self.vocabulary)[tokenized.ids])
            is_spelt = is_spelt and self.decode(parts[-1].tolist()) in (chunk, chunk[continues:])
            continues = chunk[-1:] not in "\n"
            tokens, words, size = tokens + len(parts[-1]), words + tokenized.words, size + tokenized.size
            if len(parts[-1]) and (most is None or tokens - len(parts[-1]) < most):
                ends[number] = document, min(tokens, most or tokens)
            if most is not None and tokens > most:
                break
        ids = np.concatenate(parts)
        if (ids == EOS).all():
            raise UserError(f"{name} is empty; give some text to score")
        if TOKENIZER_SETTINGS not in self.vocabulary.files:
            logger.info("no tokenizer is recorded with this model, so %s is only split at white space", name)
        whole = tokens == len(ids[:most]) and not self.tokenizer.pretokenized
        stream = TokenStream(name, ids, words, size, is_spelt=is_spelt) if whole else self.part(name, ids[:most])
        return replace(stream, documents=tuple(ends.values()), marks_documents=self.tokenizer.marks_documents)


def tokenize(tokenizer: Tokenizer, text: str, continues: bool = False) -> Tokenized:
    """Each chunk numbers its own symbols, so that worker processes share nothing."""
    tokens = tokenizer.tokenize(text, continues)
    numbers: dict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(numbers.__getitem__, tokens), np.uint32, len(tokens))
    words = len(tokens) if tokenizer.pretokenized else count_words(text)
    return Tokenized(list(numbers), ids, words, len(text.encode()))


def symbol_ids(symbols: list[str], vocabulary: Vocabulary) -> np.ndarray:
    """The ids of distinct symbols from a text."""
    if SPECIALS[PAD] in symbols:
        raise UserError("the tokenized text has the symbol <pad>, which would never be scored; replace it")
    for word in (SPECIALS[BOS], SPECIALS[EOS]):
        if word in symbols:
            logger.warning("the text has the word %s, which becomes that control token, as in fairseq", word)
    return np.array([EOS if symbol == LINE_END else vocabulary.ids.get(symbol, UNK) for symbol in symbols], np.int64)


def count_words(text: str) -> int:
    return len(text.split()) + text.count("\n")
