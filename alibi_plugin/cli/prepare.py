"""Turn text into a binarized corpus that fairseq-train reads."""

from argparse import ArgumentParser, Namespace
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.data.prepare_options import PrepareOptions


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_options(parser, PrepareOptions)


def run(args: Namespace) -> None:
    from alibi_plugin.data.prepare import prepare
    from alibi_plugin.reporting.tables import print_table

    manifest = prepare(arguments.settings(PrepareOptions, args))
    print_table([{"split": split, **_cells(counts)} for split, counts in manifest["splits"].items()])
    print(f"\ntokenizer: {manifest['tokenizer']['name']}, {manifest['types']:,} types")
    print("data for fairseq-train:", ":".join(str(args.destdir / shard) for shard in manifest["shards"] or [""]))


def _cells(counts: dict[str, Any]) -> dict[str, str]:
    unknown = f"{counts['unknown_rate']:.2%}"
    return {"lines": f"{counts['lines']:,}", "tokens": f"{counts['tokens']:,}", "unknown": unknown}
