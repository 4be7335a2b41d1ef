"""Text as a Hugging Face model expects it: tokenized whole, with line ends as ordinary text and nothing appended."""

import json
import math
from collections.abc import Iterable
from itertools import accumulate, pairwise
from pathlib import Path
from typing import NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.names import short_name
from alibi_plugin.options import DEFAULT_COLUMN, SPECIALS
from alibi_plugin.text.codec import TextCodec, TokenStream, count_words
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import Document, Reader
from alibi_plugin.text.tokenizers import HuggingFace
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_MODEL, TOKENIZER_SETTINGS, WHOLE_TEXT, Vocabulary

_FORMAT_VERSION = 2  # version 1 gave four of the model's ids to fairseq's special symbols
_SPARE_TOKENS = 1024  # read beyond --first-tokens, since the last few depend on the text that follows
_PIECE, _OVERLAP = 2**16, 2**12  # characters


class TheirTokenizer(NamedTuple):
    saved: bytes  # a tokenizer.json
    start: int  # the id that a text follows
    unknown: int | None
    end: str | None  # how its EOS is spelt
    splits_specials: bool  # "<s>" in a text stays text


def codec_for(vocabulary: Vocabulary) -> TextCodec:
    return (WholeTextCodec if vocabulary.pretrained else TextCodec)(vocabulary)


def whole_text_vocabulary(tokenizer: TheirTokenizer, size: int, origin: str) -> Vocabulary:
    """For a model with `size` ids."""
    pieces = {index: piece for piece, index in HuggingFace(tokenizer.saved).library.get_vocab().items()}
    unused = (f"madeupword{number:04}" for number in range(size))
    words = (_symbol(pieces[index], index) if index in pieces else next(unused) for index in range(size))
    settings = {"format_version": _FORMAT_VERSION, "name": WHOLE_TEXT, **tokenizer._asdict()}
    files = {TOKENIZER_MODEL: settings.pop("saved"), DICTIONARY: "".join(f"{word} 1\n" for word in words).encode()}
    return Vocabulary(files | {TOKENIZER_SETTINGS: json.dumps(settings).encode()}, origin)


def _symbol(piece: str, index: int) -> str:
    is_ours = piece in SPECIALS or piece.startswith(("madeupword", "<#"))
    return piece if piece.isprintable() and not is_ours else f"<#{index}>"


class WholeTextCodec(TextCodec):
    isolates = False  # each document is then tokenized as a text of its own

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self.symbols = vocabulary, vocabulary.symbols
        self.tokenizer: HuggingFace = HuggingFace(vocabulary.files[TOKENIZER_MODEL])
        settings = json.loads(vocabulary.files[TOKENIZER_SETTINGS])
        self.tokenizer.library.encode_special_tokens = settings["splits_specials"]
        self.start_id, self.unknown_id, self.end_of_text = settings["start"], settings["unknown"], settings["end"]
        end = self.tokenizer.library.token_to_id(self.end_of_text) if self.end_of_text else None
        self.end_token = end if end is not None and end < len(self.symbols) else None

    def read_file(
        self, path: Path, encoding: str | None = None, column: str = DEFAULT_COLUMN, first_tokens: int | None = None
    ) -> TokenStream:
        reader = Reader(encoding, column, finds_articles=True, verbatim=True)
        documents = (each for file in files_in(path) for each in reader.documents(file))
        return self.read_documents(documents, short_name(path), first_tokens, reader)

    def read_text(self, text: str) -> TokenStream:
        reader = Reader(verbatim=True)
        return self.read_documents([Document("the text", reader.text(text, "the text"))], "the text", None, reader)

    def read_documents(
        self, documents: Iterable[Document], name: str, most: int | None, reader: Reader | None = None
    ) -> TokenStream:
        """As one text. A text does not keep a line end that the `reader` gave it."""
        names, texts = self._texts(documents, most and most + _SPARE_TOKENS, reader)
        if not (text := "".join(texts)).strip():
            raise UserError(f"{name} is empty; give some text to score")
        offsets = [0, *accumulate(map(len, texts))]
        spans = pairwise(offsets) if self.isolates else [(0, len(text))]
        all_ids, starts = map(np.concatenate, zip(*(self._encoded(text, *span) for span in spans), strict=True))
        ids = self._checked(all_ids[:most])
        text = text[: starts[len(ids)]] if len(ids) < len(starts) else text
        stops = np.searchsorted(starts, offsets[1:]).clip(max=len(ids)).tolist()
        ends = [(each, stop) for each, stop, before in zip(names, stops, [0, *stops], strict=False) if stop > before]
        is_spelt = self._spells(ids, starts, text, [stop for _, stop in ends] if self.isolates else [])
        return TokenStream(
            name, ids, count_words(text), len(text.encode()), tuple(ends), is_spelt, start_id=self.start_id
        )

    def _encoded(self, text: str, first: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """The model's own ids for that part of the text, and where each starts.

        The library needs 160 bytes for each byte, so it gets overlapping pieces. They are joined where both agree.
        """
        done, begin, end = list[np.ndarray](), first, min(stop, first + _PIECE)
        tokens, joined_at = self._piece(text, begin, end), first
        while end < stop:
            late = tokens[tokens[:, 1] >= end - _OVERLAP, 1]
            restart = int(late[0]) if len(late) else end
            following = self._piece(text, restart, min(stop, restart + _PIECE))
            shared = np.intersect1d(tokens[:, 1], following[:, 1])
            shared = shared[(shared > restart + _OVERLAP // 4) & (shared < end - _OVERLAP // 4)]
            if len(shared):
                done.append(tokens[(tokens[:, 1] >= joined_at) & (tokens[:, 1] < shared[0])])
                tokens, joined_at, begin, end = following, shared[0], restart, min(stop, restart + _PIECE)
            else:  # as in a very long word
                end = min(stop, end + (end - begin))
                tokens = self._piece(text, begin, end)
        tokens = np.concatenate([*done, tokens[tokens[:, 1] >= joined_at]])
        return tokens[:, 0], tokens[:, 1]

    def _piece(self, text: str, first: int, stop: int) -> np.ndarray:
        """(N, 2): each token's id and start."""
        encoded = self.tokenizer.library.encode(text[first:stop], add_special_tokens=False)
        return np.array([encoded.ids, [first + start for start, _ in encoded.offsets]], np.int64).T

    def _spells(self, ids: np.ndarray, starts: np.ndarray, text: str, text_ends: list[int]) -> bool:
        """Some tokenizers put a space before any text, or take one away."""
        between_characters = np.searchsorted(starts, starts[: len(ids) : _PIECE])
        cuts = sorted({*between_characters.tolist(), *text_ends, len(ids)})
        if len(cuts) == 2:
            return self.decode(ids.tolist()) in (text, f" {text}")
        places = [0, *starts[cuts[1:-1]].tolist(), len(text)]
        parts = zip(pairwise(cuts), pairwise(places), strict=True)
        return all(self.decode(ids[a:b].tolist()).strip(" ") == text[c:d].strip(" ") for (a, b), (c, d) in parts)

    def prompt_ids(self, prompt: str) -> list[int]:
        text = "".join((reader := Reader(verbatim=True)).text(prompt, "the prompt"))
        encoded = self.tokenizer.library.encode(text.removesuffix("\n" * reader.added_line_end), None, False, False)
        return self._checked(np.array(encoded.ids, np.int64)).tolist()

    def decode(self, ids: list[int]) -> str:
        return self.tokenizer.library.decode(ids, skip_special_tokens=False)

    def _texts(
        self, documents: Iterable[Document], enough: int | None, reader: Reader | None
    ) -> tuple[list[str], list[str]]:
        """Names and texts, until they make `enough` tokens. Those are counted each time that the text has doubled."""
        names, texts, size, next_count = [], list[str](), 0, 4 * enough if enough else math.inf
        added = ""
        for document in documents:
            names.append(document.name)
            chunks = []
            for chunk in document.chunks:
                chunks.append(chunk)
                if (size := size + len(chunk)) > next_count:
                    so_far, next_count = [*texts, "".join(chunks)], 2 * size
                    if len(self._encoded("".join(so_far), 0, sum(map(len, so_far)))[0]) > (enough or 0):
                        return names, so_far
            added = "\n" if reader and reader.added_line_end else ""
            texts.append("".join(chunks).removesuffix(added if self.isolates else ""))
        return names, [*texts[:-1], *(text.removesuffix("" if self.isolates else added) for text in texts[-1:])]

    def _checked(self, ids: np.ndarray) -> np.ndarray:
        if (last := int(ids.max(initial=0))) >= len(self.symbols):
            piece = self.tokenizer.library.id_to_token(last)
            raise UserError(f"the text has {piece!r}, which the tokenizer knows and the model does not; replace it")
        return ids
