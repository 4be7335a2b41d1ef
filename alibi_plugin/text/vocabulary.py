"""The files that turn text into token ids. They travel from the corpus into every checkpoint."""

import io
import json
import logging
import re
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

from alibi_plugin.errors import UserError
from alibi_plugin.files import write_bytes
from alibi_plugin.options import PAD, SPECIALS, UNK

logger = logging.getLogger(__name__)

DICTIONARY = "dict.txt"
TOKENIZER_SETTINGS = "tokenizer-settings.json"
TOKENIZER_MODEL = "tokenizer.model"
WHOLE_TEXT = "whole-text"  # the name of a Hugging Face model's tokenizer in its settings
FILE_NAMES = (DICTIONARY, TOKENIZER_SETTINGS, TOKENIZER_MODEL)

_ENTRY = re.compile("([^\udc80-\udcff]*) [-+]?[0-9]+( #fairseq:overwrite)?")


@dataclass(frozen=True)
class Vocabulary:
    files: dict[str, bytes]  # always has DICTIONARY
    origin: str  # for messages

    @classmethod
    def from_folder(cls, folder: Path) -> "Vocabulary":
        if not (folder / DICTIONARY).is_file():
            raise UserError(_why_no_dictionary(folder))
        return cls(_files_in(folder), str(folder / DICTIONARY))

    @cached_property
    def pretrained(self) -> dict[str, Any] | None:
        """The settings of a Hugging Face model's tokenizer. That keeps its own ids, without the SPECIALS."""
        settings = self.files.get(TOKENIZER_SETTINGS, b"")
        return json.loads(settings) if f'"{WHOLE_TEXT}"'.encode() in settings else None

    @property
    def special_ids(self) -> dict[str, Any]:
        """For `NetworkConfig`."""
        if not (settings := self.pretrained):
            return {}
        return {"bos_id": None, "pad_id": -1, "eos_id": settings["start"], "needs_start": "needs_start" in settings}

    @property
    def pad_id(self) -> int:
        return self.special_ids.get("pad_id", PAD)

    @property
    def unknown_id(self) -> int | None:
        return self.pretrained["unknown"] if self.pretrained else UNK

    @cached_property
    def symbols(self) -> list[str]:
        """By id."""
        try:
            symbols = _symbols(self.files[DICTIONARY])
            return symbols[len(SPECIALS) :] if self.pretrained else symbols
        except ValueError as cause:
            raise UserError(f"{self.origin} is not a valid dictionary ({cause}); correct that line") from None

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: index for index, symbol in enumerate(self.symbols)}

    @cached_property
    def dictionary(self) -> Any:
        """As fairseq's own class, for its model."""
        from fairseq.data import Dictionary

        if not self.pretrained:
            return Dictionary.load(io.StringIO(self.files[DICTIONARY].decode("utf-8-sig"), newline=None))
        dictionary, start = Dictionary(), self.pretrained["start"]
        dictionary.symbols, dictionary.indices, dictionary.count = self.symbols, self.ids, [1] * len(self.symbols)
        dictionary.bos_index = dictionary.eos_index = start
        dictionary.pad_index, dictionary.nspecial = self.pad_id, 0
        dictionary.unk_index = -1 if self.unknown_id is None else self.unknown_id
        dictionary.special_ids = self.special_ids
        return dictionary

    def completed_by(self, other: "Vocabulary") -> "Vocabulary":
        """With the other's tokenizer, if this records none."""
        return self if TOKENIZER_SETTINGS in self.files else Vocabulary(other.files | self.files, self.origin)

    def reads_like(self, other: "Vocabulary") -> bool:
        return self.files == other.files or (self.symbols == other.symbols and self._tokenizer() == other._tokenizer())

    def check_same_as(self, other: "Vocabulary") -> None:
        """The same words in another order would score without complaint, and mean nothing."""
        if self.files == other.files:
            return
        ours, theirs = self.symbols, other.symbols
        if len(ours) != len(theirs):
            difference = f"{len(theirs):,} words against {len(ours):,}"
        elif ours != theirs:
            index = next(i for i, word in enumerate(ours) if word != theirs[i])
            difference = f"id {index} is {theirs[index]!r} against {ours[index]!r}"
        elif len({self._tokenizer(), other._tokenizer()} - {None}) > 1:
            difference = "it goes with another tokenizer, so the same text would get other ids"
        else:
            return
        raise UserError(
            f"the dictionary {other.origin} differs from that of {self.origin} ({difference}); "
            "prepare the text again with --srcdict set to the checkpoint, or to the dict.txt of its training data"
        )

    def save(self, folder: Path) -> None:
        """Never over other content."""
        present = _files_in(folder)
        if clashes := [name for name, content in present.items() if content != self.files.get(name, content)]:
            logger.warning("%s belongs to other data, and is left as it is", folder / clashes[0])
            return
        for name in self.files.keys() - present.keys():
            write_bytes(folder / name, self.files[name])

    def _tokenizer(self) -> object:
        """What decides how text becomes symbols, if that is recorded."""
        if self.pretrained:  # an export's differs in what it puts before a text, which we do ourselves
            parts = json.loads(self.files[TOKENIZER_MODEL]) | dict.fromkeys(["post_processor", "padding", "truncation"])
            return json.dumps([parts, self.pretrained["start"], self.pretrained["end"]], sort_keys=True)
        settings = self.files.get(TOKENIZER_SETTINGS)
        return settings and (*re.findall(rb'"(?:name|language)":\s*"(.*?)"', settings), self.files.get(TOKENIZER_MODEL))


def _files_in(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in FILE_NAMES if (folder / name).is_file()}


@lru_cache(maxsize=2)  # many checkpoints and shards have the same dictionary, and share one list
def _symbols(dictionary: bytes) -> list[str]:
    symbols, seen = list(SPECIALS), set(SPECIALS)
    lines = io.StringIO(dictionary.decode("utf-8-sig", "surrogateescape"), newline=None)
    for number, line in enumerate(lines, start=1):
        entry = _ENTRY.fullmatch(line.rstrip())
        if entry is None or (entry[1] in seen and not entry[2]):
            cause = f"Duplicate word {entry[1]!r}" if entry else "no word and count in UTF-8"
            raise ValueError(f"{cause} on line {number}")
        symbols.append(entry[1])
        seen.add(entry[1])
    return symbols


def _why_no_dictionary(folder: Path) -> str:
    if not folder.is_dir():
        return f"the data folder {folder} does not exist; check the path, or make it with `alibi-lm prepare`"
    if any(folder.glob("dict.*.txt")):
        return f"{folder} was binarized as translation pairs; use `alibi-lm prepare`, or fairseq's --only-source"
    return f"{folder} has no {DICTIONARY}, so it is not a prepared corpus; make one with `alibi-lm prepare`"
