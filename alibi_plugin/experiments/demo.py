"""The main job from start to end, on text that every Python has: its own standard library."""

import json
import logging
import shutil
import sysconfig
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import DEFAULT_MULTIPLES
from alibi_plugin.evaluation.results import Result, read_results
from alibi_plugin.experiments.options import Budget
from alibi_plugin.experiments.processes import Command, run_commands
from alibi_plugin.files import write_json
from alibi_plugin.network.variant import Variant
from alibi_plugin.workers import cores

logger = logging.getLogger(__name__)

LENGTH = 64
POSITIONS = ("alibi", "sinusoidal", "alibi+pointer")
RESULTS, PLOT = "results.json", "extrapolation.png"

_MARKER = "demo.json"
_MADE = ("text", "data", "logs", *POSITIONS, RESULTS, PLOT)


def run_demo(out: Path, updates: int) -> tuple[list[Result], list[Command]]:
    """A second run in the same folder takes up where the first stopped."""
    _claim(out, updates)
    _copy_standard_library(out / "text")
    data, logs = str(out / "data"), out / "logs"
    tokenizer = ["--tokenizer", "sentencepiece", "--vocab-size", "2000", "--unwrap", "no", "--holdout", "0.05"]
    prepare = Command(["alibi-lm", "prepare", str(out / "text"), "--destdir", data, *tokenizer], logs / "prepare.log")
    training = [_training(Budget(data=data, updates=updates), name, out) for name in POSITIONS]
    checkpoints = [str(out / position / "checkpoint_last.pt") for position in POSITIONS]
    lengths = ",".join(str(LENGTH * multiple) for multiple in DEFAULT_MULTIPLES)
    outputs = ["--json", str(out / RESULTS), "--plot", str(out / PLOT)]
    score = Command(
        ["alibi-lm", "eval", data, "--path", *checkpoints, "--lengths", lengths, *outputs], logs / "eval.log"
    )

    logger.info("1/3 preparing the standard library's source")
    run_commands([] if Path(data).exists() else [prepare], "preparing")
    logger.info("2/3 training %s on %d tokens at a time", ", ".join(POSITIONS), LENGTH)
    run_commands(training, "training", jobs=len(training), threads=min(4, max(1, cores() // len(training))))
    logger.info("3/3 scoring them on windows of %s tokens", lengths)
    run_commands([score], "scoring")
    return read_results(out / RESULTS), [prepare, *training, score]


def _training(budget: Budget, name: str, out: Path) -> Command:
    variant = Variant.parse(name)
    flags = budget.training_flags(variant.position, LENGTH, 1, out / name, [*variant.flags, "--dropout", "0"])
    return Command(["fairseq-train", budget.data, *flags], out / "logs" / f"{name}.log", budget.updates)


def _claim(out: Path, updates: int) -> None:
    if (out / _MARKER).is_file():
        if json.loads((out / _MARKER).read_bytes()) != {"updates": updates}:
            raise UserError(f"{out} holds a demo with other --updates; choose a new --out")
    elif out.is_file() or any((out / name).exists() for name in _MADE):
        raise UserError(f"{out} holds other work that the demo would overwrite; choose a new --out")
    write_json(out / _MARKER, {"updates": updates})


def _copy_standard_library(folder: Path) -> None:
    """Its top-level modules: about 4 MB, without generated files or tests."""
    library = Path(sysconfig.get_path("stdlib"))
    modules = [
        path for path in library.glob("*.py") if not path.name.startswith("_sysconfigdata") and path.stat().st_size
    ]
    if len(modules) < 50:
        raise UserError(f"this Python keeps no standard-library source in {library}; use an ordinary installation")
    folder.mkdir(exist_ok=True)
    for module in modules:
        shutil.copyfile(module, folder / module.name)
