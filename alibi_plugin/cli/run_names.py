"""Expands the short names of `compare`, such as alibi+pointer@128, and its sweeps, into labels and flags."""

import hashlib
import os
import re
import shlex
from argparse import ArgumentError, ArgumentParser
from typing import NamedTuple

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation import adapting
from alibi_plugin.evaluation.options import ROPE_SCALINGS
from alibi_plugin.experiments.compare import Run
from alibi_plugin.experiments.options import CompareOptions
from alibi_plugin.files import printable
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.variant import Variant
from alibi_plugin.options import positive

_SCORING_FLAGS = {"cache": ["--cache"], "interpolate-slopes": ["--interpolate-slopes"]}
_SCORING_FLAGS |= {kind: ["--rope-scaling", kind] for kind in ROPE_SCALINGS}
_OF_EACH_RUN = ("--position", "--seed", "--save-dir")
_OF_THE_BUDGET = ("--tokens-per-sample", "--max-update", "--max-tokens")


class _Method(NamedTuple):
    variant: Variant
    length: int
    scorings: tuple[str, ...]  # keys of _SCORING_FLAGS


class _Setting(NamedTuple):
    label: str = ""
    length: int | None = None
    flags: tuple[str, ...] = ()


def expanded_runs(options: CompareOptions) -> list[Run]:
    entries = options.positions or (["alibi"] if options.sweep else ["alibi", "sinusoidal"])
    methods = [_method(entry, options.train_length) for entry in entries]
    repeated = [_method(entry, options.train_length) for entry in options.repeat or entries]
    if not set(repeated) <= set(methods):
        raise UserError("--repeat names a method that --positions does not; add it there")
    settings = [_setting(entry) for entry in options.sweep or ()] or [_Setting()]
    if len({each.label for each in settings}) < len(settings):
        raise UserError("two of the --sweep have one label; give each a label of its own")
    runs = (
        _run(options, method, setting, seed)
        for seed in options.seeds
        for method in (methods if seed == options.seeds[0] else repeated)
        for setting in settings
    )
    return list(dict.fromkeys(runs))


def _run(options: CompareOptions, method: _Method, setting: _Setting, seed: int) -> Run:
    """Its folder is named by its flags and not its label, so that a new label trains nothing."""
    length = setting.length or method.length
    swept = "-" + hashlib.sha256(os.fsencode(shlex.join(setting.flags))).hexdigest()[:8] if setting.flags else ""
    folder = options.out / f"{method.variant}-{length}{swept}-seed{seed}".replace("/", "_")
    shared = _words(options.train_flags, "--train-flags", (*_OF_EACH_RUN, *_OF_THE_BUDGET))
    more = [*method.variant.flags, *shared, *setting.flags]
    training = options.training_flags(method.variant.position, length, seed, folder, more)
    scoring = (word for part in method.scorings for word in _SCORING_FLAGS[part])
    return Run(setting.label, tuple(training), tuple(scoring))


def _method(entry: str, default_length: int) -> _Method:
    name, at, length = entry.partition("@")
    if at and not length.isdecimal():
        raise UserError(f"{entry!r} has no length after its @; write it as in sinusoidal@128")
    parts = name.split("+")
    variant = Variant.parse("+".join(part for part in parts if part not in _SCORING_FLAGS), also=_SCORING_FLAGS)
    scorings = tuple(part for part in _SCORING_FLAGS if part in parts)
    if scorings and not _can_be_scored(variant, scorings):
        raise UserError(f"{entry!r} can't be scored so; rotary takes one rope scaling, and alibi interpolate-slopes")
    return _Method(variant, int(length) if at else default_length, scorings)


def _can_be_scored(variant: Variant, scorings: tuple[str, ...]) -> bool:
    parts = adapting.position_parts(
        NetworkConfig(0, decoder_layers=len(variant.position.split("/")), **variant.settings)
    )
    if "interpolate-slopes" in scorings and not adapting.with_slopes(parts):
        return False
    return len(set(scorings) & set(ROPE_SCALINGS)) <= (1 if adapting.rotaries(parts) else 0)


def _setting(entry: str) -> _Setting:
    found = re.fullmatch(r"\s*(\S.*?)\s*:\s*(-.*)?", entry, re.DOTALL)
    if found is None:
        raise UserError(f"--sweep {entry!r} needs a label; write it as 'W=32: --attention-window 32'")
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--tokens-per-sample", type=positive)
    try:
        known, others = parser.parse_known_args(_words(found[2] or "", "--sweep", _OF_EACH_RUN))
    except ArgumentError as error:
        raise UserError(f"--sweep {entry!r} has a bad {error}; correct it") from None
    return _Setting(printable(found[1]), known.tokens_per_sample, tuple(others))


def _words(text: str, option: str, refused: tuple[str, ...]) -> list[str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise UserError(f"{option} can't be split into words ({error}); check its quotes") from None
    for word in words:
        if word.partition("=")[0] in refused:
            raise UserError(f"compare sets {word} for each run; use its own options instead of {option}")
    return words
