"""Our attention against torch's fused causal attention with no bias at all: 8 heads × 64.

On a CPU the batch is one text. On a GPU it has 262,144 tokens at every length, and in half precision torch's kernel
is FlashAttention-2. A column shows cuDNN's too, which can be the faster from the H100 on.
"""

import argparse
import math
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from common import machine, peak_flops, race, seconds
from torch import Tensor
from torch.backends import cuda
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention

import alibi_plugin
from alibi_plugin.attention import Call, DecayBias, alibi_attention, alibi_slopes, attend, linear_bias
from alibi_plugin.attention.backends.flex import block_mask
from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.data.corpus import read_split
from alibi_plugin.reporting.tables import print_table

HEADS, MEAN_STEP, GPU_TOKENS = 8, -0.1, 2**18
CHECKED_ROWS = 64
KERNELS = {"cpu": "native", "cuda": "triton"}
SECONDS = {"cpu": 4, "cuda": 0.3}  # for which torch's kernel is timed
GPU_ROUND_SECONDS = 0.03


@dataclass
class Work:
    name: str
    inputs: list[Tensor]  # q, k and v, and a decay's levels if it has them
    slopes: list[float] | None

    @classmethod
    def random(cls, time: int, backward: bool, decay: bool, like: Tensor) -> "Work":
        """`like` is one head's vector."""
        shape = (GPU_TOKENS // time if like.is_cuda else 1, HEADS, time)
        inputs = [like.new_empty(*shape, len(like)).normal_() for _ in range(3)]
        if decay:
            inputs.append((2 * MEAN_STEP * torch.rand(shape, device=like.device)).double().cumsum(2))
        name = "forward" + " and backward" * backward + ", decay from the data" * decay
        return cls(name, [x.requires_grad_(backward) for x in inputs], None if decay else alibi_slopes(HEADS).tolist())

    @property
    def time(self) -> int:
        return self.inputs[0].size(2)

    @property
    def backward(self) -> bool:
        return self.inputs[0].requires_grad

    def ours(self, backend: str) -> Tensor:
        if self.slopes is None:
            return attend(*self.inputs[:3], DecayBias(self.inputs[3]), backend=backend)
        return alibi_attention(*self.inputs, self.slopes, backend=backend)

    @property
    def is_half_on_gpu(self) -> bool:
        return self.inputs[0].is_cuda and self.inputs[0].dtype != torch.float32

    def suits_cudnn(self) -> bool:
        q, k, v = self.inputs[:3]
        return self.is_half_on_gpu and cuda.can_use_cudnn_attention(cuda.SDPAParams(q, k, v, None, 0.0, True, False))

    def without_bias(self, kernel: SDPBackend = SDPBackend.FLASH_ATTENTION) -> Tensor:
        q, k, v = self.inputs[:3]
        with sdpa_kernel(kernel) if self.is_half_on_gpu else nullcontext():
            return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) > k.size(1))

    def in_flex_attention(self) -> Callable[[], Tensor]:
        """ALiBi as FlexAttention's users write it: a score function and a causal mask, compiled for this one shape."""
        q, k, v = self.inputs
        slopes, causal = (
            torch.tensor(self.slopes, device=q.device),
            block_mask(self.time, self.time, (self.time,) * HEADS, q.device),
        )

        def with_alibi(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return score + slopes[head] * (key - query)

        torch.compiler.reset()
        return partial(torch.compile(flex_attention, fullgraph=True, dynamic=False), q, k, v, with_alibi, causal)

    def formula(self, rows: Tensor) -> Tensor:
        """Some queries' outputs in float64, over all their keys."""
        q, k, v = (x.double().repeat_interleave(self.inputs[0].size(1) // x.size(1), 1) for x in self.inputs[:3])
        distance = rows[:, None] - torch.arange(self.time, device=q.device)
        if self.slopes is None:
            bias = self.inputs[3][:, :, rows, None] - self.inputs[3][:, :, None]
        else:
            bias = -q.new_tensor(self.slopes)[:, None, None] * distance
        return (q[:, :, rows] @ k.mT / math.sqrt(q.size(3)) + bias).masked_fill(distance < 0, -math.inf).softmax(-1) @ v

    @torch.no_grad()
    def flops(self) -> int:
        """Of the products that the keys within reach need: two forward, and five more backward."""
        q, k, v, *levels = self.inputs
        bias = DecayBias(*levels) if self.slopes is None else linear_bias(self.slopes, self.time, q.device, q.dtype)
        firsts = fused_attention(Call(q, k, v, bias), KERNELS[q.device.type]).firsts
        scores = (torch.arange(1, self.time + 1, device=q.device) - firsts).sum()
        return int(scores) * q.size(3) * (14 if self.backward else 4)


def random_work(like: Tensor) -> Iterator[Work]:
    """The lengths that say most come first, in case time runs out."""
    for time in (1024, 16_384, 512, 4096, 65_536):
        yield Work.random(time, False, False, like)
        if like.is_cuda or time <= 4096:
            yield Work.random(time, True, False, like)
    yield Work.random(4096, True, True, like)


@torch.no_grad()
def trained_work(data: Path, checkpoint: Path, device: str, dtype: torch.dtype) -> Iterator[Work]:
    """Each layer's q, k and v on the valid split."""
    network, ids = alibi_plugin.load(checkpoint, device=device).network, read_split(data, "valid").ids
    for time in (512, 4096, 16_384):
        calls: list[Call] = []
        network.predict(torch.tensor(ids[None, :time].astype(int), device=device), observer=calls.append)
        if any(call.kind != "slope" or call.q.size(2) < time for call in calls):
            raise SystemExit(f"--trained needs an ALiBi model, and {time:,} tokens in the valid split")
        for layer, call in enumerate(calls, 1):
            yield Work(f"forward, trained layer {layer}", [x.to(dtype) for x in call[:3]], list(call.bias.slopes))


def checked_error(work: Work, name: str, attention: Callable[[], Tensor]) -> float:
    """The largest error of the output and of any gradient, relative to the largest value in it."""
    rows = torch.linspace(0, work.time - 1, CHECKED_ROWS, device=work.inputs[0].device).long()
    got, wanted = [attention()[:, :, rows]], [work.formula(rows)]
    if work.backward:
        upstream = torch.randn_like(got[0])
        got += torch.autograd.grad(got[0], work.inputs, upstream)
        wanted += torch.autograd.grad(wanted[0], work.inputs, upstream.double())
    error = max(((a - b).abs().max() / b.abs().max()).item() for a, b in zip(got, wanted, strict=True))
    if not error < (1e-4 if work.inputs[0].dtype == torch.float32 else 0.03):
        raise SystemExit(f"wrong result from {name} at {work.time} tokens: error {error}")
    return error


def measure(work: Work, backends: list[str], with_flex: bool, peak: float) -> dict[str, str]:
    device, upstream = work.inputs[0].device.type, torch.randn_like(work.inputs[0])

    def run(attention) -> None:
        out = attention()
        if work.backward:
            torch.autograd.grad(out, work.inputs, upstream, allow_unused=True)

    biased = {name: partial(work.ours, name) for name in backends if work.slopes or name != "flex"}  # it has no decay
    if with_flex and work.slopes and (device == "cuda" or not work.backward):
        biased["FlexAttention"] = work.in_flex_attention()
    error = max(checked_error(work, *each) for each in biased.items())
    unbiased = partial(attend, *work.inputs[:3], None, backend=KERNELS[device])
    attentions = {"no bias": work.without_bias, "ours, no bias": unbiased} | biased
    if work.suits_cudnn():
        attentions["cuDNN, no bias"] = partial(work.without_bias, SDPBackend.CUDNN_ATTENTION)
    contenders = {name: partial(run, attention) for name, attention in attentions.items()}
    if device == "cuda":  # the first calls compile
        race(contenders, 1, device)
    once = seconds(contenders["no bias"], device)
    calls = math.ceil(GPU_ROUND_SECONDS / once) if device == "cuda" else 1
    times = race(contenders, max(2, min(300, round(SECONDS[device] / once / calls))), device, calls)
    row = {"work": work.name, "tokens": f"{work.time:,}", "no bias, ms": f"{times['no bias'] * 1e3:,.2f}"}
    for name in (*["cuDNN, no bias"] * (device == "cuda"), "ours, no bias", *backends, *["FlexAttention"] * with_flex):
        row[name] = f"{times['no bias'] / times[name]:.2f}×" if name in times else ""
    if KERNELS[device] in times:
        row["of peak"] = f"{work.flops() / times[KERNELS[device]] / peak:.0%}"
    return row | {"error": f"{error:.0e}"}


@contextmanager
def busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as spinning:
        try:
            yield
        finally:
            spinning.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=tuple(KERNELS))
    parser.add_argument("--dtype", default="float32", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--backend", nargs="+", help="default: native on a CPU, and triton on a GPU")
    parser.add_argument("--flex", action="store_true", help="also time ALiBi in plain FlexAttention")
    parser.add_argument("--head-size", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=math.inf, help="skip longer inputs")
    parser.add_argument("--trained", nargs=2, type=Path, metavar=("DATA", "CHECKPOINT"), help="take its q, k and v")
    parser.add_argument("--busy", action="store_true", help="keep one core busy with another process")
    args = parser.parse_args()
    backends, setting = args.backend or [KERNELS[args.device]], (args.device, getattr(torch, args.dtype))
    torch.manual_seed(0)
    peak = peak_flops(*setting) if args.device == "cuda" else peak_flops()  # our CPU kernel computes in float32
    print(f"{machine(args.device)}; {args.dtype}; matrix-multiply peak {peak / 1e9:,.0f} GFLOP/s\n")
    like, rows = torch.empty(args.head_size, device=setting[0], dtype=setting[1]), []
    try:
        with busy_core() if args.busy else nullcontext():
            for work in trained_work(*args.trained, *setting) if args.trained else random_work(like):
                if work.time <= args.max_tokens:
                    rows.append((work.name, work.time, measure(work, backends, args.flex, peak)))
    finally:  # `make test-gpu` interrupts a step that takes too long
        if rows:
            print_table([row for *_, row in sorted(rows)])


if __name__ == "__main__":
    main()
