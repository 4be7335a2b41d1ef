"""Where the documents in a row of tokens begin, for `--document-mask`.

A marked corpus ends each document with a blank line, so with two </s>. The second begins the next document, as the
</s> before a text's first word does.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.errors import UserError


class Packing(NamedTuple):
    """Of T tokens that follow `start` others."""

    start: int
    firsts: Tensor  # (B, T): the place of the first token of each one's document
    ends_line: Tensor  # (B, 1): whether the last token is </s>
    earlier_first: Tensor  # (B, 1): the last of the earlier tokens' `firsts`

    @classmethod
    def of(cls, ends: Tensor, before: "Packing | None") -> "Packing":
        """From (B, T) that are true at each </s>."""
        none = ends.new_zeros(len(ends), 1, dtype=torch.int64)
        start = before.start + before.firsts.size(1) if before else 0
        earlier_first, ended = (before.firsts[:, -1:], before.ends_line) if before else (none, none.bool())
        begins = ends & torch.cat([ended, ends[:, :-1]], dim=1)
        firsts = torch.where(begins, _places(start, ends), earlier_first).cummax(1).values
        return cls(start, firsts, ends[:, -1:], earlier_first)

    @property
    def positions(self) -> Tensor:
        """(B, T): how many tokens of its document precede each."""
        return _places(self.start, self.firsts) - self.firsts

    def documents(self, keys: int) -> Tensor:
        """(B, S), as attention takes them. No query is in any of the earlier documents, so they count as one."""
        earlier = keys - self.firsts.size(1)
        places = torch.arange(self.start - earlier, self.start, device=self.firsts.device)
        return torch.cat([torch.where(places < self.earlier_first, -1, self.earlier_first), self.firsts], dim=1)

    def reordered(self, order: Tensor) -> "Packing":
        return Packing(self.start, self.firsts[order], self.ends_line[order], self.earlier_first[order])


def check_marked(marked: bool, text: object) -> None:
    if not marked:
        raise UserError(f"--document-mask can't find the documents in {text}; prepare it with --mark-documents")


def _places(start: int, like: Tensor) -> Tensor:
    return torch.arange(start, start + like.size(1), device=like.device)
