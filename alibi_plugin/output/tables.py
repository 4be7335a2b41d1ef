"""Tables of results on stdout."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text


def print_table(rows: Sequence[dict[str, str]], text_columns: int = 1) -> None:
    """Columns that are empty in every row are left out. The first `text_columns` are aligned left."""
    names = dict.fromkeys(name for row in rows for name in row)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    shown = [(index, name) for index, name in enumerate(names) if any(row.get(name) for row in rows)]
    for index, name in shown:
        table.add_column(Text(name), justify="left" if index < text_columns else "right", no_wrap=True)
    for row in rows:
        table.add_row(*(Text(row.get(name, "")) for _, name in shown))  # as Text, so that [brackets] stay text
    # As wide as it needs: a narrow terminal may wrap a line, but must never cut digits off.
    Console(file=sys.stdout, width=10_000).print(table)


def number(value: float | None, digits: int = 2) -> str:
    return "" if value is None else f"{value:,.{digits}f}"


def interval(bounds: Sequence[float] | None, digits: int = 2) -> str:
    return "" if bounds is None else " to ".join(number(bound, digits) for bound in bounds)
