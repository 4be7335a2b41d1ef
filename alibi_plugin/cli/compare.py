"""Train position methods, or settings of any flag, on the same data, seeds and budget, and draw the figures."""

import re
import shlex
from argparse import ArgumentError, ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.protocol import DEFAULT_TARGETS
from alibi_plugin.experiments.budget import Budget
from alibi_plugin.files import printable
from alibi_plugin.options import DEFAULT_SPLIT, check_length, names, numbers, positive
from alibi_plugin.workers import cores

_OURS_TO_SET = ("--position", "--seed", "--save-dir", "--tokens-per-sample", "--max-update", "--max-tokens")


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", metavar="DATA", help="a prepared corpus")
    add("--out", type=Path, required=True, metavar="DIR", help="run the same command again to resume")
    methods = "such as alibi+pointer, alibi+cache, rotary+base=500+yarn; sinusoidal@128 trains that one at 128"
    add("--positions", type=names, metavar="A,B", help=f"{methods} (default: alibi,sinusoidal)")
    sweep = "one setting of a sweep, such as 'W=32: --attention-window 32'; repeat it for each (default method: alibi)"
    add("--sweep", action="append", default=None, metavar="'LABEL: FLAGS'", help=sweep)
    add("--train-length", type=positive, default=64, metavar="L")
    add("--seeds", type=numbers, default=[1], metavar="1,2,3")
    add("--repeat", type=names, metavar="A,B", help="only these --positions get more than the first seed")
    add("--arch", default=Budget.arch)
    add("--updates", type=positive, default=Budget.updates, metavar="N")
    add("--tokens-per-update", type=positive, default=Budget.tokens_per_update, metavar="N")
    add("--lr", type=float, default=Budget.lr, help="Adam's peak rate")
    add("--train-flags", default="", metavar="TEXT", help="more for fairseq-train, as --train-flags='--dropout 0'")
    add("--split", default=DEFAULT_SPLIT)
    add("--lengths", type=numbers, metavar="64,256", help="to score at (default: L to 32L)")
    add("--first-tokens", type=positive, metavar="N", help="score only the split's first N tokens at --lengths")
    add("--sliding-lengths", type=numbers, metavar="64,256", help="to score at stride 1 (default: L to 4L)")
    add("--sliding-tokens", type=int, default=20_000, metavar="N", help="at stride 1; 0 for none")
    add("--context", action="store_true", help="also run `alibi-lm context` on each model, at --lengths")
    add("--context-targets", type=positive, metavar="N", help=f"its --targets (default: {DEFAULT_TARGETS})")
    add("--no-cost", action="store_true", help="skip measuring speed and memory, which needs an idle machine")
    add("--jobs", type=positive, default=1, metavar="N", help="runs side by side, sharing the cores")
    arguments.add_user_dir(parser)


def run(args: Namespace) -> None:
    arguments.refuse_idle_options(args, {"context_targets": ("--context", args.context)})
    arguments.import_user_dir(args)

    from alibi_plugin.data.corpus import read_split
    from alibi_plugin.evaluation.passages import Passages
    from alibi_plugin.experiments.compare import Comparison, Run
    from alibi_plugin.experiments.figures import print_report, write_report

    user_dir = args.user_dir or Budget.user_dir
    flags = _flags(args.train_flags, "--train-flags", _OURS_TO_SET)
    budget = Budget(args.data, args.arch, args.updates, args.tokens_per_update, args.lr, user_dir, flags)
    settings = _sweep(args.sweep or [])
    args.positions = args.positions or (["alibi"] if args.sweep else ["alibi", "sinusoidal"])
    methods = [_method(entry, args.train_length) for entry in args.positions]
    repeated = [_method(entry, args.train_length) for entry in args.repeat or args.positions]
    if not set(repeated) <= set(methods):
        raise UserError("--repeat names a method that --positions does not; add it there")
    runs = [
        Run(position, own_length or length, seed, args.out, scored_with, own_flags, label)
        for seed in args.seeds
        for position, length, scored_with in (methods if seed == args.seeds[0] else repeated)
        for label, (own_length, own_flags) in settings.items()
    ]
    lengths = args.lengths or [args.train_length << step for step in range(6)]
    sliding_lengths = args.sliding_lengths or [args.train_length << step for step in range(3)]
    for each in runs:
        budget.check(each.length)
    for length in (*lengths, *sliding_lengths):
        check_length(length, "each length")
    if args.sliding_tokens < 0:
        raise UserError("--sliding-tokens can't be negative; use 0 for none")
    if args.split == "valid" and any("cache" in each.scored_with for each in runs):
        raise UserError("+cache chooses its settings on the valid split, so it can't be scored there; add --split test")
    text = read_split(args.data, args.split)  # a missing or short split should not wait until after training
    targets = args.context_targets or DEFAULT_TARGETS if args.context else 0
    if targets:
        Passages.of(text, None, [*lengths, *(run.length for run in runs)], 1)

    for each in runs if args.sweep else ():  # nor should a mistake in the last setting
        if each.seed == args.seeds[0]:
            _check_setting(each.label, each.words(budget, each.folder)[1:])

    unique, cost = list(dict.fromkeys(runs)), not args.no_cost
    comparison = Comparison(
        budget, unique, lengths, sliding_lengths, args.sliding_tokens, args.split, cost, targets, args.first_tokens
    )
    outcomes = comparison.carry_out(args.jobs, cores())
    written = write_report(outcomes, args.out)
    print_report(outcomes)
    print("Wrote", ", ".join(map(str, written)))


def _method(entry: str, default_length: int) -> tuple[str, int, tuple[str, ...]]:
    """What to train, at which length, and what to change when it is scored."""
    from alibi_plugin.evaluation.protocol import ROPE_SCALINGS
    from alibi_plugin.experiments.compare import SCORING_PARTS
    from alibi_plugin.network.variant import Variant
    from alibi_plugin.positions import Rotary, position_class

    name, at, length = entry.partition("@")
    if at and not length.isdecimal():
        raise UserError(f"{entry!r} has no length after its @; write it as in sinusoidal@128")
    parts = name.split("+")
    variant = Variant.parse("+".join(part for part in parts if part not in SCORING_PARTS), also=SCORING_PARTS)
    method, scalings = position_class(variant.position), set(parts) & set(ROPE_SCALINGS)
    if len(scalings) > issubclass(method, Rotary) or ("interpolate-slopes" in parts and not method.has_slopes):
        raise UserError(f"{entry!r} can't be scored so; rotary takes one rope scaling, and alibi interpolate-slopes")
    return str(variant), int(length) if at else default_length, tuple(part for part in SCORING_PARTS if part in parts)


def _sweep(entries: list[str]) -> dict[str, tuple[int | None, tuple[str, ...]]]:
    """By label: the training length, if it sets one, and its other flags."""
    settings: dict[str, tuple[int | None, tuple[str, ...]]] = {}
    for entry in entries:
        found = re.fullmatch(r"\s*(\S.*?)\s*:\s*(-.*)?", entry, re.DOTALL)
        if found is None or found[1] in settings:
            raise UserError(f"--sweep {entry!r} needs a label of its own; write it as 'W=32: --attention-window 32'")
        parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
        parser.add_argument("--tokens-per-sample", type=positive)
        try:
            length, others = parser.parse_known_args(_flags(found[2] or "", "--sweep", _OURS_TO_SET[:3]))
        except ArgumentError as error:
            raise UserError(f"--sweep {entry!r} has a bad {error}; correct it") from None
        settings[printable(found[1])] = length.tokens_per_sample, tuple(others)
    return settings or {"": (None, ())}


def _check_setting(label: str, words: list[str]) -> None:
    from alibi_plugin.training.rehearsal import plan_training

    try:
        plan_training(words)
    except UserError as error:
        raise UserError(f"in the --sweep {label!r}: {error}") from None


def _flags(text: str, option: str, refused: tuple[str, ...]) -> tuple[str, ...]:
    try:
        flags = tuple(shlex.split(text))
    except ValueError as error:
        raise UserError(f"{option} can't be split into words ({error}); check its quotes") from None
    for flag in flags:
        if flag.partition("=")[0] in refused:
            raise UserError(f"compare sets {flag} for each run; use its own options instead of {option}")
    return flags
