"""A corpus is built beside its destination and renamed into place, so a killed run leaves no half of one."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from alibi_plugin.data.corpus import MANIFEST
from alibi_plugin.errors import UserError
from alibi_plugin.files import only_writer, real_path, sync
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES

_SHARD = re.compile(r"shard\d+")
_CORPUS_FILE = re.compile(r"(train|valid|test)\d*\.(bin|idx)|preprocess\.log|\.DS_Store")


@contextmanager
def building(destination: Path, overwrite: bool) -> Iterator[tuple[Path, Path]]:
    """Yields a folder for the corpus and one for scratch files. The first becomes `destination` at the end."""
    if ":" in str(destination):
        raise UserError(f"fairseq reads the colon in {destination} as a list of shards; choose another --destdir")
    if destination.is_mount() or real_path(destination) == Path.cwd():
        raise UserError(f"{destination} can't be renamed into place; make --destdir a folder inside it")
    destination = real_path(destination)
    aside = destination.with_name(f".{destination.name}.building")
    new, old, scratch = aside / "new", aside / "old", aside / "scratch"
    with _locked(aside, destination):
        if old.exists() and not destination.exists():  # the last run was killed between the two renames
            old.rename(destination)
        _check_replaceable(destination, overwrite)
        for folder in (new, old, scratch):
            shutil.rmtree(folder, ignore_errors=True)
        new.mkdir()
        scratch.mkdir()
        yield new, scratch
        for file in filter(Path.is_file, new.rglob("*")):
            sync(file)
        _check_replaceable(destination, overwrite)
        try:
            if destination.exists():
                destination.rename(old)
            new.rename(destination)
        finally:
            if old.exists() and not destination.exists():
                old.rename(destination)


@contextmanager
def _locked(aside: Path, destination: Path) -> Iterator[None]:
    """Holds the building folder, and removes it afterwards with any empty folders that were made for it."""
    created = [parent for parent in aside.parents if not parent.exists()]
    with only_writer(aside, f"another run is preparing {destination}; wait for it, or choose another --destdir"):
        try:
            yield
        finally:
            shutil.rmtree(aside, ignore_errors=True)
            for parent in created:
                if not any(parent.iterdir()):
                    parent.rmdir()


def _check_replaceable(destination: Path, overwrite: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise UserError(f"{destination} is a file; give a folder as --destdir")
    contents = sorted(destination.rglob("*"))
    was_prepared = (destination / DICTIONARY).is_file() and any(path.suffix == ".bin" for path in contents)
    for path in contents:
        pattern = _SHARD if path.is_dir() else _CORPUS_FILE
        if not (was_prepared and (path.name in (MANIFEST, *FILE_NAMES) or pattern.fullmatch(path.name))):
            raise UserError(f"{path} is not part of a corpus and would be lost; choose a new or empty --destdir")
    if contents and not overwrite:
        raise UserError(f"{destination} already holds a corpus; pass --overwrite to replace it")
