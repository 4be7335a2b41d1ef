"""The in-context retrieval task of Wu et al.: x₀ y₀ … x_{N−1} y_{N−1} x_query, answered by the query's label."""

import math
from dataclasses import dataclass

import torch
from torch import Generator, Tensor

from alibi_plugin.errors import UserError

Batch = tuple[Tensor, Tensor]  # (B, 2N + 1, D) vectors and (B,) labels


@dataclass(frozen=True)
class RetrievalSettings:
    classes: int
    labels: int
    features: int
    items: int
    burst: int  # how often each class of a sequence occurs in it
    noise: float  # ε for Gaussian items, or λ for a fixed vocabulary
    fixed_vocabulary: bool = False
    code_scale: bool = False  # components of size 1/D, as in the authors' code, instead of the paper's 1/√D
    train_slots: tuple[int, ...] = ()  # the slots that training queries ask about; all, if empty

    def __post_init__(self) -> None:
        if self.items < 3 or self.items % self.burst or not 2 <= self.items // self.burst <= self.classes:
            raise UserError("--seq-length must be at least 3, and --burst times 2 or more, up to --classes")
        if not all(-self.items <= slot < self.items for slot in self.train_slots):
            raise UserError(f"--index counts the {self.items} items from 0, or from -1 at the end")
        if not 0 <= self.noise < math.inf:
            raise UserError("--eps and --lamb must be at least 0")

    @property
    def tokens(self) -> int:
        return 2 * self.items + 1

    @property
    def chance(self) -> float:
        """The accuracy of answering with the label of a random item."""
        own_class = self.burst / self.items
        return own_class + (1 - own_class) / self.labels


class Retrieval:
    def __init__(self, settings: RetrievalSettings, random: Generator) -> None:
        self.settings = settings
        self._means = self._vectors(random, settings.classes)
        self._label_vectors = self._vectors(random, settings.labels)
        self._class_labels = torch.randint(settings.labels, (settings.classes,), generator=random)
        self._shared_offset = self._vectors(random, 1)

    def training_batch(self, size: int, random: Generator) -> Batch:
        classes = self._distinct_classes(size, random)
        slots = torch.tensor(self.settings.train_slots or range(self.settings.items))
        asked = slots[torch.randint(len(slots), (size,), generator=random)]
        return self._sequences(self._means[classes], self._class_labels[classes], asked, random)

    def test_batch(self, size: int, random: Generator, label_random: Generator, slot: int | None = None) -> Batch:
        """New classes in each sequence. The query is about `slot`, or about any."""
        per_sequence = (size, self.settings.items // self.settings.burst)
        labels = torch.randint(self.settings.labels, per_sequence, generator=label_random)
        any_slot = torch.randint(self.settings.items, (size,), generator=random)
        asked = any_slot if slot is None else torch.full((size,), slot)
        return self._sequences(self._vectors(random, *per_sequence), labels, asked, random)

    def conflict_batch(self, size: int, random: Generator, label_random: Generator, right: int, wrong: int) -> Batch:
        """Slot `wrong` gets a copy of slot `right`'s item, but keeps its own label."""
        inputs, target = self.test_batch(size, random, label_random, right)
        inputs[:, 2 * wrong] = inputs[:, 2 * right]
        return inputs, target

    def _sequences(self, means: Tensor, labels: Tensor, asked: Tensor, random: Generator) -> Batch:
        settings, rows = self.settings, torch.arange(len(means))[:, None]
        order = torch.rand(len(means), settings.items, generator=random).argsort(1) // settings.burst
        order = torch.cat([order, order[rows, asked[:, None]]], dim=1)  # (B, N + 1): each item's class, and the query's
        offset = self._shared_offset if settings.fixed_vocabulary else self._vectors(random, *order.shape)
        inputs = torch.empty(len(means), settings.tokens, settings.features)
        inputs[:, 0::2] = (means[rows, order] + settings.noise * offset) / math.hypot(1, settings.noise)
        inputs[:, 1::2] = self._label_vectors[labels[rows, order[:, :-1]]]
        return inputs, labels[rows, order[:, -1:]].squeeze(1)

    def _distinct_classes(self, size: int, random: Generator) -> Tensor:
        """Each draw is from the classes that are left, and then steps over those already taken."""
        drawn = torch.empty(size, 0, dtype=torch.int64)
        for count in range(self.settings.items // self.settings.burst):
            new = torch.randint(self.settings.classes - count, (size,), generator=random)
            for taken in drawn.sort(1).values.T:
                new += new >= taken
            drawn = torch.cat([drawn, new[:, None]], dim=1)
        return drawn

    def _vectors(self, random: Generator, *shape: int) -> Tensor:
        features = self.settings.features
        return torch.randn(*shape, features, generator=random) / (
            features if self.settings.code_scale else features**0.5
        )
