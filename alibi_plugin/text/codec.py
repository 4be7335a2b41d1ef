"""Ordinary text to a model's token ids, and back."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.options import BOS, EOS, PAD, SPECIALS, UNK
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.tokenizers import LINE_END, Tokenizer, recorded_tokenizer, tokenize
from alibi_plugin.text.vocabulary import TOKENIZER_SETTINGS, Vocabulary

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenStream:
    name: str
    ids: np.ndarray
    words: int | None = None  # of the text behind it, where that is known and its words were split
    size: int | None = None  # the same, in bytes

    def head(self, tokens: int | None) -> "TokenStream":
        return self if tokens is None or tokens >= len(self.ids) else TokenStream(self.name, self.ids[:tokens])


class TextCodec:
    """Ordinary text to a model's token ids, and back."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.symbols = vocabulary, vocabulary.symbols
        self.tokenizer: Tokenizer = recorded_tokenizer(vocabulary.files, vocabulary.origin)
        self._recorded = TOKENIZER_SETTINGS in vocabulary.files

    @property
    def dictionary(self) -> Any:
        return self.vocabulary.dictionary

    def read_file(self, path: Path, encoding: str | None = None, column: str = "text") -> TokenStream:
        """Anything that `prepare` reads, treated as `prepare` treated the training text."""
        reader = self._reader(encoding=encoding, column=column)
        chunks = (chunk for file in files_in(path) for document in reader.documents(file) for chunk in document)
        stream = self._stream(chunks, str(path))
        reader.report()
        return stream

    def read_text(self, text: str) -> TokenStream:
        return self._stream(self._reader().text(text, "the text"), "the text")

    def prompt_ids(self, prompt: str) -> list[int]:
        """Without an end of line, unless the prompt has one."""
        text = "".join(Reader(pretokenized=self.tokenizer.pretokenized).text(prompt, "the prompt"))
        tokenized = tokenize(self.tokenizer, text if prompt.endswith(("\n", "\r")) else text.removesuffix("\n"))
        return symbol_ids(tokenized.symbols, self.vocabulary)[tokenized.ids].tolist()

    def decode(self, ids: list[int]) -> str:
        lines: list[list[str]] = [[]]
        for token in ids:
            if token == EOS:
                lines.append([])
            else:
                lines[-1].append(self.symbols[token])
        return "\n".join(map(self.tokenizer.detokenize, lines))

    def _reader(self, **options: Any) -> Reader:
        return Reader(unwrap=self.tokenizer.unwrap, pretokenized=self.tokenizer.pretokenized, **options)

    def _stream(self, chunks: Iterable[str], name: str) -> TokenStream:
        parts, words, size = [np.zeros(0, np.int64)], 0, 0
        for chunk in chunks:
            tokenized = tokenize(self.tokenizer, chunk)
            parts.append(symbol_ids(tokenized.symbols, self.vocabulary)[tokenized.ids])
            words, size = words + tokenized.words, size + tokenized.size
        ids = np.concatenate(parts)
        if (ids == EOS).all():
            raise UserError(f"{name} is empty; give some text to score")
        if not self._recorded:
            logger.info("no tokenizer is recorded with this model, so %s is only split at white space", name)
        return TokenStream(name, ids) if self.tokenizer.pretokenized else TokenStream(name, ids, words, size)


def symbol_ids(symbols: list[str], vocabulary: Vocabulary) -> np.ndarray:
    """The ids of distinct symbols from a text."""
    if SPECIALS[PAD] in symbols:
        raise UserError("the tokenized text has the symbol <pad>, which would never be scored; replace it")
    for word in (SPECIALS[BOS], SPECIALS[EOS]):
        if word in symbols:
            logger.warning("the text has the word %s, which becomes that control token, as in fairseq", word)
    ids = [EOS if symbol == LINE_END else vocabulary.ids.get(symbol, UNK) for symbol in symbols]
    return np.array(ids, np.int64)
