"""Text as a Hugging Face model expects it: tokenized whole, with line ends as ordinary text and nothing appended."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar, NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.options import SPECIALS
from alibi_plugin.text.codec import TextCodec, TokenStream, count_words, documents_within
from alibi_plugin.text.documents import DOCUMENT_END, Document, Reader
from alibi_plugin.text.tokenizers import LINE_END, HuggingFace, Tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_MODEL, TOKENIZER_SETTINGS, WHOLE_TEXT, Vocabulary

_FORMAT_VERSION = 2  # version 1 gave four of the model's ids to fairseq's special symbols
_SPARE_TOKENS = 1024  # read beyond --first-tokens, since the last few depend on the text that follows
_PIECE = 2**16  # characters
_OVERLAP = 2**12


class PretrainedTokenizer(NamedTuple):
    saved: bytes  # a tokenizer.json
    start: int  # the id that a text follows
    unknown: int | None
    end: str | None  # the text of its EOS
    splits_specials: bool  # "<s>" in a text stays text
    needs_start: bool = False  # it puts `start` before every text, so the model has seen no input without it
    other_ends: tuple[int, ...] = ()  # at which the model's generation stops too, as a chat model's does


def codec_for(vocabulary: Vocabulary) -> TextCodec:
    return (WholeTextCodec if vocabulary.pretrained else TextCodec)(vocabulary)


def whole_text_vocabulary(tokenizer: PretrainedTokenizer, size: int, origin: str) -> Vocabulary:
    """For a model with `size` ids."""
    pieces = {index: piece for piece, index in HuggingFace(tokenizer.saved).library.get_vocab().items()}
    unused = (f"madeupword{number:04}" for number in range(size))
    words = (_symbol(pieces[index], index) if index in pieces else next(unused) for index in range(size))
    settings = {"format_version": _FORMAT_VERSION, "name": WHOLE_TEXT, **tokenizer._asdict()}
    settings = {name: value for name, value in settings.items() if value or name not in tokenizer._field_defaults}
    files = {TOKENIZER_MODEL: settings.pop("saved"), DICTIONARY: "".join(f"{word} 1\n" for word in words).encode()}
    return Vocabulary(files | {TOKENIZER_SETTINGS: json.dumps(settings).encode()}, origin)


def _symbol(piece: str, index: int) -> str:
    is_reserved = piece in SPECIALS or piece.startswith(("madeupword", "<#"))
    return piece if piece.isprintable() and not is_reserved else f"<#{index}>"


class WholeTextCodec(TextCodec):
    isolates = False  # each document is then tokenized as a text of its own

    def __init__(self, vocabulary: Vocabulary) -> None:
        settings = json.loads(vocabulary.files[TOKENIZER_SETTINGS])
        self.vocabulary = vocabulary
        self.symbols = vocabulary.symbols
        self.tokenizer: HuggingFace = HuggingFace(vocabulary.files[TOKENIZER_MODEL])
        self.tokenizer.library.encode_special_tokens = settings["splits_specials"]
        self.start_id = settings["start"]
        self.unknown_id = settings["unknown"]
        self.end_of_text = settings["end"]
        end = self.tokenizer.library.token_to_id(self.end_of_text) if self.end_of_text else None
        self.end_token = end if end is not None and end < len(self.symbols) else None
        stops = [self.end_token, *settings.get("other_ends", ())]
        self.stop_ids = tuple(each for each in stops if each is not None and each < len(self.symbols))

    def reader(self, **options: Any) -> Reader:
        return Reader(composes_accents=False, ends_line=False, **options)

    def read_text(self, text: str) -> TokenStream:
        return self.read_documents([Document("the text", self.reader().text(text, "the text"))], "the text")

    def read_documents(self, documents: Iterable[Document], name: str, most: int | None = None) -> TokenStream:
        text, names, offsets = self._joined(documents, (most or math.inf) + _SPARE_TOKENS)
        if not text.strip():
            raise UserError(f"{name} is empty; give some text to score")
        spans = pairwise([*offsets, len(text)]) if self.isolates else [(0, len(text))]
        ids, starts = np.concatenate([self._encoded(text, *span) for span in spans]).T.copy()
        ids = self._checked(ids[:most])
        stops = np.searchsorted(starts, [*offsets[1:], len(text)]).tolist()
        ends = documents_within(zip(names, stops, strict=True), len(ids))
        if len(ids) < len(starts):
            text = text[: starts[len(ids)]]
        return TokenStream(
            name,
            ids,
            words=count_words(text),
            size=len(text.encode()),
            documents=ends,
            is_lossless=self._decodes_to(ids, starts, text, [stop for _, stop in ends] if self.isolates else []),
            start_id=self.start_id,
        )

    def prompt_ids(self, prompt: str) -> list[int]:
        text = "".join(self.reader().text(prompt, "the prompt"))
        return self._checked(self._piece(text, 0, len(text))[:, 0]).tolist()

    @property
    def document_end(self) -> list[int]:
        """What follows each document of a corpus: the model's end of text, and then what a text follows."""
        return [*dict.fromkeys(each for each in (self.end_token, self.start_id) if each is not None)]

    def document_ids(self, text: str) -> list[int]:
        return [*self._checked(self._encoded(text, 0, len(text))[:, 0]).tolist(), *self.document_end]

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.library.decode(ids, skip_special_tokens=False)

    def _joined(self, documents: Iterable[Document], enough: float) -> tuple[str, list[str], list[int]]:
        """The text of documents until it has `enough` tokens, and each document's name and start in it."""
        chunks, names, offsets = list[str](), [], []
        size = 0
        size_to_count_at = 4 * enough  # tokens are counted each time that the text has doubled
        for document in documents:
            if chunks and not chunks[-1].endswith("\n") and not self.isolates:
                chunks.append("\n")
                size += 1
            names.append(document.name)
            offsets.append(size)
            for chunk in filter(None, document.chunks):
                chunks.append(chunk)
                size += len(chunk)
                if size > size_to_count_at:
                    if len(self._encoded("".join(chunks), 0, size)) > enough:
                        return "".join(chunks), names, offsets
                    size_to_count_at = 2 * size
        return "".join(chunks), names, offsets

    def _encoded(self, text: str, first: int, stop: int) -> np.ndarray:
        """As `_piece`, for any length.

        The library needs 160 bytes for each byte, so it gets overlapping pieces. They are joined where both agree.
        """
        done = []
        begin = joined_at = first
        end = min(stop, first + _PIECE)
        tokens = self._piece(text, begin, end)
        while end < stop:
            late = tokens[tokens[:, 1] >= end - _OVERLAP, 1]
            restart = int(late[0]) if len(late) else end
            following = self._piece(text, restart, min(stop, restart + _PIECE))
            shared = np.intersect1d(tokens[:, 1], following[:, 1])
            shared = shared[(shared > restart + _OVERLAP // 4) & (shared < end - _OVERLAP // 4)]
            if len(shared):
                done.append(tokens[(tokens[:, 1] >= joined_at) & (tokens[:, 1] < shared[0])])
                tokens = following
                joined_at = shared[0]
                begin, end = restart, min(stop, restart + _PIECE)
            else:  # as in a very long word
                end = min(stop, end + (end - begin))
                tokens = self._piece(text, begin, end)
        return np.concatenate([*done, tokens[tokens[:, 1] >= joined_at]])

    def _piece(self, text: str, first: int, stop: int) -> np.ndarray:
        """(N, 2): the id of each token of that part of the text, and where it starts."""
        encoded = self.tokenizer.library.encode(text[first:stop], add_special_tokens=False)
        return np.array([encoded.ids, [first + start for start, _ in encoded.offsets]], np.int64).T

    def _decodes_to(self, ids: np.ndarray, starts: np.ndarray, text: str, text_ends: list[int]) -> bool:
        """Some tokenizers put a space before any text, or take one away."""
        between_characters = np.searchsorted(starts, starts[: len(ids) : _PIECE])
        cuts = sorted({*between_characters.tolist(), *text_ends, len(ids)})
        if len(cuts) == 2:
            return self.decode(ids.tolist()) in (text, f" {text}")
        places = [0, *starts[cuts[1:-1]].tolist(), len(text)]
        parts = zip(pairwise(cuts), pairwise(places), strict=True)
        return all(self.decode(ids[a:b].tolist()).strip(" ") == text[c:d].strip(" ") for (a, b), (c, d) in parts)

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if (last := int(ids.max(initial=0))) >= len(self.symbols):
            piece = self.tokenizer.library.id_to_token(last)
            raise UserError(f"the text has {piece!r}, which the tokenizer knows and the model does not; replace it")
        return ids


@dataclass(frozen=True)
class WholeText(Tokenizer):
    """A pretrained model's tokenizer, for `prepare`. Each document is one line of the corpus's index."""

    name: ClassVar[str] = WHOLE_TEXT
    pretokenized: ClassVar[bool] = False
    subwords: ClassVar[bool] = True
    cuts_at: ClassVar[bytes] = DOCUMENT_END.encode()

    recorded: tuple[tuple[str, bytes], ...] = ()  # the vocabulary's files

    @classmethod
    def of(cls, vocabulary: Vocabulary) -> "WholeText":
        return cls(vocabulary.files[TOKENIZER_MODEL], recorded=tuple(vocabulary.files.items()))

    @cached_property
    def _codec(self) -> WholeTextCodec:
        return WholeTextCodec(Vocabulary(self.files(), "the model"))

    def reader(self, **options: Any) -> Reader:
        return self._codec.reader(unwrap=self.unwrap, ends_documents=True, **options)

    def tokenize(self, text: str, continues: bool = False) -> list[str]:
        symbols = []
        for document in filter(str.strip, text.split(DOCUMENT_END)):
            symbols += [*map(self._codec.symbols.__getitem__, self._codec.document_ids(document)[:-1]), LINE_END]
        return symbols

    def files(self) -> dict[str, bytes]:
        return dict(self.recorded)
