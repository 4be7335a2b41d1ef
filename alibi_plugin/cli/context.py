"""Measure what checkpoints gain from more context, on the same targets."""

from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.evaluation.protocol import DEFAULT_MULTIPLES, DEFAULT_TARGETS
from alibi_plugin.options import numbers, positive


def add_arguments(parser: ArgumentParser) -> None:
    add, multiples = parser.add_argument, f"{DEFAULT_MULTIPLES[0]} to {DEFAULT_MULTIPLES[-1]}"
    arguments.add_models(parser)
    arguments.add_source(parser)
    lengths = f"of the context; gains are over the shortest (default: {multiples} times the first's training length)"
    add("--lengths", type=numbers, metavar="128,512", help=lengths)
    add("--targets", type=positive, default=DEFAULT_TARGETS, metavar="N", help="spread over the text")
    add("--json", type=Path, metavar="F", help="write the results here, row by row")
    add("--plot", type=Path, metavar="F", help=".png, .svg or .pdf")
    arguments.add_scoring_options(parser, "the control, and choosing the cache's settings")


def run(args: Namespace) -> None:
    """If it is interrupted, the table and the JSON hold the rows that finished."""
    protocol = arguments.protocol(args, lengths=args.lengths and sorted(args.lengths))
    source = replace(arguments.source(args), other_text=args.other_text)
    arguments.check_files([("--json", args.json), ("--plot", args.plot)], args.path, source.paths())
    arguments.import_user_dir(args)

    from alibi_plugin.devices import choose_device, joined_ranks
    from alibi_plugin.evaluation.context import ContextResult
    from alibi_plugin.evaluation.jobs import checked_jobs, context_results
    from alibi_plugin.evaluation.results import saved_as_they_come
    from alibi_plugin.files import only_writer_of
    from alibi_plugin.reporting.columns import print_context
    from alibi_plugin.reporting.plots import by_checkpoint, plot_context

    jobs = checked_jobs(args.path, args.position, source, protocol, True, args.trust_remote_code)
    rows: list[ContextResult] = []
    with joined_ranks(choose_device(args.device)) as ranks:
        json, plot = (args.json, args.plot) if ranks.rank == 0 else (None, None)
        try:
            with only_writer_of([json, plot]), saved_as_they_come(json, rows) as save:
                for row in context_results(jobs, protocol, args.targets, arguments.model_options(args), ranks):
                    rows += [row] if ranks.rank == 0 else []
                    save()
            if args.plot and rows:
                plot_context(by_checkpoint(rows), args.plot)
        finally:
            if rows:
                print_context(rows)
