"""This installation against another, such as the last release's. Each has a process, and the two take turns.

The model has 4 layers × 256, 8 heads and 33,280 tied words, and both sides get the same weights.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from itertools import count

import torch
from common import WORDS, benchmark_model, machine, seconds

from alibi_plugin.attention import alibi_attention
from alibi_plugin.devices import Ranks
from alibi_plugin.evaluation.scoring import batch_tokens_for, window_losses

Work = Callable[[], torch.Tensor]  # it returns a number that both sides must agree on


def attention_with_dropout() -> Work:
    inputs = [torch.randn(1, 8, 512, 64, requires_grad=True) for _ in range(3)]

    def work() -> torch.Tensor:
        out = alibi_attention(*inputs, dropout=0.1)
        torch.autograd.grad(out, inputs, out.detach())
        return out.std()

    return work


def training_step() -> Work:
    model, tokens = benchmark_model().train(), torch.randint(4, WORDS, (8, 513))

    def work() -> torch.Tensor:
        model.zero_grad()
        loss = model(tokens[:, :-1], target=tokens[:, 1:])
        loss.backward()
        return loss

    return work


def scoring(length: int) -> Work:
    decoder, ids = benchmark_model().decoder, torch.randint(4, WORDS, (8192,)).numpy()
    setting = (length, length, batch_tokens_for(decoder), Ranks(torch.device("cpu")), lambda tokens: None)
    return lambda: torch.tensor(window_losses(decoder, ids, *setting).mean())


def one_more_token(context: int) -> Work:
    model, tokens, state, lengths = benchmark_model(), torch.randint(4, WORDS, (1, 2 * context)), {}, count(context)

    @torch.inference_mode()
    def work() -> torch.Tensor:
        return model(tokens[:, : next(lengths)], incremental_state=state)[0][0, -1].logsumexp(0)

    return work


# With the rounds, and the tolerance, which is wide where the two drop different values.
WORK = {
    "attention with dropout 0.1 at 512, forward and backward": (attention_with_dropout, 60, 0.02),
    "training step at 512": (training_step, 5, 0.02),
    "scoring at 512": (lambda: scoring(512), 5, 1e-5),
    "scoring at 8,192": (lambda: scoring(8192), 5, 1e-5),
    "one more token after 512": (lambda: one_more_token(512), 60, 1e-5),
}


def serve() -> None:
    """For each line of input, one round: its seconds and its number."""
    for prepare, rounds, _ in WORK.values():
        torch.manual_seed(0)
        work = prepare()
        for _ in range(rounds):
            input()
            number = work().item()  # which also wakes the threads
            print(json.dumps([seconds(work), number]), flush=True)


def answers(python: str) -> Iterator[list[float]]:
    words = [python, "-Wignore", __file__, "--serve"]
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        while True:
            time.sleep(0.05)  # until the other side's threads stop spinning
            print(file=process.stdin, flush=True)
            yield json.loads(process.stdout.readline() or sys.exit(f"{python} failed"))


def compare(other_python: str) -> None:
    from alibi_plugin.reporting.tables import print_table

    sides, table = (answers(other_python), answers(sys.executable)), []
    for name, (_, rounds, tolerance) in WORK.items():
        results = [[next(side) for side in sides] for _ in range(rounds)]
        if not all(math.isclose(other[1], this[1], rel_tol=tolerance) for other, this in results):
            raise SystemExit(f"wrong result: the two differ in {name}")
        other, this = (statistics.median(each[side][0] for each in results) for side in (0, 1))
        cells = {
            "other, ms": f"{other * 1e3:,.1f}",
            "this, ms": f"{this * 1e3:,.1f}",
            "speed-up": f"{other / this:.2f}×",
        }
        table.append({"work": name, **cells})
    print(machine(), end="\n\n")
    print_table(table)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="the other installation's interpreter")
    serve() if sys.argv[1:] == ["--serve"] else compare(parser.parse_args().python)
