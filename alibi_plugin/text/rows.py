"""The text column of a table: JSON, JSON Lines, CSV or Parquet."""

import csv
import json
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from typing import IO, Any

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.text.containers import SourceFile, most_unpacked

logger = logging.getLogger(__name__)

_PARQUET_BATCH_BYTES = 2**24
_LINES_ABOVE_HEADER = 10


def json_rows(text: IO[str], name: str, column: str) -> Iterator[Any]:
    """One value on each line, or one array in the file. A row is an object, or the text itself."""
    lines = ((number, line) for number, line in enumerate(text, start=1) if line.strip())
    first = list(islice(lines, 1))
    try:
        values = [json.loads(line) for _, line in first]
    except (ValueError, RecursionError):  # so it goes on over several lines
        values = [_parsed(first[0][1] + text.read(), name, first[0][0])]
    values_in_turn = chain(values, (_parsed(line.lstrip("\ufeff"), name, number) for number, line in lines))
    opening = list(islice(values_in_turn, 2))
    arrays = (_rows_in(value, alone=len(opening) == 1) for value in chain(opening, values_in_turn))
    for number, row in enumerate(chain.from_iterable(arrays), 1):
        if isinstance(row, dict) and column not in row:
            strings = [key for key, cell in row.items() if isinstance(cell, str)]
            lists = [key for key, cell in row.items() if isinstance(cell, list)]
            if lists and not strings:
                raise list_refusal(f"{name}, row {number}", lists[0])
            raise _no_column(f"{name}, row {number},", column, strings or row)
        yield row[column] if isinstance(row, dict) else row


def _rows_in(value: Any, alone: bool) -> list[Any]:
    """A list of strings on each line holds one row's cells or words, not many rows."""
    return value if isinstance(value, list) and (alone or all(isinstance(row, dict) for row in value)) else [value]


def _parsed(text: str, name: str, line: int) -> Any:
    try:
        return json.loads(text.rstrip())
    except (ValueError, RecursionError) as error:
        line += getattr(error, "lineno", 1) - 1
        remedy = "give one array or one object on each line, or put a title above prose"
        raise UserError(f"{name}, line {line}, is not JSON; {remedy}") from None


def csv_rows(text: IO[str], name: str, column: str) -> Iterator[str]:
    """The header is the first line that names the column, and shows the delimiter."""
    csv.field_size_limit(2**31 - 1)
    above, delimiters = [], "\t,;|" if ".tsv" in name.lower() else ",;\t|"
    for line in islice(text, _LINES_ABOVE_HEADER):
        above.append(line)
        for delimiter in delimiters:
            header = [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter), [])]
            spelt = column if column in header else next((c for c in header if c.lower() == column.lower()), None)
            if spelt is not None:
                if any(each.strip(f"\n {delimiter}") and not each.startswith("sep=") for each in above[:-1]):
                    logger.warning(
                        "%s: line %d is taken for the header, and all above it is left out", name, len(above)
                    )
                return _cells(csv.reader(text, delimiter=delimiter, strict=True), header, spelt, name, len(above))
    raise _no_column(name, column, next(csv.reader(above), []))


def _cells(reader: Any, header: list[str], column: str, name: str, lines_above: int) -> Iterator[str]:
    try:
        for row in reader:
            if any(row) and not (len(row) < len(header) and "".join(row).isspace()):  # spreadsheets leave empty rows
                if len(row) <= header.index(column) or any(row[len(header) :]):
                    raise csv.Error(f"{len(row)} cells under {len(header)} columns")
                if reader.dialect.delimiter == "\t" and _has_swallowed_rows(row[header.index(column)], len(header)):
                    raise csv.Error("a quotation mark opens in one row and closes in another")
                yield row[header.index(column)]
    except csv.Error as error:
        line = lines_above + reader.line_num
        raise UserError(f"{name}, line {line}, is not valid CSV ({error}); quote that row's text") from None


def _has_swallowed_rows(cell: str, columns: int) -> bool:
    """TSV is often written without quoting, and its text may then begin with a quotation mark."""
    return 0 < cell.count("\t") == cell.count("\n") * (columns - 1) and "\n\t" not in cell


def parquet_rows(file: SourceFile, column: str) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    try:
        with file.open() as stream:
            source = stream if stream.seekable() else pyarrow.BufferReader(stream.read())
            table = parquet.ParquetFile(source, buffer_size=_PARQUET_BATCH_BYTES, pre_buffer=False)
            if column not in table.schema_arrow.names:
                raise _no_column(file.name, column, table.schema_arrow.names)
            batches = partial(table.iter_batches, _rows_per_batch(table.metadata, file, column), columns=[column])
            # Rows may repeat one stored text, so only reading them tells their size. That is quick beside tokenizing.
            for size in accumulate(sum(len(str(row)) for row in batch[0].to_pylist()) for batch in batches()):
                file.check_unpacked_size(size)
            for batch in batches():
                yield from batch[0].to_pylist()
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise UserError(f"{file.name} is not readable Parquet ({first_line(error)}); fetch it again") from None


def _rows_per_batch(metadata: Any, file: SourceFile, column: str) -> int:
    """So few that a batch stays within the limit on unpacking, even if each row repeats all that its group stores."""
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    chunks = (group.column(index) for group in groups for index in range(group.num_columns))
    sizes = [1, *(each.total_uncompressed_size for each in chunks if each.path_in_schema.startswith(column))]
    file.check_unpacked_size(sum(sizes))
    usual = _PARQUET_BATCH_BYTES * metadata.num_rows // sum(sizes)
    return max(1, min(2**14, usual, most_unpacked(file.path.stat().st_size) // max(sizes)))


def list_refusal(where: str, column: str) -> UserError:
    return UserError(
        f"{where} has no text in {column!r} but a list, such as the turns of a chat; "
        "join each row's list into one string, in the form that the model should learn"
    )


def _no_column(where: str, column: str, names: Iterable[str]) -> UserError:
    listed = [name[:40] for name in islice(names, 12)]
    return UserError(f"{where} has no column {column!r}; pass --text-column, from {listed}")
