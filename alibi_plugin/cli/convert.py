"""Make one of our checkpoints from a BLOOM or MPT model, or from a stock or ALiBi authors' checkpoint."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if no dict.txt lies beside the checkpoint")
    add("--path", type=Path, required=True, metavar="CKPT", help="or a Hugging Face model's name or folder")
    add("--out", type=Path, required=True, metavar="F", help="the new checkpoint")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    if args.out.exists():
        raise UserError(f"{args.out} already exists; choose a new name for --out")
    arguments.check_files([("--out", args.out)])
    arguments.import_user_dir(args)

    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.checkpoints.pretrained import is_pretrained
    from alibi_plugin.data.corpus import Source
    from alibi_plugin.interop.importing import import_model

    if is_pretrained(args.path):
        if args.data or args.position not in (None, "alibi"):
            raise UserError(f"{args.path} has its own tokenizer and positions; drop DATA and --position")
        print(f"wrote {args.out}\n{import_model(args.path, args.out)}")
        return
    checkpoint = Checkpoint.open(args.path, args.position, Source(args.data).vocabulary())
    checkpoint.save_for_plugin(args.out)
    print(f"wrote {args.out} as a {checkpoint.config.position} model; use it with --user-dir alibi_plugin")
