"""How near the matrix-multiply peak an ALiBi model of SmolLM-135M's shape scores and trains, by each route.

The arithmetic is that of the weights' products, and of the attention scores that are not skipped.
Training is the loss and its gradients, without an optimizer.
"""

import copy
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from common import machine, peak_flops, seconds

from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.devices import use_huge_pages
from alibi_plugin.kernels import products
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.reporting.tables import print_table

ROUNDS = 4  # the first few steps of training wait for the heap to grow
CONFIG = NetworkConfig(
    49_152,
    decoder_layers=30,
    decoder_embed_dim=576,
    decoder_ffn_embed_dim=1536,
    decoder_attention_heads=9,
    kv_heads=3,
    norm="rms",
    gated_ffn=True,
    activation_fn="silu",
    share_decoder_input_output_embed=True,
    dropout=0,
)

Work = Callable[[], float]  # it returns the mean loss
Task = Callable[[Transformer, torch.Tensor], float]


@torch.inference_mode()
def score(network: Transformer, tokens: torch.Tensor) -> float:
    return network.eval().predict(tokens[:, :-1]).nll(tokens[:, 1:]).mean().item()


def train(network: Transformer, tokens: torch.Tensor) -> float:
    network.train().zero_grad()
    loss = network.loss(tokens[:, :-1], tokens[:, 1:])
    loss.backward()
    return loss.item() / tokens[:, 1:].numel()


@torch.inference_mode()
def forward_flops(network: Transformer, tokens: torch.Tensor) -> int:
    places, calls = torch.arange(1, tokens.size(1)), []
    network.predict(tokens[:, :-1], observer=calls.append)
    scores = [places - fused_attention(call, "native").firsts for call in calls]
    weights = sum(each.weight.numel() for each in network.modules() if isinstance(each, torch.nn.Linear))
    return 2 * weights * len(places) + 4 * CONFIG.width // CONFIG.heads * int(torch.stack(scores).sum())


def in_bfloat16(task: Task, network: Transformer, tokens: torch.Tensor) -> Work:
    """As `alibi-lm eval --dtype bfloat16` scores, and as `fairseq-train --amp` trains."""
    if task is score:
        return partial(score, copy.deepcopy(network).bfloat16(), tokens)
    return torch.autocast("cpu", torch.bfloat16)(partial(task, network, tokens))


def routes(task: Task, network: Transformer, tokens: torch.Tensor) -> dict[str, Work]:
    """The default comes first."""
    work: Work = partial(task, network, tokens)
    found = {"float32, default": work}
    if torch.backends.mkldnn.is_available():
        other = "torch's products" if products.PREFERS_ONEDNN else "oneDNN"
        found[f"float32, by {other}"] = mock.patch.object(products, "PREFERS_ONEDNN", not products.PREFERS_ONEDNN)(work)
    if (info := Path("/proc/cpuinfo")).exists() and "bf16" in info.read_text():
        found["bfloat16"] = in_bfloat16(task, network, tokens)
    return found


def measure(contenders: dict[str, Work]) -> dict[str, float]:
    """Each one's seconds in its best round."""
    losses = {name: work() for name, work in contenders.items()}
    for name, loss in losses.items():
        if not math.isclose(loss, losses["float32, default"], rel_tol=1e-5 if "float32" in name else 1e-2):
            raise SystemExit(f"wrong result: the losses differ, {losses}")
    rounds = [{name: seconds(work) for name, work in contenders.items()} for _ in range(ROUNDS)]
    return {name: min(each[name] for each in rounds) for name in contenders}


def main() -> None:
    use_huge_pages()  # as `fairseq-train` and `alibi-lm eval` do
    torch.manual_seed(0)
    network, peaks, rows = Transformer(CONFIG), [peak_flops()], []
    for name, task, length, passes in (("scoring", score, 2048, 1), ("training", train, 512, 3)):
        tokens = torch.randint(4, CONFIG.vocabulary, (1, length + 1))
        flops = passes * forward_flops(network, tokens)
        for route, time in measure(routes(task, network, tokens)).items():
            row = {"work": f"{name} at {length:,}", "route": route, "tokens/s": f"{length / time:,.0f}"}
            rows.append((row, flops / time))
        peaks.append(peak_flops())  # several times, since a shared machine has slow spells
    peak = max(peaks)
    table = [row | {"of the float32 peak": f"{rate / peak:.0%}"} for row, rate in rows]
    print(f"{machine()}; matrix-multiply peak {peak / 1e9:,.0f} GFLOP/s\n")
    print_table(table, text_columns=2)


if __name__ == "__main__":
    main()
