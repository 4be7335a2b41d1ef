"""Report what a trained model attends to, and how much of a long window it uses."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.output.files import check_writable

_DEFAULT_MULTIPLE = 4


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT")
    add("--out", type=Path, required=True, metavar="DIR", help="gets report.html, its data and its plots")
    arguments.add_source(parser)
    add("--length", type=arguments.positive, metavar="N", help="at most 4096 (default: 4 times the training length)")
    add("--windows", type=arguments.positive, default=32, metavar="N", help="to average over (default: 32)")
    arguments.add_model_options(parser)


def run(args: Namespace) -> None:
    arguments.check_source(args)
    check_writable(args.out / "report.html", "--out")
    arguments.import_user_dir(args)

    from alibi_plugin.data.corpus import Source
    from alibi_plugin.language_model import LanguageModel
    from alibi_plugin.probes.inspection.measuring import MAX_LENGTH, inspect_model
    from alibi_plugin.probes.inspection.page import PAGE, write_report

    model = LanguageModel(args.path, position=args.position, data=args.data, **arguments.model_options(args))
    text = Source(args.data, args.split, args.text, args.encoding, args.text_column).tokens(model.checkpoint.vocabulary)
    network = model.network
    most = min(MAX_LENGTH, network.embed_positions.max_length or MAX_LENGTH, len(text.ids) - 1)
    length = args.length or min(most, _DEFAULT_MULTIPLE * network.config.tokens_per_sample)
    inspection = inspect_model(network, model.codec.symbols, text.ids, length, args.windows)
    write_report({"checkpoint": str(args.path), "data": text.name, **inspection}, args.out)
    print(f"The nearest {inspection['receptive_field']} of {length} tokens hold 99% of the last prediction's gradient.")
    print(f"Wrote {args.out / PAGE}")
