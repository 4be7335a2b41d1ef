"""Writing files so that nothing of the user's is lost, and a crash or a full disk never leaves half of one."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.options import VERSION

LOCK = ".lock"
ASIDE = ".alibi.tmp"  # ends no user's name, and is the same after a kill


@contextmanager
def written_aside(path: Path) -> Iterator[Path]:
    """Yields a temporary name to write to, which becomes `path` once it is whole and on disk.

    If `path` is a link, the link is replaced and its target left alone.
    """
    aside = aside_of(path)
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            if aside.is_file():  # what a killed run left may be a link to a file that is whole
                aside.unlink()
            yield aside
            sync(aside)
            aside.replace(path)
    finally:
        if aside.is_file() or aside.is_symlink():
            aside.unlink()


def aside_of(path: Path) -> Path:
    return path.with_name(path.name + ASIDE)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Names the file in any failure to write it."""
    try:
        yield
    except (OSError, RuntimeError) as error:  # torch reports a failed write as RuntimeError
        cause = first_line(error.__context__ if isinstance(error.__context__, OSError) else error)
        raise UserError(
            f"could not write {path} ({cause}); earlier files are whole, so make room and run again"
        ) from None


@contextmanager
def built_aside(path: Path) -> Iterator[Path]:
    """`replaced_whole`, for work in which only writing can fail."""
    with writing(path), replaced_whole(path) as aside:
        yield aside


@contextmanager
def replaced_whole(path: Path, check_replaceable: Callable[[], None] | None = None) -> Iterator[Path]:
    """Yields a hidden name under which the caller makes a file or folder, which becomes `path` at the end.

    A folder with files in it is replaced only if `check_replaceable` is given, and raises nothing. After a failure
    nothing new is left, not even parents. After a kill, the next run clears up.
    """
    work = path.with_name(f".{path.name}.building")
    new, old = work / "new" / path.name, work / "old"
    new_parents = [parent for parent in path.parents if not parent.exists()]

    def clear_up() -> None:
        if old.exists() and not path.exists():  # a run ended between the two renames
            old.rename(path)
        for folder in (new.parent, old):
            shutil.rmtree(folder, ignore_errors=True)

    with only_writer(work, f"another run is writing {path}; wait for it, or choose another name"):
        try:
            clear_up()
            if check_replaceable:
                check_replaceable()
            new.parent.mkdir()
            yield new
            for file in filter(Path.is_file, new.parent.rglob("*")):
                sync(file)
            if check_replaceable and path.exists():
                check_replaceable()
                path.rename(old)
            new.rename(path)
        finally:
            clear_up()
            shutil.rmtree(work, ignore_errors=True)
            for parent in new_parents:
                with suppress(OSError):  # it is not empty
                    parent.rmdir()


def sync(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write_bytes(path: Path, content: bytes) -> None:
    with written_aside(path) as aside:
        aside.write_bytes(content)


def write_json(path: Path, content: Any) -> None:
    write_bytes(path, json.dumps(content, indent=1, allow_nan=False).encode() + b"\n")


def write_findings(path: Path, content: dict[str, Any]) -> None:
    """JSON that says which release computed it."""
    write_json(path, {"version": VERSION, **content})


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def printable(name: object) -> str:
    """A file's name may hold bytes that are no text, which no table or plot could take."""
    return os.fsencode(str(name)).decode(errors="backslashreplace")


def real_path(path: Path) -> Path:
    real = Path(os.path.realpath(path))
    if any(each.is_symlink() for each in (real, *real.parents)):
        raise UserError(f"{path} leads into a loop of links; remove that link, or choose another name")
    return real


def check_writable(path: Path, flag: str) -> None:
    """Refuses now what would otherwise fail after all the work."""
    folder = next(parent for parent in real_path(path).parents if parent.exists())
    if path.exists() and not path.is_file():
        raise UserError(f"{flag} {path} is not a regular file; give a file name")
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(f"{flag} {path} can't be written, since {folder} is not a writable folder; choose another")


def check_outputs(outputs: Iterable[tuple[str, Path | None]], inputs: Iterable[Path] = ()) -> None:
    """Each flag's file must be writable, and neither another output, an input, nor inside an input folder."""
    taken = {Path(os.path.realpath(path)) for path in inputs}
    for flag, path in outputs:
        if path is not None:
            check_writable(path, flag)
            if (real := real_path(path)) in taken:
                raise UserError(f"{flag} {path} would overwrite another file of this command; choose a new name")
            if taken.intersection(real.parents):
                raise UserError(f"{flag} {path} lies in a folder that this command reads as text; choose another")
            taken.add(real)


@contextmanager
def only_writer(folder: Path, refusal: str, patience: float = 0, name: str = LOCK) -> Iterator[None]:
    """The lock ends with the process, however that ends."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as held:
        try:
            with suppress(NotImplementedError):  # some cluster file systems have no locks
                held.enter_context(FileLock(folder / name, timeout=patience))
        except Timeout:
            raise UserError(refusal) from None
        yield


@contextmanager
def only_writer_of(paths: Iterable[Path | None]) -> Iterator[None]:
    """The same for single files. No lock file stays behind."""
    with ExitStack() as held:
        for path in filter(None, paths):
            lock = path.with_name(f".{path.name}{LOCK}")
            refusal = f"another command is writing {path}; wait for it, or choose another name"
            held.enter_context(only_writer(path.parent, refusal, name=lock.name))
            held.callback(lock.unlink, missing_ok=True)
        yield
