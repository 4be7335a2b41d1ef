"""Turn saved results or save folders into Markdown, CSV and LaTeX tables, and a plot for a paper."""

import re
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.options import METRICS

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
    add("results", type=Path, nargs="+", metavar="RESULTS", help="JSON of eval, context or compare; or save folders")
    add("--table", type=Path, action="append", metavar="FILE", help=f"{', '.join(_TABLES)}; repeatable")
    add("--plot", type=Path, metavar="FILE", help=".pdf with embedded fonts, .svg or .png")
    add("--metric", choices=list(_QUANTITIES), help="default: perplexity, or bits per byte if only those compare")
    add("--section", choices=("results", "context", "first_tokens"), default="results", help="in compare's file")
    add("--rename", nargs=2, action="append", metavar=("OLD", "NEW"), help="give a model another label")
    add("--baseline", metavar="LABEL", help="show each other model's difference from this model, paired by seed")
    add("--width", type=float, metavar="INCHES", help="the plot's width (default: 3.25, and 6.75 for save folders)")


def run(args: Namespace) -> None:
    tables = args.table or []
    if odd := [path for path in tables if path.suffix.lower() not in _TABLES]:
        raise UserError(f"--table {odd[0]} has no known format; end the name with {', '.join(_TABLES)}")
    if args.width is not None and not 2 <= args.width <= 20:
        raise UserError(f"--width is in inches, from 2 to 20, not {args.width:g}; a column has about 3.25")
    files = [path for path in args.results if not path.is_dir()]  # a table may go into a save folder
    arguments.check_files([*(("--table", path) for path in tables), ("--plot", args.plot)], inputs=files)

    from alibi_plugin.reporting import plots
    from alibi_plugin.reporting.aggregate import averaged, differences
    from alibi_plugin.reporting.curve_tables import print_curves, title_of, write_curves
    from alibi_plugin.reporting.training_curves import last_losses, read_runs

    for path in (path for path in files if path.name == METRICS):
        raise UserError(f"{path} is a run's metrics file; give its folder")
    if are_runs := files != args.results:
        if args.metric or args.section != "results" or files:
            raise UserError("save folders go with neither results files, --metric nor --section; report them apart")
        split, runs = read_runs(args.results)
        runs, quantity = _renamed(runs, args.rename), f"last {split} loss in nats"
        models = last_losses(runs, are_paired=bool(args.baseline))
    else:
        quantity, models, trained_at = _of_results(args)
    if args.baseline:
        quantity, models = f"{quantity} minus {args.baseline}'s", differences(models, args.baseline)
    found = {label: averaged(each) for label, each in models.items()}
    for path in tables:
        write_curves(found, quantity, path)
    if args.plot and are_runs:
        plots.plot_training(runs, f"{split} loss", args.plot, args.width or 6.75)
    elif args.plot:
        plots.plot_for_paper(found, quantity, args.plot, args.width or 3.25, trained_at, bool(args.baseline))
    print_curves(title_of(quantity), found)


def _of_results(args: Namespace) -> tuple[str, dict[str, Any], set[int]]:
    """The quantity, each model's figures by seed, and the training lengths."""
    from alibi_plugin.reporting.aggregate import by_model, by_seed, count_texts, saved_rows

    rows = saved_rows(args.results, args.section)
    has_bits = all(row.bits_per_byte for row in rows if row.tokens)
    only_bits_compare = has_bits and count_texts(rows, "bits_per_byte") < count_texts(rows, "perplexity")
    metric = args.metric or ("bits-per-byte" if only_bits_compare else "perplexity")
    field = metric.replace("-", "_")
    models = {label: by_seed(own, field) for label, own in _renamed(by_model(rows, field), args.rename).items()}
    if not any(any(each.values()) for each in models.values()):
        raise UserError(f"these results have no {metric}; choose another --metric or --section")
    return _QUANTITIES[metric], models, {row.train_length for row in rows}


def _renamed(curves: dict[str, Any], pairs: list[list[str]] | None) -> dict[str, Any]:
    names = dict(pairs or [])
    if unknown := names.keys() - curves.keys():
        raise UserError(f"--rename finds no model {min(unknown)!r}; the labels are {', '.join(map(repr, curves))}")
    marks = {label: "".join(re.findall(r" \[text \w+\]$", label)) for label in names}  # no new label may lose its mark
    renamed = {names[label] + marks[label] if label in names else label: curve for label, curve in curves.items()}
    if len(renamed) < len(curves):
        raise UserError("--rename gives two models one label; choose different ones")
    return renamed
