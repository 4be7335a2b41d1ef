"""Tokenizes whole chunks in worker processes. Each chunk numbers its own symbols, so workers share nothing."""

import os
from collections import defaultdict, deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import count

import numpy as np

from alibi_plugin.data.spool import Span
from alibi_plugin.data.tokenizers import Tokenizer
from alibi_plugin.workers import worker_pool

CHUNK_BYTES = 2**21


@dataclass(frozen=True)
class Tokenized:
    symbols: list[str]
    ids: np.ndarray  # indices into `symbols`
    words: int  # between white space, and one for each line end, as WikiText counts
    size: int  # bytes of UTF-8


def tokenize(tokenizer: Tokenizer, text: str) -> Tokenized:
    tokens = tokenizer.tokenize(text)
    numbers: dict[str, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(numbers.__getitem__, tokens), np.uint32, len(tokens))
    words = len(tokens) if tokenizer.pretokenized else len(text.split()) + text.count("\n")
    return Tokenized(list(numbers), ids, words, len(text.encode()))


def tokenize_spans(tokenizer: Tokenizer, spans: list[Span], workers: int) -> Iterator[Tokenized]:
    """In order, with a few chunks in flight at a time."""
    chunks = (chunk for span in spans for chunk in span.cut(CHUNK_BYTES))
    if workers == 1 or sum(span.size for span in spans) <= 2 * CHUNK_BYTES:
        yield from (tokenize(tokenizer, chunk.read()) for chunk in chunks)
        return
    with worker_pool(workers, _start_worker, tokenizer) as pool:
        pending: deque[Future[Tokenized]] = deque()
        for chunk in chunks:
            pending.append(pool.submit(_tokenize_in_worker, chunk))
            if len(pending) > 2 * workers:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


_worker_tokenizer = Tokenizer()


def _start_worker(tokenizer: Tokenizer) -> None:
    global _worker_tokenizer
    _worker_tokenizer = tokenizer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"


def _tokenize_in_worker(chunk: Span) -> Tokenized:
    return tokenize(_worker_tokenizer, chunk.read())
