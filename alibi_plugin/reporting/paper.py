"""Curves as a paper's table and figure."""

from collections.abc import Mapping
from pathlib import Path
from textwrap import fill
from typing import Any

from alibi_plugin.files import write_bytes
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.aggregate import Curve, Value
from alibi_plugin.reporting.tables import as_csv, as_latex, as_markdown, number

Curves = Mapping[str, Curve]

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))  # with the markers, these do without colour
_LABEL_CHARACTERS_AN_INCH = 18
_STYLE: dict[str, Any] = {"font.size": 8, "legend.fontsize": 7, "lines.linewidth": 1.1, "lines.markersize": 3.5}
_STYLE |= {"savefig.dpi": 300, "svg.fonttype": "path"}


def caption(curves: Curves, quantity: str) -> str:
    averages = any(value and value.seeds > 1 for curve in curves.values() for value in curve.values())
    text = f"{quantity.capitalize()} by length in tokens" + (": mean ± 95% interval over seeds." if averages else ".")
    apart = " Rows with different letters have different texts or tokenizers, and can't be compared."
    return text + apart * any(" [text B]" in label for label in curves)


def table(curves: Curves) -> list[list[str]]:
    lengths = sorted({length for curve in curves.values() for length in curve})
    values = [value for curve in curves.values() for value in curve.values() if value]
    least = min(abs(value.mean) for value in values)
    digits = 3 if 0 < least < 5 and max(value.mean for value in values) < 20 else 2 if least < 100 else 1
    rows = [["Model", "Seeds", *(f"{length:,}" for length in lengths)]]
    for label, curve in curves.items():
        seeds = "–".join(map(str, sorted({value.seeds for value in curve.values() if value})))
        rows.append([label, seeds, *(_cell(curve[each], digits) if each in curve else "" for each in lengths)])
    return rows if any(value.seeds > 1 for value in values) else [[row[0], *row[2:]] for row in rows]


def _cell(value: Value | None, digits: int) -> str:
    if value is None:
        return "n/a"
    margin = "" if value.margin is None else f" ± {number(value.margin, digits)}"
    return number(value.mean, digits).replace("-", "−") + margin


def write_table(curves: Curves, quantity: str, path: Path) -> None:
    """A CSV file is for programs, so it has a row for each value, unrounded."""
    if path.suffix.lower() != ".csv":
        form = as_latex if path.suffix.lower() == ".tex" else as_markdown
        return write_bytes(path, form(table(curves), caption(curves, quantity)).encode())
    rows: list[list[Any]] = [["model", "length", "seeds", quantity, "low", "high"]]
    for label, curve in curves.items():
        for length, value in curve.items():
            ends = _interval(value) if value else None
            rows.append([label, length, value.seeds if value else 0, value and value.mean, *(ends or (None, None))])
    return write_bytes(path, as_csv(rows).encode())


def _interval(value: Value) -> tuple[float, float] | None:
    return None if value.margin is None else (value.mean - value.margin, value.mean + value.margin)


def write_figure(curves: Curves, quantity: str, path: Path, inches: float) -> None:
    longest = max(map(len, curves)) + 6
    columns = max(1, min(len(curves), int(inches * _LABEL_CHARACTERS_AN_INCH / longest)))
    height = min(0.62 * inches, 2.8) + 0.16 * -(-len(curves) // columns)
    with charts.chart(path, size=(inches, height), style=_STYLE) as (axes,):
        for index, curve in enumerate(curves.values()):
            points = [(length, value.mean, _interval(value)) for length, value in curve.items() if value]
            charts.draw_curve(axes, points, index)
            axes.lines[-1].set(linestyle=_DASHES[index % len(_DASHES)], markerfacecolor="white" if index % 2 else None)
        lengths = sorted({length for curve in curves.values() for length in curve})
        charts.log_x(axes, lengths[:: -(-len(lengths) // max(2, int(2 * inches)))], "length in tokens")
        charts.wide_range_y(axes, quantity)
        labels = [fill(label, int(inches * _LABEL_CHARACTERS_AN_INCH) - 12) for label in curves]
        axes.figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns, handlelength=3.2)
