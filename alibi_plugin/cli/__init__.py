"""`alibi-lm`. Each subcommand's file parses, calls and prints, and imports the heavy work only in `run`."""

import argparse
import codecs
import copy
import importlib
import io
import logging
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

from alibi_plugin.errors import UserError, first_line, out_of_memory_advice
from alibi_plugin.options import VERSION

SUBCOMMANDS = (
    *("demo", "prepare", "eval", "context", "generate", "compare"),
    *("export", "convert", "retrofit", "harness", "report", "inspect", "probe", "doctor"),
)

_IN_ASCII = {"÷": "/", "±": "+/-", "×": "x", "−": "-", "…": "...", "√": "sqrt ", "→": "->"}


class _HelpFormat(argparse.HelpFormatter):
    """Shows each default, so that no help text has to repeat one."""

    def add_argument(self, action: argparse.Action) -> None:
        if action.nargs != 0 and action.default not in (None, "", argparse.SUPPRESS):
            default = ",".join(map(str, action.default)) if isinstance(action.default, list | tuple) else action.default
            action = copy.copy(action)
            action.help = f"{action.help} (default: {default})" if action.help else f"default: {default}"
        super().add_argument(action)


class _Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(formatter_class=_HelpFormat, **options)

    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: error: {message}; see `{self.prog} --help`\n")


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return ("warning: " if record.levelno >= logging.WARNING else "") + record.getMessage()


def main(argv: Sequence[str] | None = None) -> int:
    _print_on_any_terminal()
    args = _parsed(argv)
    _log_to_stderr()
    # A scheduler's SIGTERM gets the same clean-up as Ctrl-C.
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with out_of_memory_advice("the lengths or the batch size"):
            args.run(args)
            sys.stdout.flush()  # here, where a closed pipe is handled
    except UserError as error:
        return _fail(args, str(error))
    except ModuleNotFoundError as error:  # an offline install leaves out the libraries for data and plots
        return _fail(args, f"this needs {error.name}, which is not installed; install it, or run this step elsewhere")
    except BrokenPipeError:  # as in `alibi-lm eval … | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        where = f"{error.filename}: " if error.filename else ""
        return _fail(args, f"{where}{error.strerror or first_line(error)}; check the path and the free space")
    except KeyboardInterrupt:
        print(f"alibi-lm {args.command}: interrupted", file=sys.stderr)
        return 130
    finally:
        signal.signal(signal.SIGTERM, previous)
    return 0


def _parsed(argv: Sequence[str] | None) -> argparse.Namespace:
    args, others = _parser().parse_known_args(argv)
    if "passed_on" in args:  # to another program
        return argparse.Namespace(**vars(args) | {"passed_on": others})
    return _parser().parse_args(argv) if others else args


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="alibi-lm", description="Train language models on short inputs and use them on long ones.")
    parser.add_argument("--version", action="version", version=VERSION)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="SUBCOMMAND")
    for name in SUBCOMMANDS:
        module = importlib.import_module(f"{__name__}.{name}")
        subparser = subparsers.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(subparser)
        subparser.set_defaults(run=module.run)
    return parser


def _print_on_any_terminal() -> None:
    def in_ascii(error: Any) -> tuple[str, int]:
        character = error.object[error.start]
        return _IN_ASCII.get(character) or character.encode("unicode_escape").decode(), error.start + 1

    codecs.register_error("alibi-lm", in_ascii)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="alibi-lm")


def _log_to_stderr() -> None:
    warnings.filterwarnings("ignore", category=FutureWarning, module="fairscale|fairseq")
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormat())
    # Before fairseq is imported, which would otherwise switch every library's INFO lines on.
    logging.basicConfig(handlers=[handler], level=logging.WARNING)
    logging.getLogger("alibi_plugin").setLevel(logging.INFO if os.environ.get("RANK", "0") == "0" else logging.ERROR)


def _fail(args: argparse.Namespace, message: str) -> int:
    print(f"alibi-lm {args.command}: error: {message}", file=sys.stderr)
    return 1
