"""Real processes, over gloo on loopback."""

import json
import math
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from helpers import BIN, ROOT, assert_same_weights, evaluate, fairseq_train, metrics_of, run, train_words, words_of

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.data.corpus import read_split

KILLS = int(os.environ.get("ALIBI_TEST_KILLS", 4))
EXACT = "--dropout 0 --optimizer sgd --momentum 0.9 --lr 0.1 --share-decoder-input-output-embed --max-update 6"
FUSED = "--criterion fused_cross_entropy"


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def torchrun(*words):
    return run("torchrun", "--nproc-per-node 2 --master-addr 127.0.0.1 --master-port", free_port(), *words)


def start(words, log, **environment):
    with log.open("a") as file:
        return subprocess.Popen(words, stdout=file, stderr=file, env=os.environ | environment, start_new_session=True)


def wait_until(condition, process, log):
    deadline = time.monotonic() + 200
    while not condition():
        assert process.poll() is None and time.monotonic() < deadline, log.read_text()[-3000:]
        time.sleep(0.0005)


def kill_with_workers(process):
    """torchrun gives each worker a session of its own."""
    workers = subprocess.run(["pgrep", "-P", str(process.pid)], capture_output=True, text=True).stdout.split()
    for pid in (process.pid, *map(int, workers)):
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    process.wait()


def fake_program(folder, name, body):
    (folder / name).write_text(f"#!/usr/bin/env bash\n{body}\n")
    (folder / name).chmod(0o755)


@pytest.mark.parametrize(
    "flags",
    [f"--ddp-backend pytorch_ddp {FUSED} --position t5 --checkpoint-activations", f"--ddp-backend legacy_ddp {FUSED}"],
)
def test_two_processes_equal_one_with_update_freq_2(corpus, tmp_path, flags):
    torchrun("-m fairseq_cli.train", *train_words(corpus, tmp_path / "two", EXACT, flags))
    one = fairseq_train(corpus, tmp_path / "one", EXACT, flags, "--update-freq 2")
    assert_same_weights(one, tmp_path / "two/checkpoint_last.pt", tolerance=2e-6)


def test_muon_in_two_processes_equals_one_and_resumes(corpus, tmp_path):
    flags = "--dropout 0 --optimizer muon --adam-eps 1e-3 --max-update"
    for updates in (2, 4):
        torchrun("-m fairseq_cli.train", *train_words(corpus, tmp_path / "two", flags, updates))
    one = fairseq_train(corpus, tmp_path / "one", flags, "4 --update-freq 2")
    assert_same_weights(one, tmp_path / "two/checkpoint_last.pt", tolerance=1e-5)


def test_fairseqs_own_spawning_with_zero_sharding_equals_one_process_and_resumes(corpus, tmp_path):
    flags = f"{EXACT} {FUSED} --optimizer adam --adam-eps 1e-3 --lr 0.01 --ddp-backend legacy_ddp".replace(
        "--momentum 0.9", ""
    )
    for updates in (3, 6):
        address = f"--distributed-init-method tcp://127.0.0.1:{free_port()} --distributed-world-size 2"
        run(
            "fairseq-train",
            *train_words(corpus, tmp_path / "two", flags, address, "--zero-sharding os --max-update", updates),
        )
    one = fairseq_train(corpus, tmp_path / "one", flags, "--update-freq 2")
    assert_same_weights(one, tmp_path / "two/checkpoint_last.pt", tolerance=1e-5)
    assert [
        each["num_updates"] for each in read_checkpoint(tmp_path / "two/checkpoint_last.pt")["optimizer_history"]
    ] == [3, 6]


def test_fairseqs_own_slurm_start(corpus, tmp_path):
    fake_program(tmp_path, "scontrol", "echo 127.0.0.1")
    words = train_words(corpus, tmp_path / "two", EXACT, "--distributed-world-size 2 --distributed-port", free_port())
    job = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "SLURM_STEP_NODELIST": "here",
        "SLURM_NNODES": "1",
        "SLURM_NTASKS": "2",
    }
    tasks = [
        start([BIN / "fairseq-train", *words], tmp_path / "log", **job, SLURM_PROCID=rank, SLURM_LOCALID=rank)
        for rank in "01"
    ]
    assert [task.wait(200) for task in tasks] == [0, 0], (tmp_path / "log").read_text()[-3000:]
    assert_same_weights(
        fairseq_train(corpus, tmp_path / "one", EXACT, "--update-freq 2"), tmp_path / "two/checkpoint_last.pt", 2e-6
    )


def test_two_nodes_lose_one_and_resume_to_the_uninterrupted_weights(corpus, tmp_path):
    flags, log = f"{FUSED} --max-update 60 --save-interval-updates 7 --disable-validation", tmp_path / "log"

    def nodes():
        agent = words_of("--nnodes 2 --master-addr 127.0.0.1 --master-port", free_port())
        training = ["-m", "fairseq_cli.train", *train_words(corpus, tmp_path / "parts", flags)]
        return [start([BIN / "torchrun", *agent, "--node-rank", rank, *training], log) for rank in "01"]

    first, second = nodes()
    try:
        wait_until((tmp_path / "parts/checkpoint_last.pt").exists, second, log)
        kill_with_workers(second)
        assert first.wait(200) != 0
    finally:
        for node in (first, second):
            if node.poll() is None:
                kill_with_workers(node)
    assert read_checkpoint(tmp_path / "parts/checkpoint_last.pt")["optimizer_history"][-1]["num_updates"] < 60
    assert [node.wait(200) for node in nodes()] == [0, 0], log.read_text()[-3000:]
    torchrun("-m fairseq_cli.train", *train_words(corpus, tmp_path / "whole", flags))
    assert_same_weights(tmp_path / "whole/checkpoint_last.pt", tmp_path / "parts/checkpoint_last.pt")


def test_kills_during_saves_lose_no_checkpoint(corpus, tmp_path):
    """ALIBI_TEST_KILLS=30 gives the long form."""
    flags = f"{FUSED} --decoder-ffn-embed-dim 4096 --max-tokens 32 --max-update {4 * KILLS + 2} --disable-validation"
    folder, log, draw, caught_writing = tmp_path / "killed", tmp_path / "log", random.Random(0), 0
    words = [
        BIN / "fairseq-train",
        *train_words(corpus, folder, flags, "--save-interval-updates 1 --keep-interval-updates 2"),
    ]
    for kill in range(KILLS):
        stale = {path: path.stat().st_mtime_ns for path in folder.glob("*.tmp")}
        pattern = "checkpoint_last.pt.alibi.tmp" if kill % 2 else "checkpoint_[0-9]*.tmp"

        def saving(stale=stale, pattern=pattern):
            with suppress(FileNotFoundError):
                return any(stale.get(path) != path.stat().st_mtime_ns for path in folder.glob(pattern))

        process = start(words, log)
        try:
            wait_until(saving, process, log)
            time.sleep(draw.choice([0, 0, draw.uniform(0, 0.01), draw.uniform(0, 0.08)]) * bool(kill))
        finally:
            process.kill()
            process.wait()
        caught_writing += bool(saving())
        for path in folder.glob("*.pt"):
            read_checkpoint(path)
    print(f"{caught_writing} of {KILLS} kills came while a file was half written")
    assert caught_writing
    fairseq_train(corpus, folder, flags)
    assert_same_weights(fairseq_train(corpus, tmp_path / "whole", flags), folder / "checkpoint_last.pt")


@pytest.mark.parametrize("mode", ["--stride 5", "--stream"])
def test_eval_under_torchrun_gives_the_one_process_result(corpus, trained, tmp_path, mode):
    scoring = [corpus, "--path", trained(), "--lengths 16,50", mode]
    # Each rank finds room for another batch size, as GPUs do.
    fake_program(tmp_path, "rank", f'exec "{BIN}/alibi-lm" "$@" --max-tokens $((100 + 60 * RANK))')
    printed = torchrun("--no-python", tmp_path / "rank", "eval", *scoring, "--json", tmp_path / "two.json")
    two, one = json.loads((tmp_path / "two.json").read_text())["results"], evaluate(tmp_path, *scoring)
    assert [(row["tokens"], row["nll"]) for row in two] == [
        (row["tokens"], pytest.approx(row["nll"], rel=1e-7)) for row in one
    ]
    assert printed.count("perplexity") == 1


def slurm_job(tmp_path, srun):
    fake_program(
        tmp_path,
        "scontrol",
        f'if [[ $1 == show ]]; then echo 127.0.0.1; echo other; else echo "$@" > "{tmp_path}/asked"; fi',
    )
    fake_program(tmp_path, "srun", srun)
    job = {"SLURM_JOB_ID": str(free_port() % 10_000), "SLURM_JOB_NODELIST": "here", "SLURM_JOB_NUM_NODES": "2"}
    return job | {"SLURM_SUBMIT_DIR": str(ROOT), "PATH": f"{tmp_path}:{BIN}:{os.environ['PATH']}"}


def test_the_slurm_recipe_saves_on_two_nodes_when_warned_and_requeues(corpus, tmp_path):
    """This srun passes a signal on to its tasks, as the real one does."""
    srun = """shift 2; SLURM_NODEID=1 "$@" & other=$!; SLURM_NODEID=0 "$@" &
        trap 'kill -USR1 $other $!' USR1; until wait; do :; done"""
    job, log = slurm_job(tmp_path, srun), tmp_path / "log"
    small = "--decoder-layers 2 --decoder-embed-dim 32 --decoder-ffn-embed-dim 32 --warmup-updates 1 --bf16"
    sizes, logging = "--length 16 --tokens-per-update 256 --max-tokens 64 --", "--log-format json --log-interval 1"
    process = start(
        [ROOT / "examples/large.sbatch", *words_of(corpus, tmp_path / "run", sizes, small, logging)], log, **job
    )
    try:
        wait_until(lambda: "train_inner" in log.read_text(), process, log)
        process.send_signal(signal.SIGUSR1)
        process.wait(200)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert "256 = 16 long × 4 a batch × 2 batches × 2 GPUs" in log.read_text()
    assert (tmp_path / "asked").read_text() == f"requeue {job['SLURM_JOB_ID']}\n"
    checkpoint = tmp_path / "run/checkpoint_last.pt"
    assert read_checkpoint(checkpoint)["optimizer_history"][-1]["num_updates"] == log.read_text().count("train_inner")
    assert (tmp_path / "asked").stat().st_mtime_ns > checkpoint.stat().st_mtime_ns
    (row,) = evaluate(tmp_path, corpus, "--path", checkpoint, "--lengths 16 --dtype bfloat16")
    trained_on = float(re.findall(r'"loss": "([\d.]+)"', log.read_text())[-1])
    assert math.log2(row["perplexity"]) == pytest.approx(trained_on, abs=0.5)


def test_a_signal_to_fairseqs_own_launcher_reaches_its_ranks(corpus, tmp_path):
    address, log = (
        f"--distributed-init-method tcp://127.0.0.1:{free_port()} --distributed-world-size 2",
        tmp_path / "log",
    )
    process = start([BIN / "fairseq-train", *train_words(corpus, tmp_path, address, "--max-update 99999")], log)
    try:
        wait_until(lambda: "train_inner" in log.read_text(), process, log)
        process.terminate()
        assert process.wait(200) == 128 + signal.SIGTERM
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    saved = read_checkpoint(tmp_path / "checkpoint_last.pt")["optimizer_history"][-1]["num_updates"]
    assert saved == log.read_text().count("train_inner") and "Traceback" not in log.read_text()


def test_validation_lengths_and_uneven_epochs_on_two_ranks_equal_one_process(corpus, tmp_path):
    """The epoch's 35 batches leave rank 1 a filler at the end of its last update."""
    flags = f"{EXACT} {FUSED} --max-update 0 --max-epoch 1 --valid-lengths 16,100 --required-batch-size-multiple 1"
    torchrun("-m fairseq_cli.train", *train_words(corpus, tmp_path / "two", flags, "--max-tokens 272 --update-freq 2"))
    one = fairseq_train(corpus, tmp_path / "one", flags, "--max-tokens 272 --update-freq 4")
    assert_same_weights(one, tmp_path / "two/checkpoint_last.pt", tolerance=1e-5)
    rows = metrics_of(tmp_path / "two")
    assert rows == [row | {"nll": pytest.approx(row["nll"], abs=1e-5)} for row in metrics_of(tmp_path / "one")]
    assert rows[-1]["tokens"] == len(read_split(corpus, "train").ids)
    scored = evaluate(tmp_path, corpus, "--path", tmp_path / "two/checkpoint_last.pt", "--lengths 16,100")
    assert [row["nll"] for row in rows[-2:]] == pytest.approx([row["nll"] for row in scored], abs=1e-6)


FAILING = """
import os, time
import alibi_plugin
from fairseq.trainer import Trainer
from fairseq_cli.train import cli_main
from torch.nn import Embedding

def forward(self, *args, calls=[], real=Embedding.forward):
    calls.append(1)
    if len(calls) == 4 and os.environ["RANK"] == "1":
        raise OSError(116, "Stale file handle")
    if len(calls) == 4:
        time.sleep(999)  # as a rank waits under NCCL, which does not notice that another has gone
    return real(self, *args)

Embedding.forward = forward
cli_main()
"""


def test_a_failing_rank_ends_the_others_without_a_launchers_help(corpus, tmp_path):
    (tmp_path / "failing.py").write_text(FAILING)
    words = train_words(corpus, tmp_path / "run", "--ddp-backend legacy_ddp --zero-sharding os")
    job = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [
        start([sys.executable, tmp_path / "failing.py", *words], tmp_path / "log", **job, RANK=rank) for rank in "01"
    ]
    try:
        assert [rank.wait(200) for rank in ranks] == [1, 1]
    finally:
        for rank in ranks:
            rank.kill()
    (line,) = re.findall("(?m)^error: .*", (tmp_path / "log").read_text())
    assert re.fullmatch(r"error: rank 1 on \S+ failed: \[Errno 116\] Stale file handle", line)


def test_spawned_ranks_refuse_in_one_line_and_can_be_timed(corpus, trained, tmp_path):
    def address():
        return f"--distributed-init-method tcp://127.0.0.1:{free_port()} --distributed-world-size 2"

    printed = run("fairseq-train", *train_words(corpus, trained().parent, address(), "--qk-norm"), status=1)
    assert printed.count("error: ") == 1 and "is another run" in printed and "Traceback" not in printed
    printed = run("alibi-lm", "doctor --time 3 --train", *train_words(corpus, tmp_path / "run", address()))
    assert printed.count("tokens a second") == 1 and not (tmp_path / "run").exists()


@pytest.mark.parametrize(("preempted", "asked"), [("2026-01-01T10:00:00", True), ("None", False)])
def test_the_slurm_recipe_requeues_a_job_that_was_preempted_and_no_other(tmp_path, preempted, asked):
    job = slurm_job(tmp_path, "exit 143")
    answers = (
        f'case $2 in hostnames) echo here ;; job) echo PreemptTime={preempted} ;; *) touch "{tmp_path}/asked" ;; esac'
    )
    fake_program(tmp_path, "scontrol", answers)
    assert start([ROOT / "examples/large.sbatch", "data", "run"], tmp_path / "log", **job).wait(200) == 143
    assert (tmp_path / "asked").exists() == asked
