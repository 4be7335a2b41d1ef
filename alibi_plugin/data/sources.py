"""What SOURCE, --valid and --test name: the files of each split."""

import logging
import posixpath
import re
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.data.prepare_options import PrepareOptions
from alibi_plugin.errors import UserError
from alibi_plugin.text.containers import InputFile, files_in

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")

_SPLIT_WORDS = {
    "train": re.compile(r"\b(train|training|trn)(set|data)?\b"),
    "valid": re.compile(r"\b(valid|validation|val|dev|devel|development)(set|data)?\b"),
    "test": re.compile(r"\b(test|testing|tst)(set|data)?\b"),
}
_HINT = re.compile(r"\b(eval|evaluation|validate|held|hold ?out|heldout|unseen|(news|dev)test|test[abs])(set|data)?\b")
_HINT_BESIDE_TRAIN = re.compile(r"test|valid|\b(e?val|dev|held|hold)")
_BARE_NAME = re.compile(r"([a-z]+)([-_](of|[a-z]{2}|[0-9a-f]*\d[0-9a-f]*)|\d)*+(\..*)?")  # val.en, test-00-of-02.txt
_NOT_TEXT = re.compile(r"(dict|readme|licen[sc]e|dataset_infos?)(\.\w+)*")  # beside named splits

Files = dict[str, list[InputFile]]  # by split


@dataclass(frozen=True)
class SplitFiles:
    splits: Files
    usual_tokenizer: str
    users_held_out: list[str]  # the held-out splits that are given, other than those of a named corpus
    downloaded: bool = False


def find_files(options: PrepareOptions) -> SplitFiles:
    named = {"valid": options.valid, "test": options.test}
    given = {split: files_in(path, options.include, options.destdir) for split, path in named.items() if path}
    source = options.source
    path = Path(source)
    if source in hub.CORPORA and not path.exists():
        splits = {split: [*chain(*map(files_in, paths))] for split, paths in hub.fetch_corpus(source).items()}
        return SplitFiles(splits | given, hub.CORPORA[source].tokenizer, users_held_out=list(given), downloaded=True)
    if not path.exists():
        raise UserError(f"{source} does not exist; give a file, a folder, or one of {', '.join(hub.CORPORA)}")
    if source in hub.CORPORA:
        logger.info("reading the local %s instead of downloading that corpus", path.absolute())
    files = files_in(path, options.include, options.destdir)
    held_out = {(file.path.resolve(), file.member) for each in given.values() for file in each}
    others = [file for file in files if (file.path.resolve(), file.member) not in held_out]
    # A model's dictionary needs no training text. Without one, the same text as train is refused for its overlap.
    splits = _by_split(others or files, path, options.ignore_names) if others or not options.srcdict else {}
    for split in splits.keys() & given.keys():
        logger.info("%s is left out, since --%s names that split", splits[split][0].name, split)
    pretokenized = all(file.base_name.endswith(".tokens") for files in splits.values() for file in files)
    splits |= given
    users_held_out = [split for split in splits if split != "train"]
    return SplitFiles(splits, "none" if pretokenized else "sentencepiece", users_held_out)


def _by_split(files: list[InputFile], root: Path, ignore_names: bool) -> Files:
    if ignore_names or files[0].name == str(root):
        return {"train": files}
    texts = [file for file in files if not _NOT_TEXT.fullmatch(file.base_name)] or files
    paths = [file.name.removeprefix(f"{root}/") for file in texts]
    splits = splits_named(paths)
    if not any(map(_splits_in, paths)):
        return {"train": files}
    for name in sorted(file.name for file in set(files).difference(texts)):
        logger.info("%s is left out, since its name is not that of a text", name)
    pairs = list(zip(texts, splits, strict=True))
    return {split: [file for file, its in pairs if its == split] for split in SPLITS if split in splits}


def splits_named(paths: list[str]) -> list[str]:
    """The split of each path.

    If no path hints at held-out text, all are training text. Otherwise each must name exactly one split, except that
    the training text needs no name beside files or folders that are called just "valid" or "test".
    """
    names = _telling_parts(paths)
    hints = _hints(names)
    if not any(hints):
        return ["train" for _ in paths]
    named = [_splits_in(name) for name in names]
    if all(len(splits) == 1 for splits in named):
        return [splits[0] for splits in named]
    bare = [_bare_splits_in(name) for name in names]
    unclear = [i for i, hint in enumerate(hints) if hint and not (len(named[i]) == 1 and bare[i] == named[i])]
    if ["train"] in bare:
        unclear = [i for i, splits in enumerate(named) if len(splits) != 1]
    if unclear:
        beside = "" if hints[unclear[0]] else f", beside {paths[hints.index(True)]}"
        raise UserError(
            f"the split of {paths[unclear[0]]} is unclear from the names of the files{beside}; rename it, leave it out "
            "with --include, or pass it as --valid or --test. To train on all files whatever their names, add "
            "--ignore-names"
        )
    return [splits[0] if hint else "train" for splits, hint in zip(named, hints, strict=True)]


def _telling_parts(paths: list[str]) -> list[str]:
    """A folder that holds all files, such as training_data/ in a zip, tells nothing, unless it is valid/ or test/."""
    shared = posixpath.commonpath([posixpath.dirname(path).lstrip("/") for path in paths])
    inner = [path.lstrip("/").removeprefix(shared).lstrip("/") for path in paths]
    return paths if _bare_splits_in(shared) in (["valid"], ["test"]) and not any(_hints(inner)) else inner


def _hints(paths: list[str]) -> list[bool]:
    """Whether each may be meant as held out."""
    patterns = [_SPLIT_WORDS["valid"], _SPLIT_WORDS["test"], _HINT]
    untitled = [path for path in paths if " " not in Path(path).name]  # unlike "The Great Train Robbery.txt"
    if any(re.search(r"train(ing)?\b", _words(path)) for path in untitled):
        patterns.append(_HINT_BESIDE_TRAIN)
    return [any(pattern.search(words) for pattern in patterns) for words in map(_words, paths)]


def _splits_in(path: str) -> list[str]:
    splits = [split for split, pattern in _SPLIT_WORDS.items() if pattern.search(_words(path))]
    return [] if splits == ["train"] and _HINT.search(_words(path)) else splits  # as in train_heldout.txt


def _bare_splits_in(path: str) -> list[str]:
    bare_names = filter(None, map(_BARE_NAME.fullmatch, path.lower().split("/")))
    return _splits_in(" ".join(name[1] for name in bare_names))


def _words(path: str) -> str:
    """Digits, punctuation and a capital after a small letter all part words."""
    return re.sub(r"[\W\d_]+|(?<=[a-z])(?=[A-Z])", " ", path).lower()
