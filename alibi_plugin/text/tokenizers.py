"""Tokenizers: lines of text to symbols and back. The dictionary, not the tokenizer, gives symbols their ids."""

import io
import json
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import Any, ClassVar

import numpy as np

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.text.vocabulary import TOKENIZER_MODEL, TOKENIZER_SETTINGS

FORMAT_VERSION = 1
UNKNOWN = "<unk>"
LINE_END = "\0"  # no text holds it, so a literal "</s>" can't pass for the end of a line

_MIN_SIZE_FOR_BYTES = 400  # smaller vocabularies can't spare 256 symbols


class Tokenizer:
    """Splits at white space, exactly as `fairseq-preprocess` does. The others subclass it."""

    name: ClassVar[str] = "none"
    pretokenized: ClassVar[bool] = True
    subwords: ClassVar[bool] = False

    def __init__(self, model: bytes = b"", language: str = "en", unwrap: str = "no") -> None:
        self.model, self.language, self.unwrap = model, language, unwrap

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.language, self.unwrap)  # without the library's objects

    def tokenize(self, text: str) -> list[str]:
        """The symbols, with LINE_END for each line end."""
        if self.pretokenized:
            return text.replace("\n", f" {LINE_END} ").split()
        symbols: list[str] = []
        for line in self._tokenize_lines(text.split("\n")):
            symbols += line
            symbols.append(LINE_END)
        return symbols[:-1]

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return map(str.split, lines)

    def detokenize(self, symbols: list[str]) -> str:
        """One line."""
        return " ".join(symbols)

    def symbols(self) -> list[str]:
        """All that it can give, where that is known. They enter the dictionary even if training lacks them."""
        return []

    def files(self) -> dict[str, bytes]:
        settings = {"format_version": FORMAT_VERSION, "name": self.name}
        settings |= {"language": self.language, "unwrap": self.unwrap}
        model = {TOKENIZER_MODEL: self.model} if self.model else {}
        return {TOKENIZER_SETTINGS: json.dumps(settings).encode() + b"\n", **model}


class Moses(Tokenizer):
    name, pretokenized = "moses", False

    @cached_property
    def _rules(self) -> Any:
        from sacremoses import MosesDetokenizer, MosesTokenizer

        return MosesTokenizer(self.language), MosesDetokenizer(self.language)

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return (self._rules[0].tokenize(line, escape=False) for line in lines)

    def detokenize(self, symbols: list[str]) -> str:
        return self._rules[1].detokenize(symbols, unescape=False)


class SentencePiece(Tokenizer):
    name, pretokenized, subwords = "sentencepiece", False, True

    @cached_property
    def _processor(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        try:
            return SentencePieceProcessor(model_proto=self.model)
        except (RuntimeError, OSError):
            raise UserError("the tokenizer model is not a SentencePiece model; give a .model file") from None

    @cached_property
    def _pieces(self) -> list[str]:
        ids = range(self._processor.get_piece_size())
        return [UNKNOWN if self._processor.is_unknown(i) else self._processor.id_to_piece(i) for i in ids]

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return ([self._pieces[i] for i in ids] for ids in self._processor.encode(lines, num_threads=1))

    def detokenize(self, symbols: list[str]) -> str:
        return self._processor.decode_pieces(symbols) if symbols else ""

    def symbols(self) -> list[str]:
        return [piece for i, piece in enumerate(self._pieces) if not self._processor.is_control(i)]


class WordPiece(Tokenizer):
    """BERT's. Its model is a vocab.txt; text is lower-cased unless that has capital letters."""

    name, pretokenized, subwords = "wordpiece", False, True

    @cached_property
    def _pieces(self) -> list[str]:
        pieces = self.model.decode("utf-8-sig", "replace").split()
        if "[UNK]" not in pieces:
            raise UserError("the tokenizer model is not a WordPiece vocabulary; give a vocab.txt that has [UNK]")
        # Without BERT's own markers, so that "[CLS]" in a text stays text.
        return [UNKNOWN, *dict.fromkeys(piece for piece in pieces if piece[0] + piece[-1] != "[]")]

    @cached_property
    def _tokenizer(self) -> Any:
        import tokenizers

        ids = {piece: index for index, piece in enumerate(self._pieces)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=UNKNOWN))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase="A" not in ids)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        return tokenizer

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return ([self._pieces[i] for i in line.ids] for line in self._tokenizer.encode_batch_fast(lines))

    def detokenize(self, symbols: list[str]) -> str:
        return self._tokenizer.decoder.decode(symbols)

    def symbols(self) -> list[str]:
        return self._pieces


@dataclass(frozen=True)
class Tokenized:
    symbols: list[str]
    ids: np.ndarray  # indices into `symbols`
    words: int  # between white space, and one for each line end, as WikiText counts
    size: int  # bytes of UTF-8


def tokenize(tokenizer: Tokenizer, text: str) -> Tokenized:
    tokens = tokenizer.tokenize(text)
    numbers: dict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(numbers.__getitem__, tokens), np.uint32, len(tokens))
    words = len(tokens) if tokenizer.pretokenized else len(text.split()) + text.count("\n")
    return Tokenized(list(numbers), ids, words, len(text.encode()))


TOKENIZERS = {each.name: each for each in (Tokenizer, Moses, SentencePiece, WordPiece)}


def recorded_tokenizer(files: dict[str, bytes], origin: str) -> Tokenizer:
    """A corpus from `fairseq-preprocess` records none, and was split at white space."""
    if TOKENIZER_SETTINGS not in files:
        return Tokenizer()
    try:
        settings = json.loads(files[TOKENIZER_SETTINGS])
        if settings["format_version"] > FORMAT_VERSION:
            raise UserError(f"the tokenizer of {origin} comes from a later release; upgrade this one")
        kind = TOKENIZERS[settings["name"]]
        return kind(files[TOKENIZER_MODEL] if kind.subwords else b"", settings["language"], settings["unwrap"])
    except (json.JSONDecodeError, KeyError, TypeError):
        raise UserError(f"the tokenizer files beside {origin} are damaged or missing; restore them") from None


def train_sentencepiece(lines: Iterable[str], size: int) -> bytes:
    """A BPE model of at most `size` symbols. Rare characters are spelt in bytes, so none is unknown."""
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(lines),
            model_writer=model,
            model_type="bpe",
            vocab_size=size - 1,  # fairseq adds <pad>
            hard_vocab_limit=False,
            byte_fallback=size >= _MIN_SIZE_FOR_BYTES,
            character_coverage=0.9995 if size >= _MIN_SIZE_FOR_BYTES else 1.0,
            max_sentence_length=2**14,
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        cause = "too small for this text's alphabet" if "required_chars" in str(error) else first_line(error)
        raise UserError(f"can't train SentencePiece with --vocab-size {size} ({cause}); raise it") from None
    return model.getvalue()
