"""Bytes to clean text, in chunks. A file gives the same text however it was saved, or it is refused by name."""

import io
import json
import logging
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial

from alibi_plugin.errors import UserError
from alibi_plugin.text.containers import SourceFile, check_is_no_pointer

logger = logging.getLogger(__name__)

CHUNK_CHARS = 2**18
MAX_WORD_CHARS = 2**26

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NO_CHARACTER = re.compile("[\0\ud800-\udfff]")
_NOT_PLAIN_TEXT = ("%PDF-", "{\\rtf")


def check_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO("text".encode(encoding)), encoding, "surrogateescape").read()
    except (LookupError, UnicodeError):
        raise UserError(f"unknown --encoding {encoding!r}; use a name such as cp1252 or utf-16") from None


def choose_codec(file: SourceFile, encoding: str | None) -> str:
    """One --encoding serves a whole folder, so it gives way to a byte-order mark, and to valid UTF-8."""
    found = json.detect_encoding(file.head(4))
    if encoding is None or found in _WITH_MARK:
        return found
    if not _is_utf8_instead(file, encoding):
        return encoding
    logger.warning("%s is valid UTF-8, and is read as that despite --encoding %s", file.name, encoding)
    return "utf-8"


def _is_utf8_instead(file: SourceFile, encoding: str) -> bool:
    if "é\n".encode(encoding, "replace").endswith("é\n".encode()):
        return False
    needs_nul, differs = b"\0" in "\n".encode(encoding), False
    with file.open() as stream:
        try:
            for text in iter(partial(io.TextIOWrapper(stream, "utf-8").read, CHUNK_CHARS), ""):
                if "\0" in text:
                    return False
                differs |= not text.isascii() or (needs_nul and "\n" in text)
        except UnicodeError:
            return False
    return differs


@contextmanager
def opened_text(file: SourceFile, codec: str) -> Iterator[io.TextIOWrapper]:
    """With "\\n" for every kind of line end. Bad bytes become lone surrogates, which `cleaned` finds by line."""
    with file.open() as stream:
        try:
            yield (text := io.TextIOWrapper(stream, codec, "surrogateescape"))
        except UnicodeError:
            raise UserError(f"{file.name} is not valid {codec}; pass the file's real --encoding") from None
        if "\r" in (text.newlines or ()) and not isinstance(text.newlines, str):
            logger.warning("%s has stray carriage returns; each ends a line, as in fairseq", file.name)


def check_is_text(start: str, name: str) -> None:
    check_is_no_pointer(start, name)
    if start.startswith(_NOT_PLAIN_TEXT) or len(_CONTROL.findall(start)) > max(2, len(start) // 20):
        raise UserError(f"{name} is not plain text; convert or unpack it first, or leave it out with --include '*.txt'")


def cleaned(pieces: Iterable[str], name: str, codec: str = "utf-8") -> Iterator[str]:
    """In chunks, without the byte-order marks that joining files leaves at the starts of lines."""
    lines, all_ascii = 0, True
    for chunk in chunks(pieces, name):
        if ("\0" in chunk or not chunk.isascii()) and (bad := _NO_CHARACTER.search(chunk)):
            before = chunk[: bad.start()]
            line, fault = lines + before.count("\n") + 1, _fault(bad[0], codec, all_ascii and before.isascii())
            raise UserError(f"{name}, line {line}, {fault}")
        lines, all_ascii = lines + chunk.count("\n"), all_ascii and chunk.isascii()
        yield re.sub("(?m)^\ufeff+", "", chunk) if "\ufeff" in chunk else chunk


def _fault(character: str, codec: str, after_ascii: bool) -> str:
    if character == "\0":
        return "has a NUL byte; remove it, or pass --encoding utf-16-le if it is that"
    if not "\udc80" <= character <= "\udcff":
        return "has a broken character (a lone surrogate); remove it"
    if codec == "utf-8" and not after_ascii:  # another encoding would garble the valid UTF-8 before it
        return "is not valid utf-8; the text before it is, so mend that line"
    return f"is not valid {codec}; pass the file's encoding, such as --encoding cp1252 for Western Windows text"


def chunks(pieces: Iterable[str], name: str) -> Iterator[str]:
    """The same text in chunks that end with a line or, inside a very long line, just before a space.

    The cuts depend on the text alone, so its encoding can't change how it is tokenized.
    """
    pending = ""
    for piece in _batched(pieces):
        pending, start = pending + piece, 0
        while len(pending) - start > CHUNK_CHARS and (cut := _cut(pending, start)):
            yield pending[start:cut]
            start = cut
        if len(pending := pending[start:]) > MAX_WORD_CHARS:
            raise UserError(f"{name} runs {MAX_WORD_CHARS:,} characters without a space; break it into lines")
    if pending:
        yield pending if pending.endswith("\n") else pending + "\n"


def _batched(pieces: Iterable[str]) -> Iterator[str]:
    """Adding single lines to the pending text would copy all of that for each."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        if (size := size + len(piece)) > CHUNK_CHARS:
            yield "".join(batch)
            batch, size = [], 0
    yield "".join(batch)


def _cut(text: str, start: int) -> int:
    """Never at the very end, so that the last chunk is the one that gets a missing final line end."""
    limit = start + CHUNK_CHARS
    if cut := text.rfind("\n", start, limit) + 1 or max(0, text.rfind(" ", start + 1, limit)):
        return cut
    return min((cut for cut in (text.find("\n", limit, -1) + 1, text.find(" ", limit)) if cut > 0), default=0)
