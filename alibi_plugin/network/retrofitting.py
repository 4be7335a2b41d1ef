"""Turns a trained network into one that takes any length, from how it attends to a sample of text.

A trained model parks its spare attention on the first token. A slope or a window takes that token away, so a sink
replaces it (StreamingLLM; Xiao et al., arXiv 2309.17453).
"""

import math
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention import Call
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.attention.bias import distances
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import NetworkConfig
from alibi_plugin.network.transformer import Transformer
from alibi_plugin.positions import position_class
from alibi_plugin.positions.alibi import LEAST_SLOPE

_CANDIDATE_SLOPES = 2 ** torch.linspace(math.log2(LEAST_SLOPE) + 0.01, 1, 181)
_LEAST_SPREAD = 1e-3  # of the largest. A small model has directions with only rounding in them.
_FIRST_USUAL_POSITION = 32  # a table's first rows are unlike the others


def check_suits(config: NetworkConfig, name: str) -> None:
    if config.attention_window or not (config.position == "rotary" or position_class(config.position).absolute):
        has = (
            f"--attention-window {config.attention_window}"
            if config.attention_window
            else f"--position {config.position}"
        )
        raise UserError(f"{name} has {has}, and so takes any length as it is; `convert` it, or score it with `eval`")
    has_plain_input = not config.adaptive_input and config.input_width == config.width and not config.quant_noise_pq
    if config.attention_sink or config.add_bos_token or not (has_plain_input or config.position == "rotary"):
        raise UserError(
            f"{name} has a sink, <s> or projected embeddings, which can't be retrofitted; fine-tune it instead"
        )


@torch.no_grad()
def with_window(network: Transformer, sample: Tensor, window: int) -> Transformer:
    """For a rotary model. The sink is the first token, as seen from the far end of the window."""
    new = _rebuilt(network, attention_window=window, late_sink=True, tokens_per_sample=window)
    for layer, call in zip(new.layers, _calls(network, sample), strict=True):
        key = network.embed_positions.rotate(call.k[:, :, :1].contiguous(), 1 - window)
        layer.self_attn.sink.set(key.mean(0)[:, 0], call.v[:, :, 0].mean(0))
    return new


@torch.no_grad()
def with_alibi(network: Transformer, sample: Tensor) -> Transformer:
    """For a model with a position table. Each head's slope starts where it looks as far back as it did."""
    config, table = network.config, network.embed_positions
    new = _rebuilt(network, position="alibi", position_options=None, layer_slopes=True, max_target_positions=None)
    for layer, call in zip(new.layers, _calls(network, sample), strict=True):
        layer.self_attn.sink.set(call.k[:, :, 0].mean(0), call.v[:, :, 0].mean(0))
        layer.self_attn.position.set_slopes(_fitted_slopes(call))
    length = config.tokens_per_sample
    rows = table.embed(torch.arange(min(_FIRST_USUAL_POSITION, length // 2), length)[None])
    assert rows is not None
    # Through a tied output layer this adds the same to every logit, which changes nothing.
    new.embed_tokens.weight += rows[0].mean(0) / (1 if config.no_scale_embedding else math.sqrt(config.width))
    return new


@torch.no_grad()
def with_pointer(network: Transformer, original: Transformer, sample: Tensor) -> Transformer:
    """The pointer compares the main directions in which the original's features vary, each at the same scale.

    A trained model's features share a large mean. Under a random projection they all look alike, and the pointer
    would take nearly all of the probability from the model.
    """
    features = original.predict(original.as_window(sample)).features[:, 1:].flatten(0, 1)
    new, mean = _rebuilt(network, pointer=True), F.normalize(features.mean(0), dim=0)
    assert new.pointer is not None
    weight = new.pointer.projection.weight
    _, spreads, directions = torch.linalg.svd(features - (features @ mean)[:, None] * mean, full_matrices=False)
    count = min(len(weight), int((spreads > _LEAST_SPREAD * spreads[0]).sum()))
    whitening = directions[:count] / spreads[:count, None]
    weight.copy_(F.pad(whitening * weight.norm() / whitening.norm(), (0, 0, 0, len(weight) - count)))
    new.pointer.sentinel.weight.zero_()
    new.pointer.sentinel.bias.zero_()
    return new


def _rebuilt(network: Transformer, **changes: object) -> Transformer:
    new = Transformer(replace(network.config, attention_sink=True, **changes))  # type: ignore[arg-type]
    new.load_state_dict(network.state_dict(), strict=False)
    return new.eval()


def _calls(network: Transformer, sample: Tensor) -> list[Call]:
    calls: list[Call] = []
    network.predict(network.as_window(sample), observer=calls.append)
    return calls


def _fitted_slopes(call: Call) -> Tensor:
    """(H,): the slopes that give each head's mean of ln(1 + distance) when all its scores are equal."""
    weights = attention_weights(call)[:, :, 1:, 1:]  # without the first token
    places = slice(0, weights.size(2))
    distance = distances(places, places, weights.device)

    def mean_log_distance(weights: Tensor) -> Tensor:
        return ((weights * distance.clamp(min=0).log1p()).sum(-1) / weights.sum(-1).clamp(min=1e-30)).mean(-1)

    by_slope = torch.stack([mean_log_distance((-slope * distance.abs()).exp().tril()) for slope in _CANDIDATE_SLOPES])
    return _CANDIDATE_SLOPES[(mean_log_distance(weights).mean(0)[:, None] - by_slope).abs().argmin(1)]
