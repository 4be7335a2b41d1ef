"""Trains position methods with the same data, seeds and budget, and scores them alike.

Each step leaves a file in its run's folder, and is skipped once that file is there.
"""

import hashlib
import json
import logging
import re
import statistics
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.results import Result, read_results
from alibi_plugin.experiments.budget import Budget
from alibi_plugin.experiments.processes import Command, run_commands
from alibi_plugin.output.files import write_json
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

logger = logging.getLogger(__name__)

_COST_UPDATES = 60
_COST_TOKENS = 2**15


@dataclass(frozen=True)
class Run:
    position: str
    length: int
    seed: int
    out: Path

    @property
    def folder(self) -> Path:
        return self.out / f"{self.position}-{self.length}-seed{self.seed}"

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint_last.pt"


@dataclass(frozen=True)
class Cost:
    """At the training length, measured while none of the other runs is going."""

    training_tokens_per_second: float
    scoring_tokens_per_second: float
    training_peak_bytes: float


@dataclass(frozen=True)
class Outcome:
    run: Run
    windows: list[Result]  # non-overlapping, on the whole split
    head_windows: list[Result]  # non-overlapping and
    head_sliding: list[Result]  # at stride 1, on the split's first tokens
    cost: Cost | None


@dataclass(frozen=True)
class Comparison:
    budget: Budget
    runs: list[Run]  # the first seed of each method comes before any other
    lengths: list[int]
    sliding_lengths: list[int]
    sliding_tokens: int
    split: str = "valid"
    measure_cost: bool = True

    def carry_out(self, jobs: int, cores: int) -> list[Outcome]:
        threads = max(1, cores // jobs) if jobs > 1 else None
        with _only_writer(self.runs[0].out):
            for run in self.runs:
                self._check_same_settings(run)
            untrained = [run for run in self.runs if not (run.folder / "trained").exists()]
            logger.info("training %d of %d runs", len(untrained), len(self.runs))
            run_commands([self._training(run) for run in untrained], "training", jobs, threads)
            for run in untrained:
                (run.folder / "trained").touch()
            scoring = [each for run in self.runs for each in self._scorings(run).values()]
            unscored = [each for each in scoring if not _is_complete(each)]
            logger.info("scoring %d of %d sweeps", len(unscored), len(scoring))
            run_commands(unscored, "scoring", jobs, threads)
            return [self._outcome(run) for run in self.runs]

    def _training(self, run: Run) -> Command:
        words = self.budget.train_words(run.position, run.length, run.seed, run.folder)
        return Command(words, run.folder / "train.log", self.budget.updates)

    def _check_same_settings(self, run: Run) -> None:
        """Also by content, since the corpus may have been prepared again under the same name."""
        folders = [Path(each) for each in self.budget.data.split(":")]
        settings = {
            "flags": self.budget.train_words(run.position, run.length, run.seed, Path())[2:],
            "dictionary": hashlib.sha256(Vocabulary.from_folder(folders[0]).files[DICTIONARY]).hexdigest(),
            "data": [[path.name, path.stat().st_size] for each in folders for path in sorted(each.glob("*.bin"))],
        }
        path = run.folder / "settings.json"
        if run.checkpoint.exists() and not (path.exists() and json.loads(path.read_bytes()) == settings):
            raise UserError(f"{run.folder} was trained with other settings or data; choose a new --out")
        if not run.checkpoint.exists():
            for stale in [*run.folder.glob("scores-*.json"), run.folder / "cost.json", run.folder / "trained"]:
                stale.unlink(missing_ok=True)
        write_json(path, settings)

    def _is_first_seed(self, run: Run) -> bool:
        return run.seed == self.runs[0].seed

    def _scorings(self, run: Run) -> dict[str, Command]:
        scorings = {"windows": self._scoring(run, self.lengths)}
        if self.sliding_tokens and self._is_first_seed(run) and run.length == self.runs[0].length:
            head = ["--first-tokens", str(self.sliding_tokens)]
            scorings["head_windows"] = self._scoring(run, self.sliding_lengths, *head)
            scorings["head_sliding"] = self._scoring(run, self.sliding_lengths, *head, "--stride", "1")
        return scorings

    def _scoring(self, run: Run, lengths: list[int], *flags: str) -> Command:
        # With the training length, which every method can score.
        options = ["--split", self.split, "--lengths", ",".join(map(str, sorted({*lengths, run.length}))), *flags]
        name = hashlib.sha256(" ".join(options).encode()).hexdigest()[:8]  # other options give another file
        words = ["alibi-lm", "eval", self.budget.data, "--path", str(run.checkpoint), *options]
        words += ["--user-dir", self.budget.user_dir, "--json", str(run.folder / f"scores-{name}.json")]
        return Command(words, run.folder / "eval.log")

    def _outcome(self, run: Run) -> Outcome:
        rows = {kind: read_results(_json_of(command)) for kind, command in self._scorings(run).items()}
        cost = self._cost(run) if self.measure_cost and self._is_first_seed(run) else None
        return Outcome(run, rows["windows"], rows.get("head_windows", []), rows.get("head_sliding", []), cost)

    def _cost(self, run: Run) -> Cost:
        path = run.folder / "cost.json"
        if not path.exists():
            logger.info("measuring the speed and memory of %s", run.folder.name)
            words = self.budget.train_words(run.position, run.length, run.seed, run.folder / "cost")
            # Stopped by a limit on updates, which must lie beyond the warm-up.
            words += ["--no-save", "--warmup-updates", "0", "--max-update", str(_COST_UPDATES)]
            training = Command(words, run.folder / "cost" / "train.log", _COST_UPDATES)
            scoring = self._scoring(run, [], "--first-tokens", str(_COST_TOKENS))
            training.log.unlink(missing_ok=True)
            run_commands([training, scoring], "measuring")
            (scored,) = read_results(_json_of(scoring))
            speeds = _logged(training, "wps")
            speed = statistics.median(speeds[1:] or speeds or [0.0])
            write_json(path, vars(Cost(speed, scored.tokens_per_second or 0.0, _peak_bytes(training))))
        return Cost(**json.loads(path.read_bytes()))


def _json_of(scoring: Command) -> Path:
    return Path(scoring.words[-1])


def _is_complete(scoring: Command) -> bool:
    return _json_of(scoring).exists() and json.loads(_json_of(scoring).read_bytes())["complete"]


def _logged(training: Command, name: str) -> list[float]:
    return [float(value) for value in re.findall(rf'"{name}": "([\d.e+]+)"', training.log.read_text(errors="replace"))]


def _peak_bytes(training: Command) -> float:
    """On a GPU, what fairseq logs of that device. Otherwise the whole process."""
    total = re.search(r"total memory = ([\d.]+) GB", training.log.read_text(errors="replace"))
    free = _logged(training, "gb_free")
    return (float(total[1]) - min(free)) * 2**30 if total and free else training.peak_bytes


@contextmanager
def _only_writer(out: Path) -> Iterator[None]:
    if not any(out.glob("*/settings.json")) and any([*out.glob("results.json"), *out.glob("*.png")]):
        raise UserError(f"{out} holds other results that could be overwritten; choose a new --out")
    out.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(out / ".lock").acquire(timeout=0)
    except Timeout:
        raise UserError(f"another comparison is running in {out}; wait for it, or choose another --out") from None
    with lock:
        yield
