"""What SOURCE, --valid and --test name: the files of each split."""

import logging
import re
from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.data import hub
from alibi_plugin.data.options import PrepareOptions
from alibi_plugin.errors import UserError
from alibi_plugin.text.containers import SourceFile, files_in

logger = logging.getLogger(__name__)

SPLITS = ("train", "valid", "test")

# Such as wiki.train.tokens, books_valid.txt and validation-00000-of-00001.parquet.
_SPLIT_NAME = re.compile(r"(?:[\w-]+[._-])?(train|valid|validation|dev|test)(?:-\d+-of-\d+[\w-]*)?(?:\.\w+)?")
_NOT_TEXT = r"(dict|readme|licen[sc]e)(\.\w+)?"  # beside named splits
_SPLIT_ALIASES = {"validation": "valid", "dev": "valid"}


@dataclass(frozen=True)
class Sources:
    splits: dict[str, list[SourceFile]]
    usual_tokenizer: str


def find_sources(options: PrepareOptions) -> Sources:
    named = {"valid": options.valid, "test": options.test}
    given = {split: files_in(path, options.include, options.destdir) for split, path in named.items() if path}
    source, path = options.source, Path(options.source)
    if source in hub.CORPORA and not path.exists():
        splits = {split: [SourceFile(each) for each in paths] for split, paths in hub.fetch_corpus(source).items()}
        return Sources(splits | given, hub.CORPORA[source].tokenizer)
    if not path.exists():
        raise UserError(f"{source} does not exist; give a file, a folder, or one of {', '.join(hub.CORPORA)}")
    if source in hub.CORPORA:
        logger.info("reading the local %s instead of downloading that corpus", path.absolute())
    splits = _by_split(_without(given, files_in(path, options.include, options.destdir)), path)
    pretokenized = all(file.base_name.endswith(".tokens") for files in splits.values() for file in files)
    return Sources(splits | given, "none" if pretokenized else "sentencepiece")


def _without(given: dict[str, list[SourceFile]], files: list[SourceFile]) -> list[SourceFile]:
    """A --valid or --test file that lies inside the source folder must not be trained on too."""
    held_out = {file.identity for each in given.values() for file in each}
    kept = [file for file in files if file.identity not in held_out]
    if not kept:
        logger.warning("the training text is also the valid or test text, so perplexities will flatter the model")
    return kept or files


def _by_split(files: list[SourceFile], root: Path) -> dict[str, list[SourceFile]]:
    """Files or folders named after splits are those splits. Otherwise all are training text."""
    splits: dict[str | None, list[SourceFile]] = {}
    for file in files:
        if not re.fullmatch(_NOT_TEXT, file.base_name) or len(files) == 1:
            splits.setdefault(_split_of(file, root), []).append(file)
    others = splits.pop(None, [])
    if len(splits) > 1 and others:
        raise UserError(
            f"{others[0].name} lies among files named after splits, so its split is unclear; "
            "move it away, choose files with --include, or name them with --valid and --test"
        )
    if len(splits) > 1 or ("train" in splits and not others):
        return {split: each for split, each in splits.items() if split}
    for split in splits.keys() - {"train"}:
        logger.warning("%s is used as training text; pass it as --%s to hold it out", splits[split][0].name, split)
    return {"train": files}


def _split_of(file: SourceFile, root: Path) -> str | None:
    folders = [name.lower() for name in Path(file.name).relative_to(root).parts[:-1]]
    names = [name for name in folders if name in (*SPLITS, *_SPLIT_ALIASES)]
    if named := _SPLIT_NAME.fullmatch(file.base_name):
        names.append(named[1])
    return _SPLIT_ALIASES.get(names[0], names[0]) if names else None
