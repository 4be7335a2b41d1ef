"""Tables of results on stdout."""

import csv
import io
import re
import sys
from collections.abc import Sequence
from typing import Any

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
    return "" if value is None else f"{value:z,.{digits}f}"


def interval(bounds: Sequence[float] | None, digits: int = 2) -> str:
    return "" if bounds is None else " to ".join(number(bound, digits) for bound in bounds)


Rows = Sequence[Sequence[Any]]  # the first is the header

_LATEX = {
    **{each: rf"\{each}" for each in "#$%&_{}"},
    "\\": r"\textbackslash{}",
    "^": r"\textasciicircum{}",
    "~": r"\textasciitilde{}",
    "`": r"\textasciigrave{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "*": "{*}",
    "-": "-{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "×": r"$\times$",
    "−": "$-$",
    "÷": r"$\div$",
    "→": r"$\to$",
}
_RULES = ("toprule", "midrule", "bottomrule")


def as_csv(rows: Rows, suffix: str = ".csv") -> str:
    writer = csv.writer(text := io.StringIO(), "excel-tab" if suffix == ".tsv" else "excel")
    writer.writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def as_markdown(rows: Rows, caption: str) -> str:
    def escaped(cell: str) -> str:
        return re.sub(r"[\\`*_\[\]<>|~&$]", r"\\\g<0>", _on_one_line(cell))

    header, *body = (f"| {' | '.join(map(escaped, row))} |" for row in rows)
    return "\n".join([escaped(caption), "", header, "|---|" + "--:|" * (len(rows[0]) - 1), *body, ""])


def as_latex(rows: Rows, caption: str) -> str:
    """A `tabular` for \\input, with booktabs's rules where that is loaded."""
    header, *body = (
        " & ".join(_on_one_line(cell).translate(str.maketrans(_LATEX)) for cell in row) + r" \\" for row in rows
    )
    rules = "".join(rf"\providecommand{{\{rule}}}{{\hline}}" for rule in _RULES)
    begin = rf"\begin{{tabular}}{{l{'r' * (len(rows[0]) - 1)}}}"
    lines = [f"% {_on_one_line(caption)}", f"{rules}%", begin, r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}%", ""])


def _on_one_line(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _inert(cell: Any) -> Any:
    """A spreadsheet would run a name such as =A1 as a formula."""
    return "'" + cell if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell
