"""Text to fairseq's dictionary and binary files, in memory that does not grow with the corpus.

Ids follow frequency, which is known only at the end. So text is tokenized once, with its symbols numbered in order
of first appearance, and one table lookup then turns those numbers into ids.
"""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from itertools import count, islice, pairwise
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data.index import write_index
from alibi_plugin.data.scratch import Span
from alibi_plugin.errors import UserError
from alibi_plugin.options import SPECIALS, UNK
from alibi_plugin.progress import progress
from alibi_plugin.text.codec import Tokenized, symbol_ids, tokenize
from alibi_plugin.text.tokenizers import LINE_END, Tokenizer
from alibi_plugin.text.vocabulary import Vocabulary
from alibi_plugin.workers import worker_pool

CHUNK_BYTES = 2**21

_TOKENS_AT_ONCE = 2**22


class TokenizedSplit:
    """Beside the text's scratch file, it keeps one of each token's number and one of where lines start and end."""

    def __init__(self, split: str, text: Span, tokenizer: Tokenizer, workers: int) -> None:
        self._numbers_path = text.path.with_suffix(".numbers")
        self._edges_path = text.path.with_suffix(".edges")
        self._size = text.size
        self._tokens = self._words = 0
        numbering: dict[str, int] = defaultdict(count(1).__next__, {LINE_END: 0})
        counts = np.zeros(1, np.int64)
        with (
            self._numbers_path.open("wb") as numbers_file,
            self._edges_path.open("wb") as edges_file,
            progress(f"tokenizing {split}", text.size) as advance,
        ):
            edges_file.write(np.int64(0).tobytes())
            for chunk in tokenized_chunks(text, tokenizer, workers):
                table = np.fromiter(map(numbering.__getitem__, chunk.symbols), np.uint32, len(chunk.symbols))
                numbers = table[chunk.numbers]
                numbers_file.write(numbers.data)
                edges_file.write((np.flatnonzero(numbers == numbering[LINE_END]) + self._tokens + 1).data)
                counts = np.pad(counts, (0, len(numbering) - len(counts)))
                counts[table] += np.bincount(chunk.numbers, minlength=len(table))
                self._tokens += len(numbers)
                self._words += chunk.words
                advance(chunk.size)
        self.counts: dict[str, int] = dict(zip(numbering, counts.tolist(), strict=True))  # in order of number
        self._lines = self.counts.pop(LINE_END)

    def write(self, vocabulary: Vocabulary, prefixes: list[Path]) -> dict[str, Any]:
        """Writes PREFIX.bin and PREFIX.idx, in about equal shares of whole lines. Returns counts for the manifest."""
        dtype = np.uint16 if len(vocabulary.symbols) < 65_500 else np.uint32  # fairseq's own choice
        ids = symbol_ids([LINE_END, *self.counts], vocabulary).astype(dtype)
        edges = np.memmap(self._edges_path, np.int64, "r")
        cuts = [0]
        for number in range(1, len(prefixes) + 1):
            cuts.append(max(cuts[-1] + 1, int(np.searchsorted(edges, self._tokens * number // len(prefixes)))))
        if cuts[-1] > self._lines:
            raise UserError(f"the training text has too few lines for {len(prefixes)} shards; lower --shards")
        for prefix, (first, last) in zip(prefixes, pairwise(cuts), strict=True):
            prefix.parent.mkdir(exist_ok=True)
            with prefix.with_suffix(".bin").open("wb") as file:
                for start in range(edges[first], edges[last], _TOKENS_AT_ONCE):
                    size = min(_TOKENS_AT_ONCE, edges[last] - start)
                    file.write(ids[np.fromfile(self._numbers_path, np.uint32, size, offset=4 * start)].data)
            write_index(prefix, edges[first : last + 1], ids.dtype)
        unknown = sum(
            n for symbol, n in self.counts.items() if vocabulary.ids.get(symbol, UNK) == vocabulary.unknown_id
        )
        sizes = {"tokens": self._tokens, "lines": self._lines, "words": self._words, "bytes": self._size}
        return sizes | {"unknown": unknown, "unknown_rate": unknown / self._tokens}


def build_dictionary(counts: dict[str, int], unused: Iterable[str], size: int | None) -> bytes:
    """dict.txt as `fairseq-preprocess` writes it: by falling count, then by symbol, and padded to a multiple of 8."""
    by_symbol = sorted(each for each in (dict.fromkeys(unused, 0) | counts).items() if each[0] not in SPECIALS)
    by_count = sorted(by_symbol, key=itemgetter(1), reverse=True)
    entries = dict(by_count[: size - len(SPECIALS)] if size else by_count)
    fillers = (f"madeupword{number:04}" for number in count())
    while (len(SPECIALS) + len(entries)) % 8:
        entries.setdefault(next(fillers), 0)
    return "".join(f"{symbol} {occurrences}\n" for symbol, occurrences in entries.items()).encode()


def tokenized_chunks(text: Span, tokenizer: Tokenizer, workers: int = 1) -> Iterator[Tokenized]:
    """In order, with a few chunks in flight at a time."""
    chunks = text.cut_after(tokenizer.cuts_at, CHUNK_BYTES) if tokenizer.cuts_at else text.cut(CHUNK_BYTES)
    tokenize_chunk = partial(_tokenize_chunk, tokenizer)
    if workers == 1 or text.size <= 2 * CHUNK_BYTES:
        yield from map(tokenize_chunk, chunks)
        return
    with worker_pool(workers, partial(os.putenv, "TOKENIZERS_PARALLELISM"), "false") as pool:
        pending = deque(pool.submit(tokenize_chunk, chunk) for chunk in islice(chunks, 2 * workers))
        while pending:
            pending.extend(pool.submit(tokenize_chunk, chunk) for chunk in islice(chunks, 1))
            yield pending.popleft().result()


@lru_cache(maxsize=1)
def _already_loaded(tokenizer: Tokenizer) -> Tokenizer:
    return tokenizer


def _tokenize_chunk(tokenizer: Tokenizer, chunk: Span) -> Tokenized:
    continues = chunk.start > 0 and Span(chunk.path, chunk.start - 1, chunk.start).read_bytes() != b"\n"
    return tokenize(_already_loaded(tokenizer), chunk.read_bytes().decode(), continues)
