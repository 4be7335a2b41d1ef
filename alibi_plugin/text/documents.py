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
from alibi_plugin.text.containers import InputFile
from alibi_plugin.text.rows import csv_rows, json_rows, parquet_rows

logger = logging.getLogger(__name__)

BLANK_LINE = r"(?<=\n)[^\S\n]*\n"
DOCUMENT_END = "\0\n"  # no clean text has a NUL

_PAD_WORD = re.compile(r"(?<!\S)<pad>(?!\S)")
_ODD_SPACES = "\u00a0\u2028\u0085\u200b"
_JSON_START = re.compile(r'\s*((\[\s*)?\{\s*"[^"\n]*"\s*:|\[\s*"([^"\\\n]|\\.)*"\s*,\s*")')
_SENTENCE_END = re.compile(r"""[.!?]["'”’)\]]* *$""")
_WIKITEXT_LINE = re.compile(r" (.* )?\n")
_WIKITEXT_TITLE = re.compile(r" = [^=].* = \n")
_WIKITEXT_BLANK = " \n"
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
    pretokenized: bool = False  # the words go into the dictionary as they are
    composes_accents: bool = True  # unless the text is pretokenized
    ends_line: bool = True  # a document gets a final line end if it has none
    marks_documents: bool = False  # each ends with a blank line, and has no other
    ends_documents: bool = False  # each ends with DOCUMENT_END, and keeps its blank lines
    finds_articles: bool = False  # otherwise a file of WikiText is one document, which is faster
    drops_nul: bool = False  # from rows, for a download that the user can't correct
    unwrapped_documents: int = 0
    odd_spaces: int = 0

    def documents(self, file: InputFile) -> Iterator[Document]:
        head = file.head(2**12)
        if file.base_name.endswith(".parquet") or (head.startswith(b"PAR1") and b"\0" in head):
            yield from self._rows(parquet_rows(file, self.column), file.name, "utf-8")
            return
        codec = encoding.choose_codec(file, self.encoding)
        start = head.decode(codec, "replace")
        encoding.check_is_text(start, file.name)
        with encoding.opened_text(file, codec) as text:
            if file.base_name.endswith((".csv", ".tsv", ".csv.txt", ".tsv.txt")):
                yield from self._rows(csv_rows(text, file.name, self.column), file.name, codec)
            elif file.base_name.endswith((".jsonl", ".ndjson", ".json")) or _JSON_START.match(start):
                yield from self._rows(json_rows(text, file.name, self.column), file.name, codec)
            else:
                is_wikitext = _is_wikitext(io.StringIO(start[: start.rfind("\n") + 1], newline=None))
                yield from self._whole(iter(partial(text.read, 2**20), ""), file.name, codec, is_wikitext)

    def text(self, text: str, name: str, codec: str = "utf-8") -> Iterable[str]:
        """The chunks of a document that is already a string."""
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        return self._prepared(encoding.cleaned([text], name, codec, self.ends_line), name)

    def report(self) -> None:
        if self.unwrapped_documents:
            remedy = "a corpus that is prepared with --unwrap no keeps lines"
            logger.info("hard-wrapped documents unwrapped: %d (%s)", self.unwrapped_documents, remedy)
        if self.odd_spaces:
            treatment = "as in fairseq, U+00A0, U+0085 and U+2028 split words and U+200B does not"
            logger.warning("the text has %d unusual spaces; %s", self.odd_spaces, treatment)

    def _rows(self, rows: Iterable[Any], name: str, codec: str) -> Iterator[Document]:
        texts = (self._row_text(row, name, number) for number, row in enumerate(rows, start=1))
        first = list(islice(texts, _LINES_TO_JUDGE))
        if _is_wikitext(first):  # whose tables have a row for each line
            lines = (text if text.endswith("\n") else text + "\n" for text in chain(first, texts))
            yield from self._whole(lines, name, codec, is_wikitext=True)
            return
        for number, text in enumerate(chain(first, texts), start=1):
            row = f"{name}, row {number}"
            yield Document(row, self.text(text, row, codec))

    def _row_text(self, row: Any, name: str, number: int) -> str:
        if isinstance(row, list):
            raise UserError(
                f"{name}, row {number} has no text in {self.column!r} but a list, such as the turns of a chat; "
                "join each row's list into one string, in the form that the model should learn"
            )
        if not isinstance(row, str):
            raise UserError(f"{name}, row {number} has no text in {self.column!r}; correct it, or pass --text-column")
        return (row.replace("\0", "") if self.drops_nul else row) or _WIKITEXT_BLANK

    def _whole(self, pieces: Iterable[str], name: str, codec: str, is_wikitext: bool) -> Iterator[Document]:
        chunks = encoding.cleaned(pieces, name, codec, self.ends_line)
        if not (is_wikitext and (self.finds_articles or self.marks_documents or self.ends_documents)):
            yield Document(name, self._prepared(chunks, name))
            return
        for number, lines in groupby(_lines_by_article(chunks), key=lambda pair: pair[0]):
            article = f"{name}, article {number}"
            article_chunks = encoding.chunks((line for _, line in lines), name, self.ends_line)
            yield Document(article, self._prepared(article_chunks, article))

    def _prepared(self, chunks: Iterator[str], name: str) -> Iterator[str]:
        if self.pretokenized:
            chunks = self._checked_words(chunks, name)
        elif self.composes_accents:
            chunks = (unicodedata.normalize("NFC", chunk) for chunk in chunks)
        if self.unwrap != "no":
            first = next(chunks, "")
            chunks = chain([first], chunks)
            if self.unwrap == "yes" or (first.count("\n") > 1 and is_hard_wrapped(first)):
                self.unwrapped_documents += 1
                chunks = encoding.chunks(unwrapped(chunks), name)
        if self.ends_documents:
            return _ended(chunks)
        return _marked(chunks) if self.marks_documents else chunks

    def _checked_words(self, chunks: Iterator[str], name: str) -> Iterator[str]:
        line = 1
        for chunk in chunks:
            if "<pad>" in chunk and (found := _PAD_WORD.search(chunk)):
                line += chunk.count("\n", 0, found.start())
                raise UserError(f"{name}, line {line}, has the word <pad>, which would never be scored; replace it")
            if not chunk.isascii():
                self.odd_spaces += sum(chunk.count(space) for space in _ODD_SPACES if space in chunk)
            line += chunk.count("\n")
            yield chunk


def is_hard_wrapped(text: str) -> bool:
    """True where blank lines part paragraphs, whose lines fill one width and mostly stop mid-sentence, as in books."""
    lines = [line.rstrip() for line in text[: 2**17].split("\n")]
    continued = [line for line, following in pairwise(lines) if line and following]
    has_paragraphs = any(following and not line for line, following in pairwise(lines))
    if len(continued) < _LINES_TO_JUDGE or not has_paragraphs:
        return False
    width = sorted(map(len, continued))[len(continued) * 9 // 10]
    wrapped = sum(0.75 * width <= len(line) <= 1.1 * width and not _SENTENCE_END.search(line) for line in continued)
    return 40 <= width <= 120 and wrapped >= 0.6 * len(continued)


def unwrapped(chunks: Iterable[str]) -> Iterator[str]:
    """One paragraph a line, without the blank lines between them."""
    in_paragraph = False
    for chunk in chunks:
        parts = []
        for line in map(str.strip, chunk.removesuffix("\n").split("\n")):
            if line:
                parts.append(" " + line if in_paragraph else line)
            elif in_paragraph:
                parts.append("\n")
            in_paragraph = bool(line)
        yield "".join(parts)


def _is_wikitext(lines: Iterable[str]) -> bool:
    """Each of its lines starts and ends with a space."""
    first = list(islice(lines, _LINES_TO_JUDGE))
    return all(map(_WIKITEXT_LINE.fullmatch, first)) and any(map(str.strip, first))


def _lines_by_article(chunks: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A title stands between blank lines. Some captions look like one, but don't."""
    lines = chain([_WIKITEXT_BLANK], chain.from_iterable(map(io.StringIO, chunks)), [""])
    number = 1
    has_text = False
    for (before, line), (_, after) in pairwise(pairwise(lines)):
        if has_text and before == after == _WIKITEXT_BLANK and _WIKITEXT_TITLE.fullmatch(line):
            number += 1
        has_text |= line != _WIKITEXT_BLANK
        yield number, line


def _marked(chunks: Iterable[str]) -> Iterator[str]:
    """Without blank lines, but for one at the end."""
    last = ""
    for chunk in chunks:
        if chunk := re.sub(BLANK_LINE, "", (last or "\n") + chunk)[1:]:
            last = chunk[-1]
            yield chunk
    if last:
        yield "\n"


def _ended(chunks: Iterable[str]) -> Iterator[str]:
    has_words = False
    for chunk in chunks:
        has_words = has_words or bool(chunk.strip())
        yield chunk
    if has_words:
        yield DOCUMENT_END
