"""The flags of `prepare`, the combinations that are refused, and the tokenizer that they ask for."""

import locale
import logging
from dataclasses import MISSING, dataclass, replace
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_COLUMN, SPECIALS, flag, option
from alibi_plugin.text.encoding import check_encoding
from alibi_plugin.text.tokenizers import TOKENIZERS, Moses, SentencePiece, Tokenizer, WordPiece, recorded_tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, TOKENIZER_SETTINGS, Vocabulary
from alibi_plugin.workers import cores

logger = logging.getLogger(__name__)

DEFAULT_SUBWORDS = 8000
DEFAULT_SHARE = 0.02
MOST_HELD_OUT_BYTES = 8 * 2**20  # of each held-out split, by default: more only slows validation

_RANGES = {"vocab_size": (8, 10**8), "shards": (1, 10_000), "workers": (1, 256)}
_BY_SUFFIX = {".txt": "wordpiece", ".json": "huggingface"}
_SOURCES = (
    f"{', '.join(hub.CORPORA)}; or a file, folder, zip or tar of text, JSON, CSV or Parquet, "
    "which may be compressed with gz, xz, bz2 or zstd"
)
_SHARE = (
    f"the share of the text for each held-out split (default: {DEFAULT_SHARE}, at most {MOST_HELD_OUT_BYTES >> 20} MB)"
)
_USUAL_TOKENIZERS = (
    "default: none for WikiText and other .tokens files, wordpiece for bookcorpus, "
    "that of --srcdict or --tokenizer-model if one is given, and otherwise sentencepiece"
)


@dataclass(frozen=True)
class PrepareOptions:
    source: str = option(MISSING, _SOURCES, "source", metavar="SOURCE")
    destdir: Path = option(help="the corpus folder to make", metavar="DIR")
    overwrite: bool = option(False, "replace a corpus that is already there")
    valid: Path | None = option(None, "validation text (default: held out from SOURCE)")
    test: Path | None = option(None, "test text (default: held out, unless --valid is given)")
    ignore_names: bool = option(False, "make every file in SOURCE training text, whatever its name")
    holdout: float | None = option(None, _SHARE, metavar="SHARE")
    seed: int = option(1, "the seed for the held-out share and the tokenizer's sample")
    mark_documents: bool = option(False, "end each document with a blank line, and drop inner ones")
    tokenizer: str | None = option(None, _USUAL_TOKENIZERS, choices=list(TOKENIZERS))
    tokenizer_model: Path | None = option(None, "a SentencePiece model, tokenizer.json or vocab.txt")
    normalize: str | None = option(None, "nfkc folds spaces and look-alikes in sentencepiece", choices=("none", "nfkc"))
    language: str | None = option(None, f"moses's language (default: {Tokenizer.language})", metavar="CODE")
    vocab_size: int | None = option(None, f"default: {DEFAULT_SUBWORDS} for sentencepiece, else all words")
    srcdict: Path | None = option(None, "use the ids and tokenizer of a checkpoint, or of a corpus's dict.txt")
    encoding: str | None = option(None, "the encoding of text that is neither UTF-8 nor UTF-16, such as cp1252")
    text_column: str = option(DEFAULT_COLUMN, "the text's column in JSON, CSV and Parquet", metavar="NAME")
    include: str | None = option(None, "read only the files with such names, as in '*.txt'", metavar="GLOB")
    unwrap: str = option("auto", "join hard-wrapped paragraphs", choices=("auto", "yes", "no"))
    shards: int = option(1, "write the train split as N shards")
    workers: int = option(min(cores(), 8), "tokenizing processes")
    # If --srcdict is a checkpoint: what it records, and whether fairseq has trained it.
    recorded: Vocabulary | None = None
    was_trained: bool = True

    def __post_init__(self) -> None:
        if self.encoding is not None:
            check_encoding(self.encoding)
        for name in ("srcdict", "tokenizer_model"):
            if (path := getattr(self, name)) and not path.is_file():
                raise UserError(f"{flag(name)} {path} is not a file; check the path")
        if (self.vocab_size is not None or self.normalize) and (self.srcdict or self.tokenizer_model):
            raise UserError("--srcdict and --tokenizer-model fix the vocabulary; drop --vocab-size and --normalize")
        for name, (least, most) in _RANGES.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise UserError(f"{flag(name)} must be between {least} and {most:,}, not {value:,}")
        if self.holdout is not None and not 0 < self.holdout < 0.5:
            raise UserError(f"--holdout is each held-out split's share, above 0 and below 0.5, not {self.holdout}")

    def given_dictionary(self) -> bytes | None:
        """As it is, since saving it again would lose any #fairseq:overwrite flag. fairseq can't read a BOM."""
        if self.srcdict is None:
            return None
        given = self.recorded or Vocabulary({DICTIONARY: self.srcdict.read_bytes()}, str(self.srcdict))
        if len(given.symbols) == len(SPECIALS):
            raise UserError(f"--srcdict {self.srcdict} is empty; check the path")
        return given.files[DICTIONARY].decode("utf-8-sig").encode()

    def chosen_tokenizer(self, usual: str, one_file_each: bool) -> Tokenizer:
        """Ready for use, except for a SentencePiece model that has yet to be trained."""
        from alibi_plugin.text.hf_tokenizer import WholeText  # it needs numpy, which --help does not wait for

        model = self.tokenizer_model.read_bytes() if self.tokenizer_model else b""
        if given := self._vocabulary_with_tokenizer():
            tokenizer = WholeText.of(given) if given.pretrained else recorded_tokenizer(given.files, str(self.srcdict))
            if given.pretrained and self.mark_documents:
                raise UserError(f"{self.srcdict} ends each document with a token of its own; drop --mark-documents")
            pairs = (self.tokenizer, tokenizer.name), (self.language, tokenizer.language), (model, tokenizer.model)
            if any(asked and asked != recorded for asked, recorded in pairs):
                raise UserError(f"{self.srcdict} comes with its own tokenizer; drop the other tokenizer flags")
        else:
            tokenizer = self._new_tokenizer(usual, model)
            # One tokenized file to a split must give what `fairseq-preprocess` gives, so its lines are left alone.
            tokenizer = replace(tokenizer, unwrap="no" if tokenizer.pretokenized and one_file_each else "auto")
        unwrap = tokenizer.unwrap if self.unwrap == "auto" else self.unwrap
        return replace(tokenizer, unwrap=unwrap, marks_documents=tokenizer.marks_documents or self.mark_documents)

    def _vocabulary_with_tokenizer(self) -> Vocabulary | None:
        given = self.recorded
        if given is None and self.srcdict and self.srcdict.name == DICTIONARY:
            given = Vocabulary.from_folder(self.srcdict.parent)
        return given if given and TOKENIZER_SETTINGS in given.files else None

    def _new_tokenizer(self, usual: str, model: bytes) -> Tokenizer:
        if self.tokenizer_model:
            usual = _BY_SUFFIX.get(self.tokenizer_model.suffix.lower(), SentencePiece.name)
        elif self.srcdict:
            usual = Tokenizer.name
        kind = TOKENIZERS[self.tokenizer or usual]
        self._check_flags_for(kind)
        if self.tokenizer_model and not (model and kind(model).symbols()):
            raise UserError(f"--tokenizer-model {self.tokenizer_model} is empty; check the path")
        if kind is WordPiece and not model:
            model = hub.fetch_bert_vocabulary()
        tokenizer = kind(model, self.language or Tokenizer.language)
        return tokenizer if self.srcdict else tokenizer.for_new_corpus()

    def _check_flags_for(self, kind: type[Tokenizer]) -> None:
        if self.tokenizer_model and not kind.subwords:
            raise UserError(f"the tokenizer {kind.name} has no model; drop --tokenizer-model")
        if self.language and kind is not Moses:
            raise UserError(f"--language is for the moses tokenizer, not {kind.name}; drop it")
        if self.normalize and kind is not SentencePiece:
            raise UserError(f"--normalize is for sentencepiece, not {kind.name}; drop it")
        if self.vocab_size and kind is WordPiece:
            raise UserError("wordpiece uses BERT's fixed vocabulary; drop --vocab-size")
        if not self.tokenizer_model and (kind.name == "huggingface" or (kind is SentencePiece and self.srcdict)):
            raise UserError(f"{kind.name} needs its model here; pass it as --tokenizer-model")
        if self.language:
            _check_language(self.language)


def _check_language(code: str) -> None:
    from sacremoses.corpus import NonbreakingPrefixes

    if code in (*NonbreakingPrefixes().available_langs, "ja", "ko", "cjk"):
        return
    if not any(name.startswith(f"{code}_") for name in locale.locale_alias):
        raise UserError(f"unknown --language {code!r}; give a code such as en, de or zh")
    logger.warning("Moses has no rules for --language %s, and uses English abbreviations", code)
