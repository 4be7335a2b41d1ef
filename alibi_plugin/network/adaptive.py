"""Adaptive input (Baevski and Auli, arXiv 1809.10853) and softmax (Grave et al., arXiv 1609.04309).

Words are ranked by frequency and cut into bands. Each rarer band has narrower vectors.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.kernels.common import is_free_to_read
from alibi_plugin.network.config import NetworkConfig
from alibi_plugin.network.dropout import Dropout
from alibi_plugin.network.loss import Choice, log_softmax


class AdaptiveInput(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.edges, self.width = config.band_edges("adaptive_input_cutoff"), config.width
        bands = []
        for band, (start, stop) in enumerate(pairwise(self.edges)):
            size = int(config.input_width // config.adaptive_input_factor**band)
            pad_row = config.pad_id - start if start <= config.pad_id < stop else None
            bands.append((nn.Embedding(stop - start, size, pad_row), nn.Linear(size, self.width, False)))
        for words, projection in bands:
            draw_embedding(words, config.pad_id)  # in every band, as fairseq does, so that a seed gives its weights
            nn.init.xavier_uniform_(projection.weight)
        self.embeddings: Any = nn.ModuleList(nn.Sequential(*band) for band in bands)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embeddings[0][0].weight.new_zeros(*tokens.shape, self.width)
        for embedding, (start, stop) in zip(self.embeddings, pairwise(self.edges), strict=True):
            is_in_band = (start <= tokens) & (tokens < stop)
            if not is_free_to_read(tokens):  # choosing the band's tokens would make the host wait
                x = embedding((tokens - start) * is_in_band).to(x.dtype).where(is_in_band[..., None], x)
            elif is_in_band.any():
                x[is_in_band] = embedding(tokens[is_in_band] - start).to(x.dtype)
        return x


class AdaptiveSoftmax(nn.Module):
    """The head chooses a frequent word or a band, and that band's tail a word in it."""

    def __init__(self, config: NetworkConfig, embedding: Any) -> None:
        super().__init__()
        tied_to: AdaptiveInput | None = embedding if config.tie_adaptive_weights else None
        self.edges = config.band_edges("adaptive_softmax_cutoff")[1:]
        frequent, tails = self.edges[0], len(self.edges) - 1
        self.dropout = Dropout(config.adaptive_softmax_dropout)
        if tied_to is None:
            self.head: Any = nn.Linear(config.output_width, frequent + tails, bias=False)
        else:
            self.head = _TiedHead(tied_to.embeddings[0][0].weight, tails)
        self.tail: Any = nn.ModuleList(self._new_tail(config, band, tied_to) for band in range(1, tails + 1))
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.xavier_uniform_(module.weight)

    def _new_tail(self, config: NetworkConfig, band: int, tied_to: AdaptiveInput | None) -> nn.Module:
        size = int(config.output_width // config.adaptive_softmax_factor**band)
        words, projection = (None, None) if tied_to is None else (each.weight for each in tied_to.embeddings[band])
        tied_projection = projection is not None and config.tie_adaptive_proj
        return nn.Sequential(
            _Tied(projection, transposed=True) if tied_projection else nn.Linear(config.output_width, size, False),
            nn.Dropout(config.adaptive_softmax_dropout),
            nn.Linear(size, self.edges[band] - self.edges[band - 1], False) if words is None else _Tied(words),
        )

    def band_sizes(self, target: Tensor) -> list[Tensor]:
        """How many of the targets each tail has."""
        return [((start <= target) & (target < stop)).sum() for start, stop in pairwise(self.edges)]

    def choices(self, features: Tensor, target: Tensor, band_sizes: list[int] | None = None) -> Iterator[Choice]:
        """The softmaxes that lead to (N,) targets from (N, C) features."""
        band = sum((target >= edge for edge in self.edges[:-1]), torch.full_like(target, -1))  # −1 for frequent words
        yield Choice(features, self.head.weight, torch.where(band < 0, target, self.edges[0] + band), slice(None))
        sizes = [int(size) for size in self.band_sizes(target)] if band_sizes is None else band_sizes
        _, *bands = band.argsort(stable=True).split([len(target) - sum(sizes), *sizes])
        for (project, dropout, words), start, tokens in zip(self.tail, self.edges, bands, strict=False):
            yield Choice(dropout(project(features[tokens])), words.weight, target[tokens] - start, tokens)

    def log_probs(self, features: Tensor) -> Tensor:
        """(…, C) → (…, V)."""
        frequent, bands = log_softmax(self.head(features)).split([self.edges[0], len(self.tail)], dim=-1)
        rare = [log_softmax(tail(features)) + bands[..., index, None] for index, tail in enumerate(self.tail)]
        return torch.cat([frequent, *rare], dim=-1)

    def forward(self, features: Tensor, target: Tensor) -> tuple[list[Tensor | None], list[Tensor | None]]:
        """Each softmax's logits and targets, or None where no token faces it, as fairseq's `adaptive_loss` asks."""
        features = F.dropout(features.flatten(0, -2), self.dropout.active_rate)
        choices = [each if len(each.target) else None for each in self.choices(features, target.flatten())]
        return [each and F.linear(each.x, each.weight) for each in choices], [each and each.target for each in choices]


def draw_embedding(embedding: nn.Embedding, pad_id: int) -> None:
    with torch.no_grad():
        embedding.weight.normal_(std=embedding.embedding_dim**-0.5)[pad_id : pad_id + 1] = 0


class _Tied(nn.Module):
    def __init__(self, weight: Any, transposed: bool = False) -> None:
        super().__init__()
        self.weight, self.transposed = weight, transposed

    def forward(self, x: Tensor) -> Tensor:
        return x @ (self.weight if self.transposed else self.weight.T)


class _TiedHead(nn.Module):
    def __init__(self, words: nn.Parameter, tails: int) -> None:
        super().__init__()
        self.word_proj = _Tied(words)
        self.class_proj = nn.Linear(words.size(1), tails, bias=False)

    @property
    def weight(self) -> Tensor:
        return torch.cat([self.word_proj.weight, self.class_proj.weight])

    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([self.word_proj(x), self.class_proj(x)], dim=-1)
