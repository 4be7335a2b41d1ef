"""Bayesian wind tunnels (Agarwal, Dalal and Misra, arXiv 2512.22471).

Each sequence has a latent of its own, so the exact posterior is known and can't be memorised.
K is the number of predictions in a sequence, and A the number of possible answers. A tunnel can:

- `draw` (B, T) tokens, with the (B, K) answers that were really so;
- say at which tokens the predictions are read (`read_at`);
- give their (B, K, A) `posterior`, from everything before or from a `memory` of only the latest symbols.
"""

import torch
import torch.nn.functional as F
from torch import Generator, Tensor

from alibi_plugin.probes.settings import BayesSettings


class Bijection:
    """k₁ v₁ k₂ v₂ … k_K under a random one-to-one map. At each key, which value comes next?"""

    def __init__(self, settings: BayesSettings) -> None:
        self.symbols = self.answers = settings.symbols
        self.repeats = settings.repeats
        self.vocabulary = 2 * self.symbols
        self.header = 0

    def read_at(self, length: int) -> range:
        return range(0, 2 * length - 1, 2)

    def draw(self, size: int, length: int, random: Generator) -> tuple[Tensor, Tensor]:
        mapping, shuffled = torch.rand(2, size, self.symbols, generator=random).argsort(-1)
        keys = torch.randint(self.symbols, (size, length), generator=random) if self.repeats else shuffled[:, :length]
        values = mapping.gather(1, keys)
        return torch.stack([keys, values + self.symbols], dim=2).flatten(1)[:, :-1], values

    def posterior(self, tokens: Tensor, memory: int | None = None) -> Tensor:
        keys = tokens[:, 0::2]
        values = F.one_hot(tokens[:, 1::2] - self.symbols, self.symbols).double()
        age = torch.arange(keys.size(1))[:, None] - torch.arange(values.size(1))
        remembered = (age > 0) & (age <= (memory or keys.size(1)))  # (K, K − 1)
        known = ((keys[:, :, None] == keys[:, None, :-1]) & remembered).double() @ values
        possible = torch.where(known.any(-1, keepdim=True), known > 0, remembered.double() @ values == 0).double()
        return possible / possible.sum(-1, keepdim=True)


class Hmm:
    """A header with an HMM's two matrices in hundredths, then its symbols. At each symbol, which state is it in?"""

    def __init__(self, settings: BayesSettings) -> None:
        self.states = self.answers = settings.states
        self.symbols = settings.symbols
        self.stickiness = settings.stickiness  # moved onto staying in the same state, which makes old symbols matter
        self.floor = round(100 * settings.floor)
        self.step = 2 if settings.preset == "paper" else 1  # the paper has a marker before each symbol
        self.header = 3 + self.states * (self.states + self.symbols)
        self.first_symbol = 101 - self.floor + 4  # after the probabilities and four markers
        self.vocabulary = self.first_symbol + self.symbols

    def read_at(self, length: int) -> range:
        return range(self.header + self.step - 1, self.header + self.step * length, self.step)

    def draw(self, size: int, length: int, random: Generator) -> tuple[Tensor, Tensor]:
        moves = _dirichlet(size, self.states, self.states, random)
        moves = self._in_hundredths((1 - self.stickiness) * moves + self.stickiness * torch.eye(self.states))
        emissions = self._in_hundredths(_dirichlet(size, self.states, self.symbols, random))
        rows = torch.arange(size)
        states = [torch.randint(self.states, (size,), generator=random)]
        for _ in range(length - 1):
            states.append(torch.multinomial(moves[rows, states[-1]].double(), 1, generator=random)[:, 0])
        path = torch.stack(states, dim=1)
        emitted = torch.multinomial(emissions[rows[:, None], path].flatten(0, 1).double(), 1, generator=random)
        symbols = emitted.view(size, length) + self.first_symbol
        trans, emit, end, observe = (torch.full((size, 1), self.first_symbol - back) for back in (4, 3, 2, 1))
        if self.step == 2:
            symbols = torch.stack([observe.expand_as(symbols), symbols], dim=2).flatten(1)
        parts = [trans, moves.flatten(1) - self.floor, emit, emissions.flatten(1) - self.floor, end, symbols]
        return torch.cat(parts, dim=1), path

    def parse(self, tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(B, A, A) transitions by from-state, (B, A, symbols) emissions, and (B, K) symbols."""
        probabilities = (tokens + self.floor).double() / 100
        middle = 1 + self.states**2
        moves, emissions = probabilities[:, 1:middle], probabilities[:, middle + 1 : self.header - 1]
        symbols = tokens[:, self.header + self.step - 1 :: self.step] - self.first_symbol
        return moves.unflatten(1, (self.states, -1)), emissions.unflatten(1, (self.states, -1)), symbols

    def posterior(self, tokens: Tensor, memory: int | None = None) -> Tensor:
        """With a `memory`, the filter starts from a uniform prior that many symbols back."""
        moves, emissions, symbols = self.parse(tokens)
        likelihoods = emissions.mT[torch.arange(len(tokens))[:, None], symbols]  # (B, K, A)
        if memory is None:
            return _filtered(likelihoods, moves)
        windows = (likelihoods[:, max(0, end - memory) : end] for end in range(1, symbols.size(1) + 1))
        return torch.stack([_filtered(window, moves)[:, -1] for window in windows], dim=1)

    def _in_hundredths(self, rows: Tensor) -> Tensor:
        """Raised to the floor and rounded. The sum is then repaired a hundredth at a time, round the entries."""
        rows = rows.clamp(min=self.floor / 100)
        counts = (100 * rows / rows.sum(-1, keepdim=True)).round().long().clamp(min=self.floor)
        direction = (100 - counts.sum(-1, keepdim=True)).sign()
        order = (direction * counts).argsort(dim=-1, stable=True)  # add to the smallest, take from the largest
        while (counts.sum(-1) != 100).any():
            for entry in order.split(1, dim=-1):
                change = (100 - counts.sum(-1, keepdim=True)).sign()
                counts.scatter_add_(-1, entry, change * (counts.gather(-1, entry) + change >= self.floor))
        return counts


def _dirichlet(size: int, rows: int, columns: int, random: Generator) -> Tensor:
    return F.normalize(torch.empty(size, rows, columns, dtype=torch.float64).exponential_(generator=random), 1, -1)


def _filtered(likelihoods: Tensor, moves: Tensor) -> Tensor:
    beliefs = [F.normalize(likelihoods[:, 0], 1, -1)]
    for likelihood in likelihoods.unbind(1)[1:]:
        beliefs.append(F.normalize(likelihood * (beliefs[-1][:, None] @ moves)[:, 0], 1, -1))
    return torch.stack(beliefs, dim=1)


Tunnel = Bijection | Hmm


def new_tunnel(settings: BayesSettings) -> Tunnel:
    return Hmm(settings) if settings.task == "hmm" else Bijection(settings)
