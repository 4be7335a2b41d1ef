"""Each probe's options, with their presets and checks. `--help` reads them, so this imports no torch."""

import math
import sys
from argparse import Action, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from alibi_plugin.errors import UserError
from alibi_plugin.options import check_length, flag, names, numbers, option, positive

FORMAT_VERSION = 1  # of the JSON files
MAX_INSPECTED = 4096  # tokens in a window of `inspect`, since it measures full attention matrices

_count = partial(option, type=positive)
_numbers = partial(option, type=numbers, metavar="N,N")
_names = partial(option, type=names, metavar="NAME,NAME")


class Default:
    """Stands in for an option that was not typed, where the preset decides its value or typing it may be refused."""

    def __init__(self, usual: Any, **by_preset: Any) -> None:
        self.usual = usual
        self.by_preset = by_preset

    def __str__(self) -> str:
        others = (f"{name.replace('_', ' ')}: {value}" for name, value in self.by_preset.items())
        return "; ".join([str(self.usual), *others])


@dataclass(kw_only=True)
class ProbeSettings:
    """What every probe has. Each declares the last three with defaults of its own."""

    seeds: Sequence[int] = _numbers((1,), "one run for each", "--seeds", "--seed")
    test_size: int
    steps: int
    lr: float

    @property
    def intervals_over(self) -> str:
        return f"{len(self.seeds)} seeds" if len(self.seeds) > 1 else "test sequences"

    def _resolve(self, preset: str = "small") -> None:
        """Gives each `Default` its value, and checks what all probes share."""
        for name, value in vars(self).items():
            if isinstance(value, Default):
                setattr(self, name, value.by_preset.get(preset, value.usual))
        _require(self.test_size > 1, "--test-size must be at least 2 for an interval")
        _require(max(self.seeds) < 2**28, "--seeds must be below 268,435,456")
        _require(0 < self.lr < math.inf, "--lr must be above 0")

    def _only_with(self, needed: str, in_force: bool, *options: str) -> None:
        for name in options:
            typed = getattr(self, name) is not getattr(type(self), name)
            _require(in_force or not typed, f"{flag(name)} does nothing without {needed}; add that, or drop it")


def _require(holds: bool, message: str) -> None:
    if not holds:
        raise UserError(message)


@dataclass(kw_only=True)
class RecallSettings(ProbeSettings):
    """Key-value recall: can a model that learnt to look things up at one length do so at longer ones?"""

    positions: Sequence[str] = _names(("alibi", "nape"), "such as bam+scalable-softmax", "--positions", "--position")
    train_length: int = _count(128, metavar="L")
    lengths: Sequence[int] = _numbers(None, "default: L to 64L")
    pairs: int = _count(8, "to recall from each sequence")
    symbols: int = _count(128, "that keys, values and distractors are drawn from")
    no_key_shift: bool = option(False, "recall then takes two layers, and many more --steps")
    layers: int = _count(2)
    width: int = _count(64)
    heads: int = _count(4)
    batch_size: int = _count(32)
    steps: int = _count(1000)
    lr: float = option(3e-3)
    test_size: int = _count(100, "sequences in each test set", "--test-size", "--test_size")

    def __post_init__(self) -> None:
        self._resolve()
        usual_lengths = [self.train_length * 2**power for power in range(7)]
        self.lengths = sorted({self.train_length, *(self.lengths or usual_lengths)})
        check_length(self.lengths[-1], "each of --lengths")
        least = 3 * self.pairs
        _require(self.lengths[0] >= least, f"{self.pairs} pairs need {least} tokens or more; lower --pairs")
        _require(self.symbols >= self.pairs + 2, "--symbols leaves no choice of answers beside the keys; raise it")
        _require(self.width % self.heads == 0, f"--width {self.width} must be a multiple of --heads {self.heads}")

    @property
    def chance(self) -> float:
        return 1 / (self.symbols - self.pairs)


def slots(text: str) -> list[int]:
    return [int(part) for part in text.split(",")]


class _SetResidual(Action):
    def __call__(self, parser: ArgumentParser, args: Namespace, values: Any, option_string: str | None = None) -> None:
        args.residual = option_string == "--residual"


@dataclass(kw_only=True)
class PositionBiasSettings(ProbeSettings):
    """In-context retrieval (Wu et al., ICML 2025): does a network favour early or late items?"""

    # The spellings with underscores are those of the authors' code.
    preset: str = option("small", "where defaults come from", choices=("small", "paper"))
    mask: str = option("causal", "decay means --pe decay", choices=("full", "causal", "window", "prefix", "decay"))
    window_size: int = _count(Default(5), "for --mask window", "--window-size", "--window_size")
    num_prefixes: int = _count(Default(4), "for --mask prefix; 1 is causal", "--num-prefixes", "--num_prefixes")
    pe: str = option(Default("rope"), "no, sin, rope, decay, or any --position method", "--pe", "--position")
    gamma: float = option(Default(0.8), "the factor for each step of distance, for --pe decay")
    layers: int = _count(2, None, "--num-attn-layers", "--num_attn_layers")
    residual: bool = option(
        True,
        "residual connections are on by default, and all but the first spelling turn them off",
        *("--residual", "--no-residual", "--no_residual", "--not-res", "--not_res"),
        action=_SetResidual,
        nargs=0,
    )
    data_type: str = option("gaussian", None, "--data-type", "--data_type", choices=("gaussian", "fixed"))
    eps: float = option(Default(0.75), "noise of gaussian items")
    lamb: float = option(Default(0.75), "shared offset of fixed items")
    scale: str = option(
        "paper", "of the vectors: the paper's 1/√width, or its code's 1/width", choices=("paper", "code")
    )
    train_bias: bool = option(False, "train only on queries about the --index slots", "--train-bias", "--train_bias")
    index: Sequence[int] = option(Default([0]), "slots from 0, or -1 for the last", type=slots, metavar="N,N")
    classes: int = _count(2048)
    labels: int = _count(Default(8, paper=32))
    features: int = _count(Default(32, paper=64), "width")
    items: int = _count(8, "items in a sequence", "--seq-length", "--seq_length")
    burst: int = _count(4, "occurrences of each class in a sequence")
    batch_size: int = _count(Default(64, paper=128), None, "--bs", "--batch-size")
    steps: int = _count(Default(4500, paper=100_000), "training steps", "--iter", "--steps")
    lr: float = option(Default(3e-3, paper=1e-3), "AdamW's rate")
    wd: float = option(1e-6, "weight decay")
    seeds: Sequence[int] = _numbers(Default([1, 2, 3], paper=[1, 2, 3, 4, 5]), "one run for each", "--seeds", "--seed")
    test_size: int = _count(Default(2000, paper=10_000), "sequences in each test set", "--test-size", "--test_size")

    def __post_init__(self) -> None:
        if self.mask == "decay":
            agrees = isinstance(self.pe, Default) or self.pe in ("no", "none", "decay")
            _require(agrees, "--mask decay is itself a position method; drop --pe")
            self.mask = "causal"
            self.pe = "decay"
        self._only_with("--mask window", self.mask == "window", "window_size")
        self._only_with("--mask prefix", self.mask == "prefix", "num_prefixes")
        self._only_with("--pe decay", self.pe in ("decay", "alibi"), "gamma")
        self._only_with("--data-type gaussian", self.data_type == "gaussian", "eps")
        self._only_with("--data-type fixed", self.data_type == "fixed", "lamb")
        self._only_with("--train-bias", self.train_bias, "index")
        self._resolve(self.preset)
        items = self.items
        in_bursts = items >= 3 and items % self.burst == 0 and 2 <= items // self.burst <= self.classes
        _require(in_bursts, "--seq-length must be at least 3, and --burst times 2 or more, up to --classes")
        _require(-items <= min(self.index) <= max(self.index) < items, f"--index counts the {items} items from 0 or -1")
        for name in ("eps", "lamb", "wd"):
            _require(0 <= getattr(self, name) < math.inf, f"--{name} must be at least 0")
        _require(0 < self.gamma < 1, f"--gamma must be between 0 and 1 for attention to decay, not {self.gamma}")
        _require(self.window_size < self.tokens, f"--window-size hides none of the {self.tokens} tokens; lower it")
        _require(self.num_prefixes < self.tokens, f"--num-prefixes covers all {self.tokens} tokens; use --mask full")

    @property
    def tokens(self) -> int:
        return 2 * self.items + 1

    @property
    def chance(self) -> float:
        """The accuracy of answering with the label of a random item."""
        own_class = self.burst / self.items
        return own_class + (1 - own_class) / self.labels


@dataclass(kw_only=True)
class BayesSettings(ProbeSettings):
    """Bayesian wind tunnels: how close do a transformer and fair controls come to an exact posterior?"""

    task: str = option(choices=("bijection", "hmm"))
    preset: str = option("small", "where defaults come from, with --task", choices=("small", "paper"))
    positions: Sequence[str] = _names(("alibi", "sinusoidal"), "one transformer for each", "--positions", "--position")
    train_length: int = _count(Default(12, bijection_paper=19, hmm_small=10, hmm_paper=20), "predictions in training")
    lengths: Sequence[int] = _numbers(None, "default: 1, 1.5 and 2.5 times the training length")
    targets: str = option(Default("sampled", hmm_small="soft", hmm_paper="soft"), choices=("soft", "sampled"))
    last: Sequence[int] = _numbers((1, 2, 4), "filters that see only so many symbols")
    no_trained_controls: bool = option(False, "leave out the LSTM and the MLP")
    symbols: int = _count(Default(20, hmm_small=3, hmm_paper=5))
    repeats: bool = option(False, "bijection: draw keys with replacement")
    states: int = _count(Default(3, hmm_paper=5), "of the HMM")
    stickiness: float = option(Default(0.0), "hmm: extra chance of staying in a state, as in 0.9", metavar="SHARE")
    floor: float = option(Default(0.05), "hmm: the least probability, in hundredths", metavar="SHARE")
    layers: int = _count(Default(1, bijection_paper=6, hmm_small=3, hmm_paper=9))
    width: int = _count(Default(64, bijection_paper=192, hmm_small=32, hmm_paper=256))
    heads: int = _count(Default(2, bijection_paper=6, hmm_small=4, hmm_paper=8))
    batch_size: int = _count(Default(64, bijection_paper=128, hmm_small=32))
    steps: int = _count(Default(2500, bijection_paper=100_000, hmm_paper=7850))
    warmup: int = _count(Default(50, bijection_paper=2000, hmm_paper=1000))
    lr: float = option(Default(1e-2, bijection_paper=3e-4, hmm_small=3e-3, hmm_paper=3e-4))
    test_size: int = _count(2000, "sequences in each test set", "--test-size", "--test_size")

    def __post_init__(self) -> None:
        self._only_with("--task hmm", self.task == "hmm", "states", "stickiness", "floor")
        self._only_with("--task bijection", self.task == "bijection", "repeats")
        self._resolve(f"{self.task}_{self.preset}")
        longest = self.symbols if self.task == "bijection" and not self.repeats else sys.maxsize
        usual_lengths = [min(longest, round(self.train_length * multiple)) for multiple in (1.5, 2.5)]
        self.lengths = sorted({self.train_length, *(self.lengths or usual_lengths)})
        _require(0 not in (*self.lengths, *self.last), "each of --lengths and --last must be at least 1")
        _require(self.width % self.heads == 0, f"--width {self.width} must be a multiple of --heads {self.heads}")
        _require(0 <= self.stickiness < 1, f"--stickiness must be at least 0 and below 1, not {self.stickiness}")
        if self.task == "hmm":
            _require(min(self.states, self.symbols) >= 2, "an HMM needs 2 or more --states and --symbols")
            fits = round(self.floor, 2) == self.floor and 0 < self.floor < 1 / max(self.states, self.symbols)
            _require(fits, "give a --floor from 0.01, in whole hundredths, below an even share of states and symbols")
        else:
            _require(2 <= self.symbols <= 1000, f"--symbols must be between 2 and 1,000, not {self.symbols}")
            _require(self.lengths[-1] <= longest, "there are more keys than --symbols; raise it, or pass --repeats")


PROBES: dict[str, type[ProbeSettings]] = {
    "position-bias": PositionBiasSettings,
    "bayes": BayesSettings,
    "recall": RecallSettings,
}
