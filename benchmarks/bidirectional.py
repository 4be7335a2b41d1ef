"""`alibi_attention(causal=False)` against torch's attention with a dense bias, as ALiBi's encoders call it.

The input has 8,192 tokens and 12 heads × 64. The dense bias is built before the timing starts. Each side's memory is
the growth of the peak in a process of its own, beyond the inputs.
"""

import multiprocessing
import resource
import sys
from collections.abc import Callable

import torch
import torch.nn.functional as F
from common import machine, race
from torch import Tensor

from alibi_plugin.attention import alibi_attention, alibi_slopes
from alibi_plugin.reporting.tables import print_table

HEADS, TOKENS = 12, 8192


def inputs(backward: bool) -> list[Tensor]:
    torch.manual_seed(0)
    return [torch.randn(1, HEADS, TOKENS, 64, requires_grad=backward) for _ in range(3)]


def dense_bias(rows: Tensor) -> Tensor:
    return -alibi_slopes(HEADS)[None, :, None, None] * (rows[:, None] - torch.arange(TOKENS)).abs_().float()


def work(side: str, qkv: list[Tensor]) -> Callable[[], object]:
    bias = dense_bias(torch.arange(TOKENS)) if side == "torch" else None

    def run() -> object:
        out = alibi_attention(*qkv, causal=False) if bias is None else F.scaled_dot_product_attention(*qkv, bias)
        return torch.autograd.grad(out, qkv, qkv[0].detach()) if out.requires_grad else out

    return run


def added_bytes(side: str, backward: bool) -> int:
    qkv, unit = inputs(backward), 1 if sys.platform == "darwin" else 1024
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    work(side, qkv)()
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * unit


def checked_error() -> float:
    """Of some rows and of their gradients, against float64, relative to the largest value."""
    (q, k, v), rows = (qkv := inputs(True)), torch.linspace(0, TOKENS - 1, 64).long()
    formula = (q[:, :, rows].double() @ k.double().mT / 8 + dense_bias(rows)).softmax(-1) @ v.double()
    outs = alibi_attention(*qkv, causal=False)[:, :, rows], formula
    got, wanted = ([out, *torch.autograd.grad(out.sin().sum(), qkv)] for out in outs)
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(got, wanted, strict=True))
    if not error < 1e-4:
        raise SystemExit(f"wrong result: error {error}")
    return error


def main() -> None:
    cases = [(side, backward) for backward in (False, True) for side in ("torch", "ours")]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:  # first, while this one is small
        memory = dict(zip(cases, pool.starmap(added_bytes, cases, chunksize=1), strict=True))
    print(f"{machine()}; error {checked_error():.0e}\n")
    table = []
    for backward in (False, True):
        qkv = inputs(backward)
        times = race({side: work(side, qkv) for side in ("torch", "ours")}, 3)
        row = {"work": "forward" + " and backward" * backward}
        row |= {f"{side}, s": f"{each:.2f}" for side, each in times.items()}
        row["speed-up"] = f"{times['torch'] / times['ours']:.2f}×"
        table.append(row | {f"{side}, GB": f"{memory[side, backward] / 1e9:.2f}" for side in times})
    print_table(table)


if __name__ == "__main__":
    main()
