"""Measure what checkpoints gain from more context, on the same targets. Gains are over the shortest length."""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from contextlib import suppress
from functools import partial

from alibi_plugin.cli import scoring
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import DEFAULT_TARGETS
from alibi_plugin.options import positive

_OUTPUTS = {
    "json": "write the results here, row by row",
    "plot": ".png, .svg or .pdf",
    "depth_plot": "a heat map of --depths",
}


def _depths(text: str) -> list[float]:
    with suppress(ValueError):
        if all(0 <= float(part) <= 1 for part in text.split(",")):
            return sorted({abs(float(part)) for part in text.split(",")})
    raise ArgumentTypeError(f"{text!r} is not a list of numbers from 0 to 1 such as 0,0.5,1")


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--targets", type=positive, default=DEFAULT_TARGETS, metavar="N", help="tokens to score")
    retrieval = "also measure retrieval, with a repeated span's first copy at each of these places in the window"
    parser.add_argument("--depths", type=_depths, metavar="0,0.5,1", help=retrieval)
    scoring.add_arguments(parser, _OUTPUTS, without=("stride", "stream", "isolate_documents", "first_tokens"))


def run(args: Namespace) -> None:
    if args.depth_plot and not args.depths:
        raise UserError("--depth-plot has nothing to show without --depths; add --depths 0,0.5,1")
    sweeps = scoring.planned_sweeps(args, _OUTPUTS, with_control=True)

    from alibi_plugin.evaluation.context import context_rows
    from alibi_plugin.evaluation.results import ContextResult
    from alibi_plugin.reporting import columns, plots

    def write_files(rows: list[ContextResult]) -> None:
        if args.plot:
            plots.plot_context(rows, args.plot)
        if args.depth_plot:
            plots.plot_needles([each for row in rows for each in row.needles], args.depth_plot)

    rows_of = partial(context_rows, targets=args.targets, depths=args.depths or ())
    scoring.score(args, _OUTPUTS, sweeps, rows_of, write_files, columns.print_context)
