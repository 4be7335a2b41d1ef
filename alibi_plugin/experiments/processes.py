"""Runs commands side by side, each with a log file, and stops them all if one fails."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.options import METRICS
from alibi_plugin.progress import Advance, progress

# Started as modules, so that they work whether or not the environment is activated.
_MODULES = {"fairseq-train": "fairseq_cli.train", "alibi-lm": "alibi_plugin"}


@dataclass
class Command:
    words: list[str]
    log: Path
    updates: int = 1  # if it trains

    def __str__(self) -> str:
        return shlex.join(self.words)


def run_commands(commands: Sequence[Command], label: str, jobs: int = 1, threads: int | None = None) -> None:
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    if threads:  # torch lets the second variable, which clusters often set, override the first
        environment |= {"OMP_NUM_THREADS": str(threads), "MKL_NUM_THREADS": str(threads)}
    lifeline, our_end = os.pipe()  # the commands end when we close it, or die
    pool = ThreadPoolExecutor(jobs)
    with progress(label, sum(each.updates for each in commands), bool(commands)) as advance:
        try:
            for future in as_completed([pool.submit(_run, each, lifeline, environment, advance) for each in commands]):
                future.result()
        finally:
            os.close(our_end)
            pool.shutdown(cancel_futures=True)
            os.close(lifeline)


def _run(command: Command, lifeline: int, environment: dict[str, str], advance: Advance) -> None:
    program, *arguments = command.words
    words = [sys.executable, "-m", "alibi_plugin.workers", _MODULES[program], *arguments]
    done = 0
    last_line = ""
    command.log.parent.mkdir(parents=True, exist_ok=True)
    with (
        command.log.open("ab", buffering=0) as log,
        subprocess.Popen(
            words, env=environment, stdin=lifeline, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        ) as process,
    ):
        log.write(os.fsencode(f"$ {command}\n"))
        for line in process.stdout or ():
            log.write(line)
            last_line = line.decode(errors="replace").strip() or last_line
            if program == "fairseq-train" and (now := _updates_so_far(command.words)) > done:
                advance(now - done)
                done = now
    advance(command.updates - done)
    if process.returncode:
        cause = "it was killed" if process.returncode < 0 else last_line.split("error: ", 1)[-1][:400]
        raise UserError(f"{program} failed: {cause} (its log is {command.log})")


def _updates_so_far(words: list[str]) -> int:
    metrics = Path(words[words.index("--save-dir") + 1], METRICS)
    whole_rows = metrics.read_bytes().split(b"\n")[:-1] if metrics.exists() else []
    return int(json.loads(whole_rows[-1])["updates"]) if whole_rows else 0
