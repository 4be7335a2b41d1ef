"""What SOURCE, --valid and --test name: the files of each split."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.data.containers import SourceFile, files_in
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")

# Such as wiki.train.tokens, valid.txt and validation-00000-of-00001.parquet.
_SPLIT_NAME = re.compile(r"(?:[\w-]+\.)?(train|valid|validation|dev|test)(?:-\d+-of-\d+[\w-]*)?(?:\.\w+)?")
_SPLIT_ALIASES = {"validation": "valid", "dev": "valid"}


@dataclass(frozen=True)
class Sources:
    splits: dict[str, list[SourceFile]]
    usual_tokenizer: str


def find_sources(source: str, valid: Path | None, test: Path | None, include: str | None) -> Sources:
    path = Path(source)
    if source in hub.CORPORA and not path.exists():
        fetched = hub.fetch_corpus(source)
        splits = {split: [SourceFile(each) for each in paths] for split, paths in fetched.items()}
        tokenizer = hub.CORPORA[source].tokenizer
    elif not path.exists():
        raise UserError(f"{source} does not exist; give a file, a folder, or one of {', '.join(hub.CORPORA)}")
    else:
        if source in hub.CORPORA:
            logger.info("reading the local %s instead of downloading that corpus", path.absolute())
        splits = _by_split(files_in(path, include))
        pretokenized = all(file.base_name.endswith(".tokens") for files in splits.values() for file in files)
        tokenizer = "none" if pretokenized else "sentencepiece"
    given = {split: files_in(each, include) for split, each in (("valid", valid), ("test", test)) if each}
    return Sources(_without_held_out(splits, given) | given, tokenizer)


def _by_split(files: list[SourceFile]) -> dict[str, list[SourceFile]]:
    """Files named after splits are those splits. Otherwise all are training text."""
    splits: dict[str, list[SourceFile]] = {}
    others = []
    for file in files:
        if named := _SPLIT_NAME.fullmatch(file.base_name):
            splits.setdefault(_SPLIT_ALIASES.get(named[1], named[1]), []).append(file)
        else:
            others.append(file)
    if len(splits) < 2:
        return {"train": files}
    unexplained = [file for file in others if not re.match(r"dict\.|readme|licen[sc]e", file.base_name)]
    if unexplained:
        raise UserError(
            f"{unexplained[0].name} lies among files named after splits, so its split is unclear; "
            "move it away, choose files with --include, or name them with --valid and --test"
        )
    return splits


def _without_held_out(
    splits: dict[str, list[SourceFile]], given: dict[str, list[SourceFile]]
) -> dict[str, list[SourceFile]]:
    """A --valid or --test file that lies inside the source folder must not be trained on too."""
    held_out = {file.identity for files in given.values() for file in files}
    train = splits.get("train", [])
    kept = [file for file in train if file.identity not in held_out]
    if train and not kept:
        logger.warning("the training text is also the valid or test text, so perplexities will flatter the model")
    return splits | {"train": kept} if kept else splits
