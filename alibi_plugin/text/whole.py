"""Text as a Hugging Face model expects it: tokenized whole, with line ends as ordinary text and nothing appended."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_COLUMN, PAD, SPECIALS
from alibi_plugin.text.codec import TextCodec, TokenStream, count_words
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import Document, Reader
from alibi_plugin.text.tokenizers import FORMAT_VERSION, HuggingFace
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_MODEL, TOKENIZER_SETTINGS, Vocabulary

_NAME = "whole-text"
_SPARE_TOKENS = 1024  # read beyond --first-tokens, since the last few depend on the text that follows

Specials = Sequence[int | None]  # the model's own ids, if any, for <s>, <pad>, </s> and <unk>. Texts follow the third.


class TheirTokenizer(NamedTuple):
    saved: bytes  # a tokenizer.json
    start: int  # the id that a text follows
    unknown: int | None
    end: str | None  # how its EOS is spelt
    splits_specials: bool  # "<s>" in a text stays text


def codec_for(vocabulary: Vocabulary) -> TextCodec:
    return (WholeTextCodec if reads_whole_text(vocabulary) else TextCodec)(vocabulary)


def reads_whole_text(vocabulary: Vocabulary) -> bool:
    return f'"{_NAME}"'.encode() in vocabulary.files.get(TOKENIZER_SETTINGS, b"")


def whole_text_vocabulary(tokenizer: TheirTokenizer, size: int, specials: Specials, origin: str) -> Vocabulary:
    """For a model with `size` ids. Ours are `specials`, and then the others in their order."""
    pieces = {index: piece for piece, index in HuggingFace(tokenizer.saved).library.get_vocab().items()}
    unused = (f"madeupword{number:04}" for number in range(size))
    words = (_symbol(pieces[each], each) if each in pieces else next(unused) for each in _others(size, specials))
    settings = {"format_version": FORMAT_VERSION, "name": _NAME, "size": size, "specials": list(specials)}
    settings |= {"splits_specials": tokenizer.splits_specials, "end": tokenizer.end}
    files = {DICTIONARY: "".join(f"{word} 1\n" for word in words), TOKENIZER_SETTINGS: json.dumps(settings)}
    return Vocabulary(
        {name: text.encode() for name, text in files.items()} | {TOKENIZER_MODEL: tokenizer.saved}, origin
    )


def _others(size: int, specials: Specials) -> list[int]:
    return [index for index in range(size) if index not in specials]


def _symbol(piece: str, index: int) -> str:
    is_ours = piece in SPECIALS or piece.startswith(("madeupword", "<#"))
    return piece if piece.isprintable() and not is_ours else f"<#{index}>"


class WholeTextCodec(TextCodec):
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.symbols = vocabulary, vocabulary.symbols
        self.tokenizer: HuggingFace = HuggingFace(vocabulary.files[TOKENIZER_MODEL])
        settings = json.loads(vocabulary.files[TOKENIZER_SETTINGS])
        self.tokenizer.library.encode_special_tokens = settings["splits_specials"]
        specials = [-1 if each is None else each for each in settings["specials"]]
        self.end_of_text = settings["end"]
        self.their_ids = np.array([*specials, *_others(settings["size"], specials)])  # by our id

    @cached_property
    def our_ids(self) -> np.ndarray:
        return np.argsort(self.their_ids)[np.count_nonzero(self.their_ids < 0) :]

    def read_file(
        self, path: Path, encoding: str | None = None, column: str = DEFAULT_COLUMN, first_tokens: int | None = None
    ) -> TokenStream:
        reader = Reader(encoding, column, finds_articles=True, verbatim=True)
        documents = (each for file in files_in(path) for each in reader.documents(file))
        return self.read_documents(documents, str(path), first_tokens, reader)

    def read_text(self, text: str) -> TokenStream:
        reader = Reader(verbatim=True)
        return self.read_documents([Document("the text", reader.text(text, "the text"))], "the text", None, reader)

    def read_documents(
        self, documents: Iterable[Document], name: str, most: int | None, reader: Reader | None = None
    ) -> TokenStream:
        """As one text. The last document does not keep a line end that the `reader` gave it."""
        names, texts = self._texts(documents, most and most + _SPARE_TOKENS)
        text = "".join(texts).removesuffix("\n" if reader and reader.added_line_end else "")
        if not text.strip():
            raise UserError(f"{name} is empty; give some text to score")
        encoded = self.tokenizer.library.encode(text, add_special_tokens=False)
        starts, ids = np.array(encoded.offsets)[:, 0], self._ours(encoded.ids[:most])
        text = text[: starts[len(ids)]] if len(ids) < len(starts) else text
        stops = np.searchsorted(starts, list(accumulate(map(len, texts)))).clip(max=len(ids)).tolist()
        ends = [(each, stop) for each, stop, before in zip(names, stops, [0, *stops], strict=False) if stop > before]
        return replace(self._measured(name, ids, text), documents=tuple(ends))

    def prompt_ids(self, prompt: str) -> list[int]:
        text = "".join((reader := Reader(verbatim=True)).text(prompt, "the prompt"))
        encoded = self.tokenizer.library.encode(text.removesuffix("\n" * reader.added_line_end), None, False, False)
        return self._ours(encoded.ids).tolist()

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.library.decode(self.their_ids[ids].tolist(), skip_special_tokens=False)

    def _texts(self, documents: Iterable[Document], enough: int | None) -> tuple[list[str], list[str]]:
        """Names and texts, until they make `enough` tokens. Those are counted each time that the text has doubled."""
        names, texts, size, next_count = [], list[list[str]](), 0, 4 * enough if enough else math.inf
        for document in documents:
            names.append(document.name)
            texts.append([])
            for chunk in document.chunks:
                texts[-1].append(chunk)
                if (size := size + len(chunk)) > next_count:
                    joined, next_count = list(map("".join, texts)), 2 * size
                    if len(self.tokenizer.library.encode("".join(joined))) > (enough or 0):
                        return names, joined
        return names, list(map("".join, texts))

    def _measured(self, name: str, ids: np.ndarray, text: str) -> TokenStream:
        spelt = self.decode(ids.tolist()) in (text, f" {text}")  # some tokenizers put a space before any text
        return TokenStream(name, ids, count_words(text), len(text.encode()), is_spelt=spelt)

    def _ours(self, their_ids: list[int]) -> np.ndarray:
        if (last := max(their_ids, default=0)) >= len(self.our_ids):
            piece = self.tokenizer.library.id_to_token(last)
            raise UserError(f"the text has {piece!r}, which the tokenizer knows and the model does not; replace it")
        if PAD in (ids := self.our_ids[np.array(their_ids, np.int64)]):
            raise UserError(f"the text has {self.decode([PAD])!r}, which this model takes for padding; replace it")
        return ids
