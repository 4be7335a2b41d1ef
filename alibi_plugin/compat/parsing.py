"""A language model's command line is checked as soon as it is parsed, and --help lists all of its flags."""

import sys
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from fairseq import options
from fairseq.models import ARCH_MODEL_NAME_REGISTRY, ARCH_MODEL_REGISTRY

from alibi_plugin.compat.flags import TRANSFORMERS, broken_rule
from alibi_plugin.compat.overrides import checked_overrides, default_window, model_defaults
from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.options import flag

_TASK = "language_modeling"
# fairseq's parsers have no names, so each is known by a flag that only it has.
_COMMANDS = {"--context-window": "fairseq-eval-lm", "--buffer-size": "fairseq-interactive", "--arch": "fairseq-train"}


@patch(options, "parse_args_and_arch", expects="modify_parser(parser)")
def _check_command_line(
    original: Function,
    parser: ArgumentParser,
    input_args: list[str] | None = None,
    parse_known: bool = False,
    suppress_defaults: bool = False,
    modify_parser: Function | None = None,
) -> Any:
    command = next((name for sign, name in _COMMANDS.items() if sign in parser._option_string_actions), None)
    if command is None or suppress_defaults:  # which first parses without it
        return original(parser, input_args, parse_known, suppress_defaults, modify_parser)
    words = sys.argv[1:] if input_args is None else input_args
    given = _given(parser, words)
    if "help" in given:
        _print_whole_help(original, parser, words, needs_arch=command == "fairseq-train" and "arch" not in given)
    if command == "fairseq-train" and "arch" not in given and not (modify_parser or parser.get_default("arch")):
        raise UserError(f"--arch is missing; add one, such as --arch {ARCHITECTURE}")
    if given.keys() & {"fp16", "memory_efficient_fp16"} and given.keys() & {"bf16", "memory_efficient_bf16", "tpu"}:
        raise UserError("--fp16 can't go with --bf16 or --tpu; remove one")
    _check_flags_of_stock_model([str(word) for word in words])
    parsed = original(parser, input_args, parse_known, suppress_defaults, modify_parser)
    args = parsed[0] if parse_known else parsed
    if args.task == _TASK:
        _check(command, parser, args, _given(parser, words))
    elif args.task == "translation" and "task" not in given and _is_language_model(args):
        raise UserError(f"{command} translates by default; add --task {_TASK}")
    return parsed


def our_architecture_for(stock: str) -> str | None:
    """The one to use in place of a stock `transformer_lm`, if the name is that of one."""
    if ARCH_MODEL_NAME_REGISTRY.get(stock) != TRANSFORMERS:
        return None
    return f"{ARCHITECTURE}_wiki103" if stock.endswith("wiki103") else ARCHITECTURE


def _check_flags_of_stock_model(words: list[str]) -> None:
    """argparse would only call our model's flags unrecognized."""
    finder = ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--arch", "-a", nargs="?")
    arch = finder.parse_known_args(words)[0].arch
    if instead := our_architecture_for(arch):
        ours = {flag(name) for name in model_defaults(ARCHITECTURE).keys() - model_defaults(arch).keys()}
        if typed := next((name for word in words if (name := word.partition("=")[0]) in ours), None):
            raise UserError(f"--arch {arch} is fairseq's own, and has no {typed}; use --arch {instead}")


def _given(parser: ArgumentParser, words: list[str]) -> dict[str, str]:
    """The settings that the command line names, each with the spelling that it uses."""
    known = parser._option_string_actions
    return {known[name].dest: name for name in (str(word).partition("=")[0] for word in words) if name in known}


def _print_whole_help(parse: Function, parser: ArgumentParser, words: list[str], needs_arch: bool) -> None:
    """fairseq answers --help before it has added the flags of the task, the model and the criterion."""

    def print_once_complete(_: ArgumentParser) -> None:
        if rounds:
            parser.print_help()
            parser.exit()
        rounds.append(parser)

    rounds: list[ArgumentParser] = []
    assumed = ["--task", _TASK, *(["--arch", ARCHITECTURE] if needs_arch else [])]
    parse(parser, assumed + [word for word in words if word not in ("-h", "--help")], modify_parser=print_once_complete)


def _is_language_model(args: Namespace) -> bool:
    if hasattr(args, "arch"):
        return hasattr(ARCH_MODEL_REGISTRY[args.arch], "supported_targets")
    folder = Path(args.data.split(":")[0])
    return (folder / "dict.txt").is_file() and not any(folder.glob("dict.*.txt"))


def _check(command: str, parser: ArgumentParser, args: Namespace, given: dict[str, str]) -> None:
    for name, value in vars(args).items():
        if (name in given or name == "data") and isinstance(value, str) and ("${" in value or value == "???"):
            raise UserError(
                f"fairseq would take {value!r} for a variable of its config; expand it in the shell, or rename it"
            )
    defaults = {name: parser.get_default(name) for name in given} | model_defaults(getattr(args, "arch", ""))
    settings = Namespace(**defaults | vars(args))
    changed = {name for name in given if getattr(settings, name) != defaults[name]}
    broken = broken_rule(command, changed, settings)
    if not broken and getattr(args, "arch", "").startswith(TRANSFORMERS):
        broken = broken_rule(TRANSFORMERS, changed, settings)
    if broken:
        name, reason = broken
        value = getattr(settings, name)
        raise UserError(f"{given[name]}{'' if isinstance(value, bool) else f' {value}'} {reason}")
    if command == "fairseq-train":
        return
    if not args.path:
        raise UserError(f"{command} needs a checkpoint; add --path")
    if (
        command == "fairseq-eval-lm"
        and "tokens_per_sample" not in given
        and "tokens_per_sample" not in args.model_overrides
    ):
        args.tokens_per_sample = default_window(args)
    args.model_overrides = repr(checked_overrides(args, given))
    if command == "fairseq-interactive":
        _check_prompts(args.input)
        args.no_seed_provided = "no_seed_provided" in given  # which fairseq overwrites


def _check_prompts(name: str) -> None:
    path = Path(name)
    if name != "-" and (path.is_dir() or not path.exists()):
        raise UserError(f"--input {name} is not a file; check the path")
    if name != "-" and path.is_file():  # a pipe can be read only once
        try:
            path.read_text(encoding="utf-8")
        except UnicodeDecodeError:
            raise UserError(f"--input {name} is not UTF-8; convert it") from None
