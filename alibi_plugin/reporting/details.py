"""Files with a row for each token, or for each document."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.evaluation.jobs import Job
from alibi_plugin.evaluation.results import FORMAT_VERSION, Result
from alibi_plugin.evaluation.statistics import bits_per_byte, perplexity
from alibi_plugin.files import write_bytes, write_findings, written_aside
from alibi_plugin.names import short_name
from alibi_plugin.reporting.tables import as_csv

Scored = list[tuple[Result, Job]]


def write_token_log_probs(path: Path, scored: Scored) -> None:
    import pyarrow

    tables = [_token_table(row, job, row.losses) for row, job in scored if row.losses is not None]
    _write_parquet(path, pyarrow.concat_tables(tables))


def write_documents(path: Path, scored: Scored) -> None:
    """As CSV, Parquet or JSON Lines if the name ends so, and otherwise as JSON."""
    rows = [each for row, job in scored if row.losses is not None for each in _document_rows(row, job, row.losses)]
    match path.suffix.lower():
        case ".parquet":
            import pyarrow

            _write_parquet(path, pyarrow.Table.from_pylist(rows))
        case ".jsonl":
            write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())
        case ".csv" | ".tsv":
            write_bytes(path, as_csv([[*rows[0]], *([*row.values()] for row in rows)], path.suffix.lower()).encode())
        case _:
            write_findings(path, {"format_version": FORMAT_VERSION, "results": rows})


def _token_table(row: Result, job: Job, losses: np.ndarray) -> Any:
    import pyarrow

    zeros, ids = np.zeros(len(losses), np.int32), np.array(job.tokens.ids, np.int32)
    return pyarrow.table(
        {
            "checkpoint": pyarrow.DictionaryArray.from_arrays(zeros, [row.checkpoint]),
            "length": zeros + row.length,
            "mode": pyarrow.DictionaryArray.from_arrays(zeros, [row.mode]),
            "index": np.arange(len(ids)),
            "token": pyarrow.DictionaryArray.from_arrays(ids, job.checkpoint.vocabulary.symbols),
            "log_prob": -losses,
        }
    )


def _document_rows(row: Result, job: Job, losses: np.ndarray) -> Iterator[dict[str, Any]]:
    codec, start = job.checkpoint.codec, 0
    for number, (name, stop) in enumerate(job.tokens.documents, start=1):
        total = math.fsum(losses[start:stop].tolist())
        is_withheld = row.bits_per_byte is None
        size = None if is_withheld else codec.part(name, job.tokens.ids[start:stop]).lossless_size
        yield {
            "checkpoint": row.checkpoint,
            "length": row.length,
            "mode": row.mode,
            "document": number,
            "name": short_name(name) if name else "",
            "first_token": start,
            "tokens": stop - start,
            "nll": total / (stop - start),
            "perplexity": perplexity(total, stop - start),
            "bits_per_byte": bits_per_byte(total, size),
        }
        start = stop


def _write_parquet(path: Path, table: Any) -> None:
    from pyarrow import parquet

    with written_aside(path) as aside, aside.open("wb") as file:
        parquet.write_table(table, file)
