"""The probes' instruments, turned on a trained language model and real text."""

from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention import Call, DecayBias
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.attention.bias import distances
from alibi_plugin.attention.reach import call_reach
from alibi_plugin.errors import UserError
from alibi_plugin.network import Transformer
from alibi_plugin.probes import flow
from alibi_plugin.probes.inspection import MAX_INSPECTED
from alibi_plugin.progress import progress

FORMAT_VERSION = 1
MOST = 0.99


def inspect_model(
    network: Transformer, symbols: list[str], ids: np.ndarray, length: int, windows: int
) -> dict[str, Any]:
    """Means over `windows` windows spread evenly through the text. Curves run by distance from the last token."""
    if not 2 <= length <= min(MAX_INSPECTED, len(ids) - 1):
        raise UserError(
            f"--length must be from 2 to {min(MAX_INSPECTED, len(ids) - 1):,} for this text, not {length:,}"
        )
    network.check_length(length)
    starts = np.unique(np.linspace(0, len(ids) - length - 1, windows).astype(int))
    texts = [torch.tensor(ids[start : start + length + 1].astype(np.int64)) for start in starts]
    measured = []
    with progress("inspecting", len(texts)) as advance:
        for text in texts:
            measured.append(_measure(network, text.to(network.device)))
            advance(1)
    mean = {name: torch.stack([each[name] for each in measured]).mean(0).cpu() for name in measured[0]}
    if not mean["gradient"].isfinite().all():
        raise UserError("the model's gradients are not finite; it has diverged, or needs --dtype float32")
    reach = torch.stack([each["reach"] for each in measured]).amax(0)
    return {
        "format_version": FORMAT_VERSION,
        "position": network.config.position,
        "train_length": network.config.tokens_per_sample,
        "length": length,
        "windows": len(texts),
        "receptive_field": tokens_holding(mean["gradient"]),
        "gradient_beyond_training_length": mean["gradient"][network.config.tokens_per_sample :].sum().item(),
        "uniform_sink": mean["uniform_sink"][0].item(),
        "heads": _heads(mean, reach),
        "by_distance": {name: mean[name].tolist() for name in ("gradient", "rollout", "rollout_with_residuals")},
        "example": {
            "tokens": [symbols[token] for token in texts[-1].tolist()],
            "gradient": measured[-1]["gradient"].flip(0).tolist(),
        },
    }


def tokens_holding(by_distance: Tensor) -> int:
    """How many of the nearest tokens hold MOST of the total."""
    return int((by_distance.cumsum(0) < MOST * by_distance.sum()).sum()) + 1


def _measure(network: Transformer, text: Tensor) -> dict[str, Tensor]:
    hiddens: list[Tensor] = []
    layers: list[dict[str, Tensor]] = []
    with torch.enable_grad():
        prediction = network.predict(text[None, :-1], hiddens=hiddens, observer=partial(_measure_layer, layers))
        only_last = F.pad(text[None, -1:], (len(text) - 2, 0), value=network.config.pad_id)
        (gradient,) = torch.autograd.grad(prediction.loss(only_last), hiddens[0])
    norms = gradient[0].double().norm(dim=-1).flip(0)  # the receptive field of Chi et al., arXiv 2212.10356
    averaged = [layer.pop("head_average") for layer in layers]
    return {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]} | {
        "gradient": norms / norms.sum(),
        "rollout": flow.rollout(averaged).flip(0),
        "rollout_with_residuals": flow.rollout(averaged, residual=True).flip(0),
    }


@torch.no_grad()
def _measure_layer(layers: list[dict[str, Tensor]], call: Call) -> None:
    weights, (_, heads, length, _) = attention_weights(call)[0], call.q.shape  # (H, T, T)
    # Only the later half of the queries, since the earlier ones have no distant keys to attend to.
    later = weights[:, length // 2 :]
    distance = distances(slice(length // 2, length), slice(0, length), weights.device).clamp(min=0).flatten()
    visible = _visible(call)
    layers.append(
        {
            "by_distance": weights.new_zeros(heads, length).index_add_(1, distance, later.flatten(1)) / later.size(1),
            "sink": flow.sink_scores(weights, visible)[:, 0],
            "uniform_sink": flow.uniform_sink_scores(visible)[0],
            "reach": torch.tensor(call_reach(call)),
            "slope": _slopes(call),
            "head_average": weights.mean(0),
        }
    )


def _slopes(call: Call) -> Tensor:
    """(H,): a decay's mean fall from token to token, and NaN for any other bias."""
    if isinstance(call.bias, DecayBias):
        return -call.bias.levels[0].diff().mean(1).cpu()
    slopes = None if call.bias is None else call.bias.slopes
    return torch.as_tensor([torch.nan] * call.q.size(1) if slopes is None else slopes, dtype=torch.float64).cpu()


def _visible(call: Call) -> Tensor:
    """(T, S), for a batch of one."""
    everything = slice(0, call.k.size(2))
    _, added = call._replace(bias=None).block(everything, everything)
    return added.isfinite().view(added.shape[-2:])


def _heads(mean: dict[str, Tensor], reach: Tensor) -> list[dict[str, Any]]:
    return [
        {
            "layer": layer + 1,
            "head": head + 1,
            "slope": None if mean["slope"][layer, head].isnan() else mean["slope"][layer, head].item(),
            "mean_distance": (weights * torch.arange(len(weights))).sum().item(),
            "tokens_for_99_percent": tokens_holding(weights),
            "reach": int(reach[layer, head].ceil()) if reach[layer, head].isfinite() else None,
            "sink": mean["sink"][layer, head].item(),
        }
        for layer, by_head in enumerate(mean["by_distance"])
        for head, weights in enumerate(by_head)
    ]
