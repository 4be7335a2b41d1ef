"""Write a checkpoint for transformers or llama.cpp, and check that it gives the same numbers there."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.options import EXPORT_FORMATS


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if the checkpoint has no dictionary in it or beside it")
    add("--path", type=Path, required=True, metavar="CKPT")
    holds = "transformers holds any model, with its code; bloom and gguf hold plain ALiBi models"
    add("--format", choices=EXPORT_FORMATS, default=EXPORT_FORMATS[0], help=holds)
    add("--out", type=Path, required=True, metavar="PATH", help="a new folder, or a new file for gguf")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    is_empty_folder = args.format != "gguf" and args.out.is_dir() and not any(args.out.iterdir())
    if args.out.is_symlink() or (args.out.exists() and not is_empty_folder):
        raise UserError(f"{args.out} already exists; choose a new name for --out")
    if is_empty_folder and args.out.samefile("."):
        raise UserError("an export is renamed into place, so it can't be the current folder; name one inside it")
    arguments.check_files([("--out", args.out / "file" if is_empty_folder else args.out)])
    arguments.import_user_dir(args)

    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.evaluation.texts import Source
    from alibi_plugin.interop.export import export

    checkpoint = Checkpoint.open(args.path, args.position, Source(args.data).vocabulary())
    print(f"wrote {args.out}\n{export(checkpoint, args.format, args.out)}")
