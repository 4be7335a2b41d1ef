"""ALiBi attention against torch's fused causal attention with no bias at all: 8 heads × 64, batch 1."""

import argparse
import math
from unittest import mock

import torch
import torch.nn.functional as F
from common import machine, peak_flops, race, seconds, verdict

from alibi_plugin.attention import alibi_attention, alibi_slopes, tiled
from alibi_plugin.output.tables import print_table

HEADS, HEAD_SIZE = 8, 64
FORWARD = {512: 1.0, 4096: 1.6, 16_384: 3.0, 65_536: 10.0}
FORWARD_AND_BACKWARD = {512: 0.95, 4096: 1.4}
CHECKED_ROWS = 64


def formula(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    """Some queries' outputs in float64, over all their keys."""
    distance = rows[:, None] - torch.arange(k.size(2), device=q.device)
    scores = q[:, :, rows].double() @ k.double().mT / math.sqrt(HEAD_SIZE)
    scores = scores - alibi_slopes(HEADS).to(q.device)[:, None, None] * distance
    return scores.masked_fill(distance < 0, -math.inf).softmax(-1) @ v.double()


def checked_error(inputs: list[torch.Tensor], backend: str) -> float:
    """The largest error of the output, and of the gradients if there are any."""
    rows = torch.linspace(0, inputs[0].size(2) - 1, CHECKED_ROWS, device=inputs[0].device).long()
    got, wanted = [alibi_attention(*inputs, backend=backend)[:, :, rows]], [formula(*inputs, rows)]
    if inputs[0].requires_grad:
        upstream = torch.randn_like(got[0])
        got += torch.autograd.grad(got[0], inputs, upstream)
        wanted += torch.autograd.grad(wanted[0], inputs, upstream.double())
    error = max((a - b).abs().max().item() for a, b in zip(got, wanted, strict=True))
    if not error < (1e-4 if inputs[0].dtype == torch.float32 else 0.06):
        raise SystemExit(f"wrong result at {inputs[0].size(2)} tokens: error {error}")
    return error


def scores_computed(inputs: list[torch.Tensor], backend: str) -> int:
    """Zero for a back end that does not work in tiles."""
    tiles, plan = [], tiled.plan
    with mock.patch.object(tiled, "plan", lambda *args: tiles.extend(plan(*args)) or tiles):
        alibi_attention(*inputs, backend=backend)
    return sum(tile.scores for tile in tiles)


def measure(time: int, backward: bool, target: float | None, args: argparse.Namespace, peak: float) -> dict:
    shape = (1, HEADS, time, HEAD_SIZE)
    *inputs, upstream = (torch.randn(shape, device=args.device, dtype=args.dtype) for _ in range(4))
    inputs = [x.requires_grad_(backward) for x in inputs]

    def run(attention, **options) -> None:
        out = attention(*inputs, **options)
        if backward:
            torch.autograd.grad(out, inputs, upstream)

    error = checked_error(inputs, args.backend)
    contenders = {
        "ours": lambda: run(alibi_attention, backend=args.backend),
        "no bias": lambda: run(F.scaled_dot_product_attention, is_causal=True),
    }
    rounds = max(1, min(200, round(2.5 / seconds(contenders["ours"], args.device))))
    times = race(contenders, rounds, args.device)
    flops = scores_computed(inputs, args.backend) * HEAD_SIZE * (14 if backward else 4)
    return {
        "work": "forward and backward" if backward else "forward",
        "tokens": f"{time:,}",
        "no bias, ms": f"{times['no bias'] * 1e3:,.1f}",
        "ours, ms": f"{times['ours'] * 1e3:,.1f}",
        "speed-up": f"{times['no bias'] / times['ours']:.2f}×",
        "target": verdict(times["no bias"] / times["ours"], target if args.device == "cpu" else None),
        "of peak": f"{flops / times['ours'] / peak:.0%}" if flops else "",
        "error": f"{error:.0e}",
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--backend", default="auto", choices=("auto", "sdpa", "flex"))
    parser.add_argument("--max-tokens", type=int, default=max(FORWARD), help="skip longer inputs")
    args = parser.parse_args()
    args.dtype = getattr(torch, args.dtype)
    torch.manual_seed(0)
    peak = peak_flops(args.device, args.dtype)
    print(f"{machine(args.device)}; {args.backend}, {args.dtype}; matrix-multiply peak {peak / 1e9:,.0f} GFLOP/s\n")
    cases = [
        (backward, *case)
        for backward, cases in ((False, FORWARD), (True, FORWARD_AND_BACKWARD))
        for case in cases.items()
    ]
    print_table(
        [measure(time, backward, target, args, peak) for backward, time, target in cases if time <= args.max_tokens]
    )


if __name__ == "__main__":
    main()
