"""Arguments that several subcommands share."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.errors import UserError


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"{text!r} is not a whole number of at least 1")
    return int(text)


def numbers(text: str) -> list[int]:
    parts = [part.strip() for part in text.split(",")]
    if not all(part.isdecimal() for part in parts):
        raise ArgumentTypeError(f"{text!r} is not a list of whole numbers such as 64,256,1024")
    return list(dict.fromkeys(map(int, parts)))


def names(text: str) -> list[str]:
    return list(dict.fromkeys(part.strip() for part in text.split(",")))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def add_user_dir(parser: ArgumentParser) -> None:
    parser.add_argument("--user-dir", metavar="DIR", help="a package that registers your own position method")


def import_user_dir(args: Namespace) -> None:
    if args.user_dir is None:
        return
    from fairseq import utils

    try:
        utils.import_user_module(args)
    except FileNotFoundError:
        raise UserError(f"--user-dir {args.user_dir} does not exist; check the path") from None


def add_position(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--position",
        metavar="METHOD",
        help="what a checkpoint with a stock architecture really is: alibi for the ALiBi authors' models",
    )
    add_user_dir(parser)


def add_model_options(parser: ArgumentParser) -> None:
    add_position(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    parser.add_argument("--dtype", default="float32", choices=("float32", "bfloat16", "float16"))
    parser.add_argument("--attention-backend", default="auto", choices=("auto", "reference", "sdpa", "flex"))
    parser.add_argument("--attention-window", type=positive, metavar="W", help="instead of the trained one")


def model_options(args: Namespace) -> dict[str, Any]:
    return {name: getattr(args, name) for name in ("device", "dtype", "attention_backend", "attention_window")}


def add_text_options(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of text that is neither UTF-8 nor UTF-16, such as cp1252")
    parser.add_argument("--text-column", default="text", metavar="NAME", help="in JSON Lines and Parquet (text)")


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="a prepared corpus; not needed with --text")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--split", default="valid", help="of DATA (default: valid)")
    add("--text", type=Path, metavar="F", help="ordinary text instead, in any form that `prepare` reads")
    add_text_options(parser)


def check_source(args: Namespace) -> None:
    if args.data is None and args.text is None:
        raise UserError("there is no text to read; give a prepared corpus before --path, or --text FILE")


def fill_defaults(args: Namespace, defaults: dict[str, Any]) -> None:
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


def refuse_idle_options(args: Namespace, needs: dict[str, tuple[str, bool]]) -> None:
    """`needs` has, for some options, the flag that each depends on and whether that is in force."""
    for name, (flag, in_force) in needs.items():
        if getattr(args, name) is not None and not in_force:
            raise UserError(f"--{name.replace('_', '-')} does nothing without {flag}; add that, or drop it")
