"""What SOURCE, --valid and --test name: the files of each split."""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from alibi_plugin.data import hub
from alibi_plugin.data.options import PrepareOptions
from alibi_plugin.errors import UserError
from alibi_plugin.text.containers import SourceFile, files_in

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")

_SPELLINGS = {
    "train": "train|training|trn",
    "valid": "valid|validation|val|dev|devel|development",
    "test": "test|testing|tst",
}
_SPLIT_WORDS = {
    word + ending: split
    for split, words in _SPELLINGS.items()
    for word in words.split("|")
    for ending in ("", "set", "data")
}
_HELD_OUT_HINT = re.compile(r"(?<![a-z])(e?val|dev|held|hold)|test", re.IGNORECASE)  # a doubt, beside a train split
# What tells nothing of the corpus: a shard's number or hash, a language, or a word such as "set".
_IDLE_WORD = re.compile(r"[a-z]{2}|\d+|(?=.*\d)[0-9a-f]{8,}|shard|part|chunk|split|set|data|text|raw|tokens")
_EXTENSIONS = re.compile(r"(\.[a-z][a-z0-9]*)+$")
_NOT_TEXT = r"(dict|readme|licen[sc]e)(\.\w+)*"  # beside named splits


@dataclass(frozen=True)
class Sources:
    splits: dict[str, list[SourceFile]]
    usual_tokenizer: str
    downloaded: bool = False


def find_sources(options: PrepareOptions) -> Sources:
    named = {"valid": options.valid, "test": options.test}
    given = {split: list(files_in(path, options.include, options.destdir)) for split, path in named.items() if path}
    source, path = options.source, Path(options.source)
    if source in hub.CORPORA and not path.exists():
        splits = {split: list(map(SourceFile, paths)) for split, paths in hub.fetch_corpus(source).items()}
        return Sources(splits | given, hub.CORPORA[source].tokenizer, downloaded=True)
    if not path.exists():
        raise UserError(f"{source} does not exist; give a file, a folder, or one of {', '.join(hub.CORPORA)}")
    if source in hub.CORPORA:
        logger.info("reading the local %s instead of downloading that corpus", path.absolute())
    files = list(files_in(path, options.include, options.destdir))
    held_out = {(file.path.resolve(), file.members) for each in given.values() for file in each}
    splits = _by_split([file for file in files if (file.path.resolve(), file.members) not in held_out] or files, path)
    for split in splits.keys() & given.keys():
        logger.warning("%s is left out, since --%s names that split", splits[split][0].name, split)
    pretokenized = all(file.base_name.endswith(".tokens") for files in splits.values() for file in files)
    return Sources(splits | given, "none" if pretokenized else "sentencepiece")


def _by_split(files: list[SourceFile], root: Path) -> dict[str, list[SourceFile]]:
    """Files or folders named after splits are those splits. The others are training text, unless that is named too."""
    texts = [file for file in files if not re.fullmatch(_NOT_TEXT, file.base_name)]
    splits: dict[str | None, list[SourceFile]] = defaultdict(list)
    for file, split in zip(texts, splits_named([file.name.removeprefix(f"{root}/") for file in texts]), strict=True):
        splits[None if file.name == str(root) else split].append(file)
    others = splits.pop(None, [])
    doubtful = _doubtful(others, texts)
    if "train" in splits and not doubtful:  # more of it, such as a language that has no valid split
        splits["train"] += [file for file in others if any(_readings(file.base_name))]
        others = [file for file in others if not any(_readings(file.base_name))]
    if "train" in splits and (doubtful or (others and len(splits) > 1)):
        raise UserError(
            f"{(doubtful or others)[0].name} lies among files named after splits, so its split is unclear; "
            "move it away, choose files with --include, or name them with --valid and --test"
        )
    for file in doubtful[:3]:
        logger.warning("%s is used as training text; pass it as --valid or --test to hold it out", file.name)
    if not splits or (others and splits.keys() == {"train"}):
        return {"train": files}
    for file in (file for file in files if re.fullmatch(_NOT_TEXT, file.base_name)):
        logger.info("%s is taken for no text, and left out", file.name)
    return {split: each for split in SPLITS if (each := splits.get(split, others if split == "train" else []))}


def _doubtful(unnamed: list[SourceFile], texts: list[SourceFile]) -> list[SourceFile]:
    """Those that may be meant as held out."""
    shared = len(os.path.commonpath([Path(file.name).parent for file in texts] or [Path()]))
    has_train = any(
        split == "train" for file in texts for part in file.name[shared:].split("/") for _, split in _readings(part)
    )
    return [
        file
        for file in unnamed
        if (has_train and _HELD_OUT_HINT.search(file.name[shared:]))
        or any(split != "train" for _, split in _readings(file.base_name))
    ]


def splits_named(paths: list[str]) -> list[str | None]:
    """For each path, the split that its outermost part names, if any does.

    A name with more in it than the split, as in night_train.txt, counts only beside its like for another split.
    """
    readings = [[each for part in PurePosixPath(path).parts for each in _readings(part)] for path in paths]
    named: dict[str, set[str]] = defaultdict(set)
    for rest, split in (each for path in readings for each in path):
        named[rest].add(split)
    return [next((split for rest, split in path if rest == "*" or len(named[rest]) > 1), None) for path in readings]


def _readings(name: str) -> Iterator[tuple[str, str]]:
    """Each split that a name mentions, after the rest of the name with * in its place. The last comes first."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()
    parts = _EXTENSIONS.sub(lambda found: re.sub(r"\.\w+", _only_splits, found[0]), name)
    words = re.findall(r"\b[0-9a-f]{8,}\b|[^\W\d_]+|\d+", parts.replace("_", " "))
    for index, word in reversed(list(enumerate(words))):
        if word in _SPLIT_WORDS:
            prefix = [each for each in words[:index] if not each.isdigit()]
            suffix = [each for each in words[index + 1 :] if not _IDLE_WORD.fullmatch(each)]
            yield " ".join([*prefix, "*", *suffix]), _SPLIT_WORDS[word]


def _only_splits(extension: re.Match[str]) -> str:
    return extension[0] if extension[0][1:].rstrip("0123456789") in _SPLIT_WORDS else ""
