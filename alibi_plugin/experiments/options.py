"""The flags of `compare`, and the `fairseq-train` flags that it and the demo train with."""

from collections.abc import Sequence
from dataclasses import MISSING, dataclass
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import DEFAULT_TARGETS
from alibi_plugin.options import DEFAULT_SPLIT, check_length, names, numbers, option, positive


@dataclass(frozen=True, kw_only=True)
class Budget:
    """What every run of an experiment shares."""

    data: str = option(MISSING, "a prepared corpus", "data", metavar="DATA")
    arch: str = option("transformer_lm_alibi_tiny", "the architecture")
    updates: int = option(1000, "updates for each model", type=positive)
    tokens_per_update: int = option(1024, "the size of a batch", type=positive)
    lr: float = option(3e-3, "Adam's peak learning rate")
    user_dir: str = "alibi_plugin"

    def training_flags(self, position: str, length: int, seed: int, save_dir: Path, more: Sequence[str]) -> list[str]:
        """`more` come last, and so override ours. Comparisons resume only while these stay the same, and in order."""
        check_length(length, "the training length")
        if self.tokens_per_update % length:
            raise UserError(
                f"--tokens-per-update {self.tokens_per_update} is not a multiple of the training length {length}, "
                "so runs would see unequal numbers of tokens; change one of them"
            )
        values = {
            "--user-dir": self.user_dir,
            "--task": "language_modeling",
            "--arch": self.arch,
            "--position": position,
            "--tokens-per-sample": length,
            "--max-tokens": self.tokens_per_update,
            "--required-batch-size-multiple": 1,
            "--criterion": "fused_cross_entropy",
            "--optimizer": "adam",
            "--adam-betas": "(0.9, 0.98)",
            "--clip-norm": 1,
            "--lr": self.lr,
            "--lr-scheduler": "cosine",
            "--warmup-updates": self.updates // 10,
            "--max-update": self.updates,
            "--seed": seed,
            "--save-dir": save_dir,
            "--save-interval-updates": max(250, self.updates // 20),
            "--keep-interval-updates": 1,
            "--distributed-world-size": 1,  # more processes would multiply the tokens in an update
            "--num-workers": 0,
            "--log-format": "json",
            "--log-interval": 10,
        }
        flags = [str(word) for pair in values.items() for word in pair]
        flags += ["--no-epoch-checkpoints", "--disable-validation"]
        if not (any(flag.startswith("--adaptive") for flag in more) or self.arch.endswith("wiki103")):
            flags.append("--share-decoder-input-output-embed")
        return [*flags, *more]


@dataclass(frozen=True, kw_only=True)
class CompareOptions(Budget):
    out: Path = option(help="the folder for all runs, where the same command resumes", metavar="DIR")
    positions: list[str] | None = option(
        None,
        "position methods, such as alibi+pointer, rotary+base=500+yarn, or sinusoidal@128 to train at 128 "
        "(default: alibi,sinusoidal)",
        type=names,
        metavar="NAME,NAME",
    )
    sweep: list[str] | None = option(
        None,
        "one setting of a sweep, such as 'W=32: --attention-window 32'; repeatable (default method: alibi)",
        action="append",
        type=str,
        metavar="'LABEL: FLAGS'",
    )
    train_flags: str = option("", "more flags for fairseq-train, as in --train-flags='--dropout 0'", metavar="TEXT")
    train_length: int = option(64, "the training length", type=positive, metavar="L")
    seeds: Sequence[int] = option((1,), "train each model once with each seed", type=numbers, metavar="1,2,3")
    repeat: list[str] | None = option(
        None, "only these --positions get more than one seed", type=names, metavar="NAME,NAME"
    )
    split: str = option(DEFAULT_SPLIT, "the split to score")
    lengths: list[int] | None = option(None, "window lengths (default: L to 32L)", type=numbers, metavar="64,256")
    first_tokens: int | None = option(None, "score only the split's first N tokens at --lengths", type=positive)
    sliding_lengths: list[int] | None = option(
        None, "window lengths at stride 1 (default: L to 4L)", type=numbers, metavar="64,256"
    )
    sliding_tokens: int = option(20_000, "tokens to score at stride 1; 0 for none")
    context: bool = option(False, "also run `alibi-lm context` on each model, at --lengths")
    context_targets: int | None = option(
        None, f"the --targets of --context (default: {DEFAULT_TARGETS})", type=positive
    )
    no_cost: bool = option(False, "skip measuring speed and memory, which needs an idle machine")
    jobs: int = option(1, "runs side by side, sharing the cores", type=positive)

    def __post_init__(self) -> None:
        for length in (*self.window_lengths, *self.stride_1_lengths):
            check_length(length, "each length")
        if self.sliding_tokens < 0:
            raise UserError("--sliding-tokens can't be negative; use 0 for none")
        if self.context_targets and not self.context:
            raise UserError("--context-targets does nothing without --context; add that, or drop it")

    @property
    def window_lengths(self) -> Sequence[int]:
        return self.lengths or [self.train_length << step for step in range(6)]

    @property
    def stride_1_lengths(self) -> Sequence[int]:
        return self.sliding_lengths or [self.train_length << step for step in range(3)]
