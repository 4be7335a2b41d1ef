"""Write a checkpoint for transformers or llama.cpp, and check that it gives the same numbers there."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.interop.formats import FORMATS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if the checkpoint has no dictionary in it or beside it")
    add("--path", type=Path, required=True, metavar="CKPT", help="a checkpoint")
    add("--format", choices=FORMATS, default="transformers", help="bloom and gguf hold only plain ALiBi models")
    add("--out", type=Path, required=True, metavar="PATH", help="a new folder or file")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    arguments.import_user_dir(args)

    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.evaluation.texts import Source
    from alibi_plugin.interop.export import export

    checkpoint = Checkpoint.open(args.path, args.position, Source(args.data).vocabulary())
    print(f"wrote {args.out}\n{export(checkpoint, args.format, args.out)}")
