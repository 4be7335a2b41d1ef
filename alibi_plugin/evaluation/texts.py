"""The tokens to score: a split of a prepared corpus, or a text as that corpus's tokenizer would give it."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from alibi_plugin.data.corpus import Data, corpus_files, decoded_blocks, first_shard, read_split
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import TextOptions
from alibi_plugin.text.codec import TextCodec, TokenStream
from alibi_plugin.text.containers import paths_in
from alibi_plugin.text.documents import Document
from alibi_plugin.text.encoding import check_encoding
from alibi_plugin.text.hf_tokenizer import WholeTextCodec, codec_for
from alibi_plugin.text.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

_MOST_OTHER_TOKENS = 2**20
_PASSAGE = 64


class Source(TextOptions):
    def vocabulary(self) -> Vocabulary | None:
        return None if self.data is None else Vocabulary.from_folder(first_shard(self.data))

    def tokens(self, vocabulary: Vocabulary, isolates_documents: bool = False) -> TokenStream:
        if self.first_tokens is not None and self.first_tokens < 1:
            raise UserError(f"the number of first tokens must be at least 1, not {self.first_tokens}")
        if self.text is None:
            return _split_for(vocabulary, self.data or "", self.split, self.first_tokens, isolates_documents)
        if self.encoding is not None:
            check_encoding(self.encoding)
        codec = codec_for(vocabulary)
        if isinstance(codec, WholeTextCodec):
            codec.isolates = isolates_documents
        return codec.read_file(self.text, self.encoding, self.text_column, self.first_tokens)

    def other_tokens(
        self, vocabulary: Vocabulary, scored: TokenStream, least: int, splits: tuple[str, ...]
    ) -> TokenStream | None:
        """`other_text`, or else the first of the `splits` that is not the scored text. `least` tokens are enough."""
        if self.other_text is not None:
            other = replace(self, text=self.other_text, first_tokens=_MOST_OTHER_TOKENS).tokens(vocabulary)
            if _overlap(other.ids, scored.ids):
                raise UserError(f"--other-text {self.other_text} repeats much of {scored.name}; give another text")
            return other
        present = {path.stem for path in corpus_files(self.data) if path.suffix == ".idx"} if self.data else set()
        unscored = [each for each in splits if each in present and (self.text or each != self.split)]
        texts = (_split_for(vocabulary, self.data or "", split, _MOST_OTHER_TOKENS) for split in unscored)
        others = [each for each in texts if not _overlap(each.ids, scored.ids)]
        return max(others, key=lambda each: min(len(each.ids), least), default=None)

    def paths(self) -> list[Path]:
        """What an output must not replace. All that lies in a folder of text would be read the next time."""
        texts = [path for text in (self.text, self.other_text) if text for path in (text, *paths_in(text, set()))]
        return [*texts, *(corpus_files(self.data) if self.data else [])]


def _split_for(
    vocabulary: Vocabulary, data: Data, split: str, first_tokens: int | None, isolates: bool = False
) -> TokenStream:
    """A model with a tokenizer of its own gets the text that the split's tokens spell."""
    codec = codec_for(Vocabulary.from_folder(first_shard(data)))
    if not vocabulary.pretrained or vocabulary.reads_like(codec.vocabulary):
        return read_split(data, split, first_tokens)
    tokens = read_split(data, split)
    if not tokens.is_lossless:
        logger.warning(
            "%s gets %s as its tokens spell it; for the original, give --text", vocabulary.origin, tokens.name
        )
    stops = [stop for _, stop in tokens.documents] or [len(tokens.ids)]
    documents = (Document("", _spelt(codec, part)) for part in np.split(tokens.ids, stops[:-1]))
    theirs = WholeTextCodec(vocabulary)
    theirs.isolates = isolates
    stream = theirs.read_documents(documents, tokens.name, first_tokens)
    return stream if tokens.documents else replace(stream, documents=())


def _spelt(codec: TextCodec, document: np.ndarray) -> Iterable[str]:
    if isinstance(codec, WholeTextCodec):
        return [codec.decode(document[: -len(codec.document_end)].tolist())]
    return decoded_blocks(codec, document)


def _overlap(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether over a fifth of the shorter text's passages, of those sampled, are in the longer one too."""
    shorter, longer = (each.astype("<u4").tobytes() for each in sorted((a, b), key=len))
    size = min(len(shorter), 4 * _PASSAGE)
    starts = np.linspace(0, (len(shorter) - size) // 4, 20).astype(int) * 4
    return sum(shorter[start : start + size] in longer for start in starts) > len(starts) / 5
