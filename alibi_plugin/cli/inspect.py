"""Report what a trained model attends to, and how far back its gradients go."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.options import positive
from alibi_plugin.probes.settings import MAX_INSPECTED

_DEFAULT_MULTIPLE = 4


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT", help="a checkpoint")
    add("--out", type=Path, required=True, metavar="DIR", help="gets report.html, its data and its plots")
    arguments.add_source(parser)
    lengths = f"at most {MAX_INSPECTED} (default: {_DEFAULT_MULTIPLE} times the training length)"
    add("--length", type=positive, metavar="N", help=lengths)
    add("--windows", type=positive, default=32, metavar="N", help="the number of windows to average over")
    arguments.add_model_options(parser)


def run(args: Namespace) -> None:
    from alibi_plugin.evaluation.sweep import check_text, provenance
    from alibi_plugin.probes.inspection import FILES, PAGE, describe_kv_cache, inspect_model, write_report

    source = arguments.source(args)
    arguments.check_files([("--out", args.out / name) for name in FILES], [args.path], source.paths())
    model = arguments.language_model(args)
    network, text = model.network, source.tokens(model.checkpoint.vocabulary)
    check_text(model.checkpoint, text)
    most = min(MAX_INSPECTED, network.embed_positions.max_length or MAX_INSPECTED, len(text.ids) - 1)
    length = args.length or min(most, _DEFAULT_MULTIPLE * network.config.tokens_per_sample)
    inspection = inspect_model(network, model.codec.symbols, text.ids, length, args.windows)
    write_report(provenance(model.checkpoint, text) | inspection, args.out)
    print(f"The nearest {inspection['receptive_field']} of {length} tokens hold 99% of the last prediction's gradient.")
    print("That shows what it is sensitive to, not what helps it; for that, run `alibi-lm context`.")
    print(describe_kv_cache(inspection["kv_cache"]))
    print(f"Wrote {args.out / PAGE}")
