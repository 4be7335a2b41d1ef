"""Clean UTF-8 text, set down in one scratch file.

Reading everything first finds bad input before the slow steps, lets a share be held out before a tokenizer is
trained, and lets workers read their own ranges.
"""

import hashlib
import logging
import random
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import IO, NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.output.progress import Advance
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.documents import Reader

logger = logging.getLogger(__name__)

DEFAULT_SHARE = 0.02
DEFAULT_MOST_BYTES = 8 * 2**20  # of each held-out split: more only slows validation

_MAX_UNITS = 2**16
_MOST_OF_THE_TEXT = 0.8
_BLOCKS = 100  # units of a text that has no documents to hold out
_LOOK_AHEAD = 2**16


class Span(NamedTuple):
    """A range of bytes in a spool file."""

    path: Path
    start: int
    stop: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def read(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self.start)
            return file.read(self.size).decode()

    def cut(self, size: int) -> Iterator["Span"]:
        """Parts of about `size` bytes that end with a line or, in a very long line, with a space."""
        start = self.start
        with self.path.open("rb") as file:
            while start < self.stop:
                stop = self.stop if start + size >= self.stop else min(self.stop, _next_gap(file, start + size - 1))
                yield Span(self.path, start, stop)
                start = stop


def _next_gap(file: IO[bytes], position: int) -> int:
    file.seek(position)
    while ahead := file.read(_LOOK_AHEAD):
        if gap := ahead.find(b"\n") + 1 or ahead.find(b" ") + 1:
            return position + gap
        position += len(ahead)
    return position


def spool(files: list[SourceFile], reader: Reader, path: Path, advance: Advance) -> list[Span]:
    """Writes the files' text to `path`. Returns it as units: documents, or runs of them where there are many."""
    first_with_text: dict[bytes, SourceFile] = {}
    with path.open("wb") as out:
        writer = _Writer(out, advance)
        for file in files:
            start, digest = writer.size, hashlib.sha256()
            has_words = sum(writer.add(document, digest.update) for document in reader.documents(file)) > 0
            # A copy of a held-out book would stay in the training text.
            original = first_with_text.setdefault(digest.digest(), file)
            if not has_words or original is not file:
                writer.rewind(start)
                if len(files) > 1:
                    fault = f"has the same text as {original.name}" if has_words else "is empty"
                    logger.warning("%s %s, and was left out", file.name, fault)
    if writer.size == 0:
        where = files[0].name if len(files) == 1 else f"each of the {len(files)} files beside {files[0].name}"
        raise UserError(f"{where} is empty; give a file with text in it")
    return [Span(path, start, stop) for start, stop in pairwise([0, *writer.edges[1:-1], writer.size])]


class _Writer:
    def __init__(self, out: IO[bytes], advance: Advance) -> None:
        self._out, self._advance, self._least_gap = out, advance, 1
        self.size, self.edges = 0, [0]

    def add(self, document: Iterable[str], observe: Callable[[bytes], None]) -> bool:
        """Returns whether it had any words."""
        has_words = False
        for chunk in document:
            observe(encoded := chunk.encode())
            self.size += self._out.write(encoded)
            self._advance(len(encoded))
            has_words = has_words or bool(chunk and not chunk.isspace())
        if has_words and self.size - self.edges[-1] >= self._least_gap:
            self.edges.append(self.size)
        if len(self.edges) > _MAX_UNITS:  # keeps memory level however many rows there are
            self.edges, self._least_gap = self.edges[::2], 2 * self.size // _MAX_UNITS
        return has_words

    def rewind(self, size: int) -> None:
        self.size = self._out.seek(self._out.truncate(size))
        while self.edges[-1] > size:
            self.edges.pop()


def hold_out(units: list[Span], splits: list[str], share: float | None, seed: int) -> dict[str, list[Span]]:
    """Takes a seeded `share` of the units for each of `splits`, and leaves the rest as "train"."""
    size = units[-1].stop
    # With a few large documents, such as a corpus beside its README, a draw could take nearly all of the text.
    if sum(sorted(unit.size for unit in units)[-len(splits) :]) > _MOST_OF_THE_TEXT * size:
        units = list(Span(units[0].path, 0, size).cut(-(-size // _BLOCKS)))
    count = max(1, round(len(units) * (share or min(DEFAULT_SHARE, DEFAULT_MOST_BYTES / size))))
    with_words = [unit for unit in units if unit.size > _LOOK_AHEAD or unit.read().strip()]
    if len(with_words) <= count * len(splits):
        raise UserError("the text is too short to hold out a share of it; add text, or pass --valid and --test")
    drawn = random.Random(seed).sample(with_words, count * len(splits))
    held = {split: sorted(drawn[index :: len(splits)]) for index, split in enumerate(splits)}
    return {"train": sorted(set(units) - set(drawn)), **held}


def joined(spans: list[Span]) -> list[Span]:
    """The same bytes in as few spans as possible."""
    runs = spans[:1]
    for span in spans[1:]:
        if span.start == runs[-1].stop:
            runs[-1] = runs[-1]._replace(stop=span.stop)
        else:
            runs.append(span)
    return runs
