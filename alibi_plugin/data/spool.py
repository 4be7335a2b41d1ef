"""Clean UTF-8 text, set down in one scratch file, and tokenized from there.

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
from itertools import islice, pairwise, starmap
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.output.progress import Advance
from alibi_plugin.text.codec import Tokenized, tokenize
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.documents import Document, Reader
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.workers import worker_pool

logger = logging.getLogger(__name__)

CHUNK_BYTES = 2**21

_MAX_UNITS = 2**16
_LOOK_AHEAD = 2**16
_PRINT = struct.Struct("<qq8s")
_LEAST_COPY_BYTES = 200  # shorter rows, such as headings, recur in any text without being copies


class Span(NamedTuple):
    """A range of bytes in the spool."""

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
    def __init__(self, folder: Path) -> None:
        self.path, self._prints_path = folder / "text", folder / "fingerprints"
        self._files: list[SourceFile] = []
        self._file_starts: list[int] = []

    def add(self, files: list[SourceFile], reader: Reader, advance: Advance) -> list[Span]:
        """Appends the files' text. Returns it as units: documents, or runs of them where there are many."""
        first_with_text: dict[bytes, SourceFile] = {}
        with self.path.open("ab") as text, self._prints_path.open("ab") as prints:
            edges = _Edges(text.tell())
            for file in files:
                starts, digest = (
                    (text.tell(), prints.tell()),
                    _write(reader.documents(file), text, prints, edges, advance),
                )
                if digest and (original := first_with_text.setdefault(digest, file)) is file:
                    self._files.append(file)
                    self._file_starts.append(starts[0])
                    continue
                for written, start in zip((text, prints), starts, strict=True):
                    written.seek(written.truncate(start))
                del edges.places[bisect_right(edges.places, starts[0]) :]
                if len(files) > 1:
                    fault = f"has the same text as {original.name}" if digest else "is empty"
                    logger.warning("%s %s, and was left out", file.name, fault)
            if not first_with_text:
                where = files[0].name if len(files) == 1 else f"each of the {len(files)} files beside {files[0].name}"
                raise UserError(f"{where} is empty; give a file with text in it")
            return [Span(self.path, *ends) for ends in pairwise([*(edges.places[:-1] or edges.places), text.tell()])]

    def files_behind(self, spans: list[Span]) -> list[SourceFile]:
        starts = self._file_starts
        found = (range(bisect_right(starts, span.start) - 1, bisect_left(starts, span.stop)) for span in spans)
        return [self._files[index] for index in sorted(set().union(*found))]

    def fingerprints(self) -> Iterator[np.ndarray]:
        """In blocks of (N, 3): the start, stop and hash of each file, and of each document that is not short."""
        with self._prints_path.open("rb") as file:
            while len(block := np.fromfile(file, "<i8", 3 * 2**18)):
                yield block.reshape(-1, 3)


class _Edges:
    """Where documents end. Thinning them out keeps memory level however many rows there are."""

    def __init__(self, start: int) -> None:
        self.places, self._least_gap = [start], 1

    def add(self, place: int) -> None:
        if place - self.places[-1] >= self._least_gap:
            self.places.append(place)
        if len(self.places) > _MAX_UNITS:
            self.places, self._least_gap = self.places[::2], 2 * (place - self.places[0]) // _MAX_UNITS


def _write(documents: Iterable[Document], text: IO[bytes], prints: IO[bytes], edges: _Edges, advance: Advance) -> bytes:
    """One file's. Returns the hash of their text, or nothing if that has no words."""
    file_start = stop = text.tell()
    whole, file_has_words = hashlib.sha256(), False
    for document in documents:
        start, digest, has_words = stop, hashlib.sha256(), False
        for chunk in document.chunks:
            digest.update(encoded := chunk.encode())
            whole.update(encoded)
            stop += text.write(encoded)
            has_words = has_words or bool(chunk and not chunk.isspace())
            advance(len(encoded))
        if has_words:
            file_has_words = True
            edges.add(stop)
            prints.write(_PRINT.pack(start, stop, digest.digest()) if stop - start >= _LEAST_COPY_BYTES else b"")
    prints.write(_PRINT.pack(file_start, stop, whole.digest()))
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


def tokenize_spans(tokenizer: Tokenizer, spans: list[Span], workers: int) -> Iterator[Tokenized]:
    """In order, with a few chunks in flight at a time."""
    chunks = ((tokenizer, chunk, chunk.stop == span.stop) for span in spans for chunk in span.cut(CHUNK_BYTES))
    if workers == 1 or sum(span.size for span in spans) <= 2 * CHUNK_BYTES:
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


def _tokenize_chunk(tokenizer: Tokenizer, chunk: Span, ends_span: bool) -> Tokenized:
    text = chunk.read_bytes().decode()
    if ends_span:  # which may have been cut out of a document, or even of a line
        ending = b"\n\n" if tokenizer.marks_documents else b"\n"
        last = chunk._replace(start=max(0, chunk.stop - len(ending))).read_bytes()
        text += "\n" * (len(ending) - len(last) + len(last.rstrip(b"\n")))
    continues = chunk.start > 0 and Span(chunk.path, chunk.start - 1, chunk.start).read_bytes() != b"\n"
    return tokenize(_already_loaded(tokenizer), text, continues)
