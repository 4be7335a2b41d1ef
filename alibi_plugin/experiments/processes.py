"""Runs commands side by side, each with a log file, and stops them all if one fails."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.output.progress import progress

# Started as modules, so that they work whether or not the environment is activated.
_MODULES = {"fairseq-train": "fairseq_cli.train", "alibi-lm": "alibi_plugin"}
_POLL_SECONDS = 0.2


@dataclass
class Command:
    words: list[str]
    log: Path
    updates: int = 0  # if it trains: what its log will count up to
    peak_bytes: int = field(default=0, init=False)  # of host memory, once it has run

    def __str__(self) -> str:
        return shlex.join(self.words)

    def share_done(self) -> float:
        counts = re.findall(r'"num_updates": "(\d+)"', self.log.read_text(errors="replace")) if self.updates else []
        return min(1, int(counts[-1]) / self.updates) if counts else 0


def run_commands(commands: Sequence[Command], label: str, jobs: int = 1, threads: int | None = None) -> None:
    waiting = list(commands)
    running: list[tuple[Command, subprocess.Popen[bytes]]] = []
    shown = 0
    try:
        with progress(label, 1000 * len(commands), shown=bool(commands)) as advance:
            while waiting or running:
                while waiting and len(running) < jobs:
                    running.append((waiting[0], _start(waiting.pop(0), threads)))
                time.sleep(_POLL_SECONDS)
                running = [(command, process) for command, process in running if not _ended(command, process)]
                done = len(commands) - len(waiting) - sum(1 - command.share_done() for command, _ in running)
                advance(int(1000 * done) - shown)
                shown = int(1000 * done)
    finally:
        for _, process in running:
            process.terminate()
            process.wait()


def _start(command: Command, threads: int | None) -> subprocess.Popen[bytes]:
    program, *arguments = command.words
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command.log.parent.mkdir(parents=True, exist_ok=True)
    with command.log.open("a") as log:
        print(f"$ {command}", file=log, flush=True)
        words = [sys.executable, "-m", _MODULES[program], *arguments]
        return subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment)


def _ended(command: Command, process: subprocess.Popen[bytes]) -> bool:
    pid, status, usage = os.wait4(process.pid, os.WNOHANG)  # unlike `poll`, this tells the peak memory
    if not pid:
        return False
    process.returncode = os.waitstatus_to_exitcode(status)
    command.peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if process.returncode:
        last_line = command.log.read_text(errors="replace").strip().splitlines()[-1]
        cause = "it was killed" if process.returncode < 0 else last_line.split("error: ", 1)[-1][:400]
        raise UserError(f"{command.words[0]} failed: {cause} (its log is {command.log})")
    return True
