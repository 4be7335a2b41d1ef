"""A language model's command line is checked as soon as it is parsed, and a mistake in it gets one line."""

import ast
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from functools import partial
from pathlib import Path
from traceback import walk_tb
from types import TracebackType
from typing import Any

from fairseq import options
from fairseq.models import ARCH_MODEL_NAME_REGISTRY, ARCH_MODEL_REGISTRY, MODEL_DATACLASS_REGISTRY

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import saved_cfg, settings
from alibi_plugin.compat.flags import RULES, TRANSFORMERS, enforce
from alibi_plugin.compat.loading import checkpoint_files
from alibi_plugin.compat.patching import Function, patch, substitute
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.options import EXTRAPOLATING, flag

TASK = "language_modeling"
# fairseq's parsers have no names, so each is known by a flag that only it has.
_COMMANDS = {"--context-window": "fairseq-eval-lm", "--buffer-size": "fairseq-interactive", "--arch": "fairseq-train"}
# Keys of --model-overrides.
_HARMLESS = {"max_tokens", "batch_size", "user_dir"}  # the ALiBi authors' code needs the first
_LENGTHS = {"tokens_per_sample", "max_target_positions"}  # the task's too, but here they lift an upstream model's limit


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
    words = [str(word) for word in (sys.argv[1:] if input_args is None else input_args)]
    given = _given(parser, words)
    needs_arch = command == "fairseq-train" and "arch" not in given
    if "help" in given:
        _print_whole_help(original, parser, words, needs_arch)
    if needs_arch and not (modify_parser or parser.get_default("arch")):
        raise UserError(f"--arch is missing; add one, such as --arch {ARCHITECTURE}")
    if given.keys() & {"fp16", "memory_efficient_fp16"} and given.keys() & {"bf16", "memory_efficient_bf16", "tpu"}:
        raise UserError("--fp16 can't go with --bf16 or --tpu; remove one")
    _check_flags_of_upstream_model(words)
    parsed = original(parser, input_args, parse_known, suppress_defaults, modify_parser)
    args = parsed[0] if parse_known else parsed
    if args.task == TASK:
        _check(command, parser, args, _given(parser, words))
    elif args.task == "translation" and "task" not in given and _is_language_model(args):
        raise UserError(f"{command} translates by default; add --task {TASK}")
    return parsed


def our_architecture_for(upstream: str) -> str | None:
    """The one to use in place of an upstream `transformer_lm`, if the name is that of one."""
    if ARCH_MODEL_NAME_REGISTRY.get(upstream) != TRANSFORMERS:
        return None
    return f"{ARCHITECTURE}_wiki103" if upstream.endswith("wiki103") else ARCHITECTURE


def _check_flags_of_upstream_model(words: list[str]) -> None:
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
    return {known[name].dest: name for name in (word.partition("=")[0] for word in words) if name in known}


def _print_whole_help(parse: Function, parser: ArgumentParser, words: list[str], needs_arch: bool) -> None:
    """fairseq answers --help before it has added the flags of the task, the model and the criterion."""

    def print_once_complete(_: ArgumentParser) -> None:
        if rounds:
            parser.print_help()
            parser.exit()
        rounds.append(parser)

    rounds: list[ArgumentParser] = []
    assumed = ["--task", TASK, *(["--arch", ARCHITECTURE] if needs_arch else [])]
    parse(parser, assumed + [word for word in words if word not in ("-h", "--help")], modify_parser=print_once_complete)


def _is_language_model(args: Namespace) -> bool:
    if hasattr(args, "arch"):
        return hasattr(ARCH_MODEL_REGISTRY[args.arch], "supported_targets")
    folder = Path(args.data.split(":")[0])
    return (folder / "dict.txt").is_file() and not any(folder.glob("dict.*.txt"))


def _check(command: str, parser: ArgumentParser, args: Namespace, given: dict[str, str]) -> None:
    for value in (getattr(args, name, None) for name in (*given, "data")):
        if isinstance(value, str) and ("${" in value or value == "???"):
            raise UserError(f"fairseq would take {value!r} for a variable; expand it in the shell, or rename it")
    arch = getattr(args, "arch", "")
    defaults = {name: parser.get_default(name) for name in given} | model_defaults(arch)
    flags = Namespace(**defaults | vars(args))
    changed = {name: spelling for name, spelling in given.items() if getattr(flags, name) != defaults[name]}
    enforce(RULES[command], changed, flags)
    if arch.startswith(TRANSFORMERS):
        enforce(RULES[TRANSFORMERS], changed, flags)
    if command != "fairseq-train":
        _fit_to_checkpoints(command, args, given)
    if command == "fairseq-interactive":
        args.no_seed_provided = "no_seed_provided" in given  # which fairseq overwrites


def _fit_to_checkpoints(command: str, args: Namespace, given: dict[str, str]) -> None:
    """Sets the length of samples, and puts --model-overrides in a form that fairseq applies."""
    if not args.path:
        raise UserError(f"{command} needs a checkpoint; add --path")
    overrides = _literal(args.model_overrides)
    if isinstance(overrides.get("model"), dict):
        overrides |= overrides.pop("model")
    files = checkpoint_files(args.path, getattr(args, "checkpoint_suffix", ""))
    saved = {path: saved_cfg(read_checkpoint(path, verify=False)) for path in files}
    if command == "fairseq-eval-lm" and "tokens_per_sample" not in given:
        if (length := overrides.get("tokens_per_sample")) is None:
            args.tokens_per_sample = _default_window(args, saved)
        elif length != args.tokens_per_sample and args.sample_break_mode != "eos":
            raise UserError(f"--model-overrides does not set the length of samples; add --tokens-per-sample {length}")
    unsaved = [_check_overrides(overrides, path, settings(cfg, "model"), args) for path, cfg in saved.items()]
    # fairseq skips a key that was not saved, unless it is given under its section.
    args.model_overrides = repr(overrides | {"model": overrides} if any(unsaved) else overrides)


def model_defaults(arch: str) -> dict[str, Any]:
    """Empty for an architecture that has no config class."""
    config = MODEL_DATACLASS_REGISTRY.get(ARCH_MODEL_NAME_REGISTRY.get(arch))
    own = fields(config) if config else ()
    return {each.name: each.default for each in own if not str(each.default).startswith("${")}


def _default_window(args: Namespace, saved: dict[Path, Any]) -> int:
    """fairseq's 1,024 would ruin the perplexity of a model that was trained on less and does not extrapolate."""
    limited = [cfg for cfg in saved.values() if settings(cfg, "model").get("position") not in EXTRAPOLATING]
    lengths = (settings(cfg, "task").get("tokens_per_sample") for cfg in limited)
    return min(filter(None, lengths), default=args.tokens_per_sample)


def _literal(text: str) -> dict[str, Any]:
    """`fairseq-eval-lm` would run the text as Python."""
    try:
        tree = ast.parse(text.strip(), mode="eval").body
        if isinstance(tree, ast.Call) and ast.unparse(tree.func) == "dict" and not tree.args:
            tree = ast.Dict([ast.Constant(each.arg) for each in tree.keywords], [each.value for each in tree.keywords])
        overrides = ast.literal_eval(tree)
    except (SyntaxError, TypeError, ValueError):
        overrides = None
    if not isinstance(overrides, dict) or not all(isinstance(key, str) for key in overrides):
        raise UserError(f"--model-overrides {text!r} is not a plain dictionary; write it as \"{{'dropout': 0.2}}\"")
    return overrides


def _check_overrides(overrides: dict[str, Any], path: Path, model: dict[str, Any], args: Namespace) -> set[str]:
    """Each key takes effect, or is refused. Returns those that the model reads and its saved settings lack."""
    known = model_defaults(model.get("_name", "")) | model
    for key in sorted(overrides.keys() - _HARMLESS - _LENGTHS):
        if hasattr(args, key) and getattr(args, key) != overrides[key]:
            raise UserError(f"--model-overrides would not apply {key!r}; use the flag {flag(key)}")
        if not hasattr(args, key) and key not in known:
            raise UserError(f"--model-overrides names {key!r}, which {path} has no setting for; correct or remove it")
    if str(model.get("_name")).startswith(TRANSFORMERS):
        changed = [key for key, value in overrides.items() if value is not None and value != known.get(key)]
        spellings = {key: f"in --model-overrides, {key!r}" for key in changed}
        enforce(RULES["--model-overrides"], spellings, Namespace(**known | overrides))
    return overrides.keys() & (known.keys() | _LENGTHS) - model.keys()


def _report(other_errors: Function, kind: type, error: BaseException, traceback: TracebackType | None) -> None:
    folders = (Path(frame.f_code.co_filename).parent.name for frame, _ in walk_tb(traceback))
    if isinstance(error, UserError) and "fairseq_cli" in folders:
        print(f"error: {error}", file=sys.stderr)
    else:
        other_errors(kind, error, traceback)


substitute(sys, "excepthook", partial(_report, sys.excepthook))
