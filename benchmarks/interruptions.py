"""Kills and signals training at random moments, and checks that it ends as an unbroken run does.

Each rank is `fairseq-train`'s own entry point, in a process forked from one that has already imported it.
"""

import argparse
import json
import math
import multiprocessing
import os
import random
import re
import shutil
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from commands import write_zipf_text

from alibi_plugin import cli
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import run_record

CONTEXT = multiprocessing.get_context("forkserver")
FLAGS = (
    "--user-dir alibi_plugin --task language_modeling --arch transformer_lm_alibi_tiny --decoder-embed-dim 32 --cpu "
    "--criterion fused_cross_entropy --tokens-per-sample 32 --max-tokens 128 --update-freq 2 --optimizer adam "
    "--attention-dropout 0.1 --no-epoch-checkpoints --valid-lengths 96 "
    "--save-interval-updates 3 --keep-interval-updates 2 --num-workers 1 --log-format json --log-interval 1"
)
# Each is run with one process and with two. START is a checkpoint of another run.
SETTINGS = (
    "--lr 1e-3 --lr-scheduler inverse_sqrt --warmup-updates 20 --store-ema --ema-decay 0.9 --ema-update-freq 2",
    "--lr 1e-2 --lr-scheduler reduce_lr_on_plateau --lr-patience 1 --lr-shrink 0.9 --bf16 --restore-file START",
    "--lr 1e-3 --lr-scheduler cosine --lr-period-updates 5000 --fp16 --fp16-scale-window 9 --finetune-from-model START",
    "--lr 1e-3 --patience 99999 --best-checkpoint-metric loss_96 --share-decoder-input-output-embed --store-ema",
    "--lr 1e-3 --sample-break-mode eos --ddp-backend legacy_ddp --save-interval 2 --keep-best-checkpoints 2",
)
KINDS = (signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGUSR1, signal.SIGKILL, signal.SIGINT)
_SECONDS_TO_HIT = 0.4  # after the first update, which leaves time for a few more, a validation and a save
_PATIENCE = 120


def rank(words: list[str], environment: dict[str, str], log: Path) -> None:
    from fairseq_cli import train

    os.setsid()  # so that a signal can reach its data loaders too, as a scheduler's does
    os.environ.update(environment)
    with log.open("ab") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    torch.set_num_threads(1)
    sys.argv = ["fairseq-train", *words]
    train.cli_main()


class Job:
    def __init__(self, flags: list[str], folder: Path, processes: int, updates: int) -> None:
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            address = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1])}
        address |= {"WORLD_SIZE": str(processes), "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        words = [*flags, "--save-dir", str(folder), "--max-update", str(updates)]
        self.log = folder.with_suffix(".log")
        self.log.write_bytes(b"")
        environments = [address | {"RANK": str(index)} if processes > 1 else {} for index in range(processes)]
        self.ranks: list[Any] = [CONTEXT.Process(target=rank, args=(words, each, self.log)) for each in environments]
        for each in self.ranks:
            each.start()

    def updates(self) -> int:
        """As far as its log has counted."""
        return max(map(int, re.findall(r'train_inner.*"num_updates": "(\d+)"', self.log.read_text())), default=0)

    def wait_for_an_update(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while not self.updates():
            self.check(time.monotonic() < deadline and all(each.is_alive() for each in self.ranks), "it did not resume")
            time.sleep(0.01)

    def send(self, number: int, ranks: list[Any]) -> None:
        for each in ranks:
            with suppress(ProcessLookupError):
                os.killpg(each.pid, number)

    def statuses(self) -> set[int | None]:
        for each in self.ranks:
            each.join(_PATIENCE)
        return {each.exitcode for each in self.ranks}

    def check(self, holds: bool, problem: str) -> None:
        if not holds:
            self.send(signal.SIGKILL, self.ranks)
            raise SystemExit(f"{self.log.read_text()[-3000:]}\n{problem}")


def saved_updates(folder: Path) -> int:
    """Every named checkpoint must be whole."""
    states = {path.name: read_checkpoint(path, mmap=False) for path in folder.glob("*.pt")}
    return states["checkpoint_last.pt"]["optimizer_history"][-1]["num_updates"] if "checkpoint_last.pt" in states else 0


def outcome(folder: Path) -> list[Any]:
    """All that must equal an unbroken run's: both checkpoints' weights, averages and losses, and the metrics."""
    found: list[Any] = [json.loads(row) | {"seconds": 0} for row in (folder / "metrics.jsonl").read_text().splitlines()]
    for name in ("checkpoint_last.pt", "checkpoint_best.pt"):
        state = read_checkpoint(folder / name)
        extra, tensors = state["extra_state"], [*state["model"].values(), *state["extra_state"].get("ema", {}).values()]
        found += [extra["val_loss"], run_record(state).patience, *(each.numpy().tobytes() for each in tensors)]
    return found


def interrupt(flags: list[str], folder: Path, processes: int, number: signal.Signals, draw: random.Random) -> None:
    job = Job(flags, folder, processes, 10**9)
    job.wait_for_an_update()
    time.sleep(draw.uniform(0, _SECONDS_TO_HIT))
    everyone = number == signal.SIGKILL or draw.random() < 0.5
    job.send(number, job.ranks if everyone else [draw.choice(job.ranks)])
    statuses, saved = job.statuses(), saved_updates(folder)
    if number != signal.SIGKILL:
        job.check(statuses == {128 + number}, f"after {number.name} the ranks ended with {statuses}")
        job.check(saved == job.updates(), f"{number.name} lost updates")


def finish(flags: list[str], folder: Path, processes: int, updates: int) -> Job:
    job = Job(flags, folder, processes, updates)
    while any(each.is_alive() for each in job.ranks):
        job.statuses()
    job.check(job.statuses() == {0}, "the run did not finish")
    return job


def survives(flags: list[str], scratch: Path, processes: int, count: int, draw: random.Random) -> str:
    kinds, broken, whole = [KINDS[index % len(KINDS)] for index in range(count)], scratch / "broken", scratch / "whole"
    for number in kinds:
        interrupt(flags, broken, processes, number, draw)
    updates = saved_updates(broken) + 5
    finish(flags, whole, processes, updates)
    job = finish(flags, broken, processes, updates)
    job.check(outcome(broken) == outcome(whole), "the checkpoints or the metrics differ")
    for folder in (broken, whole):
        shutil.rmtree(folder)
    events = ", ".join(f"{times} {number.name}" for number, times in Counter(kinds).items())
    return f"{events} in {updates:,} updates; the last and best checkpoints and the metrics are bit-identical"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="half with one process, and half with two")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    CONTEXT.set_forkserver_preload(["fairseq_cli.train", "alibi_plugin", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as name:
        scratch, draw = Path(name), random.Random(args.seed)
        for seed, (split, tokens) in enumerate({"train": 6400, "valid": 256}.items()):
            (scratch / "text").mkdir(exist_ok=True)
            write_zipf_text(scratch / "text" / f"{split}.txt", tokens, 200, seed)
        cli.main(["prepare", str(scratch / "text"), "--tokenizer=none", "--shards=2", f"--destdir={scratch}/data"])
        usual = [f"{scratch}/data/shard0:{scratch}/data/shard1", *FLAGS.split()]
        finish([*usual, "--lr", "1e-3", "--bf16"], scratch / "start", 1, 2)
        settings = SETTINGS[: math.ceil(args.count / 20)]
        for setting in settings:
            flags = [word.replace("START", f"{scratch}/start/checkpoint_last.pt") for word in setting.split()]
            print(setting)
            for processes in (1, 2):
                result = survives([*usual, *flags], scratch, processes, args.count // 2 // len(settings), draw)
                print(f"  {processes} process{'es' * (processes > 1)}: {result}", flush=True)


if __name__ == "__main__":
    main()
