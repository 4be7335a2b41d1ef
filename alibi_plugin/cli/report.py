"""Turn saved results into Markdown, CSV and LaTeX tables, and a plot for a paper."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError

_TABLES = (".md", ".csv", ".tex")
_QUANTITIES = {
    "perplexity": "perplexity",
    "word-perplexity": "perplexity per word",
    "bits-per-byte": "bits per byte",
    "gain": "change in perplexity (%)",
    "control-gain": "change in the control (%)",
}


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("results", type=Path, nargs="+", metavar="RESULTS.json", help="from eval, context, compare or demo")
    add("--table", type=Path, action="append", metavar="F", help=f"{', '.join(_TABLES)}; repeat it for several")
    add("--plot", type=Path, metavar="F", help=".pdf with embedded fonts, .svg or .png")
    add("--metric", choices=list(_QUANTITIES), help="default: perplexity, or bits per byte if only those compare")
    add("--section", choices=("results", "context", "first_tokens"), default="results", help="of compare's file")
    add("--rename", nargs=2, action="append", metavar=("OLD", "NEW"), help="a model's label; repeat it for several")
    add("--width", type=float, default=3.25, metavar="INCHES", help="of the plot")


def run(args: Namespace) -> None:
    tables = args.table or []
    if odd := [path for path in tables if path.suffix.lower() not in _TABLES]:
        raise UserError(f"--table {odd[0]} has no known format; end the name with {', '.join(_TABLES)}")
    if not 2 <= args.width <= 20:
        raise UserError(f"--width is in inches, from 2 to 20, not {args.width:g}; a column has about 3.25")
    arguments.check_files([*(("--table", path) for path in tables), ("--plot", args.plot)], inputs=args.results)

    from alibi_plugin.reporting.aggregate import by_model, count_texts, curves, saved_rows
    from alibi_plugin.reporting.curve_tables import print_curves, title_of, write_curves
    from alibi_plugin.reporting.plots import plot_for_paper

    rows = saved_rows(args.results, args.section)
    has_bits = all(row.bits_per_byte for row in rows if row.tokens)
    only_bits_compare = has_bits and count_texts(rows, "bits_per_byte") < count_texts(rows, "perplexity")
    metric = args.metric or ("bits-per-byte" if only_bits_compare else "perplexity")
    field = metric.replace("-", "_")
    found = _renamed(curves(by_model(rows, field), field), args.rename)
    if not any(estimate for curve in found.values() for estimate in curve.values()):
        raise UserError(f"these results have no {metric}; choose another --metric or --section")
    for path in tables:
        write_curves(found, _QUANTITIES[metric], path)
    if args.plot:
        plot_for_paper(found, _QUANTITIES[metric], args.plot, args.width)
    print_curves(title_of(_QUANTITIES[metric]), found)


def _renamed(curves: dict[str, Any], pairs: list[list[str]] | None) -> dict[str, Any]:
    names = dict(pairs or [])
    if unknown := names.keys() - curves.keys():
        raise UserError(f"--rename finds no model {min(unknown)!r}; the labels are {', '.join(map(repr, curves))}")
    marks = {label: "".join(re.findall(r" \[text \w+\]$", label)) for label in names}  # no new label may lose its mark
    renamed = {names[label] + marks[label] if label in names else label: curve for label, curve in curves.items()}
    if len(renamed) < len(curves):
        raise UserError("--rename gives two models one label; choose different ones")
    return renamed
