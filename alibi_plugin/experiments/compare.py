"""Trains runs with the same data, seeds and budget, and scores them alike.

Each step leaves a file in its run's folder, and is skipped once that file is there.
"""

import hashlib
import inspect
import json
import logging
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from alibi_plugin.data.corpus import MANIFEST, corpus_files
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import DEFAULT_TARGETS
from alibi_plugin.evaluation.results import ContextResult, Result, read_results
from alibi_plugin.experiments.options import CompareOptions
from alibi_plugin.experiments.processes import Command, run_commands
from alibi_plugin.files import only_writer, sha256, write_json
from alibi_plugin.positions import Position, position_class
from alibi_plugin.reporting.comparison import Findings
from alibi_plugin.workers import cores

logger = logging.getLogger(__name__)

_COST_UPDATES = 60
_COST_TOKENS = 2**15


@dataclass(frozen=True)
class Run:
    label: str  # empty outside a sweep, where the results' own fields name the model
    training: tuple[str, ...]  # the flags of fairseq-train
    scoring: tuple[str, ...]  # more flags for `eval` and `context`

    def value(self, flag: str) -> str:
        return self.training[self.training.index(flag) + 1]

    def training_into(self, save_dir: Path) -> list[str]:
        flags = list(self.training)
        flags[flags.index("--save-dir") + 1] = str(save_dir)
        return flags

    @property
    def length(self) -> int:
        return int(self.value("--tokens-per-sample"))

    @property
    def folder(self) -> Path:
        return Path(self.value("--save-dir"))

    @property
    def checkpoint(self) -> Path:
        return self.folder / "checkpoint_last.pt"


@dataclass(frozen=True)
class Comparison:
    options: CompareOptions
    runs: list[Run]  # the first seed of each model comes before any other

    def carry_out(self) -> Findings:
        out, jobs = self.options.out, self.options.jobs
        threads = max(1, cores() // jobs) if jobs > 1 else None
        if not any(out.glob("*/settings.json")) and any([*out.glob("results.json"), *out.glob("*.png")]):
            raise UserError(f"{out} holds other results that could be overwritten; choose a new --out")
        with only_writer(out, f"another comparison is running in {out}; wait for it, or choose another --out"):
            self._train(threads)
            scorings = [(run, each) for run in self.runs for each in self._scorings(run).values()]
            unscored = [each for run, each in scorings if not _is_done(each, run.checkpoint)]
            logger.info("scoring: %d of %d steps are left", len(unscored), len(scorings))
            run_commands(unscored, "scoring", jobs, threads)
            return self._findings()

    def _train(self, threads: int | None) -> None:
        """Runs that differ only in their scoring share a folder, and are trained once."""
        data = [path for path in corpus_files(self.options.data) if path.name != MANIFEST]
        hashes = [[path.name, sha256(path)] for path in data]  # a corpus may be prepared again under its name
        runs = {run.folder: run for run in self.runs}.values()
        for run in runs:
            _claim(run, {"flags": run.training_into(Path()), "sha256": hashes, "source": _own_source(run)}, data)
        untrained = [run for run in runs if not (run.folder / "trained").exists()]
        logger.info("training %d of %d runs", len(untrained), len(runs))
        commands = [
            Command(["fairseq-train", self.options.data, *run.training], run.folder / "train.log", self.options.updates)
            for run in untrained
        ]
        run_commands(commands, "training", self.options.jobs, threads)
        for run in untrained:
            (run.folder / "trained").touch()

    def _has_first_seed(self, run: Run) -> bool:
        return run.value("--seed") == self.runs[0].value("--seed")

    def _scorings(self, run: Run) -> dict[str, Command]:
        """By the field of `Findings` that each is for."""
        options = self.options
        limit = ["--first-tokens", str(options.first_tokens)] if options.first_tokens else []
        scorings = {"windows": self._scoring("eval", run, options.window_lengths, *limit)}
        if options.sliding_tokens and self._has_first_seed(run) and (run.label or run.length == self.runs[0].length):
            head = ["--first-tokens", str(options.sliding_tokens)]
            scorings["head_windows"] = self._scoring("eval", run, options.stride_1_lengths, *head)
            scorings["head_sliding"] = self._scoring("eval", run, options.stride_1_lengths, *head, "--stride", "1")
        if options.context:
            lengths = [*options.window_lengths, *(each.length for each in self.runs)]  # the same targets for all
            targets = str(options.context_targets or DEFAULT_TARGETS)
            scorings["context"] = self._scoring("context", run, lengths, "--targets", targets)
        return scorings

    def _scoring(self, command: str, run: Run, lengths: Iterable[int], *more: str) -> Command:
        """Its last word is the file of its results."""
        with_trained = ",".join(map(str, sorted({*lengths, run.length})))  # which every method can score
        flags = ["--split", self.options.split, "--lengths", with_trained, *more, *run.scoring]
        name = hashlib.sha256(" ".join(flags).encode()).hexdigest()[:8]  # other flags give another file
        words = ["alibi-lm", command, self.options.data, "--path", str(run.checkpoint), *flags]
        words += ["--user-dir", self.options.user_dir, "--json", str(run.folder / f"scores-{name}.json")]
        return Command(words, run.folder / "eval.log")

    def _findings(self) -> Findings:
        findings = Findings()
        for run in self.runs:
            for section, scoring in self._scorings(run).items():
                rows = read_results(Path(scoring.words[-1]), ContextResult if section == "context" else Result)
                getattr(findings, section).extend(replace(row, label=run.label) for row in rows)
            if not self.options.no_cost and self._has_first_seed(run) and not run.scoring:
                latest = next(row for row in reversed(findings.windows) if row.tokens)
                findings.costs.append((latest, self._cost(run)))
        return findings

    def _cost(self, run: Run) -> dict[str, float]:
        """At the training length, measured while none of the other runs is going."""
        path, timing = run.folder / "cost.json", run.folder / "cost" / "timing.json"
        if not path.exists():
            logger.info("measuring the speed and memory of %s", run.folder.name)
            words = ["alibi-lm", "doctor", "--json", str(timing), "--time", str(_COST_UPDATES), "--train"]
            words += [self.options.data, *run.training_into(timing.parent)]
            scoring = self._scoring("eval", run, [], "--first-tokens", str(_COST_TOKENS))
            run_commands([Command(words, timing.with_name("train.log")), scoring], "measuring")
            (trained,) = json.loads(timing.read_bytes())["results"]
            (scored,) = read_results(Path(scoring.words[-1]))
            cost = {
                "training_tokens_per_second": trained["tokens_per_second"],
                "scoring_tokens_per_second": scored.tokens_per_second,
                "training_peak_bytes": trained["peak_bytes"],
            }
            write_json(path, cost)
        return json.loads(path.read_bytes())


def _is_done(scoring: Command, checkpoint: Path) -> bool:
    """For the checkpoint as it is now."""
    results = Path(scoring.words[-1])
    if not (results.exists() and json.loads(results.read_bytes())["complete"]):
        return False
    return read_results(results)[0].checkpoint_sha256 == sha256(checkpoint)


def _own_source(run: Run) -> list[str]:
    """The SHA-256 of each file that defines a user's own method, or one that it inherits from."""
    classes = (each for name in run.value("--position").split("/") for each in position_class(name).__mro__)
    methods = [each for each in classes if issubclass(each, Position)]
    own = [each for each in methods if not each.__module__.startswith("alibi_plugin.")]
    return sorted({sha256(Path(inspect.getfile(each))) for each in own})


def _claim(run: Run, settings: dict[str, Any], data: list[Path]) -> None:
    """Records the settings in the run's folder, unless that was trained with others."""
    path = run.folder / "settings.json"
    saved = json.loads(path.read_bytes()) if path.exists() else {}
    if not run.checkpoint.exists():
        for stale in [*run.folder.glob("scores-*.json"), run.folder / "cost.json", run.folder / "trained"]:
            stale.unlink(missing_ok=True)
    elif saved.get("flags") != settings["flags"] or not _has_same_data(saved, settings["sha256"], data, run.checkpoint):
        raise UserError(f"{run.folder} was trained with other settings or data; choose a new --out")
    elif saved.get("source", settings["source"]) != settings["source"]:
        raise UserError(
            f"the source of {run.value('--position')} has changed since {run.folder} was trained; "
            "move that folder away to train it again, or choose a new --out"
        )
    write_json(path, settings)


def _has_same_data(saved: dict[str, Any], hashes: list[list[str]], data: list[Path], checkpoint: Path) -> bool:
    if "sha256" in saved:
        return saved["sha256"] == hashes
    # The first release recorded sizes, which prove little unless the files have not been written since.
    sizes = [[each.name, each.stat().st_size] for each in data if each.suffix == ".bin"]
    return saved["data"] == sizes and all(each.stat().st_mtime <= checkpoint.stat().st_mtime for each in data)
