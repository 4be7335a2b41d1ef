"""The documents in a file: the whole of a text file, or each row of a JSON Lines or Parquet file."""

import json
import logging
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.text import encoding as decoding
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.unwrapping import is_hard_wrapped, unwrapped

logger = logging.getLogger(__name__)

UNWRAP_CHOICES = ("auto", "yes", "no")

_PAD_WORD = re.compile(r"(?<!\S)<pad>(?!\S)")
_ODD_SPACES = "\u00a0\u2028\u0085\u200b"
_PARQUET_BATCH_BYTES = 2**24


@dataclass
class Reader:
    """Gives each document as chunks of clean text, and counts what is worth reporting."""

    encoding: str | None = None
    column: str = "text"
    unwrap: str = "no"
    pretokenized: bool = False  # the words go into the dictionary as they are; otherwise accents are composed
    unwrapped_documents: int = 0
    odd_spaces: int = 0

    def documents(self, file: SourceFile) -> Iterator[Iterable[str]]:
        with file.open() as stream:
            head = stream.read(2**12)
        if head.startswith(b"PAR1") and (b"\0" in head or file.base_name.endswith(".parquet")):
            rows = self._parquet_rows(file)
        elif file.base_name.endswith((".csv", ".tsv")):
            raise UserError(f"{file.name} is a table; save its text column as JSON Lines, Parquet or a .txt file")
        else:
            pieces = decoding.decoded(file.open, file.name, self.encoding)
            first = next(pieces)
            if not self._is_json_lines(file, first):
                yield self._prepared(decoding.chunks(chain([first], pieces), file.name), file.name)
                return
            rows = self._json_rows(chain([first], pieces), file.name)
        for number, text in rows:
            yield self._row(text, f"{file.name}, row {number}")

    def text(self, text: str, name: str) -> Iterable[str]:
        """The same for text that is already a string."""
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            raise UserError(f"{name} has a broken character (a lone surrogate); remove it")
        return self._prepared(decoding.chunks([decoding.cleaned(text, name)], name), name)

    def report(self) -> None:
        if self.unwrapped_documents:
            logger.info("hard-wrapped documents unwrapped: %d (--unwrap no keeps lines)", self.unwrapped_documents)
        if self.odd_spaces:
            logger.warning(
                "the text has %d unusual spaces; as in fairseq, U+00A0, U+0085 and U+2028 split words "
                "and U+200B does not",
                self.odd_spaces,
            )

    def _row(self, text: Any, name: str) -> Iterable[str]:
        if not isinstance(text, str):
            raise UserError(f"{name} has no text in {self.column!r}; mend the row, or pass --text-column")
        return self.text(text or " \n", name)  # WikiText's Parquet files store its blank lines as ""

    def _prepared(self, chunks: Iterator[str], name: str) -> Iterable[str]:
        if self.pretokenized:
            chunks = self._checked_words(chunks, name)
        else:
            chunks = (unicodedata.normalize("NFC", chunk) for chunk in chunks)
        if self.unwrap == "no":
            return chunks
        first = next(chunks, "")
        if self.unwrap == "yes" or (first.count("\n") > 1 and is_hard_wrapped(first)):
            self.unwrapped_documents += 1
            return decoding.chunks(unwrapped(chain([first], chunks)), name)
        return chain([first], chunks)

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

    def _is_json_lines(self, file: SourceFile, start: str) -> bool:
        if file.base_name.endswith((".jsonl", ".ndjson", ".json")):
            return True
        first_row = start.lstrip().partition("\n")[0]
        return first_row.startswith('{"') and f'"{self.column}":' in first_row

    def _json_rows(self, pieces: Iterable[str], name: str) -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(_lines(pieces), start=1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise UserError(f"{name}, line {number}, is not a JSON object; JSON Lines has one on each line")
            yield number, row.get(self.column)

    def _parquet_rows(self, file: SourceFile) -> Iterator[tuple[int, Any]]:
        import pyarrow
        from pyarrow import parquet

        try:
            with file.open() as stream:
                table = parquet.ParquetFile(stream, buffer_size=_PARQUET_BATCH_BYTES, pre_buffer=False)
                if self.column not in (names := table.schema_arrow.names):
                    raise UserError(f"{file.name} has no column {self.column!r}; pass --text-column, from {names}")
                size = sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups))
                rows = min(2**14, max(1, _PARQUET_BATCH_BYTES * table.metadata.num_rows // max(1, size)))
                batches = table.iter_batches(rows, columns=[self.column])
                yield from enumerate((text for batch in batches for text in batch[0].to_pylist()), start=1)
        except (pyarrow.ArrowException, UnicodeError) as error:
            raise UserError(f"{file.name} is not readable Parquet ({first_line(error)}); fetch it again") from None


def _lines(pieces: Iterable[str]) -> Iterator[str]:
    start: list[str] = []
    for piece in pieces:
        *ended, unfinished = piece.split("\n")
        for line in ended:
            yield "".join([*start, line])
            start = []
        start.append(unfinished)
    yield "".join(start)
