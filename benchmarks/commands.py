"""Runs the real commands, and watches their time and memory."""

import os
import subprocess
import sysconfig
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_bytes: int  # resident, with its worker processes


def run(program: str, *words: object) -> Finished:
    """Strings are split at spaces."""
    split = [piece for word in words for piece in (word.split() if isinstance(word, str) else [str(word)])]
    with tempfile.TemporaryFile("w+") as log:
        started, peak = time.perf_counter(), 0
        process = subprocess.Popen([Path(sysconfig.get_path("scripts"), program), *split], stdout=log, stderr=log)
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            peak = max(peak, _resident_bytes(process.pid))
            time.sleep(0.1)
        seconds, process.returncode = time.perf_counter() - started, ended[1]
        log.seek(0)
        output = log.read()
    if process.returncode:
        raise SystemExit(f"{program} {' '.join(split)} failed:\n{output[-2000:]}")
    return Finished(output, seconds, max(peak, _own_peak_bytes(ended[2].ru_maxrss)))


def _own_peak_bytes(max_rss: int) -> int:
    return max_rss * (1 if os.uname().sysname == "Darwin" else 1024)


def _resident_bytes(pid: int) -> int:
    with suppress(OSError):  # it has just ended, or this is not Linux
        pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
        children = " ".join(path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children")).split()
        return pages * os.sysconf("SC_PAGE_SIZE") + sum(_resident_bytes(int(child)) for child in children)
    return 0


def write_zipf_text(path: Path, tokens: int, types: int, seed: int = 0) -> None:
    """Lines of 64 tokens with their line end, whose words follow Zipf's law and are longer the rarer they are."""
    random, letters = np.random.default_rng(seed), np.frombuffer(b"abcdefghijklmnopqrstuvwxyz", "S1")
    words = np.array([_spelt(rank, letters) for rank in range(types)], dtype=object)
    cumulative = np.cumsum(1 / np.arange(1, types + 1))
    with path.open("w") as file:
        for start in range(0, tokens // 64, 2**14):
            ranks = np.searchsorted(cumulative, random.random((min(2**14, tokens // 64 - start), 63)) * cumulative[-1])
            file.writelines(" ".join(line) + "\n" for line in words[ranks].tolist())


def _spelt(rank: int, letters: np.ndarray) -> str:
    digits = np.base_repr(rank, 26)
    word = b"".join(letters[[int(digit, 26) for digit in digits]]).decode()
    return word + word[::-1]
