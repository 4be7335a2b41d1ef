"""Key-value pairs hidden among distractors, after MQAR (Arora et al., arXiv 2312.04927).

A sequence is random symbols, and ends with the keys. Each key has stood once before, and the answer is the symbol
that followed it there. All come from one alphabet, so nothing marks a pair until its key is asked for.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Generator, Tensor

from alibi_plugin.errors import UserError
from alibi_plugin.options import SPECIALS


class Sequences(NamedTuple):
    tokens: Tensor  # (B, T). The last `pairs` are the questions.
    answers: Tensor  # (B, pairs)
    depths: Tensor  # (B, pairs): where each pair stands, from 0 at the start to under 1 just before the questions


@dataclass(frozen=True)
class Recall:
    pairs: int
    symbols: int

    def __post_init__(self) -> None:
        if self.symbols < self.pairs + 2:
            raise UserError(f"--symbols {self.symbols} leaves no choice of answers beside {self.pairs} keys; raise it")

    @property
    def vocabulary(self) -> int:
        return len(SPECIALS) + self.symbols

    @property
    def chance(self) -> float:
        return 1 / (self.symbols - self.pairs)

    @property
    def shortest(self) -> int:
        return 3 * self.pairs

    def check(self, length: int) -> None:
        if length < self.shortest:
            raise UserError(f"{self.pairs} pairs need {self.shortest} tokens, not {length}; lower --pairs")

    def draw(self, count: int, length: int, random: Generator) -> Sequences:
        alphabet = len(SPECIALS) + torch.rand(count, self.symbols, generator=random).argsort(1)
        keys, others = alphabet[:, : self.pairs], alphabet[:, self.pairs :]
        text = others.gather(1, torch.randint(others.size(1), (count, length - self.pairs), generator=random))
        places = self._places(count, text.size(1), random)
        tokens = torch.cat([text.scatter(1, places, keys), keys], dim=1)
        return Sequences(tokens, text.gather(1, places + 1), places / (text.size(1) - 1))

    def _places(self, count: int, room: int, random: Generator) -> Tensor:
        """(B, pairs), in random order. Every layout in which the pairs don't overlap is as likely."""
        slots = torch.rand(count, room - self.pairs, generator=random).topk(self.pairs).indices
        return slots + slots.argsort(1).argsort(1)
