"""The documents in a file: the whole of a text file, each row of a table, or each article of WikiText."""

import io
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, islice, pairwise
from typing import Any, NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_COLUMN
from alibi_plugin.text import encoding
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.rows import csv_rows, json_rows, list_refusal, parquet_rows
from alibi_plugin.text.unwrapping import is_hard_wrapped, unwrapped

logger = logging.getLogger(__name__)

UNWRAP_CHOICES = ("auto", "yes", "no")

_PAD_WORD = re.compile(r"(?<!\S)<pad>(?!\S)")
_ODD_SPACES = "\u00a0\u2028\u0085\u200b"
_JSON_START = re.compile(r'\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"([^"\\\n]|\\.)*"\s*,\s*")')
_BLANK_LINES = re.compile(r"(?<=\n)[^\S\n]*\n")
_WIKITEXT_LINE, _WIKITEXT_BLANK = re.compile(r" (.* )?\n"), " \n"
_WIKITEXT_TITLE = re.compile(r" = [^=].* = \n")
_LINES_TO_JUDGE = 10


class Document(NamedTuple):
    name: str
    chunks: Iterable[str]  # to be read before the next document is asked for


@dataclass
class Reader:
    """Gives each document as chunks of clean text, and counts what is worth reporting."""

    encoding: str | None = None
    column: str = DEFAULT_COLUMN
    unwrap: str = "no"
    pretokenized: bool = False  # the words go into the dictionary as they are; otherwise accents are composed
    marks_documents: bool = False  # each ends with a blank line, and has no other
    finds_articles: bool = False  # otherwise a file of WikiText is one document, which is faster
    drops_nul: bool = False  # from rows, for a download that the user can't correct
    verbatim: bool = False  # accents stay as they are
    added_line_end: bool = False  # to the latest document, once that has been read
    unwrapped_documents: int = 0
    odd_spaces: int = 0

    def documents(self, file: SourceFile) -> Iterator[Document]:
        head = file.head(2**12)
        if file.base_name.endswith(".parquet") or (head.startswith(b"PAR1") and b"\0" in head):
            yield from self._rows(parquet_rows(file, self.column), file.name, "utf-8")
            return
        codec = encoding.choose_codec(file, self.encoding)
        encoding.check_is_text(start := head.decode(codec, "replace"), file.name)
        with encoding.opened_text(file, codec) as text:
            if file.base_name.endswith((".csv", ".tsv", ".csv.txt", ".tsv.txt")):
                yield from self._rows(csv_rows(text, file.name, self.column), file.name, codec)
            elif file.base_name.endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match(start):
                yield from self._rows(json_rows(text, file.name, self.column), file.name, codec)
            else:
                is_wikitext = _is_wikitext(io.StringIO(start[: start.rfind("\n") + 1], newline=None))
                yield from self._whole(iter(partial(text.read, 2**20), ""), file.name, codec, is_wikitext)

    def text(self, text: str, name: str, codec: str = "utf-8") -> Iterable[str]:
        """The same for text that is already a string."""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return self._prepared(encoding.cleaned(self._noting_end([text]), name, codec), name)

    def report(self) -> None:
        if self.unwrapped_documents:
            remedy = "a corpus that is prepared with --unwrap no keeps lines"
            logger.info("hard-wrapped documents unwrapped: %d (%s)", self.unwrapped_documents, remedy)
        if self.odd_spaces:
            logger.warning(
                "the text has %d unusual spaces; as in fairseq, U+00A0, U+0085 and U+2028 split words "
                "and U+200B does not",
                self.odd_spaces,
            )

    def _rows(self, rows: Iterable[Any], name: str, codec: str) -> Iterator[Document]:
        texts = (self._row_text(row, f"{name}, row {number}") for number, row in enumerate(rows, start=1))
        first = list(islice(texts, _LINES_TO_JUDGE))
        if _is_wikitext(first):  # whose tables have a row for each line
            lines = (text if text.endswith("\n") else text + "\n" for text in chain(first, texts))
            yield from self._whole(lines, name, codec, is_wikitext=True)
            return
        for number, text in enumerate(chain(first, texts), start=1):
            yield Document(row := f"{name}, row {number}", self.text(text, row, codec))

    def _row_text(self, row: Any, name: str) -> str:
        if isinstance(row, list):
            raise list_refusal(name, self.column)
        if not isinstance(row, str):
            raise UserError(f"{name} has no text in {self.column!r}; mend the row, or pass --text-column")
        return (row.replace("\0", "") if self.drops_nul else row) or _WIKITEXT_BLANK

    def _whole(self, pieces: Iterable[str], name: str, codec: str, is_wikitext: bool) -> Iterator[Document]:
        chunks = encoding.cleaned(self._noting_end(pieces), name, codec)
        if not (is_wikitext and (self.finds_articles or self.marks_documents)):
            yield Document(name, self._prepared(chunks, name))
            return
        for number, lines in groupby(_lines_by_article(chunks), key=lambda pair: pair[0]):
            article = f"{name}, article {number}"
            yield Document(article, self._prepared(encoding.chunks((line for _, line in lines), name), article))

    def _noting_end(self, pieces: Iterable[str]) -> Iterator[str]:
        for piece in filter(None, pieces):
            self.added_line_end = not piece.endswith("\n")
            yield piece

    def _prepared(self, chunks: Iterator[str], name: str) -> Iterator[str]:
        if self.pretokenized:
            chunks = self._checked_words(chunks, name)
        elif not self.verbatim:
            chunks = (unicodedata.normalize("NFC", chunk) for chunk in chunks)
        if self.unwrap != "no":
            first = next(chunks, "")
            chunks = chain([first], chunks)
            if self.unwrap == "yes" or (first.count("\n") > 1 and is_hard_wrapped(first)):
                self.unwrapped_documents += 1
                chunks = encoding.chunks(unwrapped(chunks), name)
        return _marked(chunks) if self.marks_documents else chunks

    def _checked_words(self, chunks: Iterator[str], name: str) -> Iterator[str]:
        lines = 0
        for chunk in chunks:
            if "<pad>" in chunk and (found := _PAD_WORD.search(chunk)):
                line = lines + chunk.count("\n", 0, found.start()) + 1
                raise UserError(f"{name}, line {line}, has the word <pad>, which would never be scored; replace it")
            if not chunk.isascii():
                self.odd_spaces += sum(chunk.count(space) for space in _ODD_SPACES if space in chunk)
            lines += chunk.count("\n")
            yield chunk


def _is_wikitext(lines: Iterable[str]) -> bool:
    """Each of its lines starts and ends with a space."""
    first = list(islice(lines, _LINES_TO_JUDGE))
    return all(map(_WIKITEXT_LINE.fullmatch, first)) and any(map(str.strip, first))


def _lines_by_article(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A title stands between blank lines. Some captions look like one, but don't."""
    lines = chain([_WIKITEXT_BLANK], chain.from_iterable(map(io.StringIO, chunks)), [""])
    number, has_text = 1, False
    for (before, line), (_, after) in pairwise(pairwise(lines)):
        number += has_text and before == after == _WIKITEXT_BLANK and bool(_WIKITEXT_TITLE.fullmatch(line))
        has_text |= line != _WIKITEXT_BLANK
        yield number, line


def _marked(chunks: Iterable[str]) -> Iterator[str]:
    last = ""
    for chunk in chunks:
        if chunk := _BLANK_LINES.sub("", (last or "\n") + chunk)[1:]:
            last = chunk[-1]
            yield chunk
    if last:
        yield "\n"
