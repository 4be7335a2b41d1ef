"""SAVE_DIR/metrics.jsonl. Its rows are in the run record too, so that it always matches the checkpoint resumed from."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from alibi_plugin.checkpoints.record import RunRecord
from alibi_plugin.files import write_bytes, writing

Totals = tuple[float, int]  # nats and tokens


def totals(logs: Iterable[dict[str, Any]]) -> Totals:
    """Of what a criterion logged. Under label smoothing, its "loss" is not the likelihood."""
    pairs = [(float(log.get("nll_loss", log.get("loss", 0))), int(log.get("ntokens", 0))) for log in logs]
    return sum(nats for nats, _ in pairs), sum(tokens for _, tokens in pairs)


def write_rows(path: Path, rows: list[str]) -> None:
    content = "".join(rows).encode()
    if not (path.is_file() and path.read_bytes() == content):
        write_bytes(path, content)


class Metrics:
    def __init__(self, record: RunRecord, trainer: Any) -> None:
        self.record, self.trainer = record, trainer
        self.path: Path | None = None  # set in the one rank that writes

    def open(self, path: Path) -> None:
        """Rows that came after the checkpoint are dropped, since the run will come to them again."""
        write_rows(path, self.record.rows)
        self.path = path

    def count_update(self, logged: Totals) -> None:
        nats, tokens = self.record.unlogged
        self.record.unlogged = nats + logged[0], tokens + logged[1]
        self.record.tokens += logged[1]

    def add_training_row(self) -> None:
        """With the mean loss since the last one, if there has been an update."""
        nats, tokens = self.record.unlogged
        if tokens:
            self.record.unlogged = 0.0, 0
            self.add("train", self.trainer.cfg.task.tokens_per_sample, nats / tokens)

    def add(self, split: str, length: int, nll: float) -> None:
        row = {
            "split": split,
            "length": length,
            "updates": self.trainer.get_num_updates(),
            "tokens": self.record.tokens,
        }
        # After an fp16 overflow, fairseq validates the same weights again.
        if any(each.startswith(json.dumps(row)[:-1] + ",") for each in self.record.rows[-50:]):
            return
        line = json.dumps(row | {"seconds": round(self.trainer.cumulative_training_time(), 3), "nll": nll}) + "\n"
        self.record.rows.append(line)
        if self.path is not None:
            with writing(self.path), self.path.open("a") as file:
                file.write(line)
