"""The passages on which use of context is measured. A row is T inputs and the last one's target."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.statistics import Sample
from alibi_plugin.files import printable
from alibi_plugin.options import EOS
from alibi_plugin.text.codec import TextCodec, TokenStream

_BLOCKS_IN_SHORTEST = 4  # so that every target has over three quarters of its window before it
_SPAN = 32
_SPANS = 64
_LEAD = 8


@dataclass(frozen=True)
class Passages:
    """N blocks of targets from all over a text, each after the longest context."""

    rows: np.ndarray  # (N, longest + 1)
    control_rows: np.ndarray  # the same, from another text
    control_data: str  # empty if they are from elsewhere in the same text, and so unfit for a control
    sample: Sample  # where each row ends
    has_documents: bool
    shortest: int
    note: str

    @classmethod
    def of(cls, text: TokenStream, other: TokenStream | None, lengths: list[int], targets: int) -> "Passages":
        shortest, longest = min(lengths), max(lengths)
        block = _block(shortest)
        if len(text.ids) < longest + block:
            raise UserError(
                f"{text.name} has {len(text.ids):,} tokens, too few for {longest:,} of context; lower --lengths"
            )
        ends = [end for _, end in text.documents]
        notes = []
        stops = _stops(ends, longest, block)
        if not len(stops):
            if ends:
                notes.append(f"no document has {longest:,} tokens, so contexts run across documents")
            stops = _stops([len(text.ids)], longest, block)
        stops = spread(stops, -(-targets // block))
        if other is None or len(other_ids := _as_one_document(other)) < longest:
            notes.append("there is no control, since that needs another text; give --other-text")
            other = None
            control_rows = _far_from(_as_one_document(text), stops, len(text.ids), longest)
        else:
            other_stops = np.linspace(longest, len(other_ids), len(stops)).astype(int)
            control_rows = _rows(other_ids, other_stops, longest, text.start_id)
        return cls(
            rows=_rows(text.ids, stops, longest, text.start_id),
            control_rows=control_rows,
            control_data=printable(other.name) if other else "",
            sample=Sample(stops - 1, len(text.ids), ends),
            has_documents=text.marks_documents,
            shortest=shortest,
            note="; ".join(notes),
        )

    @property
    def block(self) -> int:
        return _block(self.shortest)

    def windows(self, length: int) -> np.ndarray:
        return self.rows[:, -length - 1 :]

    def controls(self, length: int) -> np.ndarray:
        """As `windows`, but all that the shortest one lacks is another text."""
        near = self.windows(self.shortest)
        return np.hstack([self._joinable(self.control_rows[:, -length - 1 : -self.shortest - 1], None, near), near])

    def _joinable(self, foreign: np.ndarray, before: np.ndarray | None, after: np.ndarray) -> np.ndarray:
        """Two line ends in a row end a document, so none may meet where another text joins ours."""
        if not (self.has_documents and foreign.size):
            return foreign
        foreign, word = foreign.copy(), self.control_rows[self.control_rows != EOS][0]
        foreign[(foreign[:, -1] == EOS) & (after[:, 0] == EOS), -1] = word
        if before is not None:
            foreign[(foreign[:, 0] == EOS) & (before[:, -1] == EOS), 0] = word
        return foreign

    def size_of_targets(self, codec: TextCodec) -> int | None:
        """In bytes, if the tokens tell. Each block is decoded after the tokens before it, which may begin its word."""
        parts = ((row[-self.block - _LEAD :], row[-self.block - _LEAD : -self.block]) for row in self.rows)
        sizes = [[codec.part("", ids).lossless_size for ids in pair] for pair in parts]
        return None if any(None in pair for pair in sizes) else int(np.subtract(*np.array(sizes).T).sum())

    @cached_property
    def far_bigrams(self) -> np.ndarray:
        """(N, block): the targets that complete a bigram last seen more than the shortest length ago."""
        bigrams = self.rows[:, :-1] * (self.rows.max() + 1) + self.rows[:, 1:]
        order = bigrams.argsort(1, kind="stable")
        repeats = np.diff(np.take_along_axis(bigrams, order, 1)) == 0
        since_last = np.zeros_like(order)
        np.put_along_axis(since_last, order[:, 1:], np.diff(order) * repeats, 1)
        return since_last[:, -self.block :] > self.shortest

    @property
    def span(self) -> int:
        return min(_SPAN, self.block)

    def repeats(self, length: int, depth: float = 0) -> tuple[np.ndarray, np.ndarray, Sample]:
        """Two copies of a span of ours in another text, the same without the first copy, and their places.

        At `depth` 0 the first copy begins the window, and at 1 it stands just before the second, which ends the window.
        """
        spans = self.rows[:, -self.span :]
        ends_document = ((spans[:, 1:] == EOS) & (spans[:, :-1] == EOS)).any(1) & self.has_documents
        chosen = spread(np.flatnonzero(~ends_document | ends_document.all()), _SPANS)
        span, filler = spans[chosen], self.control_rows[chosen, -length - 1 : -self.span]
        first = round(depth * (filler.shape[1] - self.span))
        before, in_its_place, between = np.hsplit(filler, [first, first + self.span])
        before, between = self._joinable(before, None, span), self._joinable(between, span, span)
        rest = np.hstack([between, span])
        in_its_place = self._joinable(in_its_place, before if first else None, rest)
        return np.hstack([before, span, rest]), np.hstack([before, in_its_place, rest]), self.sample[chosen]


def _block(shortest: int) -> int:
    return max(1, shortest // _BLOCKS_IN_SHORTEST)


def _stops(ends: list[int], longest: int, block: int) -> np.ndarray:
    """Where each block ends whose whole context lies in its own document."""
    each = (np.arange(start + longest, end + 1, block) for start, end in zip([0, *ends], ends, strict=False))
    return np.concatenate([np.zeros(0, int), *each])


def spread(values: np.ndarray, most: int) -> np.ndarray:
    return values if len(values) <= most else values[(2 * np.arange(most) + 1) * len(values) // (2 * most)]


def _rows(ids: np.ndarray, stops: np.ndarray, length: int, start_id: int) -> np.ndarray:
    places = stops[:, None] + np.arange(-length - 1, 0)
    return np.where(places < 0, start_id, ids[places].astype(np.int64))


def _as_one_document(text: TokenStream) -> np.ndarray:
    """Without the marks of documents' ends, past which a model with --document-mask can't see."""
    if not text.marks_documents:
        return text.ids
    is_end = text.ids == EOS
    return text.ids[~(is_end & np.concatenate([[True], is_end[:-1]]))]


def _far_from(ids: np.ndarray, stops: np.ndarray, tokens: int, length: int) -> np.ndarray:
    """From the middle of what each window leaves of the text, taken as a ring. `stops` count among its `tokens`."""
    rest = max(1, len(ids) - length - 1)
    steps = (max(0, (rest - length) // 2) + np.arange(length + 1)) % rest
    return ids[(stops[:, None] * len(ids) // tokens + steps) % len(ids)].astype(np.int64)
