"""This installation against another, such as the last release's. Each has a process, and the two take turns.

It uses only documented names, so any release can be the other side. The model has 4 layers × 256, 8 heads and 33,280
tied words, and both sides get the same weights.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from commands import write_zipf_text
from common import WORDS, machine, seconds

import alibi_plugin
from alibi_plugin.attention import alibi_attention
from alibi_plugin.network import NetworkConfig, Transformer

SIZES = {"decoder_layers": 4, "decoder_embed_dim": 256, "decoder_ffn_embed_dim": 1024, "decoder_attention_heads": 8}
TIED = {"share_decoder_input_output_embed": True}
ADAPTIVE = {"adaptive_input": True, "adaptive_input_cutoff": "2000,10000", "adaptive_softmax_cutoff": "2000,10000"}

Work = Callable[[], Any]  # it returns a number that both sides must agree on


def attention(_: Path, length: int, dropout: float = 0.0) -> Work:
    inputs = [torch.randn(1, 8, length, 64, requires_grad=True) for _ in range(3)]

    def work() -> torch.Tensor:
        out = alibi_attention(*inputs, dropout=dropout)
        torch.autograd.grad(out, inputs, out.detach())
        return out.std()

    return work


def training_step(_: Path, **settings: Any) -> Work:
    network, tokens = Transformer(NetworkConfig(WORDS, **SIZES, **settings)), torch.randint(4, WORDS, (2, 513))

    def work() -> torch.Tensor:
        network.zero_grad()
        loss = network.loss(tokens[:, :-1], tokens[:, 1:])
        loss.backward()
        return loss

    return work


def scoring(folder: Path, length: int) -> Work:
    model = alibi_plugin.load(folder / "run/checkpoint_last.pt")
    return lambda: model.evaluate(folder / "data", lengths=[length], first_tokens=8192)[0].perplexity


def generation(folder: Path) -> Work:
    model = alibi_plugin.load(folder / "run/checkpoint_last.pt")
    prompt = " ".join((folder / "train").read_text().split()[:512])
    return lambda: len(model.generate(prompt, 100))


def preparing(folder: Path) -> Work:
    def work() -> int:
        command(
            sys.executable, "alibi_plugin prepare long --valid valid --tokenizer none --overwrite --destdir new", folder
        )
        return (folder / "new/train.bin").stat().st_size

    return work


def whole_command(folder: Path, words: str) -> Work:
    return lambda: command(sys.executable, words, folder)


EVAL = "alibi_plugin eval data --path run/checkpoint_last.pt --lengths 512 --first-tokens 4096"
TRAIN = (
    "fairseq_cli.train data --user-dir alibi_plugin --task language_modeling --arch transformer_lm_alibi_tiny "
    "--decoder-layers 4 --decoder-embed-dim 256 --decoder-ffn-embed-dim 1024 --share-decoder-input-output-embed "
    "--tokens-per-sample 512 --max-tokens 1024 --criterion fused_cross_entropy --optimizer adam --lr 1e-4 "
    "--disable-validation --num-workers 0"
)

# With the rounds, and the tolerance, which is wide where the two may drop different values.
WORK: dict[str, tuple[Callable[[Path], Work], int, float]] = {
    "attention at 512 with dropout, forward and backward": (partial(attention, length=512, dropout=0.1), 60, 0.02),
    "attention at 8,192, forward and backward": (partial(attention, length=8192), 3, 1e-5),
    "training step at 512": (partial(training_step, **TIED), 5, 0.02),
    "the same with a pointer": (partial(training_step, pointer=True, **TIED), 5, 0.02),
    "the same with adaptive layers": (partial(training_step, **ADAPTIVE), 5, 0.02),
    "scoring at 512": (partial(scoring, length=512), 3, 1e-5),
    "scoring at 8,192": (partial(scoring, length=8192), 3, 1e-5),
    "100 new tokens after 512": (generation, 7, 0),
    "alibi-lm prepare, 2M tokens": (preparing, 2, 0),
    "alibi-lm eval, 4,096 tokens": (partial(whole_command, words=EVAL), 2, 0),
    "fairseq-train, 5 updates": (partial(whole_command, words=f"{TRAIN} --max-update 5 --no-save"), 2, 0),
}


def command(python: str, words: str, folder: Path) -> int:
    return subprocess.run([python, "-m", *words.split()], cwd=folder, check=True, capture_output=True).returncode


def serve(folder: Path) -> None:
    """For each line of input, one round: its seconds and its number."""
    for prepare, rounds, _ in WORK.values():
        torch.manual_seed(0)
        work = prepare(folder)
        for _ in range(rounds):
            input()
            number = torch.as_tensor(work()).item()  # which also wakes the threads
            print(json.dumps([seconds(work), number]), flush=True)


def answers(python: str, folder: Path) -> Iterator[list[float]]:
    words = [python, "-Wignore", __file__, "--serve", str(folder)]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        while True:
            time.sleep(0.05)  # until the other side's threads stop spinning
            print(file=process.stdin, flush=True)
            yield json.loads(process.stdout.readline() or sys.exit(f"{python} failed"))


def write_corpus_and_checkpoint(python: str, folder: Path) -> None:
    for seed, (name, tokens) in enumerate({"train": 1_000_000, "valid": 20_000, "long": 2_000_000}.items()):
        write_zipf_text(folder / name, tokens, WORDS, seed)
    command(python, "alibi_plugin prepare train --valid valid --tokenizer none --destdir data", folder)
    command(python, f"{TRAIN} --max-update 1 --save-dir run", folder)


def compare(other_python: str, folder: Path) -> None:
    from alibi_plugin.reporting.tables import print_table  # the other side may not have it

    write_corpus_and_checkpoint(other_python, folder)
    sides, table = (answers(other_python, folder), answers(sys.executable, folder)), []
    for name, (_, rounds, tolerance) in WORK.items():
        results = [[next(side) for side in sides] for _ in range(rounds)]
        if not all(math.isclose(other[1], this[1], rel_tol=tolerance) for other, this in results):
            raise SystemExit(f"wrong result: the two differ in {name}")
        other, this = (statistics.median(each[side][0] for each in results) for side in (0, 1))
        cells = {"other, ms": f"{other * 1e3:,.1f}", "this, ms": f"{this * 1e3:,.1f}"}
        print(f"{name}: {other / this:.2f}×", file=sys.stderr)
        table.append({"work": name, **cells, "speed-up": f"{other / this:.2f}×"})
    print(machine(), end="\n\n")
    print_table(table)


def main() -> None:
    if sys.argv[1:2] == ["--serve"]:
        return serve(Path(sys.argv[2]))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", type=Path, help="the other installation's interpreter")
    with tempfile.TemporaryDirectory() as folder:
        return compare(str(parser.parse_args().python.absolute()), Path(folder))


if __name__ == "__main__":
    main()
