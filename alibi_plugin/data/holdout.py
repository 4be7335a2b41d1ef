"""Drawing held-out text from the training text, and keeping its copies out of that.

The hash of a document decides its split, and not its place, so that a corpus can grow and keep its splits.
"""

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from alibi_plugin.data.overlap import Copies
from alibi_plugin.data.prepare_options import DEFAULT_SHARE, MOST_HELD_OUT_BYTES
from alibi_plugin.data.scratch import DOCUMENT, ScratchText, Span
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_LARGEST_DOCUMENT = 0.21  # as a share of the text. A larger one is cut into runs of lines.
_LEAST_OF_SHARE = 0.4  # a split that gets less by chance takes the next hashes too
_NOTABLE_EXCESS = 0.1  # as a share of the text
_RUN_GROWTH = 1 / 64
_MOST_RUN_BYTES = 2**20
_SHORT_TEXT_BYTES = 2**12


def hold_out(text: ScratchText, splits: list[str], share: float | None) -> dict[str, list[Span]]:
    """The valid split takes the lowest `share` of the hashes, the test split the highest, and "train" the rest."""
    share = share or min(DEFAULT_SHARE, MOST_HELD_OUT_BYTES / text.span.size)
    documents = text.documents()
    units = _units(text, documents)
    units = units[np.argsort(units["hash"], kind="stable")]
    has_long_unit = (units["stop"] - units["start"]).max() > _SHORT_TEXT_BYTES
    edges = {}
    for split in splits:
        ranks = (units["hash"] if split == "valid" else ~units["hash"]) / 2.0**64
        enough = np.searchsorted(np.cumsum(units["stop"] - units["start"]), _LEAST_OF_SHARE * share * text.span.size)
        count = max(np.count_nonzero(ranks < share), enough + 1)
        edges[split] = np.concatenate([units["start"][:count], units["stop"][:count]])
        units = units[count:][::-1]
    if not len(units) and has_long_unit:
        raise UserError("the text has no line ends or spaces to cut it at; break it into lines, or pass --valid")
    if not len(units):
        raise UserError("the text is too short to hold out a share of it; add text, or pass --valid and --test")
    edges["train"] = np.concatenate([[0, text.span.stop], *edges.values()])
    spans = {split: _spans_between(each, text.span.path) for split, each in edges.items()}
    _report_excess(1 - sum(span.size for span in spans["train"]) / text.span.size, share * len(splits))
    _report_passages(edges["train"], documents, text.span.stop)
    return spans


def _report_passages(edges: np.ndarray, documents: np.ndarray, end: int) -> None:
    """A reader might take the held-out text for unseen books."""
    if not np.isin(edges, np.r_[0, end, documents["start"], documents["stop"]]).all():
        remedy = "to validate on a whole document, give it as --valid"
        logger.info("the held-out text has passages that were cut out of long training documents; %s", remedy)


def _report_excess(held_out: float, wanted: float) -> None:
    if held_out > wanted + _NOTABLE_EXCESS:
        cause = "since documents stay whole; to hold out less, give a smaller text as --valid"
        logger.warning("%.0f%% of the text is held out and not %.2g%%, %s", 100 * held_out, 100 * wanted, cause)


def _spans_between(edges: np.ndarray, path: Path) -> list[Span]:
    """An edge that is there twice lies between two neighbours, which are joined."""
    places, counts = np.unique(edges, return_counts=True)
    return [Span(path, start, stop) for start, stop in places[counts == 1].reshape(-1, 2).tolist()]


def _units(text: ScratchText, documents: np.ndarray) -> np.ndarray:
    is_large = documents["stop"] - documents["start"] > min(_LARGEST_DOCUMENT * text.span.size, MOST_HELD_OUT_BYTES)
    runs = [run for start, stop, _ in documents[is_large].tolist() for run in _runs(text, start, stop)]
    return np.concatenate([documents[~is_large], np.array(runs, DOCUMENT)])


def _runs(text: ScratchText, first: int, stop: int) -> Iterator[tuple[int, int, int]]:
    """A run's size depends only on the text before it, so appending text leaves the earlier runs as they were."""
    start = first
    while start < stop:
        size = min(max(2, int(_RUN_GROWTH * (start - first))), _MOST_RUN_BYTES)
        run = next(Span(text.span.path, start, stop).cut(size))
        if (content := run.read_bytes()).strip():
            digest = text.seeded_hash.copy()
            digest.update(content)
            yield start, run.stop, int.from_bytes(digest.digest()[:8], "little")
        start = run.stop


def gathered(spans: list[Span], path: Path, marks_documents: bool) -> Span:
    """As one text, in which a span that was cut out of a line or a document ends that."""

    def blocks() -> Iterator[bytes]:
        for span in spans:
            for block in span.blocks():
                yield block
            if marks_documents or not block.endswith(b"\n"):
                yield b"\n\n" if marks_documents else b"\n"

    return _written(blocks(), path, marks_documents)


def without_copies(train: Span, held_out: list[Span], marks_documents: bool) -> Span:
    copies = Copies([text.blocks() for text in held_out], train.blocks())
    if not copies:
        return train
    blocks = (_without(block, copies, marks_documents) for block in train.blocks())
    kept = _written(blocks, train.path.with_suffix(".kept"), marks_documents)
    if not any(map(bytes.strip, kept.blocks())):
        raise UserError("the text only repeats what would be held out, so none is left to train on; add other text")
    logger.info("%s bytes that repeat held-out text were left out of train", f"{train.size - kept.size:,}")
    train.path.unlink()
    return kept


def _without(block: bytes, copies: Copies, marks_documents: bool) -> bytes:
    text = np.frombuffer(block, np.uint8)
    copied = copies.mask(block)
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
        if not tail.endswith(b"\n"):
            file.write(b"\n\n" if marks_documents else b"\n")
        return Span(path, 0, file.tell())
