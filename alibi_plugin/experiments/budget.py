"""The `fairseq-train` command that the demo and `compare` use."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.options import check_length


@dataclass(frozen=True)
class Budget:
    """What every run of an experiment shares."""

    data: str
    arch: str = "transformer_lm_alibi_tiny"
    updates: int = 1000
    tokens_per_update: int = 1024
    lr: float = 3e-3
    user_dir: str = "alibi_plugin"
    flags: tuple[str, ...] = ()  # more for fairseq-train, which override ours

    def check(self, length: int) -> None:
        check_length(length, "the training length")
        if self.tokens_per_update % length:
            raise UserError(
                f"--tokens-per-update {self.tokens_per_update} is not a multiple of the training length {length}, "
                "so runs would see unequal numbers of tokens; change one of them"
            )

    def train_words(self, position: str, length: int, seed: int, save_dir: Path, own: Sequence[str] = ()) -> list[str]:
        """`position` may name a `Variant`. The run's `own` flags come last."""
        from alibi_plugin.network.variant import Variant  # not above, since --help reads this file

        variant = Variant.parse(position)
        adaptive = any(flag.startswith("--adaptive") for flag in (*self.flags, *own)) or self.arch.endswith("wiki103")
        options = {
            "--user-dir": self.user_dir,
            "--task": "language_modeling",
            "--arch": self.arch,
            "--position": variant.position,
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
        switches = ["--no-epoch-checkpoints", "--disable-validation"]
        switches += [] if adaptive else ["--share-decoder-input-output-embed"]
        pairs = [str(word) for pair in options.items() for word in pair]
        return ["fairseq-train", self.data, *pairs, *switches, *variant.flags, *self.flags, *own]
