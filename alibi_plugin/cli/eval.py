"""Score checkpoints at several window lengths."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.output.files import check_writable


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, nargs="+", required=True, metavar="CKPT", help="checkpoints, compared with the first")
    arguments.add_source(parser)
    add("--lengths", type=arguments.numbers, metavar="64,256", help="default: 1 to 16 times the training length")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--stride", type=int, metavar="S", help="new tokens in each window (default: all; 1 is the slowest)")
    mode("--stream", action="store_true", help="one pass, with each layer seeing the last LENGTH tokens")
    add("--interpolate-slopes", action="store_true", help="multiply ALiBi's slopes by training length ÷ length")
    add("--first-tokens", type=arguments.positive, metavar="N", help="score only the first N tokens")
    add("--json", type=Path, metavar="F", help="write the results here, row by row")
    add("--plot", type=Path, metavar="F", help="plot perplexity against length (.png, .svg or .pdf)")
    add("--position-plot", type=Path, metavar="F", help="plot loss against position in the longest window")
    add("--token-log-probs", type=Path, metavar="F", help="write each token's log-probability as Parquet")
    add("--max-tokens", type=int, metavar="N", help="input tokens in a batch (default: what fits the device)")
    arguments.add_model_options(parser)


def run(args: Namespace) -> None:
    protocol = Protocol(args.lengths, args.stride, args.stream, args.interpolate_slopes, args.max_tokens)
    _check_paths(args)
    arguments.import_user_dir(args)

    from alibi_plugin.data.corpus import Source
    from alibi_plugin.evaluation.jobs import Outputs, evaluate

    source = Source(args.data, args.split, args.text, args.encoding, args.text_column, args.first_tokens)
    outputs = Outputs(args.json, args.plot, args.position_plot, args.token_log_probs)
    evaluate(args.path, args.position, source, protocol, outputs, arguments.model_options(args))


def _check_paths(args: Namespace) -> None:
    arguments.check_source(args)
    flags = {"--json": args.json, "--plot": args.plot, "--position-plot": args.position_plot}
    outputs = {flag: path for flag, path in (flags | {"--token-log-probs": args.token_log_probs}).items() if path}
    taken = {path.resolve() for path in (*args.path, args.text) if path}
    for flag, path in outputs.items():
        if path.resolve() in taken:
            raise UserError(f"{flag} {path} would overwrite another file of this command; choose a new name")
        taken.add(path.resolve())
        check_writable(path, flag)
        if flag.endswith("plot"):
            from alibi_plugin.output.charts import check_plot_path

            check_plot_path(path, flag)
