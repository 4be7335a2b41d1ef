"""Rewrite a stock or ALiBi authors' checkpoint for the stock commands and for fine-tuning."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if no dict.txt lies beside the checkpoint")
    add("--path", type=Path, required=True, metavar="CKPT")
    add("--out", type=Path, required=True, metavar="F", help="the new checkpoint")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    if args.out.exists():
        raise UserError(f"{args.out} already exists; choose a new name for --out")
    arguments.check_files([("--out", args.out)])
    arguments.import_user_dir(args)

    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.data.corpus import Source

    checkpoint = Checkpoint.open(args.path, args.position, Source(args.data).vocabulary())
    checkpoint.save_for_plugin(args.out)
    print(f"wrote {args.out} as a {checkpoint.config.position} model; use it with --user-dir alibi_plugin")
