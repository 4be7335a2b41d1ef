"""Bytes to clean text, in chunks. A file gives the same text however it was saved, or it is refused by name."""

import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from alibi_plugin.errors import UserError
from alibi_plugin.text.containers import InputFile

logger = logging.getLogger(__name__)

CHUNK_CHARS = 2**18
MAX_WORD_CHARS = 2**26

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NO_CHARACTER = re.compile("[\0\ud800-\udfff]")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO("text".encode(encoding)), encoding, "surrogateescape").read()
    except (LookupError, UnicodeError):
        raise UserError(f"unknown --encoding {encoding!r}; use a name such as cp1252 or utf-16") from None


def choose_codec(file: InputFile, encoding: str | None) -> str:
    """One --encoding serves a whole folder, so it gives way to a byte-order mark, and to UTF-8 that it would garble."""
    found = json.detect_encoding(file.head(4))
    if encoding is None or found in _WITH_MARK:
        return found
    if _would_garble_utf8(file, encoding):
        logger.warning("%s is valid UTF-8, and is read as that despite --encoding %s", file.name, encoding)
        return "utf-8"
    return encoding


def _would_garble_utf8(file: InputFile, encoding: str) -> bool:
    if "é\n".encode(encoding, "replace").endswith("é\n".encode()):  # it is a name for UTF-8
        return False
    is_wide = b"\0" in "\n".encode(encoding)  # as UTF-16 is, which garbles ASCII too
    differs = False
    with file.open() as stream:
        text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
        while chunk := text.read(CHUNK_CHARS):
            if _first_fault(chunk):
                return False
            differs |= not chunk.isascii() or (is_wide and "\n" in chunk)
    return differs


@contextmanager
def opened_text(file: InputFile, codec: str) -> Iterator[io.TextIOWrapper]:
    """With "\\n" for every kind of line end. Bad bytes become lone surrogates, which `cleaned` finds by line."""
    with file.open() as stream:
        text = io.TextIOWrapper(stream, codec, "surrogateescape")
        try:
            yield text
        except UnicodeError:
            raise UserError(f"{file.name} is not valid {codec}; pass the file's real --encoding") from None
        if isinstance(text.newlines, tuple) and "\r" in text.newlines:
            logger.warning("%s has stray carriage returns; each ends a line, as in fairseq", file.name)


def check_is_text(start: str, name: str) -> None:
    if start.startswith(("%PDF-", "{\\rtf")) or len(_CONTROL.findall(start)) > max(2, len(start) // 20):
        raise UserError(f"{name} is not plain text; convert or unpack it first, or leave it out with --include '*.txt'")


def cleaned(pieces: Iterable[str], name: str, codec: str = "utf-8", ends_line: bool = True) -> Iterator[str]:
    """In `chunks`, without the byte-order marks that joining files leaves at the starts of lines."""
    line = 1
    for chunk in chunks(pieces, name, ends_line):
        if fault := _first_fault(chunk):
            line += chunk.count("\n", 0, fault.start())
            if fault[0] == "\0":
                raise UserError(f"{name}, line {line}, has a NUL byte; remove it, or pass --encoding utf-16-le")
            raise UserError(
                f"{name}, line {line}, is not valid {codec}; correct that line, or pass the file's encoding, "
                "such as --encoding cp1252 for Western Windows text"
            )
        line += chunk.count("\n")
        yield re.sub("(?m)^\ufeff+", "", chunk) if "\ufeff" in chunk else chunk


def _first_fault(text: str) -> re.Match[str] | None:
    is_plain = text.isascii() and "\0" not in text  # which is much quicker to tell than to search
    return None if is_plain else _NO_CHARACTER.search(text)


def chunks(pieces: Iterable[str], name: str, ends_line: bool = True) -> Iterator[str]:
    """The same text in chunks that end with a line or, inside a very long line, just before a space.

    The cuts depend on the text alone, so its encoding can't change how it is tokenized.
    With `ends_line`, a missing final line end is added.
    """
    pending = ""
    for piece in pieces:
        pending += piece  # in place, which matters where the pieces are single lines
        start = 0
        while len(pending) - start > CHUNK_CHARS and (cut := _cut(pending, start)):
            yield pending[start:cut]
            start = cut
        pending = pending[start:]
        if len(pending) > MAX_WORD_CHARS:
            raise UserError(f"{name} runs {MAX_WORD_CHARS:,} characters without a space; break it into lines")
    if pending:
        yield pending + "\n" if ends_line and not pending.endswith("\n") else pending


def _cut(text: str, start: int) -> int:
    """Never at the very end, so that the last chunk is the one that gets a missing final line end."""
    limit = start + CHUNK_CHARS
    if cut := text.rfind("\n", start, limit) + 1 or max(0, text.rfind(" ", start + 1, limit)):
        return cut
    return min((cut for cut in (text.find("\n", limit, -1) + 1, text.find(" ", limit)) if cut > 0), default=0)
