"""Cuts a stream into windows so that every token is scored exactly once.

The stream is preceded by one </s>, so input i predicts target i. Targets are cut into blocks of `stride`, and
each block gets up to `length` − `stride` earlier inputs as context. This is what `fairseq-eval-lm
--tokens-per-sample length --context-window length−stride` does.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Windows:
    """A batch of `count` windows of `width` inputs, each scored at its last `scored` positions."""

    first_target: int
    count: int
    width: int
    scored: int

    @property
    def targets(self) -> slice:
        return slice(self.first_target, self.first_target + self.count * self.scored)

    @property
    def inputs(self) -> slice:
        """All that the batch reads. Its windows start `scored` apart."""
        return slice(self.first_target + self.scored - self.width, self.targets.stop)


def plan_windows(tokens: int, length: int, stride: int, batch_tokens: int) -> Iterator[Windows]:
    """No window needs padding: the first and the last are batches of their own."""
    # The first blocks' contexts all start at input 0, so one pass scores them all.
    opening = min(tokens, length // stride * stride)
    yield Windows(0, 1, opening, opening)
    blocks, rest = divmod(tokens - opening, stride)
    batch = max(1, batch_tokens // length)
    for block in range(0, blocks, batch):
        yield Windows(opening + block * stride, min(batch, blocks - block), length, stride)
    if rest:
        yield Windows(tokens - rest, 1, length - stride + rest, rest)


def context_sizes(tokens: int, length: int, stride: int) -> np.ndarray:
    """For each target, how many inputs its window holds up to it: from 1 to `length`."""
    target = np.arange(tokens)
    return np.minimum(target, target % stride + length - stride) + 1
