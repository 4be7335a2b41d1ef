"""Random calls of attention with every feature, and their results by the formula in float64."""

import math
from dataclasses import dataclass, replace

import torch

from alibi_plugin.attention import Call, DecayBias, DistanceBias, linear_bias
from alibi_plugin.attention.functional import run_attention


@dataclass(frozen=True)
class Problem:
    batch: int = 1
    key_heads: int = 2
    group: int = 1
    keys: int = 200
    queries: int | None = None
    size: int = 16
    kind: str = "slope"
    multipliers: tuple[float, float] | None = None  # their range
    window: int | None = None
    padded: float = 0.0
    documents: float = 0.0  # the share of tokens that begin one
    scale: float | None = None
    interleaved: bool = False  # heads lie side by side, as a projection gives them
    rise: float = 0.0  # of a decay, at times
    learned: bool = True  # whether the bias gets a gradient
    seed: int = 0
    dtype: torch.dtype = torch.float32
    device: str = "cpu"
    causal: bool = True

    def build(self):
        """The call, and the tensors that it is made from."""
        generator = torch.Generator().manual_seed(self.seed)
        heads, queries = self.key_heads * self.group, self.queries or self.keys

        def uniform(*shape):
            return torch.rand(shape, generator=generator).to(self.device)

        def rows(heads, time):
            x = torch.randn(self.batch, time, heads, self.size, generator=generator).transpose(1, 2)
            return (x if self.interleaved else x.contiguous()).to(self.device, self.dtype)

        leaves = [rows(heads, queries), rows(self.key_heads, self.keys), rows(self.key_heads, self.keys)]
        if self.kind == "slope":
            leaves.append(2 ** (1 - 8 * uniform(heads)) - self.rise / 30)
        elif self.kind == "decay":
            leaves.append(1e6 + (self.rise - uniform(self.batch, heads, self.keys) ** 3).double().cumsum(2))
        elif self.kind == "table":
            leaves.append(4 * uniform(heads, self.keys + 3))
        bias = multiplier = None
        if self.multipliers and self.kind != "none":
            low, high = self.multipliers
            leaves.append(multiplier := low + (high - low) * uniform(self.batch, heads, queries))
        for leaf in leaves if self.learned else leaves[:3]:
            leaf.requires_grad_()
        if self.kind == "slope":
            linear = linear_bias(leaves[3], self.keys, leaves[3].device, torch.float32)
            bias = replace(linear, multiplier=multiplier)
        elif self.kind != "none":
            bias = (DecayBias if self.kind == "decay" else DistanceBias)(leaves[3], multiplier=multiplier)
        padding = uniform(self.batch, self.keys) < self.padded if self.padded else None
        documents = (uniform(self.batch, self.keys) < self.documents).cumsum(1) if self.documents else None
        return Call(
            *leaves[:3], bias, self.window, padding, scale=self.scale, documents=documents, causal=self.causal
        ), leaves

    def weights(self, call, leaves):
        scores, real = self.scores(call, leaves)
        return scores.softmax(-1) * real

    def scores(self, call, leaves):
        """With −∞ for hidden keys, and (B, 1, T, 1) that are false at padded queries."""
        keys = torch.arange(self.keys, device=self.device)
        own = keys[self.keys - call.q.size(2) :]
        distance = own[:, None] - keys if self.causal else (own[:, None] - keys).abs()
        scores = call.q.double() @ call.k.double().repeat_interleave(self.group, 1).mT * (self.scale or self.size**-0.5)
        if self.kind == "slope":
            scores = scores - leaves[3].double()[:, None, None] * distance
        elif self.kind == "decay":
            scores = scores + (leaves[3][:, :, own, None] - leaves[3][:, :, None])
        elif self.kind == "table":
            scores = scores + leaves[3].double()[:, distance.abs()]
        if call.multiplier is not None:
            scores = scores * call.multiplier[..., None]
        seen = (distance >= 0) & (distance < (self.window or math.inf))
        if call.documents is not None:
            seen = seen & (call.documents[:, None, own, None] == call.documents[:, None, None])
        real = ~call.padding if self.padded else torch.ones_like(keys, dtype=torch.bool)[None]
        seen = seen & (real[:, None, None] | (distance == 0))
        return scores.masked_fill(~seen, -math.inf), real[:, None, own, None]

    def check(self, backend, tolerance=1e-4):
        """Each result is within `tolerance` of the formula's largest value in it, or of 1."""
        call, leaves = self.build()
        expected = self.weights(call, leaves) @ call.v.double().repeat_interleave(self.group, 1)
        upstream = torch.randn(expected.shape, generator=torch.Generator().manual_seed(1)).to(call.q)
        leaves = [leaf for leaf in leaves if leaf.requires_grad]
        outcomes = (
            [out, *torch.autograd.grad(out, leaves, upstream.to(out))]
            for out in (run_attention(call, backend), expected)
        )
        for number, (got, wanted) in enumerate(zip(*outcomes, strict=True)):
            error = (got - wanted).abs().max().item() / max(1, wanted.abs().max().item())
            assert error <= tolerance, f"result {number} is off by {error:.1e}"


COVERING = {
    "alibi": Problem(keys=700, size=64, learned=False),
    "no bias, a window, past keys": Problem(kind="none", keys=333, queries=170, window=150, size=32, scale=-0.2),
    "sharpened slopes, padding, groups": Problem(2, 1, 2, 600, multipliers=(0.2, 2), padded=0.3, interleaved=True),
    "decay": Problem(key_heads=1, kind="decay", keys=800, size=24),
    "sharpened decay, documents": Problem(kind="decay", keys=600, multipliers=(-0.05, 1), documents=0.005, rise=0.1),
    "sharpened table": Problem(2, 1, kind="table", keys=333, queries=290, multipliers=(0.2, 2), size=5),
    "table": Problem(kind="table", keys=200, size=32),
    "one query": Problem(2, 1, 3, keys=1100, queries=1, size=128),
}
