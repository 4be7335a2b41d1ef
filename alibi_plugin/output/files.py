"""Writing files so that a crash or a full disk never leaves half of one."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alibi_plugin.errors import UserError


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` once it is whole and on disk."""
    if path.is_symlink() and path.exists():
        path = path.resolve()
    aside = path.with_name(path.name + ".tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield aside
        sync(aside)
        aside.replace(path)
    finally:
        if aside.is_file() or aside.is_symlink():
            aside.unlink()


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    with written_aside(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def check_writable(path: Path, flag: str) -> None:
    """Refuses now what would otherwise fail after all the work."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if path.exists() and not path.is_file():
        raise UserError(f"{flag} {path} is not a regular file; give a file name")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{flag} {path} can't be written, since {folder} is not a writable folder; choose another")
