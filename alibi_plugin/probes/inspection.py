"""The probes' instruments, turned on a trained language model and real text."""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from alibi_plugin.attention import attention_weights, head_reach
from alibi_plugin.attention.bias import distances
from alibi_plugin.attention.reach import largest_key_norm
from alibi_plugin.errors import UserError
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.models.output import summed_nll
from alibi_plugin.probes import flow
from alibi_plugin.progress import progress

FORMAT_VERSION = 1
MAX_LENGTH = 4096  # attention is measured on full matrices
MOST = 0.99


def inspect_model(decoder: AlibiDecoder, ids: np.ndarray, length: int, windows: int) -> dict[str, Any]:
    """Means over `windows` windows spread evenly through the text. Curves run by distance from the last token."""
    if not 2 <= length <= min(MAX_LENGTH, len(ids) - 1):
        raise UserError(f"--length must be from 2 to {min(MAX_LENGTH, len(ids) - 1):,} for this text, not {length:,}")
    decoder.check_length(length)
    starts = np.unique(np.linspace(0, len(ids) - length - 1, windows).astype(int))
    texts = [torch.tensor(ids[start : start + length + 1].astype(np.int64)) for start in starts]
    measured = []
    with progress("inspecting", len(texts)) as advance:
        for text in texts:
            measured.append(_measure(decoder, text.to(decoder.version.device)))
            advance(1)
    mean = {name: torch.stack([each[name] for each in measured]).mean(0).cpu() for name in measured[0]}
    if not mean["gradient"].isfinite().all():
        raise UserError("the model's gradients are not finite; it has diverged, or needs --dtype float32")
    reach = torch.stack([each["reach"] for each in measured]).amax(0)
    return {
        "format_version": FORMAT_VERSION,
        "position": decoder.config.position,
        "train_length": decoder.config.tokens_per_sample,
        "length": length,
        "windows": len(texts),
        "receptive_field": tokens_holding(mean["gradient"]),
        "gradient_beyond_training_length": mean["gradient"][decoder.config.tokens_per_sample :].sum().item(),
        "uniform_sink": flow.uniform_sink_scores(_visible(decoder, length))[0].item(),
        "heads": _heads(decoder, mean, reach),
        "by_distance": {name: mean[name].tolist() for name in ("gradient", "rollout", "rollout_with_residuals")},
        "example": {
            "tokens": [decoder.dictionary[token] for token in texts[-1].tolist()],
            "gradient": measured[-1]["gradient"].flip(0).tolist(),
        },
    }


def tokens_holding(by_distance: Tensor) -> int:
    """How many of the nearest tokens hold MOST of the total."""
    return int((by_distance.cumsum(0) < MOST * by_distance.sum()).sum()) + 1


def _measure(decoder: AlibiDecoder, text: Tensor) -> dict[str, Tensor]:
    hiddens: list[Tensor] = []
    projections: list[Tensor] = []  # each layer's q, k and v in turn
    with ExitStack() as hooks, torch.enable_grad():
        for layer in decoder.layers:
            for module in (layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj):
                hooks.enter_context(module.register_forward_hook(lambda _, __, out: projections.append(out.detach())))
        features = decoder.features(text[None, :-1], hiddens=hiddens)
        (gradient,) = torch.autograd.grad(summed_nll(decoder, features[0, -1:], text[-1:]), hiddens[0])
    norms = gradient[0].double().norm(dim=-1).flip(0)  # the receptive field of Chi et al., arXiv 2212.10356
    layers = [_measure_layer(decoder, *projections[first : first + 3]) for first in range(0, len(projections), 3)]
    averaged = [layer.pop("head_average") for layer in layers]
    return {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]} | {
        "gradient": norms / norms.sum(),
        "rollout": flow.rollout(averaged).flip(0),
        "rollout_with_residuals": flow.rollout(averaged, residual=True).flip(0),
    }


@torch.no_grad()
def _measure_layer(decoder: AlibiDecoder, *projections: Tensor) -> dict[str, Tensor]:
    heads, position = decoder.config.decoder_attention_heads, decoder.embed_positions
    q, k, v = (each.unflatten(-1, (heads, -1)).transpose(1, 2) for each in projections)
    q, k, length = position.rotate(q, 0), position.rotate(k, 0), q.size(2)
    bias = position.bias(length, q.device, q.dtype)
    weights = attention_weights(q, k, bias, decoder.config.attention_window)[0]  # (H, T, T)
    # Only the later half of the queries, since the earlier ones have no distant keys to attend to.
    later = weights[:, length // 2 :]
    distance = distances(later.size(1), length, q.device).clamp(min=0).flatten()
    by_distance = weights.new_zeros(heads, length).index_add_(1, distance, later.flatten(1)) / later.size(1)
    reach = head_reach(q, k, largest_key_norm(k, v), bias.slopes) if bias and bias.slopes else [torch.inf] * heads
    return {
        "by_distance": by_distance,
        "sink": flow.sink_scores(weights, _visible(decoder, length).to(q.device))[:, 0],
        "reach": torch.tensor(reach),
        "head_average": weights.mean(0),
    }


def _visible(decoder: AlibiDecoder, length: int) -> Tensor:
    distance = distances(length, length, torch.device("cpu"))
    return (distance >= 0) & (distance < (decoder.config.attention_window or length))


def _heads(decoder: AlibiDecoder, mean: dict[str, Tensor], reach: Tensor) -> list[dict[str, Any]]:
    bias = decoder.embed_positions.bias(1, decoder.version.device, decoder.version.dtype)
    return [
        {
            "layer": layer + 1,
            "head": head + 1,
            "slope": bias.slopes[head] if bias and bias.slopes else None,
            "mean_distance": (weights * torch.arange(len(weights))).sum().item(),
            "tokens_for_99_percent": tokens_holding(weights),
            "reach": int(reach[layer, head].ceil()) if reach[layer, head].isfinite() else None,
            "sink": mean["sink"][layer, head].item(),
        }
        for layer, by_head in enumerate(mean["by_distance"])
        for head, weights in enumerate(by_head)
    ]
