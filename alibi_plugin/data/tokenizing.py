"""Tokenizes whole chunks in worker processes. Each chunk numbers its own symbols, so workers share nothing."""

import os
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future

from alibi_plugin.data.spool import Span
from alibi_plugin.text.tokenizers import Tokenized, Tokenizer, tokenize
from alibi_plugin.workers import worker_pool

CHUNK_BYTES = 2**21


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
