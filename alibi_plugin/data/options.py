"""The settings of `prepare`, the combinations that are refused, and the tokenizer that they ask for."""

import locale
import logging
from dataclasses import dataclass, replace
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_COLUMN, SPECIALS
from alibi_plugin.text.documents import UNWRAP_CHOICES
from alibi_plugin.text.encoding import check_encoding
from alibi_plugin.text.tokenizers import (
    NORMALIZATIONS,
    TOKENIZERS,
    Moses,
    SentencePiece,
    Tokenizer,
    WordPiece,
    recorded_tokenizer,
)
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary

logger = logging.getLogger(__name__)

DEFAULT_SUBWORDS = 8000
DEFAULT_SHARE = 0.02
MOST_HELD_OUT_BYTES = 8 * 2**20  # of each held-out split, by default: more only slows validation
MAX_SHARDS = 10_000
MAX_WORKERS = 256

_BY_SUFFIX = {".txt": "wordpiece", ".json": "huggingface"}


@dataclass(frozen=True)
class PrepareOptions:
    """The flags of `alibi-lm prepare`, which its --help describes."""

    source: str
    destdir: Path
    valid: Path | None = None
    test: Path | None = None
    tokenizer: str | None = None
    tokenizer_model: Path | None = None
    language: str | None = None
    vocab_size: int | None = None
    srcdict: Path | None = None
    encoding: str | None = None
    text_column: str = DEFAULT_COLUMN
    include: str | None = None
    unwrap: str = "auto"
    holdout: float | None = None
    seed: int = 1
    shards: int = 1
    workers: int = 1
    overwrite: bool = False
    mark_documents: bool = False
    normalize: str | None = None
    ignore_names: bool = False

    def __post_init__(self) -> None:
        for name, choices in (("tokenizer", TOKENIZERS), ("unwrap", UNWRAP_CHOICES), ("normalize", NORMALIZATIONS)):
            if getattr(self, name) not in (None, *choices):
                raise UserError(f"unknown --{name} {getattr(self, name)!r}; choose from {', '.join(choices)}")
        if self.encoding is not None:
            check_encoding(self.encoding)
        for flag, path in (("--srcdict", self.srcdict), ("--tokenizer-model", self.tokenizer_model)):
            if path is not None and not path.is_file():
                raise UserError(f"{flag} {path} is not a file; check the path")
        if (self.vocab_size is not None or self.normalize) and (self.srcdict or self.tokenizer_model):
            raise UserError("--srcdict and --tokenizer-model fix the vocabulary; drop --vocab-size and --normalize")
        self._check_numbers()

    def given_dictionary(self) -> bytes | None:
        """As it is, since saving it again would lose any #fairseq:overwrite flag. fairseq can't read a BOM."""
        if self.srcdict is None:
            return None
        given = Vocabulary({DICTIONARY: self.srcdict.read_bytes()}, str(self.srcdict))
        if len(given.symbols) == len(SPECIALS):
            raise UserError(f"--srcdict {self.srcdict} is empty; check the path")
        return given.files[DICTIONARY].decode("utf-8-sig").encode()

    def chosen_tokenizer(self, usual: str, one_file_each: bool) -> Tokenizer:
        """Ready for use, except for a SentencePiece model that has yet to be trained."""
        model = self.tokenizer_model.read_bytes() if self.tokenizer_model else b""
        if self.srcdict and self.srcdict.name == DICTIONARY and self.srcdict.with_name(TOKENIZER_SETTINGS).is_file():
            tokenizer = self._tokenizer_beside(self.srcdict, model)
        else:
            tokenizer = self._new_tokenizer(usual, model)
            # One tokenized file to a split must give what `fairseq-preprocess` gives, so its lines are left alone.
            tokenizer = replace(tokenizer, unwrap="no" if tokenizer.pretokenized and one_file_each else "auto")
        unwrap = tokenizer.unwrap if self.unwrap == "auto" else self.unwrap
        return replace(tokenizer, unwrap=unwrap, marks_documents=tokenizer.marks_documents or self.mark_documents)

    def _tokenizer_beside(self, path: Path, model: bytes) -> Tokenizer:
        """A dictionary from `prepare` is of use only with its own."""
        tokenizer = recorded_tokenizer(Vocabulary.from_folder(path.parent).files, str(path))
        asked = zip(
            (self.tokenizer, self.language, model), (tokenizer.name, tokenizer.language, tokenizer.model), strict=True
        )
        if any(ours and ours != theirs for ours, theirs in asked):
            raise UserError(f"{path} comes with its own {tokenizer.name} tokenizer; drop the other tokenizer flags")
        return tokenizer

    def _new_tokenizer(self, usual: str, model: bytes) -> Tokenizer:
        if self.tokenizer_model:
            usual = _BY_SUFFIX.get(self.tokenizer_model.suffix.lower(), SentencePiece.name)
        elif self.srcdict:
            usual = Tokenizer.name
        kind = TOKENIZERS[self.tokenizer or usual]
        self._check_flags_for(kind)
        if self.tokenizer_model and not (model and kind(model).symbols()):
            raise UserError(f"--tokenizer-model {self.tokenizer_model} is empty; check the path")
        model = hub.fetch_bert_vocabulary() if kind is WordPiece and not model else model
        tokenizer = kind(model, self.language or Tokenizer.language)
        return tokenizer if self.srcdict else tokenizer.for_new_corpus()

    def _check_flags_for(self, kind: type[Tokenizer]) -> None:
        refusals = {
            f"the tokenizer {kind.name} has no model; drop --tokenizer-model": self.tokenizer_model
            and not kind.subwords,
            f"--language is for the moses tokenizer, not {kind.name}; drop it": self.language and kind is not Moses,
            f"--normalize is for sentencepiece, not {kind.name}; drop it": self.normalize and kind is not SentencePiece,
            "wordpiece uses BERT's fixed vocabulary; drop --vocab-size": self.vocab_size and kind is WordPiece,
            f"{kind.name} needs its model here; pass it as --tokenizer-model": not self.tokenizer_model
            and (kind.name == "huggingface" or (kind is SentencePiece and self.srcdict)),
        }
        for message in filter(refusals.get, refusals):
            raise UserError(message)
        if self.language:
            _check_language(self.language)

    def _check_numbers(self) -> None:
        if self.vocab_size is not None and not 8 <= self.vocab_size <= 10**8:
            raise UserError(f"--vocab-size must be between 8 and 100,000,000, not {self.vocab_size:,}")
        if self.holdout is not None and not 0 < self.holdout < 0.5:
            raise UserError(f"--holdout is each held-out split's share, above 0 and below 0.5, not {self.holdout}")
        for flag, value, most in (("--shards", self.shards, MAX_SHARDS), ("--workers", self.workers, MAX_WORKERS)):
            if not 1 <= value <= most:
                raise UserError(f"{flag} must be between 1 and {most:,}, not {value:,}")


def _check_language(code: str) -> None:
    from sacremoses.corpus import NonbreakingPrefixes

    if code in (*NonbreakingPrefixes().available_langs, "ja", "ko", "cjk"):
        return
    if not any(name.startswith(f"{code}_") for name in locale.locale_alias):
        raise UserError(f"unknown --language {code!r}; give a code such as en, de or zh")
    logger.warning("Moses has no rules for --language %s, and uses English abbreviations", code)
