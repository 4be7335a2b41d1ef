"""The run record: what a checkpoint says of the run that wrote it, beyond fairseq's own state."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alibi_plugin.names import path_sha256, short_name

RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")

Origin = dict[str, str]  # a checkpoint's short "name", hashes of its "typed" and its "real" path, and its "sha256"


def named_origin(path: Path) -> Origin:
    return {"name": short_name(path), "typed": path_sha256(path)}


@dataclass
class RunRecord:
    """It is saved as plain values. docs/runs.md describes them."""

    position_options: dict[str, Any] = field(default_factory=dict)  # all of them, typed or not
    lengths: list[int] = field(default_factory=list)  # that these weights were trained at, in order

    train_text: str | None = None  # a SHA-256; None in a checkpoint that no run of this release wrote
    valid_text: dict[str, str] = field(default_factory=dict)  # the same, by split
    hashes: dict[str, list[Any]] = field(default_factory=dict)  # by file, so that no start reads them all again

    finetuned_from: Origin | None = None
    restored_from: Origin | None = None
    resets: list[str] = field(default_factory=list)  # of RESETS: those that the latest command had
    finished: str | None = None  # the flag that ended the run
    converted: dict[str, Any] = field(default_factory=dict)  # by `convert`: what results say of the run behind it

    measure: list[Any] | None = None  # what the best loss was measured on
    patience: dict[str, Any] = field(default_factory=dict)  # its best loss, and the validations since

    tokens: int = 0
    unlogged: tuple[float, int] = (0.0, 0)  # the nats and tokens of the updates since the last training row
    rows: list[str] = field(default_factory=list)  # of metrics.jsonl
