"""Turn a Hugging Face model into a checkpoint, average checkpoints, or drop a checkpoint's optimizer state."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if no dict.txt lies beside the checkpoint")
    add("--path", type=Path, nargs="+", required=True, metavar="CKPT", help="checkpoints, or a Hugging Face model")
    add("--ema", action="store_true", help="take the moving average of the weights that --store-ema kept")
    add("--out", type=Path, required=True, metavar="FILE", help="the new checkpoint")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    if args.out.exists():
        raise UserError(f"{args.out} already exists; choose a new name for --out")
    arguments.check_files([("--out", args.out)])
    arguments.import_user_dir(args)

    from alibi_plugin.interop.convert import convert

    note = convert(args.path, args.out, data=args.data, position=args.position, ema=args.ema)
    print(f"wrote {args.out}\n{note}")
