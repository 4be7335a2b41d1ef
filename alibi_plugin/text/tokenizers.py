"""Tokenizers: lines of text to symbols and back. The dictionary, not the tokenizer, gives symbols their ids."""

import io
import json
import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from functools import cached_property
from typing import Any, ClassVar

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.options import SPECIALS, UNK
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.vocabulary import TOKENIZER_MODEL, TOKENIZER_SETTINGS

FORMAT_VERSION = 1
UNKNOWN = SPECIALS[UNK]
LINE_END = "\0"  # no text holds it, so a literal "</s>" can't pass for the end of a line

_MIN_SIZE_FOR_BYTES = 400  # smaller vocabularies can't spare 256 symbols
_EASILY_LOST = " Two  spaces,\t10⁶！ "
_NO_FIRST_SPACE: dict[str, dict[str, Any]] = {
    "Metaspace": {"prepend_scheme": "never"},
    "ByteLevel": {"add_prefix_space": False},
    "Strip": {"start": 0},
}


@dataclass(frozen=True)
class Tokenizer:
    """Splits at white space, exactly as `fairseq-preprocess` does. The others subclass it."""

    name: ClassVar[str] = "none"
    pretokenized: ClassVar[bool] = True
    subwords: ClassVar[bool] = False
    cuts_at: ClassVar[bytes] = b""  # if not every line end will do: where parts of a text can be tokenized apart

    model: bytes = b""
    language: str = "en"
    unwrap: str = "no"
    marks_documents: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), astuple(self)  # without the library's objects

    def for_new_corpus(self) -> "Tokenizer":
        """As a corpus with a dictionary of its own should record it."""
        return self

    def reader(self, **options: Any) -> Reader:
        """Treats text as the corpus's was treated."""
        return Reader(
            unwrap=self.unwrap, pretokenized=self.pretokenized, marks_documents=self.marks_documents, **options
        )

    def tokenize(self, text: str, continues: bool = False) -> list[str]:
        """The symbols, with LINE_END for each line end. Text that `continues` a line starts with a space."""
        if self.pretokenized:
            return text.replace("\n", f" {LINE_END} ").split()
        if continues:  # a line's first space is not encoded as a later one is
            return self.tokenize("a" + text)[len(self.tokenize("a")) :]
        symbols: list[str] = []
        lines = text.split("\n")
        for line, tokens in zip(lines, self._tokenize_lines(lines), strict=True):
            if tokens or not (line and self.marks_documents):  # a line that vanishes would pass for a document's end
                symbols += tokens
                symbols.append(LINE_END)
        return symbols[:-1]

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        raise NotImplementedError

    def detokenize(self, symbols: list[str]) -> str:
        """One line."""
        return " ".join(symbols)

    def symbols(self) -> list[str]:
        """All that it can give, where that is known. They enter the dictionary even if training lacks them."""
        return []

    @cached_property
    def lossless(self) -> bool:
        """Whether symbols other than <unk> decode to the very text that they came from."""
        return self.detokenize(self.tokenize(_EASILY_LOST)) == _EASILY_LOST

    def files(self) -> dict[str, bytes]:
        settings = {"format_version": FORMAT_VERSION, "name": self.name, "language": self.language}
        settings["unwrap"] = self.unwrap
        if self.marks_documents:
            settings["marks_documents"] = True
        model = {TOKENIZER_MODEL: self.model} if self.model else {}
        return {TOKENIZER_SETTINGS: json.dumps(settings).encode() + b"\n", **model}


class Moses(Tokenizer):
    name = "moses"
    pretokenized = False

    @cached_property
    def _rules(self) -> Any:
        from sacremoses import MosesDetokenizer, MosesTokenizer

        return MosesTokenizer(self.language), MosesDetokenizer(self.language)

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return (self._rules[0].tokenize(line, escape=False) for line in lines)

    def detokenize(self, symbols: list[str]) -> str:
        return self._rules[1].detokenize(symbols, unescape=False)


class _Subwords(Tokenizer):
    """A library's model, which knows its pieces by number."""

    pretokenized = False
    subwords = True
    pieces: Any  # each number's symbol

    @cached_property
    def _ids(self) -> dict[str, int]:
        return {piece: index for index, piece in self.pieces.items()}

    def symbols(self) -> list[str]:
        return list(self._ids)


class SentencePiece(_Subwords):
    name = "sentencepiece"

    @cached_property
    def library(self) -> Any:
        from sentencepiece import SentencePieceProcessor

        try:
            return SentencePieceProcessor(model_proto=self.model)
        except (RuntimeError, OSError):
            raise UserError("the tokenizer model is not a SentencePiece model; give a .model file") from None

    @cached_property
    def pieces(self) -> dict[int, str]:
        model = self.library
        ids = (i for i in range(model.get_piece_size()) if not model.is_control(i))
        return {i: UNKNOWN if model.is_unknown(i) else _symbol(model.id_to_piece(i), i) for i in ids}

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        return ([self.pieces[i] for i in ids] for ids in self.library.encode(lines, num_threads=1))

    def detokenize(self, symbols: list[str]) -> str:
        return self.library.decode([self._ids.get(each, self._ids[UNKNOWN]) for each in symbols]) if symbols else ""

    @cached_property
    def lossless(self) -> bool:
        return self.library.normalize(_EASILY_LOST).endswith(_EASILY_LOST.replace(" ", "▁"))


class HuggingFace(_Subwords):
    """Its model is a tokenizer.json."""

    name = "huggingface"

    @cached_property
    def library(self) -> Any:
        import tokenizers

        try:
            tokenizer = tokenizers.Tokenizer.from_str(self.model.decode("utf-8-sig"))
        except Exception:  # the library raises no narrower type
            raise UserError("the tokenizer model is not a Hugging Face tokenizer; give its tokenizer.json") from None
        # The file may ask for all of these. With the last, "<s>" in a text stays text.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        if getattr(tokenizer.model, "dropout", None):
            tokenizer.model.dropout = None
        tokenizer.encode_special_tokens = True
        return tokenizer

    @cached_property
    def pieces(self) -> dict[int, str]:
        model = json.loads(self.library.to_str())["model"]
        ids = self.library.get_vocab()
        unknown = model.get("unk_id", ids.get(model.get("unk_token")))
        return {i: UNKNOWN if i == unknown else _symbol(piece, i, SPECIALS) for piece, i in ids.items()}

    def _tokenize_lines(self, lines: list[str]) -> Iterable[list[str]]:
        encoded = self.library.encode_batch_fast(lines, add_special_tokens=False)
        return ([self.pieces[i] for i in line.ids] for line in encoded)

    def detokenize(self, symbols: list[str]) -> str:
        if not self.merges_first_space:
            return self._decoded(symbols)
        # One space at the start is most likely the tokenizer's, and more than one are all the text's.
        word = self.tokenize("a")
        return re.sub("^ (?! )", "", self._decoded(word + symbols).removeprefix(self._decoded(word)))

    def for_new_corpus(self) -> Tokenizer:
        """Without the space before each line, if that hides the line's own. In a whole text, later lines get none."""
        return self.without_first_space() if self.merges_first_space else self

    def without_first_space(self) -> "HuggingFace":
        """It neither adds a space at the start of a text, nor strips one in decoding."""
        saved = json.loads(self.library.to_str(), object_hook=lambda x: x | _NO_FIRST_SPACE.get(x.get("type", ""), {}))
        return HuggingFace(json.dumps(saved, ensure_ascii=False).encode(), *astuple(self)[1:])

    @cached_property
    def merges_first_space(self) -> bool:
        """Whether it puts a space only before a line that has none, as Llama's and Mistral's do."""
        return self.tokenize("a") == self.tokenize(" a") != self.tokenize("  a")

    def _decoded(self, symbols: list[str]) -> str:
        return self.library.decode([self._ids[each] for each in symbols if each in self._ids], False)


class WordPiece(HuggingFace):
    """BERT's. Its model is a vocab.txt; text is lower-cased unless that has capital letters."""

    name = "wordpiece"

    @cached_property
    def library(self) -> Any:
        import tokenizers

        pieces = self.model.decode("utf-8-sig", "replace").split()
        if "[UNK]" not in pieces:
            raise UserError("the tokenizer model is not a WordPiece vocabulary; give a vocab.txt that has [UNK]")
        # Without BERT's own markers, so that "[CLS]" in a text stays text.
        kept = dict.fromkeys([UNKNOWN, *(piece for piece in pieces if piece[0] + piece[-1] != "[]")])
        ids = {piece: index for index, piece in enumerate(kept)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(ids, unk_token=UNKNOWN))
        tokenizer.normalizer = tokenizers.normalizers.BertNormalizer(lowercase="A" not in ids)
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
        tokenizer.decoder = tokenizers.decoders.WordPiece()
        return tokenizer


TOKENIZERS = {each.name: each for each in (Tokenizer, Moses, SentencePiece, WordPiece, HuggingFace)}


def _symbol(piece: str, index: int, taken: tuple[str, ...] = ()) -> str:
    """A piece that no line of dict.txt can hold goes by its number."""
    return f"<#{index}>" if piece in taken or any(each in piece for each in "\r\n\0") else piece


def recorded_tokenizer(files: dict[str, bytes], origin: str) -> Tokenizer:
    """A corpus from `fairseq-preprocess` records none, and was split at white space."""
    if TOKENIZER_SETTINGS not in files:
        return Tokenizer()
    try:
        settings = json.loads(files[TOKENIZER_SETTINGS])
        if settings["format_version"] > FORMAT_VERSION:
            raise UserError(f"the tokenizer of {origin} comes from a later release; upgrade this one")
        kind = TOKENIZERS[settings["name"]]
        model = files[TOKENIZER_MODEL] if kind.subwords else b""
        return kind(model, settings["language"], settings["unwrap"], settings.get("marks_documents", False))
    except (json.JSONDecodeError, KeyError, TypeError, RecursionError):
        raise UserError(f"the tokenizer files beside {origin} are damaged or missing; restore them") from None


def train_sentencepiece(lines: Iterable[str], size: int, normalization: str = "none") -> bytes:
    """A BPE model of at most `size` symbols. Rare characters are written as bytes, so none is unknown."""
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    has_bytes = size >= _MIN_SIZE_FOR_BYTES
    sample = list(lines)  # here, since the library would turn a Ctrl-C while it reads into an error of its own
    as_given: dict[str, Any] = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    as_given |= {"allow_whitespace_only_pieces": True}
    if not has_bytes and any("\t" in line for line in sample):  # the trainer itself never makes a tab a symbol
        as_given["user_defined_symbols"] = ["\t"]
    try:
        SentencePieceTrainer.train(
            sentence_iterator=iter(sample),
            model_writer=model,
            model_type="bpe",
            vocab_size=size - 1,  # fairseq adds <pad>
            hard_vocab_limit=False,
            byte_fallback=has_bytes,
            character_coverage=0.9995 if has_bytes else 1.0,
            add_dummy_prefix=False,  # each line would start with that space, and other tools would print it
            max_sentence_length=2**14,
            minloglevel=2,
            **(as_given if normalization == "none" else {}),
        )
    except (RuntimeError, ValueError) as error:
        remedy = f"raise --vocab-size, if {size} is too small for this text's alphabet"
        raise UserError(f"can't train SentencePiece ({first_line(error)[:200]}); {remedy}") from None
    return model.getvalue()
