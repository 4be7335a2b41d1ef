"""Train sinusoidal, ALiBi and ALiBi with a pointer on 64 tokens, and score them on up to 1,024. Needs no download."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.experiments.budget import Budget
from alibi_plugin.options import positive
from alibi_plugin.workers import cores


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", type=Path, default=Path("demo"), metavar="DIR")
    parser.add_argument("--updates", type=positive, default=Budget.updates, metavar="N")


def run(args: Namespace) -> None:
    from alibi_plugin.experiments.demo import PLOT, RESULTS, run_demo
    from alibi_plugin.reporting.tables import number, print_table

    results, commands = run_demo(args.out, args.updates, cores())
    print("The commands that ran:\n")
    print("\n\n".join(map(str, commands)))
    print(
        f"\nPerplexity on {results[0].tokens:,} held-out tokens, after training at length {results[0].train_length}:\n"
    )
    rows: dict[int, dict[str, str]] = {}
    for result in results:
        rows.setdefault(result.length, {"length": str(result.length)})[result.method] = number(result.perplexity, 1)
    print_table(list(rows.values()), text_columns=0)
    print(f"\nWrote {args.out / RESULTS} and {args.out / PLOT}")
