"""Bytes to text. A file gives the same text however it was saved, or it is refused with its name and line."""

import codecs
import logging
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import IO

from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

Opener = Callable[[], AbstractContextManager[IO[bytes]]]

BLOCK_BYTES = 2**20
CHUNK_CHARS = 2**21
MAX_WORD_CHARS = 2**26

_HEAD_BYTES = 2**13
# UTF-32 first, since its little-endian mark begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1c-\x1f]")
_NOT_PLAIN_TEXT = ("%PDF-", "{\\rtf")


def check_encoding(encoding: str) -> None:
    try:
        b"text".decode(encoding, "ignore")
    except LookupError:
        raise UserError(f"unknown --encoding {encoding!r}; use a name such as cp1252 or utf-16") from None


def decoded(open_bytes: Opener, name: str, encoding: str | None = None) -> Iterator[str]:
    """The text in pieces of any size, with "\\n" for every kind of line end."""
    codec = _choose_codec(open_bytes, encoding)
    decoder = codecs.getincrementaldecoder(codec)()
    lines, held, lone_returns, line_feeds, all_ascii = 0, "", 0, False, True
    with open_bytes() as stream:
        for block in _blocks(stream):
            before = decoder.getstate()
            try:
                text = held + decoder.decode(block, final=not block)
            except UnicodeError as error:
                decoder.setstate(before)
                if lines == 0 and codec == "utf-8" and _looks_binary(block[:_HEAD_BYTES].decode("latin-1")):
                    raise UserError(_is_binary(name)) from error
                readable = held + _readable_start(decoder, block)
                line = lines + len(re.findall("\r\n|\r|\n", readable)) + 1
                remedy = _remedy(codec, all_ascii and readable.isascii())
                raise UserError(f"{name}, line {line}, is not valid {codec}; {remedy}") from error
            all_ascii &= text.isascii()
            if lines == 0 and _looks_binary(text[:_HEAD_BYTES]):
                raise UserError(_is_binary(name))
            # A final CR may be half of a CRLF, and a final LF may precede a joined file's byte-order mark.
            keep = 0 if not block else 2 if text.endswith("\r\n") else int(text.endswith(("\r", "\n")))
            text, held = text[: len(text) - keep], text[len(text) - keep :]
            line_feeds |= "\n" in text
            lone_returns += text.count("\r") - text.count("\r\n") if "\r" in text else 0
            text = cleaned(text, name, lines)
            lines += text.count("\n")
            yield text
    if lone_returns and line_feeds:
        logger.warning("%s has %d stray carriage returns; each ends a line, as in fairseq", name, lone_returns)


def cleaned(text: str, name: str, lines_before: int = 0) -> str:
    """With uniform line ends and without byte-order marks, which joining files leaves at the starts of lines."""
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    if "\ufeff" in text:
        text = re.sub("\n\ufeff+", "\n", text if lines_before else text.lstrip("\ufeff"))
    if "\0" in text:
        line = lines_before + text.count("\n", 0, text.index("\0")) + 1
        raise UserError(f"{name}, line {line}, has a NUL byte; remove it, or pass --encoding utf-16-le if it is that")
    return text


def chunks(pieces: Iterable[str], name: str) -> Iterator[str]:
    """The same text in chunks that end with a line, or with a space inside a line of megabytes.

    The cuts depend on the text alone, so its encoding can't change how it is tokenized.
    """
    pending = ""
    for piece in pieces:
        pending += piece
        while len(pending) > CHUNK_CHARS and (cut := _cut(pending)):
            yield pending[:cut]
            pending = pending[cut:]
        if len(pending) > MAX_WORD_CHARS:
            raise UserError(f"{name} runs {MAX_WORD_CHARS:,} characters without a space; break it into lines")
    if pending:
        yield pending if pending.endswith("\n") else pending + "\n"


def _cut(text: str) -> int:
    """Never at the very end, so that the last chunk is the one that gets a missing final line end."""
    if cut := text.rfind("\n", 0, CHUNK_CHARS) + 1 or text.rfind(" ", 0, CHUNK_CHARS) + 1:
        return cut
    later = [text.find(gap, CHUNK_CHARS, len(text) - 1) + 1 for gap in " \n"]
    return min(filter(None, later), default=0)


def _blocks(stream: IO[bytes]) -> Iterator[bytes]:
    """Ends with an empty block."""
    yield from iter(partial(stream.read, BLOCK_BYTES), b"")
    yield b""


def _choose_codec(open_bytes: Opener, encoding: str | None) -> str:
    with open_bytes() as stream:
        head = stream.read(_HEAD_BYTES)
    for mark, codec in _MARKS.items():
        if head.startswith(mark):
            return codec
    even, odd = (half.count(0) / max(1, len(half)) for half in (head[::2], head[1::2]))
    if max(even, odd) > 0.6 and min(even, odd) < 0.05:  # mostly Latin letters, in UTF-16 without a mark
        return "utf-16-le" if odd > even else "utf-16-be"
    # One --encoding serves a whole folder, and must not garble the files in it that are UTF-8.
    if encoding is None or _is_evidently_utf8(open_bytes):
        return "utf-8"
    is_wide = codecs.lookup(encoding).name.startswith(("utf-16", "utf-32"))
    return "utf-8" if is_wide and head.isascii() and b"\0" not in head and b"\n" in head else encoding


def _is_evidently_utf8(open_bytes: Opener) -> bool:
    decoder, beyond_ascii = codecs.getincrementaldecoder("utf-8")(), False
    with open_bytes() as stream:
        for block in _blocks(stream):
            try:
                beyond_ascii |= not decoder.decode(block, final=not block).isascii()
            except UnicodeError:
                return False
    return beyond_ascii


def _looks_binary(head: str) -> bool:
    return head.startswith(_NOT_PLAIN_TEXT) or len(_CONTROL.findall(head)) > max(2, len(head) // 20)


def _is_binary(name: str) -> str:
    return f"{name} is not plain text; convert or unpack it first, or leave it out with --include '*.txt'"


def _readable_start(decoder: codecs.IncrementalDecoder, block: bytes) -> str:
    readable = []
    with suppress(UnicodeError):
        for index in range(len(block)):
            readable.append(decoder.decode(block[index : index + 1]))
    return "".join(readable)


def _remedy(codec: str, ascii_so_far: bool) -> str:
    if codec != "utf-8":
        return "mend that line, or pass the file's real --encoding"
    if not ascii_so_far:  # another encoding would garble the valid UTF-8 before it
        return "the text before it is, so mend that line"
    return "pass the file's encoding, such as --encoding cp1252 for Western Windows text"
