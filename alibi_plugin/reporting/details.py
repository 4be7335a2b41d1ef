"""Files with a row for each token, or for each document."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.evaluation.results import FORMAT_VERSION, Result
from alibi_plugin.evaluation.statistics import bits_per_byte, perplexity
from alibi_plugin.evaluation.sweep import Sweep
from alibi_plugin.files import write_bytes, write_findings, written_aside
from alibi_plugin.names import short_name
from alibi_plugin.reporting.tables import as_csv


def write_token_log_probs(rows: list[Result], sweeps: list[Sweep], path: Path) -> None:
    import pyarrow

    _write_parquet(path, pyarrow.concat_tables([_token_table(*each) for each in _scored(rows, sweeps)]))


def write_documents(results: list[Result], sweeps: list[Sweep], path: Path) -> None:
    """As CSV, Parquet or JSON Lines if the name ends so, and otherwise as JSON."""
    rows = [row for each in _scored(results, sweeps) for row in _document_rows(*each)]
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


def _scored(rows: list[Result], sweeps: list[Sweep]) -> list[tuple[Result, Sweep, np.ndarray]]:
    by_name = {sweep.model.name: sweep for sweep in sweeps}
    return [(row, by_name[row.checkpoint], row.losses) for row in rows if row.losses is not None]


def _token_table(row: Result, sweep: Sweep, losses: np.ndarray) -> Any:
    import pyarrow

    zeros = np.zeros(len(losses), np.int32)
    ids = np.array(sweep.text.ids, np.int32)
    return pyarrow.table(
        {
            "checkpoint": pyarrow.DictionaryArray.from_arrays(zeros, [row.checkpoint]),
            "length": zeros + row.length,
            "mode": pyarrow.DictionaryArray.from_arrays(zeros, [row.mode]),
            "index": np.arange(len(ids)),
            "token": pyarrow.DictionaryArray.from_arrays(ids, sweep.model.codec.symbols),
            "log_prob": -losses,
        }
    )


def _document_rows(row: Result, sweep: Sweep, losses: np.ndarray) -> Iterator[dict[str, Any]]:
    start = 0
    for number, (name, stop) in enumerate(sweep.text.documents, start=1):
        total = math.fsum(losses[start:stop].tolist())
        is_withheld = row.bits_per_byte is None
        size = None if is_withheld else sweep.model.codec.part(name, sweep.text.ids[start:stop]).lossless_size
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
