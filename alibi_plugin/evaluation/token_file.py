"""Every token's log-probability, as a Parquet table."""

from pathlib import Path

import numpy as np
import pyarrow
from pyarrow import parquet

from alibi_plugin.evaluation.results import Result
from alibi_plugin.output.files import written_aside


def write_token_log_probs(path: Path, rows: list[tuple[Result, np.ndarray, list[str]]]) -> None:
    """`rows` holds each result with the token ids that it scored and the dictionary's symbols."""
    tables = [_table(*row) for row in rows if row[0].losses is not None]
    if tables:
        with written_aside(path) as aside:
            parquet.write_table(pyarrow.concat_tables(tables), aside)


def _table(result: Result, ids: np.ndarray, symbols: list[str]) -> pyarrow.Table:
    assert result.losses is not None
    zeros = np.zeros(len(ids), np.int32)
    return pyarrow.table(
        {
            "checkpoint": pyarrow.DictionaryArray.from_arrays(zeros, [result.checkpoint]),
            "length": zeros + result.length,
            "mode": pyarrow.DictionaryArray.from_arrays(zeros, [result.mode]),
            "index": np.arange(len(ids)),
            "token": pyarrow.DictionaryArray.from_arrays(np.array(ids, np.int32), symbols),
            "log_prob": -result.losses,
        }
    )
