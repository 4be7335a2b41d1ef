"""What changes in a model only while it is scored: its slopes, its rotation, and a neural cache."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import torch

from alibi_plugin.evaluation.protocol import Protocol
from alibi_plugin.evaluation.scoring import window_predictions
from alibi_plugin.evaluation.windows import plan_windows
from alibi_plugin.network import Transformer
from alibi_plugin.network.pointer import NeuralCache
from alibi_plugin.positions.rotary import Rotary, Scaling
from alibi_plugin.text.codec import TokenStream

# Without other text to choose on. They suit subword models of WikiText-2.
DEFAULT_SHARPNESS, DEFAULT_SHARE = 15.0, 0.15

_SHARPNESSES = (2.0, 4.0, 6.0, 8.0, 10.0, 12.0, 15.0, 20.0, 30.0, 50.0, 100.0)
_SHARES = (0.0, 0.005, 0.01, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 0.9)
_TUNING_TOKENS = 2**15
_LONGEST_TUNED = 2**13  # longer windows take this one's settings


def rope_scaling(network: Transformer, protocol: Protocol) -> str | None:
    """Other methods may be scored beside a rotary one, and are left as they are."""
    return protocol.rope_scaling if isinstance(network.embed_positions, Rotary) else None


@contextmanager
def adapted(network: Transformer, protocol: Protocol, length: int, cache: NeuralCache | None = None) -> Iterator[None]:
    """For windows of that length."""
    method, trained, own_cache = network.embed_positions, network.config.tokens_per_sample, network.neural_cache
    kind, reach = rope_scaling(network, protocol), min(length, network.config.attention_window or length)
    method.interpolate(max(1, length / trained) if protocol.interpolate_slopes else 1)
    if kind and isinstance(method, Rotary):
        method.scaling = Scaling(kind, max(1, reach / trained), trained)
    network.neural_cache = cache
    try:
        yield
    finally:
        method.interpolate(1)
        if kind and isinstance(method, Rotary):
            method.scaling = None
        network.neural_cache = own_cache


def chosen_cache(
    network: Transformer, protocol: Protocol, length: int, other_text: TokenStream | None, batch_tokens: int
) -> NeuralCache | None:
    """The settings with the lowest loss on the other text, in windows of that length."""
    if not protocol.cache:
        return None
    cache = NeuralCache(
        *protocol.cache_settings or (DEFAULT_SHARPNESS, DEFAULT_SHARE), network.config.tokens_per_sample
    )
    if protocol.cache_settings or other_text is None:
        return cache
    with adapted(network, protocol, length, replace(cache, share=0.5)):
        losses = _losses_on_grid(network, other_text.ids, min(length, _LONGEST_TUNED), batch_tokens)
    sharpness, share = divmod(int(losses.argmin()), len(_SHARES))
    return replace(cache, sharpness=_SHARPNESSES[sharpness], share=_SHARES[share])


@torch.inference_mode()
def _losses_on_grid(network: Transformer, ids: np.ndarray, length: int, batch_tokens: int) -> torch.Tensor:
    """(sharpnesses, shares) summed nats, in windows from all over the text. The network runs only once on each."""
    windows = list(plan_windows(len(ids), length, length, length))
    sample = [ids[each.targets] for each in windows[:: max(1, len(ids) // _TUNING_TOKENS)]]
    text = np.concatenate(sample)
    losses = torch.zeros(len(_SHARPNESSES), len(_SHARES), dtype=torch.float64)
    shares = torch.tensor(_SHARES, device=network.device)[:, None]
    for _, prediction, target in window_predictions(
        network, text, plan_windows(len(text), length, length, batch_tokens)
    ):
        *others, cache = prediction.copy_attentions
        ordinary = replace(prediction, copy_attentions=tuple(others)).nll(target).neg().exp()
        for index, sharpness in enumerate(_SHARPNESSES):
            left, copied = replace(cache, sharpness=sharpness).of_targets(target)
            can_copy = left < 0
            mixed = ordinary[can_copy].lerp(copied[can_copy].exp() / cache.share, shares.to(ordinary.dtype))
            losses[index] -= mixed.clamp(min=1e-30).log().sum(1).cpu()
    return losses
