"""Train position methods, or settings of any flag, on the same data, seeds and budget, and draw the figures."""

from argparse import ArgumentParser, Namespace

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.experiments.options import CompareOptions


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_options(parser, CompareOptions)
    arguments.add_user_dir(parser)


def run(args: Namespace) -> None:
    check_fairseq("training")
    options = arguments.settings(CompareOptions, args, user_dir=args.user_dir or CompareOptions.user_dir)
    arguments.import_user_dir(args)

    from alibi_plugin.cli.run_names import expanded_runs
    from alibi_plugin.data.corpus import read_split
    from alibi_plugin.evaluation.passages import Passages
    from alibi_plugin.experiments.compare import Comparison
    from alibi_plugin.reporting.comparison import report_comparison

    runs = expanded_runs(options)
    # No mistake should wait until after training.
    if options.split == "valid" and any("--cache" in each.scoring for each in runs):
        raise UserError("+cache chooses its settings on the valid split, so it can't be scored there; add --split test")
    text = read_split(options.data, options.split)
    if options.context:
        Passages.of(text, None, [*options.window_lengths, *(each.length for each in runs)], 1)
    for each in runs:
        if each.label and each.value("--seed") == runs[0].value("--seed"):
            _check_setting(each.label, [options.data, *each.training])
    report_comparison(Comparison(options, runs).carry_out(), options.out)


def _check_setting(label: str, words: list[str]) -> None:
    from alibi_plugin.training.rehearsal import plan_training

    try:
        plan_training(words)
    except UserError as error:
        raise UserError(f"in the --sweep {label!r}: {error}") from None
