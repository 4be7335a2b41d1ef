"""Clean UTF-8 text, set down in a scratch file for each split.

Reading everything first finds bad input before the slow steps, lets a share be held out before a tokenizer is
trained, and lets workers read their own ranges.
"""

import hashlib
import logging
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.progress import Advance, progress
from alibi_plugin.text.containers import InputFile
from alibi_plugin.text.documents import Document, Reader

logger = logging.getLogger(__name__)

DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("hash", "<u8")])

_PACKED_DOCUMENT = struct.Struct("<qq8s")
_BLOCK_BYTES = 2**18
_LOOK_AHEAD = 2**16


class Span(NamedTuple):
    """A range of bytes in a scratch file."""

    path: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read_bytes(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size)

    def cut(self, size: int) -> Iterator["Span"]:
        """Parts of about `size` bytes that end with a line or, in a very long line, just before a space."""
        start = self.start
        with self.path.open("rb") as file:
            while start < self.stop:
                stop = self.stop if start + size >= self.stop else min(self.stop, _next_gap(file, start + size))
                yield Span(self.path, start, stop)
                start = stop

    def cut_after(self, mark: bytes, size: int) -> Iterator["Span"]:
        """Parts of at least about `size` bytes that end with a `mark`, which ends a line."""
        start = self.start
        for part in self.cut(size):
            if (found := part.read_bytes().rfind(mark)) >= 0:
                yield Span(self.path, start, stop := part.start + found + len(mark))
                start = stop
        if start < self.stop:
            yield Span(self.path, start, self.stop)

    def blocks(self) -> Iterator[bytes]:
        return map(Span.read_bytes, self.cut(_BLOCK_BYTES))


def _next_gap(file: IO[bytes], position: int) -> int:
    """A blank line stays with the line before it, whose document it may end."""
    file.seek(position - 1)
    while ahead := file.read(_LOOK_AHEAD):
        if (line_end := ahead.find(b"\n")) >= 0:
            file.seek(position + line_end)
            return position + line_end + (file.read(1) == b"\n")
        if (space := ahead.find(b" ", 1)) >= 0:
            return position - 1 + space
        position += len(ahead)
    return position


class ScratchText:
    """The text of some files, and where each file and document lies in it. Documents' hashes depend on `seed`."""

    def __init__(self, path: Path, files: list[InputFile], reader: Reader, seed: int) -> None:
        self.seeded_hash = hashlib.sha256(f"{seed}\n".encode())
        self._documents_path = path.with_suffix(".documents")
        self._file_starts: list[int] = []
        by_hash: dict[bytes, InputFile] = {}
        with (
            path.open("wb") as text,
            self._documents_path.open("wb") as listed,
            progress(f"reading {path.name} (bytes)", None) as advance,
        ):
            for file in files:
                text_start, listed_start = text.tell(), listed.tell()
                digest = self._write(reader.documents(file), text, listed, advance)
                has_words = listed.tell() > listed_start
                if has_words and digest not in by_hash:
                    by_hash[digest] = file
                    self._file_starts.append(text_start)
                    continue
                text.seek(text.truncate(text_start))
                listed.seek(listed.truncate(listed_start))
                if len(files) > 1:
                    fault = f"has the same text as {by_hash[digest].name}" if has_words else "is empty"
                    logger.warning("%s %s, and was left out", file.name, fault)
            self.span = Span(path, 0, text.tell())
        self.files = list(by_hash.values())
        if not self.files:
            where = files[0].name if len(files) == 1 else f"each of the {len(files)} files beside {files[0].name}"
            raise UserError(f"{where} is empty; give a file with text in it")

    def documents(self) -> np.ndarray:
        return np.fromfile(self._documents_path, DOCUMENT)

    def files_behind(self, spans: list[Span]) -> list[InputFile]:
        starts = self._file_starts
        found = (range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)) for span in spans)
        return [self.files[index] for index in sorted(set().union(*found))]

    def _write(self, documents: Iterable[Document], text: IO[bytes], listed: IO[bytes], advance: Advance) -> bytes:
        """Lists a DOCUMENT for each that has words, and returns one hash of all those."""
        whole = hashlib.sha256()
        stop = text.tell()
        for document in documents:
            start = stop
            digest = self.seeded_hash.copy()
            has_words = False
            for chunk in document.chunks:
                digest.update(encoded := chunk.encode())
                stop += text.write(encoded)
                has_words = has_words or bool(chunk and not chunk.isspace())
                advance(len(encoded))
            if has_words:
                whole.update(digest.digest())
                listed.write(_PACKED_DOCUMENT.pack(start, stop, digest.digest()))
        return whole.digest()
