"""Trains position methods with the same data, seeds and budget, and scores them alike.

Each step leaves a file in its run's folder, and is skipped once that file is there.
"""

import hashlib
import inspect
import json
import logging
import os
import shlex
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alibi_plugin.data.corpus import MANIFEST, corpus_files
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.context import ContextResult
from alibi_plugin.evaluation.protocol import ROPE_SCALINGS
from alibi_plugin.evaluation.results import Result, read_results, read_rows
from alibi_plugin.experiments.budget import Budget
from alibi_plugin.experiments.processes import Command, run_commands
from alibi_plugin.files import only_writer, sha256, write_json
from alibi_plugin.network.variant import Variant
from alibi_plugin.positions import Position, position_class

logger = logging.getLogger(__name__)

SCORING_PARTS = {"cache": ["--cache"], "interpolate-slopes": ["--interpolate-slopes"]}
SCORING_PARTS |= {kind: ["--rope-scaling", kind] for kind in ROPE_SCALINGS}

_SWEEPS = ("windows", "head_windows", "head_sliding")
_COST_UPDATES = 60
_COST_TOKENS = 2**15


@dataclass(frozen=True)
class Run:
    position: str  # or the name of a variant
    length: int
    seed: int
    out: Path
    scored_with: tuple[str, ...] = ()  # of SCORING_PARTS. Runs that differ only in these share their training.
    flags: tuple[str, ...] = ()  # more for fairseq-train, in a sweep
    label: str = ""  # the user's for those

    @property
    def name(self) -> str:
        return "+".join([self.position, *self.scored_with])

    @property
    def folder(self) -> Path:
        """Known by its flags and not its label, so that a new label trains nothing."""
        swept = "-" + hashlib.sha256(os.fsencode(shlex.join(self.flags))).hexdigest()[:8] if self.flags else ""
        return self.out / f"{self.position}-{self.length}{swept}-seed{self.seed}"

    def words(self, budget: Budget, save_dir: Path) -> list[str]:
        return budget.train_words(self.position, self.length, self.seed, save_dir, self.flags)

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint_last.pt"

    def own_source(self) -> list[str]:
        """The SHA-256 of each file that defines a user's own method, or one that it inherits from."""
        method = position_class(Variant.parse(self.position).position)
        own = [each for each in method.__mro__ if issubclass(each, Position)]
        own = [each for each in own if not each.__module__.startswith("alibi_plugin.")]
        return sorted({sha256(Path(inspect.getfile(each))) for each in own})


@dataclass(frozen=True)
class Scoring:
    command: Command
    checkpoint: Path
    results: Path

    def is_done(self) -> bool:
        """For the checkpoint as it is now."""
        if not (self.results.exists() and json.loads(self.results.read_bytes())["complete"]):
            return False
        return read_results(self.results)[0].checkpoint_sha256 == sha256(self.checkpoint)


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
    context: list[ContextResult] = field(default_factory=list)


@dataclass(frozen=True)
class Comparison:
    budget: Budget
    runs: list[Run]  # the first seed of each method comes before any other
    lengths: list[int]
    sliding_lengths: list[int]
    sliding_tokens: int
    split: str
    measure_cost: bool = True
    context_targets: int = 0  # for `alibi-lm context`
    first_tokens: int | None = None

    def carry_out(self, jobs: int, cores: int) -> list[Outcome]:
        threads, out = max(1, cores // jobs) if jobs > 1 else None, self.runs[0].out
        if not any(out.glob("*/settings.json")) and any([*out.glob("results.json"), *out.glob("*.png")]):
            raise UserError(f"{out} holds other results that could be overwritten; choose a new --out")
        with only_writer(out, f"another comparison is running in {out}; wait for it, or choose another --out"):
            data = [path for path in corpus_files(self.budget.data) if path.name != MANIFEST]
            hashes = [[path.name, sha256(path)] for path in data]
            for run in self.runs:
                self._check_same_settings(run, data, hashes)
            trainings = {run.folder: run for run in self.runs}
            untrained = [run for folder, run in trainings.items() if not (folder / "trained").exists()]
            logger.info("training %d of %d runs", len(untrained), len(trainings))
            run_commands([self._training(run) for run in untrained], "training", jobs, threads)
            for run in untrained:
                (run.folder / "trained").touch()
            scoring = [each for run in self.runs for each in self._scorings(run).values()]
            unscored = [each.command for each in scoring if not each.is_done()]
            logger.info("scoring %d of %d sweeps", len(unscored), len(scoring))
            run_commands(unscored, "scoring", jobs, threads)
            return [self._outcome(run) for run in self.runs]

    def _training(self, run: Run) -> Command:
        words = run.words(self.budget, run.folder)
        return Command(words, run.folder / "train.log", self.budget.updates)

    def _check_same_settings(self, run: Run, data: list[Path], hashes: list[list[str]]) -> None:
        """The data is known by content, since the corpus may have been prepared again under the same name."""
        flags = run.words(self.budget, Path())[2:]
        path, settings = run.folder / "settings.json", {"flags": flags, "sha256": hashes, "source": run.own_source()}
        if not run.checkpoint.exists():
            for stale in [*run.folder.glob("scores-*.json"), run.folder / "cost.json", run.folder / "trained"]:
                stale.unlink(missing_ok=True)
        elif not (path.exists() and _same_settings(path, settings, data)):
            raise UserError(f"{run.folder} was trained with other settings or data; choose a new --out")
        elif json.loads(path.read_bytes()).get("source", settings["source"]) != settings["source"]:
            raise UserError(
                f"the source of {run.position} has changed since {run.folder} was trained; "
                "move that folder away to train it again, or choose a new --out"
            )
        write_json(path, settings)

    def _is_first_seed(self, run: Run) -> bool:
        return run.seed == self.runs[0].seed

    def _scorings(self, run: Run) -> dict[str, Scoring]:
        limit = ["--first-tokens", str(self.first_tokens)] if self.first_tokens else []
        scorings = {"windows": self._scoring(run, self.lengths, *limit)}
        if self.sliding_tokens and self._is_first_seed(run) and (run.label or run.length == self.runs[0].length):
            head = ["--first-tokens", str(self.sliding_tokens)]
            scorings["head_windows"] = self._scoring(run, self.sliding_lengths, *head)
            scorings["head_sliding"] = self._scoring(run, self.sliding_lengths, *head, "--stride", "1")
        if self.context_targets:
            lengths = sorted({*self.lengths, *(each.length for each in self.runs)})  # the same targets for all
            scorings["context"] = self._scoring(run, lengths, "--targets", str(self.context_targets), command="context")
        return scorings

    def _scoring(self, run: Run, lengths: list[int], *flags: str, command: str = "eval") -> Scoring:
        # With the training length, which every method can score.
        options = ["--split", self.split, "--lengths", ",".join(map(str, sorted({*lengths, run.length}))), *flags]
        options += [word for part in run.scored_with for word in SCORING_PARTS[part]]
        name = hashlib.sha256(" ".join(options).encode()).hexdigest()[:8]  # other options give another file
        results = run.folder / f"scores-{name}.json"
        words = ["alibi-lm", command, self.budget.data, "--path", str(run.checkpoint), *options]
        words += ["--user-dir", self.budget.user_dir, "--json", str(results)]
        return Scoring(Command(words, run.folder / "eval.log"), run.checkpoint, results)

    def _outcome(self, run: Run) -> Outcome:
        files = {kind: scoring.results for kind, scoring in self._scorings(run).items()}
        windows, *head = (read_results(files[kind]) if kind in files else [] for kind in _SWEEPS)
        context = read_rows(files["context"], ContextResult) if "context" in files else []
        cost = self._cost(run) if self.measure_cost and self._is_first_seed(run) and not run.scored_with else None
        return Outcome(run, windows, head[0], head[1], cost, context)

    def _cost(self, run: Run) -> Cost:
        path = run.folder / "cost.json"
        if not path.exists():
            logger.info("measuring the speed and memory of %s", run.folder.name)
            timing = run.folder / "cost" / "timing.json"
            words = ["alibi-lm", "doctor", "--json", str(timing), "--time", str(_COST_UPDATES), "--train"]
            training = Command([*words, *run.words(self.budget, timing.parent)[1:]], timing.with_name("train.log"))
            scoring = self._scoring(run, [], "--first-tokens", str(_COST_TOKENS))
            run_commands([training, scoring.command], "measuring")
            (trained,), (scored,) = json.loads(timing.read_bytes())["results"], read_results(scoring.results)
            cost = Cost(trained["tokens_per_second"], scored.tokens_per_second or 0.0, trained["peak_bytes"])
            write_json(path, vars(cost))
        return Cost(**json.loads(path.read_bytes()))


def _same_settings(path: Path, settings: dict[str, Any], data: list[Path]) -> bool:
    saved = json.loads(path.read_bytes())
    if "sha256" in saved:
        return all(saved[key] == settings[key] for key in ("flags", "sha256"))
    # The first release recorded sizes, which prove little unless the files have not been written since.
    sizes = [[each.name, each.stat().st_size] for each in data if each.suffix == ".bin"]
    untouched = all(each.stat().st_mtime <= path.with_name("checkpoint_last.pt").stat().st_mtime for each in data)
    return saved["flags"] == settings["flags"] and saved["data"] == sizes and untouched
