"""Turn text into a corpus that fairseq-train reads."""

import zipfile
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.data.prepare_options import PrepareOptions
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    arguments.add_options(parser, PrepareOptions)


def run(args: Namespace) -> None:
    from alibi_plugin.data.prepare import prepare
    from alibi_plugin.reporting.tables import print_table

    manifest = prepare(arguments.settings(PrepareOptions, args, **_of_checkpoint(args.srcdict)))
    print_table([{"split": split, **_cells(counts)} for split, counts in manifest["splits"].items()])
    print(f"\ntokenizer: {manifest['tokenizer']['name']}, {manifest['types']:,} types")
    print("data for fairseq-train:", ":".join(str(args.destdir / shard) for shard in manifest["shards"] or [""]))


def _of_checkpoint(srcdict: Path | None) -> dict[str, Any]:
    """Nothing for a dictionary. torch saves a checkpoint as a zip."""
    if not (srcdict and srcdict.is_file() and (srcdict.suffix == ".pt" or zipfile.is_zipfile(srcdict))):
        return {}
    from alibi_plugin.checkpoints.reading import read_checkpoint
    from alibi_plugin.checkpoints.record import trained_vocabulary, was_trained

    state = read_checkpoint(srcdict, verify=False)
    if (vocabulary := trained_vocabulary(state, srcdict)) is None:
        raise UserError(f"{srcdict} records no dictionary; give the dict.txt of its training data as --srcdict")
    return {"recorded": vocabulary, "was_trained": was_trained(state) or not vocabulary.pretrained}


def _cells(counts: dict[str, Any]) -> dict[str, str]:
    unknown = f"{counts['unknown_rate']:.2%}"
    return {"lines": f"{counts['lines']:,}", "tokens": f"{counts['tokens']:,}", "unknown": unknown}
