"""Clean UTF-8 text, set down in a scratch file for each split, and tokenized from there.

Reading everything first finds bad input before the slow steps, lets a share be held out before a tokenizer is
trained, and lets workers read their own ranges.
"""

import hashlib
import logging
import os
import struct
from bisect import bisect_left, bisect_right
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import islice, starmap
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.progress import Advance
from alibi_plugin.text.codec import Tokenized, tokenize
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.documents import Document, Reader
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.workers import worker_pool

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2**21
DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("hash", "<u8")])

_PACKED_DOCUMENT = struct.Struct("<qq8s")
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

    def blocks(self, size: int) -> Iterator[bytes]:
        return map(Span.read_bytes, self.cut(size))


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


class Spool:
    """The text of one split, and a list of its documents. The hashes of documents depend on `seed`."""

    def __init__(self, path: Path, seed: int) -> None:
        self.path, self._documents_path = path, path.with_suffix(".documents")
        self._seeded = hashlib.sha256(f"{seed}\n".encode())
        self._files: list[SourceFile] = []
        self._file_starts: list[int] = []

    @property
    def text(self) -> Span:
        return Span(self.path, 0, self.path.stat().st_size)

    def documents(self) -> np.ndarray:
        return np.fromfile(self._documents_path, DOCUMENT)

    def hash(self, text: bytes) -> int:
        """As that of a document."""
        (digest := self._seeded.copy()).update(text)
        return int.from_bytes(digest.digest()[:8], "little")

    def fill(self, files: list[SourceFile], reader: Reader, advance: Advance) -> None:
        first_with_text: dict[bytes, SourceFile] = {}
        with self.path.open("wb") as text, self._documents_path.open("wb") as listed:
            for file in files:
                starts = text.tell(), listed.tell()
                digest = self._write(reader.documents(file), text, listed, advance)
                if digest and (original := first_with_text.setdefault(digest, file)) is file:
                    self._files.append(file)
                    self._file_starts.append(starts[0])
                    continue
                for written, start in zip((text, listed), starts, strict=True):
                    written.seek(written.truncate(start))
                if len(files) > 1:
                    fault = f"has the same text as {original.name}" if digest else "is empty"
                    logger.warning("%s %s, and was left out", file.name, fault)
        if not first_with_text:
            where = files[0].name if len(files) == 1 else f"each of the {len(files)} files beside {files[0].name}"
            raise UserError(f"{where} is empty; give a file with text in it")

    def files_behind(self, spans: list[Span]) -> list[SourceFile]:
        starts = self._file_starts
        found = (range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)) for span in spans)
        return [self._files[index] for index in sorted(set().union(*found))]

    def _write(self, documents: Iterable[Document], text: IO[bytes], listed: IO[bytes], advance: Advance) -> bytes:
        """One file's. Returns the hash of their text, or nothing if that has no words."""
        stop, whole, file_has_words = text.tell(), hashlib.sha256(), False
        for document in documents:
            start, digest, has_words = stop, self._seeded.copy(), False
            for chunk in document.chunks:
                digest.update(encoded := chunk.encode())
                stop += text.write(encoded)
                has_words = has_words or bool(chunk and not chunk.isspace())
                advance(len(encoded))
            if has_words:
                file_has_words = True
                whole.update(digest.digest())
                listed.write(_PACKED_DOCUMENT.pack(start, stop, digest.digest()))
        return whole.digest() if file_has_words else b""


def joined(spans: Iterable[Span]) -> list[Span]:
    """The same bytes in as few spans as possible, in order."""
    runs: list[Span] = []
    for span in sorted(spans):
        if runs and span.start <= runs[-1].stop:
            runs[-1] = runs[-1]._replace(stop=max(span.stop, runs[-1].stop))
        else:
            runs.append(span)
    return runs


def tokenize_spans(tokenizer: Tokenizer, text: Span, workers: int) -> Iterator[Tokenized]:
    """In order, with a few chunks in flight at a time."""
    chunks = ((tokenizer, chunk) for chunk in text.cut(CHUNK_BYTES))
    if workers == 1 or text.size <= 2 * CHUNK_BYTES:
        yield from starmap(_tokenize_chunk, chunks)
        return
    with worker_pool(workers, partial(os.putenv, "TOKENIZERS_PARALLELISM"), "false") as pool:
        pending = deque(pool.submit(_tokenize_chunk, *chunk) for chunk in islice(chunks, 2 * workers))
        while pending:
            pending.extend(pool.submit(_tokenize_chunk, *chunk) for chunk in islice(chunks, 1))
            yield pending.popleft().result()


@lru_cache(maxsize=1)
def _already_loaded(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer


def _tokenize_chunk(tokenizer: Tokenizer, chunk: Span) -> Tokenized:
    continues = chunk.start > 0 and Span(chunk.path, chunk.start - 1, chunk.start).read_bytes() != b"\n"
    return tokenize(_already_loaded(tokenizer), chunk.read_bytes().decode(), continues)
