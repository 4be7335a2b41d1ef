"""What changes in a network only while it is scored: its slopes, its rotation, and a neural cache."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import torch
from torch import nn

from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.evaluation.scoring import window_batch
from alibi_plugin.evaluation.windows import plan_windows
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.pointer import NeuralCache
from alibi_plugin.positions import Position
from alibi_plugin.positions.rotary import Rotary, Scaling

DEFAULT_CACHE_SETTINGS = (15.0, 0.15)  # without other text to choose on; they suit subword models of WikiText-2

_SHARPNESSES = (2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 15.0, 20.0, 30.0, 50.0, 100.0)
_SHARES = (0.0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 0.9)
_TUNING_TOKENS = 2**15
_LONGEST_TUNED = 2**13  # longer windows take this one's settings


def position_parts(config: NetworkConfig) -> nn.Module:
    """The position method with its part in each layer, which tell what can be adapted before any weight is read."""
    with torch.random.fork_rng(devices=[]):
        method = config.new_position()
        parts = map(method.for_layer, range(config.decoder_layers))
        return nn.ModuleList([method, *(part for part in parts if part is not None)])


def rotaries(root: nn.Module) -> list[Rotary]:
    return [each for each in root.modules() if isinstance(each, Rotary)]


def with_slopes(root: nn.Module) -> list[Position]:
    """The methods that can interpolate theirs."""
    methods = (each for each in root.modules() if isinstance(each, Position))
    return [each for each in methods if type(each).interpolate is not Position.interpolate]


@contextmanager
def adapted(network: Transformer, scoring: Scoring, length: int, cache: NeuralCache | None = None) -> Iterator[None]:
    """For windows of that length."""
    trained = network.config.tokens_per_sample
    attentions = [layer.self_attn for layer in network.layers]
    windows = {rotary: each.window for each in attentions for rotary in rotaries(each)}
    with ExitStack() as undo:
        if scoring.interpolate_slopes:
            for method in with_slopes(network):
                undo.callback(method.interpolate, 1)
                method.interpolate(max(1, length / trained))
        if scoring.rope_scaling:
            for rotary in rotaries(network):
                visible = min(length, windows.get(rotary, network.widest_window) or length)
                undo.callback(setattr, rotary, "scaling", rotary.scaling)
                rotary.scaling = Scaling(scoring.rope_scaling, max(1, visible / trained), trained)
        undo.callback(setattr, network, "neural_cache", network.neural_cache)
        network.neural_cache = cache
        yield


def neural_cache_for(
    network: Transformer, scoring: Scoring, length: int, tuning_ids: np.ndarray | None, batch_tokens: int
) -> NeuralCache:
    """With the settings that give `tuning_ids` the lowest loss in windows of that length, if there are any."""
    cache = NeuralCache(*scoring.cache_settings or DEFAULT_CACHE_SETTINGS, network.config.tokens_per_sample)
    if tuning_ids is None:
        return cache
    with adapted(network, scoring, length, replace(cache, share=0.5)):
        losses = _losses_on_grid(network, tuning_ids, min(length, _LONGEST_TUNED), batch_tokens)
    sharpness, share = divmod(int(losses.argmin()), len(_SHARES))
    return replace(cache, sharpness=_SHARPNESSES[sharpness], share=_SHARES[share])


@torch.inference_mode()
def _losses_on_grid(network: Transformer, ids: np.ndarray, length: int, batch_tokens: int) -> torch.Tensor:
    """(sharpnesses, shares) summed nats, in windows from all over the text. The network runs only once on each."""
    everywhere = list(plan_windows(len(ids), length, length, length))
    sample = np.concatenate([ids[each.targets] for each in everywhere[:: max(1, len(ids) // _TUNING_TOKENS)]])
    losses = torch.zeros(len(_SHARPNESSES), len(_SHARES), dtype=torch.float64)
    shares = torch.tensor(_SHARES, device=network.device)[:, None]
    for windows in plan_windows(len(sample), length, length, batch_tokens):
        inputs, target = window_batch(sample, windows, network.config.eos_id, network.device)
        prediction = network.predict(network.as_window(inputs))
        *others, cache = prediction.copy_attentions
        ordinary = replace(prediction, copy_attentions=tuple(others)).nll(target).neg().exp()
        for index, sharpness in enumerate(_SHARPNESSES):
            left, copy_log_prob = replace(cache, sharpness=sharpness).of_targets(target)
            can_copy = left < 0
            mixed = ordinary[can_copy].lerp(copy_log_prob[can_copy].exp() / cache.share, shares.to(ordinary.dtype))
            losses[index] -= mixed.clamp(min=1e-30).log().sum(1).cpu()
    return losses
