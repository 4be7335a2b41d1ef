"""From a pretrained model and some text to a checkpoint that takes any length, with a table of before and after.

Each step leaves a file in the folder, and is skipped once that file is there.
"""

import json
import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import Checkpoint, save_weights
from alibi_plugin.checkpoints.record import was_trained
from alibi_plugin.data.corpus import MANIFEST, first_shard, read_split
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.evaluation.results import Result, read_results
from alibi_plugin.experiments.processes import Command, run_commands
from alibi_plugin.files import only_writer, sha256, write_json, written_aside
from alibi_plugin.interop.baselines import is_pretrained
from alibi_plugin.names import path_sha256
from alibi_plugin.network import retrofitting
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.text.containers import paths_in
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

logger = logging.getLogger(__name__)

TUNING_LENGTH, UPDATES = 256, 400
MODEL = "model.pt"

_MARKER = "retrofit.json"
_SETTINGS = "--length, --updates or training flags"
_TOKENS_PER_UPDATE = 512
_WARMUP_UPDATES = 15  # or a quarter of a short run
_SAMPLE = (8, 256)  # windows and tokens, from which the sinks and slopes start
_SCORED_TOKENS = 2**14
_TRAINING = """
    --user-dir alibi_plugin --task language_modeling --freeze-embeddings --dropout 0
    --optimizer adam --adam-betas (0.9,0.95)
    --lr 1e-4 --lr-scheduler wsd --decay-share 0.5 --clip-norm 1 --required-batch-size-multiple 1
    --save-interval-updates 50 --keep-interval-updates 1 --no-epoch-checkpoints --disable-validation --log-interval 5
    --distributed-world-size 1 --num-workers 0
""".split()  # noqa: SIM905


@dataclass(frozen=True)
class Retrofit:
    path: Path  # a checkpoint, or a Hugging Face model's name or folder
    text: str  # what `prepare` takes, or a corpus that is prepared for this model
    out: Path
    length: int | None = None  # of fine-tuning, or a rotary model's window
    updates: int | None = None
    training_flags: tuple[str, ...] = ()

    def carry_out(self) -> tuple[list[Result], list[Result]]:
        """The scores before and after, on the same held-out tokens."""
        self._check_folder()
        with only_writer(self.out, f"another retrofit is running in {self.out}; wait for it, or choose another --out"):
            self._claim()
            if is_pretrained(self.path):
                self._run("1/5 converting", self.original, "convert", "--path", self.path, "--out", self.original)
            original = Checkpoint.open(self.original)
            retrofitting.check_suits(original.config, str(self.path))
            length, updates = self._budget(original)
            flags = ("--srcdict", self.original, "--destdir", self.data)
            self._run("2/5 preparing", self.data, "prepare", self.text, *flags)
            original.vocabulary.check_same_as(Vocabulary.from_folder(first_shard(self.data)))
            if not (self.out / MODEL).exists():
                self._make_model(original, length, updates)
            return self._scores(_limit(original), length)

    @property
    def original(self) -> Path:
        return self.out / "original.pt" if is_pretrained(self.path) else self.path

    @property
    def data(self) -> Path:
        return Path(self.text) if Path(self.text, DICTIONARY).is_file() else self.out / "data"

    def _check_folder(self) -> None:
        others = self.out.is_file() or any(not each.name.startswith(".") for each in self.out.glob("*"))
        if others and not (self.out / _MARKER).is_file():
            raise UserError(f"{self.out} holds other work that could be overwritten; choose a new --out")
        if self.out.resolve().is_relative_to(Path(self.text).resolve()):
            raise UserError(f"{self.out} would be read as part of {self.text}; choose an --out outside it")

    def _claim(self) -> None:
        """Records the command. Another may replace it only as far as nothing was made from it."""
        training = [self.length, self.updates, list(self.training_flags)]
        now = {"--path": _identity(self.path), "--text": _identity(Path(self.text)), _SETTINGS: training}
        made = {"--path": ("original.pt", "data", "start.pt", MODEL), "--text": ("data", "start.pt", MODEL)}
        made[_SETTINGS] = (MODEL, "training/checkpoint_last.pt")
        before = json.loads((self.out / _MARKER).read_bytes()) if (self.out / _MARKER).exists() else now
        for name, files in made.items():
            if before[name] != now[name] and any((self.out / each).exists() for each in files):
                raise UserError(
                    f"{self.out} holds a retrofit with other {name}; repeat its command, or choose a new --out"
                )
        write_json(self.out / _MARKER, now)

    def _budget(self, original: Checkpoint) -> tuple[int, int]:
        limit, is_rotary = _limit(original), original.config.position == "rotary"
        length = self.length or (limit if is_rotary else min(limit, TUNING_LENGTH))
        updates = (0 if is_rotary else UPDATES) if self.updates is None else self.updates
        if length < 2 or (is_rotary and length > limit):
            raise UserError(f"--length must be at least 2, and a rotary model's window at most its {limit:,} tokens")
        if self.training_flags and not updates:
            raise UserError(
                "nothing is trained, so flags for fairseq-train would do nothing; drop them, or add --updates"
            )
        if updates:
            check_fairseq("training")
        return length, updates

    def _run(self, step: str, result: Path, *words: object) -> None:
        if not result.exists():
            logger.info(step)
            run_commands([Command(["alibi-lm", *map(str, words)], self.out / "log.txt")], step[4:])

    def _make_model(self, original: Checkpoint, length: int, updates: int) -> None:
        start, run = self.out / ("start.pt" if updates else MODEL), self.out / "training"
        position = "rotary" if original.config.position == "rotary" else "alibi"
        for name in ("before", "after"):  # of a model that has been deleted
            (self.out / f"{name}.json").unlink(missing_ok=True)
        if not (run / "checkpoint_last.pt").exists():
            added = f"a window of {length:,} tokens" if position == "rotary" else "slopes"
            logger.info("3/5 adding sinks and %s", added)
            _write_start(original, self.data, length, "--pointer" in self.training_flags, start)
        if not updates:
            return
        length *= 2 if position == "rotary" else 1  # its sinks act only beyond the window
        logger.info("4/5 training for %d updates, on samples of %d tokens", updates, length)
        words: list[object] = [self.data, "--arch", ARCHITECTURE, "--position", position, *_TRAINING]
        words += ["--tokens-per-sample", length, "--max-tokens", max(length, _TOKENS_PER_UPDATE)]
        words += ["--max-update", updates, "--warmup-updates", min(_WARMUP_UPDATES, updates // 4)]
        words += ["--finetune-from-model", start, "--save-dir", run, *self.training_flags]
        run_commands([Command(["fairseq-train", *map(str, words)], self.out / "log.txt", updates)], "training")
        if not (trained := Checkpoint.open(run / "checkpoint_last.pt")).finished:
            raise UserError("training was stopped before its end; repeat the command to resume it")
        trained.save_for_plugin(self.out / MODEL)

    def _scores(self, limit: int, length: int) -> tuple[list[Result], list[Result]]:
        tokens = len(read_split(self.data, "valid", max(_SCORED_TOKENS, 4 * min(limit, _SCORED_TOKENS))).ids)
        within = {min(each, limit, tokens) for each in (length, limit)}
        beyond = {min(4 * limit, tokens), *(each for each in (length, 16 * limit) if each <= tokens)}
        found = []
        for name, model, lengths in (("before", self.original, within), ("after", self.out / MODEL, within | beyond)):
            path, shown = self.out / f"{name}.json", ",".join(map(str, sorted(lengths)))
            if path.exists() and not json.loads(path.read_bytes())["complete"]:
                path.unlink()
            flags = ("--path", model, "--lengths", shown, "--first-tokens", tokens, "--json", path)
            self._run(f"5/5 scoring, {name}", path, "eval", self.data, *flags)
            found.append(read_results(path))
        return found[0], found[1]


def _limit(original: Checkpoint) -> int:
    """Fine-tuning on short inputs does not shorten what a model can read."""
    return max([original.config.tokens_per_sample, *original.lengths])


def _identity(path: Path) -> Any:
    """Files go by their content, and a name on the Hub by itself."""
    files = [each for each in paths_in(path, set()) if each.is_file() and each.name != MANIFEST]
    return sorted(map(sha256, files)) if files else path_sha256(path)


def _write_start(original: Checkpoint, data: Path, length: int, pointer: bool, destination: Path) -> None:
    ids, (windows, width) = read_split(data, "train", 2**20).ids, _SAMPLE
    width = min(width, original.config.tokens_per_sample, len(ids))
    starts = np.linspace(0, len(ids) - width, windows).astype(int)
    network, sample = original.network(), torch.from_numpy(ids[starts[:, None] + np.arange(width)].astype(np.int64))
    if original.config.position == "rotary":
        new = retrofitting.with_window(network, sample, length)
    else:
        new = retrofitting.with_alibi(network, sample)
    if pointer and not original.config.pointer:
        new = retrofitting.with_pointer(new, network, sample)
    with written_aside(destination) as aside:
        save_weights(new.state_dict(), new.config, original.vocabulary, aside, was_trained(original.state))
