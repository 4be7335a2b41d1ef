"""Make a small checkpoint from one or the mean of several, from their EMA weights, or from a BLOOM or MPT model."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="the corpus, if no dict.txt lies beside the checkpoint")
    add("--path", type=Path, nargs="+", required=True, metavar="CKPT", help="or a Hugging Face model's name or folder")
    add("--ema", action="store_true", help="take the moving average of the weights that --store-ema kept")
    add("--out", type=Path, required=True, metavar="F", help="the new checkpoint")
    arguments.add_position(parser)


def run(args: Namespace) -> None:
    if args.out.exists():
        raise UserError(f"{args.out} already exists; choose a new name for --out")
    arguments.check_files([("--out", args.out)])
    arguments.import_user_dir(args)

    from alibi_plugin.checkpoints.averaging import mean_of, moving_average
    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.data.corpus import first_shard
    from alibi_plugin.evaluation.texts import Source
    from alibi_plugin.interop.baselines import is_pretrained
    from alibi_plugin.interop.convert import import_model

    paths, data = args.path, args.data
    if len(paths) > 1 and data is None and (first_shard(paths[-1]) / "dict.txt").is_file():
        *paths, data = paths  # DATA may follow --path
    if pretrained := next(filter(is_pretrained, paths), None):
        if len(paths) > 1 or args.ema:
            raise UserError(f"{pretrained} is a Hugging Face model; convert it by itself, without --ema")
        if data or args.position not in (None, "alibi"):
            raise UserError(f"{pretrained} has its own tokenizer and positions; drop DATA and --position")
        print(f"wrote {args.out}\n{import_model(pretrained, args.out)}")
        return
    checkpoints = [Checkpoint.open(path, args.position, Source(data).vocabulary()) for path in paths]
    checkpoint = mean_of([moving_average(each) for each in checkpoints] if args.ema else checkpoints)
    checkpoint.save_for_plugin(args.out)
    print(f"wrote {args.out} with --position {checkpoint.config.position}; use it with --user-dir alibi_plugin")
