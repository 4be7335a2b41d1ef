"""The files that turn text into token ids. They travel from the corpus into every checkpoint."""

from __future__ import annotations

import io
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import write_bytes

if TYPE_CHECKING:
    from fairseq.data import Dictionary

DICTIONARY = "dict.txt"
TOKENIZER_SETTINGS = "tokenizer-settings.json"
TOKENIZER_MODEL = "tokenizer.model"
FILE_NAMES = (DICTIONARY, TOKENIZER_SETTINGS, TOKENIZER_MODEL)


@dataclass(frozen=True)
class Vocabulary:
    files: dict[str, bytes]  # always has DICTIONARY
    origin: str  # for messages

    @classmethod
    def from_folder(cls, folder: Path) -> Vocabulary:
        if not (folder / DICTIONARY).is_file():
            raise UserError(_why_no_dictionary(folder))
        files = {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).is_file()}
        return cls(files, str(folder / DICTIONARY))

    @cached_property
    def dictionary(self) -> Dictionary:
        from fairseq.data import Dictionary

        try:
            return Dictionary.load(io.StringIO(self.files[DICTIONARY].decode("utf-8-sig"), newline=None))
        except (RuntimeError, ValueError) as error:
            cause = first_line(error).split(" Duplicate words can")[0].rstrip(".")
            raise UserError(f"{self.origin} is not a valid dictionary ({cause}); mend that line") from None

    def check_same_as(self, other: Vocabulary) -> None:
        """The same words in another order would score without complaint, and mean nothing."""
        ours, theirs = self.dictionary.symbols, other.dictionary.symbols
        if ours == theirs:
            return
        difference = f"{len(theirs):,} words against {len(ours):,}"
        if len(ours) == len(theirs):
            index = next(i for i, word in enumerate(ours) if word != theirs[i])
            difference = f"id {index} is {theirs[index]!r} against {ours[index]!r}"
        raise UserError(
            f"the dictionary {other.origin} differs from that of {self.origin} ({difference}); "
            "prepare the text again with --srcdict set to the dict.txt of the model's training data"
        )

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            if not (folder / name).is_file() or (folder / name).read_bytes() != content:
                write_bytes(folder / name, content)


def _why_no_dictionary(folder: Path) -> str:
    if not folder.is_dir():
        return f"the data folder {folder} does not exist; check the path, or make it with `alibi-lm prepare`"
    if any(folder.glob("dict.*.txt")):
        return f"{folder} was binarized as translation pairs; use `alibi-lm prepare`, or fairseq's --only-source"
    return f"{folder} has no {DICTIONARY}, so it is not a prepared corpus; make one with `alibi-lm prepare`"
