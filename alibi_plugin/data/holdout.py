"""Drawing held-out text from the training text, and keeping its copies out of that.

The hash of a document decides its split, and not its place, so that a corpus can grow and keep its splits.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np

from alibi_plugin.data.options import DEFAULT_SHARE, MOST_HELD_OUT_BYTES
from alibi_plugin.data.overlap import BLOCK_BYTES, Copies
from alibi_plugin.data.spool import DOCUMENT, Span, Spool, joined
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_LARGEST_DOCUMENT = 0.21  # as a share of the text. A larger one is cut into runs of lines.
_LEAST_OF_SHARE = 0.4  # a split that gets less by chance takes the next hashes too
_RUN_GROWTH = 1 / 64
_MOST_RUN_BYTES = 2**20
_SHORT_TEXT_BYTES = 2**12


def hold_out(spool: Spool, splits: list[str], share: float | None) -> dict[str, list[Span]]:
    """The valid split takes the lowest `share` of the hashes, the test split the highest, and "train" the rest."""
    text, units = spool.text, _units(spool)
    units = units[np.argsort(units["hash"], kind="stable")]
    share = share or min(DEFAULT_SHARE, MOST_HELD_OUT_BYTES / text.size)
    has_long_unit, held = (units["stop"] - units["start"]).max() > _SHORT_TEXT_BYTES, {}
    for split in splits:
        ranks = (units["hash"] if split == "valid" else ~units["hash"]) / 2.0**64
        enough = np.searchsorted(np.cumsum(units["stop"] - units["start"]), _LEAST_OF_SHARE * share * text.size) + 1
        count = max(np.count_nonzero(ranks < share), enough)
        held[split] = joined(Span(text.path, start, stop) for start, stop, _ in units[:count].tolist())
        units = units[count:][::-1]
    if not len(units) and has_long_unit:
        raise UserError("the text has no line ends or spaces to cut it at; break it into lines, or pass --valid")
    if not len(units):
        raise UserError("the text is too short to hold out a share of it; add text, or pass --valid and --test")
    edges = [0, *(edge for span in joined(span for each in held.values() for span in each) for edge in span[1:])]
    gaps = list(pairwise([*edges, text.stop]))[::2]
    return {"train": [Span(text.path, start, stop) for start, stop in gaps if start < stop], **held}


def _units(spool: Spool) -> np.ndarray:
    documents = spool.documents()
    is_large = documents["stop"] - documents["start"] > min(_LARGEST_DOCUMENT * spool.text.size, MOST_HELD_OUT_BYTES)
    runs = (run for start, stop, _ in documents[is_large].tolist() for run in _runs(Span(spool.path, start, stop)))
    hashed = [(run.start, run.stop, spool.hash(text)) for run in runs if (text := run.read_bytes()).strip()]
    return np.concatenate([documents[~is_large], np.array(hashed, DOCUMENT)])


def _runs(document: Span) -> Iterator[Span]:
    """A run's size depends only on the text before it, so appending text leaves the earlier runs as they were."""
    rest = document
    while rest.size:
        size = int(_RUN_GROWTH * (rest.start - document.start))
        yield (run := next(rest.cut(min(max(2, size), _MOST_RUN_BYTES))))
        rest = rest._replace(start=run.stop)


def gathered(spans: list[Span], path: Path, marks_documents: bool) -> Span:
    """As one text, in which a span that was cut out of a line or a document ends that."""
    return _written((block for span in spans for block in _ended(span, marks_documents)), path, marks_documents)


def _ended(span: Span, marks_documents: bool) -> Iterator[bytes]:
    for part in span.cut(BLOCK_BYTES):
        yield (block := part.read_bytes())
    yield b"\n" * (2 if marks_documents else not block.endswith(b"\n"))


def without_copies(train: Span, held_out: dict[str, Span], marks_documents: bool) -> Span:
    copies = Copies({split: text.blocks(BLOCK_BYTES) for split, text in held_out.items()}, train.blocks(BLOCK_BYTES))
    if not copies:
        return train
    blocks = (_without(block, copies, marks_documents) for block in train.blocks(BLOCK_BYTES))
    kept = _written(blocks, train.path.with_suffix(".kept"), marks_documents)
    if not any(map(bytes.strip, kept.blocks(BLOCK_BYTES))):
        raise UserError("the text only repeats what would be held out, so none is left to train on; add other text")
    logger.info("%s bytes that repeat held-out text were left out of train", f"{train.size - kept.size:,}")
    train.path.unlink()
    return kept


def _without(block: bytes, copies: Copies, marks_documents: bool) -> bytes:
    text, copied = np.frombuffer(block, np.uint8), copies.mask(block)
    is_line_end = text == ord("\n")
    for start, stop in np.flatnonzero(np.diff(np.r_[False, copied, False])).reshape(-1, 2).tolist():
        if start and not is_line_end[start - 1] and is_line_end[stop - 1]:  # the line's start stays, so its end does
            copied[stop - 1] = False
    if marks_documents:  # and so does the blank line after a document
        copied[1:] &= ~(is_line_end[1:] & is_line_end[:-1])
    return text[~copied].tobytes()


def _written(blocks: Iterable[bytes], path: Path, marks_documents: bool) -> Span:
    """It ends with a whole line. Marked documents have one blank line after each, and none is empty."""
    tail = b"\n\n"
    with path.open("wb") as file:
        for block in blocks:
            text = re.sub(b"\n\n\n+", b"\n\n", tail + block) if marks_documents else tail + block
            file.write(text[2:])
            tail = text[-2:]
        file.write(b"" if tail.endswith(b"\n") else b"\n\n" if marks_documents else b"\n")
        return Span(path, 0, file.tell())
