"""Train three small models at 64 tokens, and score them at up to 1,024. Needs no download."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import check_fairseq
from alibi_plugin.experiments.options import Budget


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR", help="the folder to write")
    arguments.add_options(parser, Budget, only=("updates",))


def run(args: Namespace) -> None:
    from alibi_plugin.experiments.demo import LENGTH, PLOT, RESULTS, run_demo
    from alibi_plugin.reporting.aggregate import by_model, curves
    from alibi_plugin.reporting.curve_tables import print_curves

    check_fairseq("training")
    rows, commands = run_demo(args.out, args.updates)
    print("The commands that ran:", *commands, sep="\n\n", end="\n\n")
    title = f"Perplexity on {rows[0].tokens:,} held-out tokens by length, after training at length {LENGTH}"
    print_curves(title, curves(by_model(rows)))
    print(f"\nWrote {args.out / RESULTS} and {args.out / PLOT}")
