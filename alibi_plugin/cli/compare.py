"""Train position methods with the same data, seeds and budget, and draw the paper's figures."""

import shlex
from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError, check_length
from alibi_plugin.experiments.budget import Budget
from alibi_plugin.options import DEFAULT_SPLIT
from alibi_plugin.workers import cores

_OURS_TO_SET = ("--position", "--seed", "--save-dir", "--tokens-per-sample", "--max-update", "--max-tokens")


def add_arguments(parser: ArgumentParser) -> None:
    add, positive, numbers = parser.add_argument, arguments.positive, arguments.numbers
    add("data", metavar="DATA", help="a prepared corpus")
    add("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
    methods = "methods; alibi+pointer adds a switch, rotary+base=500 an option, and sinusoidal@128 trains at 128"
    add("--positions", type=arguments.names, default=["alibi", "sinusoidal"], metavar="A,B", help=methods)
    add("--train-length", type=positive, default=64, metavar="L")
    add("--seeds", type=numbers, default=[1], metavar="1,2,3")
    add("--repeat", type=arguments.names, metavar="A,B", help="only these --positions get more than the first seed")
    add("--arch", default=Budget.arch)
    add("--updates", type=positive, default=Budget.updates, metavar="N")
    add("--tokens-per-update", type=positive, default=Budget.tokens_per_update, metavar="N")
    add("--lr", type=float, default=Budget.lr, help="Adam's peak rate")
    add("--train-flags", default="", metavar="TEXT", help="more for fairseq-train, as --train-flags='--dropout 0'")
    add("--split", default=DEFAULT_SPLIT)
    add("--lengths", type=numbers, metavar="64,256", help="to score at (default: L to 32L)")
    add("--sliding-lengths", type=numbers, metavar="64,256", help="to score at stride 1 (default: L to 4L)")
    add("--sliding-tokens", type=int, default=20_000, metavar="N", help="at stride 1; 0 for none")
    add("--no-cost", action="store_true", help="skip measuring speed and memory, which needs an idle machine")
    add("--jobs", type=positive, default=1, metavar="N", help="runs side by side, sharing the cores")
    arguments.add_user_dir(parser)


def run(args: Namespace) -> None:
    arguments.import_user_dir(args)

    from alibi_plugin.data.corpus import read_split
    from alibi_plugin.experiments.compare import Comparison, Run
    from alibi_plugin.experiments.figures import print_report, write_report

    user_dir = args.user_dir or Budget.user_dir
    budget = Budget(args.data, args.arch, args.updates, args.tokens_per_update, args.lr, user_dir, _train_flags(args))
    methods = [_method(entry, args.train_length) for entry in args.positions]
    repeated = [_method(entry, args.train_length) for entry in args.repeat or args.positions]
    if not set(repeated) <= set(methods):
        raise UserError("--repeat names a method that --positions does not; add it there")
    runs = [
        Run(*method, seed, args.out)
        for seed in args.seeds
        for method in (methods if seed == args.seeds[0] else repeated)
    ]
    lengths = args.lengths or [args.train_length << step for step in range(6)]
    sliding_lengths = args.sliding_lengths or [args.train_length << step for step in range(3)]
    for _, length in methods:
        budget.check(length)
    for length in (*lengths, *sliding_lengths):
        check_length(length, "each length")
    if args.sliding_tokens < 0:
        raise UserError("--sliding-tokens can't be negative; use 0 for none")
    read_split(args.data, args.split)  # a missing split should not wait until after training

    comparison = Comparison(
        budget, list(dict.fromkeys(runs)), lengths, sliding_lengths, args.sliding_tokens, args.split, not args.no_cost
    )
    outcomes = comparison.carry_out(args.jobs, cores())
    written = write_report(outcomes, args.out)
    print_report(outcomes)
    print("Wrote", ", ".join(map(str, written)))


def _method(entry: str, default_length: int) -> tuple[str, int]:
    from alibi_plugin.network.variant import Variant

    name, at, length = entry.partition("@")
    if at and not length.isdecimal():
        raise UserError(f"{entry!r} has no length after its @; write it as in sinusoidal@128")
    return str(Variant.parse(name)), int(length) if at else default_length


def _train_flags(args: Namespace) -> tuple[str, ...]:
    try:
        flags = tuple(shlex.split(args.train_flags))
    except ValueError as error:
        raise UserError(f"--train-flags can't be split into words ({error}); check its quotes") from None
    for flag in flags:
        if flag.partition("=")[0] in _OURS_TO_SET:
            raise UserError(f"compare sets {flag} for each run; use its own options instead of --train-flags")
    return flags
