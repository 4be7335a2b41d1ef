"""Tables with a row for each model and a column for each length, on stdout or in a file."""

from pathlib import Path
from typing import Any

from alibi_plugin.files import write_bytes
from alibi_plugin.reporting.aggregate import Curves, Estimate, has_seeds
from alibi_plugin.reporting.tables import as_csv, as_latex, as_markdown, number, print_table


def print_curves(title: str, found: Curves) -> None:
    header, *rows = _cells(found)
    print(_caption(title, found))
    print_table([dict(zip(header, row, strict=True)) for row in rows])


def title_of(quantity: str) -> str:
    return f"{quantity[0].upper()}{quantity[1:]} by length in tokens"


def write_curves(found: Curves, quantity: str, path: Path) -> None:
    """A CSV file is for programs, so it has a row for each value, unrounded."""
    if path.suffix.lower() == ".csv":
        rows: list[list[Any]] = [["model", "length", "seeds", quantity, "low", "high"]]
        for label, curve in found.items():
            for length, at in curve.items():
                values = [at.seeds, at.mean, *(at.seed_interval or (None, None))] if at else [0, None, None, None]
                rows.append([label, length, *values])
        text = as_csv(rows)
    else:
        form = as_latex if path.suffix.lower() == ".tex" else as_markdown
        text = form(_cells(found), _caption(title_of(quantity), found))
    write_bytes(path, text.encode())


def _caption(title: str, found: Curves) -> str:
    caption = f"{title}: mean ± 95% interval over seeds." if has_seeds(found) else f"{title}."
    if any(" [text B]" in label for label in found):
        caption += " Rows with different letters have different texts or tokenizers, and can't be compared."
    return caption


def _cells(found: Curves) -> list[list[str]]:
    lengths = sorted({length for curve in found.values() for length in curve})
    digits = _digits([each.mean for curve in found.values() for each in curve.values() if each])
    rows = [["Model", "Seeds", *(f"{length:,}" for length in lengths)]]
    for label, curve in found.items():
        seeds = "–".join(map(str, sorted({each.seeds for each in curve.values() if each})))
        rows.append([label, seeds, *(_cell(curve[each], digits) if each in curve else "" for each in lengths)])
    return rows if has_seeds(found) else [[row[0], *row[2:]] for row in rows]


def _digits(values: list[float]) -> int:
    least = min(map(abs, values), default=0)
    if 0 < least < 5 and max(values) < 20:
        return 3
    return 2 if least < 100 else 1


def _cell(estimate: Estimate | None, digits: int) -> str:
    if estimate is None:
        return "n/a"
    margin = "" if estimate.margin is None else f" ± {number(estimate.margin, digits)}"
    return number(estimate.mean, digits).replace("-", "−") + margin
