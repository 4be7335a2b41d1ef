"""Measure what checkpoints gain from more context, on the same targets. Gains are over the shortest length."""

from argparse import ArgumentParser, Namespace
from functools import partial

from alibi_plugin.cli import scoring
from alibi_plugin.evaluation.options import DEFAULT_TARGETS
from alibi_plugin.options import positive

_OUTPUTS = {"json": "write the results here, row by row", "plot": ".png, .svg or .pdf"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--targets", type=positive, default=DEFAULT_TARGETS, metavar="N", help="spread over the text")
    scoring.add_arguments(parser, _OUTPUTS, without=("stride", "stream", "isolate_documents", "first_tokens"))


def run(args: Namespace) -> None:
    sweeps = scoring.planned_sweeps(args, _OUTPUTS, with_control=True)

    from alibi_plugin.evaluation.context import context_rows
    from alibi_plugin.evaluation.results import Result
    from alibi_plugin.reporting import columns, plots

    def write_files(rows: list[Result]) -> None:
        if args.plot:
            plots.plot_context(rows, args.plot)

    rows_of = partial(context_rows, targets=args.targets)
    scoring.score(args, _OUTPUTS, sweeps, rows_of, write_files, columns.print_context)
