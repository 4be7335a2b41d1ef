"""The text column of a table: JSON, JSON Lines, CSV or Parquet."""

import csv
import json
from collections.abc import Iterable, Iterator
from itertools import accumulate, islice
from typing import IO, Any

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.text.containers import InputFile

_PARQUET_BATCH_BYTES = 2**24


def json_rows(text: IO[str], name: str, column: str) -> Iterator[Any]:
    """A row is an object, or the text itself."""
    for number, row in enumerate(_json_values(text, name), start=1):
        if isinstance(row, dict) and column not in row:
            raise _no_column(f"{name}, row {number},", column, row)
        yield row[column] if isinstance(row, dict) else row


def _json_values(text: IO[str], name: str) -> Iterator[Any]:
    """One value on each line, or one array or indented object in the file."""
    lines = ((number, line) for number, line in enumerate(text, start=1) if line.strip())
    for index, (number, line) in enumerate(lines):
        is_whole_file = index == 0 and (line.lstrip().startswith("[") or line.strip() == "{")
        try:
            value = json.loads((line + text.read() if is_whole_file else line).lstrip("\ufeff").rstrip())
        except (ValueError, RecursionError) as error:
            number += getattr(error, "lineno", 1) - 1
            remedy = "give one array, or one object on each line, or put a title above prose"
            raise UserError(f"{name}, line {number}, is not JSON; {remedy}") from None
        yield from value if is_whole_file and isinstance(value, list) else [value]


def csv_rows(text: IO[str], name: str, column: str) -> Iterator[str]:
    """The first line is the header, and the delimiter is the one under which that names the column, in any case."""
    csv.field_size_limit(2**31 - 1)
    first = text.readline()
    delimiters = "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    headers = {each: [cell.strip() for cell in next(csv.reader([first], delimiter=each))] for each in delimiters}
    delimiter = next((each for each in delimiters if column.lower() in map(str.lower, headers[each])), None)
    if delimiter is None:
        likeliest = max(headers.values(), key=len)
        raise _no_column(f"{name}, whose first line must be the header,", column, likeliest)
    header = headers[delimiter]
    index = header.index(column) if column in header else [cell.lower() for cell in header].index(column.lower())
    reader = csv.reader(text, delimiter=delimiter, strict=True)
    try:
        for row in reader:
            if not any(row) or (len(row) < len(header) and "".join(row).isspace()):  # spreadsheets leave empty rows
                continue
            if len(row) <= index or any(row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} columns")
            if delimiter == "\t" and _has_swallowed_rows(row[index], len(header)):
                raise csv.Error("a quotation mark opens in one row and closes in another")
            yield row[index]
    except csv.Error as error:
        line = reader.line_num + 1
        raise UserError(f"{name}, line {line}, is not valid CSV ({error}); quote that row's text") from None


def _has_swallowed_rows(cell: str, columns: int) -> bool:
    """TSV is often written without quoting, and its text may then begin with a quotation mark."""
    return 0 < cell.count("\t") == cell.count("\n") * (columns - 1) and "\n\t" not in cell


def parquet_rows(file: InputFile, column: str) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with file.open() as stream:
            source = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
            table = parquet.ParquetFile(source, buffer_size=_PARQUET_BATCH_BYTES, pre_buffer=False)
            if column not in table.schema_arrow.names:
                raise _no_column(file.name, column, table.schema_arrow.names)
            rows_per_batch = _rows_per_batch(table.metadata, file, column)

            def batches() -> Iterator[list[Any]]:
                return (batch[0].to_pylist() for batch in table.iter_batches(rows_per_batch, columns=[column]))

            # Rows may repeat one stored text, so only reading them tells their size. That is quick beside tokenizing.
            for size in accumulate(sum(len(str(row)) for row in batch) for batch in batches()):
                file.check_unpacked_size(size)
            for batch in batches():
                yield from batch
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{file.name} is not readable Parquet ({first_line(error)}); fetch it again") from None


def _rows_per_batch(metadata: Any, file: InputFile, column: str) -> int:
    """So few that a batch stays within the limit on unpacking, even if each row repeats all that its group stores."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    sizes = [1, *(each.total_uncompressed_size for each in chunks if each.path_in_schema.startswith(column))]
    file.check_unpacked_size(sum(sizes))
    usual = _PARQUET_BATCH_BYTES * metadata.num_rows // sum(sizes)
    return max(1, min(2**14, usual, min(limit.most for limit in file.limits) // max(sizes)))


def _no_column(where: str, column: str, names: Iterable[str]) -> UserError:
    listed = [name[:40] for name in islice(names, 12)]
    return UserError(f"{where} has no column {column!r}; pass --text-column, from {listed}")
