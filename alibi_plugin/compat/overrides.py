"""Every key of --model-overrides takes effect, or is refused."""

import ast
from argparse import Namespace
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any

from fairseq.models import ARCH_MODEL_NAME_REGISTRY, MODEL_DATACLASS_REGISTRY

from alibi_plugin.checkpoints.reading import read_checkpoint, settings
from alibi_plugin.compat.dictionaries import checkpoint_files, ensemble_members
from alibi_plugin.compat.flags import TRANSFORMERS, broken_rule
from alibi_plugin.errors import UserError
from alibi_plugin.options import EXTRAPOLATING, flag

_HARMLESS = {"max_tokens", "batch_size", "user_dir"}  # the ALiBi authors' code needs the first
_LENGTHS = {"tokens_per_sample", "max_target_positions"}  # the task's too, but here they lift a stock model's limit


def model_defaults(arch: str) -> dict[str, Any]:
    """Empty for an architecture that has no config class."""
    config = MODEL_DATACLASS_REGISTRY.get(ARCH_MODEL_NAME_REGISTRY.get(arch))
    own = fields(config) if config else ()
    return {each.name: each.default for each in own if not str(each.default).startswith("${")}


def checked_overrides(args: Namespace, given: Collection[str]) -> dict[str, Any]:
    """In a form that fairseq applies. It builds only the model from them, and skips keys that were not saved."""
    overrides = _literal(args.model_overrides)
    if isinstance(overrides.get("model"), dict):
        overrides |= overrides.pop("model")
    cuts_windows = hasattr(args, "context_window") and args.sample_break_mode != "eos"
    length = overrides.get("tokens_per_sample", args.tokens_per_sample)
    if cuts_windows and length != args.tokens_per_sample and "tokens_per_sample" not in given:
        raise UserError(f"--model-overrides does not set the length of samples; add --tokens-per-sample {length}")
    unsaved: set[str] = set()
    files = checkpoint_files(ensemble_members([args.path]), getattr(args, "checkpoint_suffix", ""))
    for path in files if overrides else ():
        unsaved |= _check_against(path, overrides, args)
    return overrides | ({"model": overrides} if unsaved else {})


def default_window(args: Namespace) -> int:
    """fairseq's 1,024 would ruin the perplexity of a model that was trained on less and does not extrapolate."""
    lengths = []
    for path in checkpoint_files(ensemble_members([args.path]), getattr(args, "checkpoint_suffix", "")):
        state = read_checkpoint(path, verify=False)
        if settings(state, "model").get("position") not in EXTRAPOLATING:
            lengths.append(settings(state, "task").get("tokens_per_sample"))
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


def _check_against(path: Path, overrides: dict[str, Any], args: Namespace) -> set[str]:
    """Returns the keys that the model reads and its checkpoint lacks."""
    saved = settings(read_checkpoint(path, verify=False), "model")
    known = model_defaults(saved.get("_name", "")) | saved
    for key in sorted(overrides.keys() - _HARMLESS - _LENGTHS):
        if hasattr(args, key) and getattr(args, key) != overrides[key]:
            raise UserError(f"--model-overrides would not apply {key!r}; use the flag {flag(key)}")
        if not hasattr(args, key) and key not in known:
            raise UserError(f"--model-overrides names {key!r}, which {path} has no setting for; correct or remove it")
    changed = {key for key, value in overrides.items() if value is not None and value != known.get(key)}
    broken = broken_rule("--model-overrides", changed, Namespace(**known | overrides))
    if broken and str(saved.get("_name")).startswith(TRANSFORMERS):
        raise UserError(f"in --model-overrides, {broken[0]!r} {broken[1]}")
    return overrides.keys() & (known.keys() | _LENGTHS) - saved.keys()
