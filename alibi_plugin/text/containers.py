"""Files inside folders, zips and compressed streams.

Nothing is ever unpacked to disk, so no name in an archive can make us write anywhere.
"""

import bz2
import fnmatch
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any

from alibi_plugin.errors import UserError, first_line

MAX_RATIO = 100  # text packs 3 to 10 times
ALWAYS_ALLOWED_BYTES = 64 * 2**20

_DECOMPRESSORS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
}
_DAMAGE = (EOFError, OSError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_CLUTTER = ("__MACOSX", "Thumbs.db", "desktop.ini")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    member: zipfile.ZipInfo | None = None
    archive: zipfile.ZipFile | None = None

    @property
    def name(self) -> str:
        return f"{self.path}/{self.member.filename}" if self.member else str(self.path)

    @property
    def identity(self) -> tuple[Path, str]:
        return self.path.resolve(), self.member.filename if self.member else ""

    @property
    def base_name(self) -> str:
        """In lower case, without folders or a compression suffix."""
        return re.sub(r"\.(gz|xz|bz2)$", "", PurePosixPath(self.name).name.lower())

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The content, decompressed if its first bytes call for that."""
        with ExitStack() as stack:
            stream: Any = self.archive.open(self.member) if self.archive and self.member else self.path.open("rb")
            stack.enter_context(stream)
            try:
                head = stream.peek(16)
                for magic, decompress in _DECOMPRESSORS.items():
                    if re.match(magic, head):
                        packed = self.member.compress_size if self.member else self.path.stat().st_size
                        limited = _Limited(stack.enter_context(decompress(stream)), packed, self.name)
                        stream = io.BufferedReader(limited)
                yield stream
            except _DAMAGE as error:
                raise UserError(f"{self.name} is damaged ({first_line(error)}); fetch it again") from None


class _Limited(io.RawIOBase):
    def __init__(self, stream: Any, packed: int, name: str) -> None:
        self._stream, self._packed, self._name, self._unpacked = stream, packed, name, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._unpacked += count
        _check_unpacked_size(self._unpacked, self._packed, self._name)
        return count


def files_in(path: Path, include: str | None = None, without: Path | None = None) -> list[SourceFile]:
    """A file, or the files in a folder or zip, by name. Hidden ones and the folder `without` are left out."""
    if not path.exists():
        raise UserError(f"{path} does not exist; check the path")
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"{path} is a pipe or device, and input is read more than once; save it to a file")

    def wanted(name: str) -> bool:
        return include is None or name == str(path) or fnmatch.fnmatch(PurePosixPath(name).name, include)

    paths = _walk(path, {without.resolve()} if without else set())
    opened = (each for each in paths if wanted(str(each)) or each.suffix.lower() == ".zip")
    found = [file for each in opened for file in _members(each) if wanted(file.name)]
    if not found:
        raise UserError(f"{path} holds no files" + (f" that match {include}" if include else "") + "; check the path")
    return found


def _walk(path: Path, visited: set[Path]) -> Iterator[Path]:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"{path} is a broken link or not a regular file; remove it")
        yield path
    elif path.resolve() not in visited:  # links can form loops
        visited.add(path.resolve())
        for child in sorted(path.iterdir()):
            if not _is_clutter(child.name):
                yield from _walk(child, visited)


def _is_clutter(name: str) -> bool:
    return (name.startswith(".") and name not in (".", "..")) or name in _CLUTTER


def _members(path: Path) -> list[SourceFile]:
    with path.open("rb") as file:
        if file.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
            return [SourceFile(path)]
    try:
        archive = zipfile.ZipFile(path)
    except _DAMAGE as error:
        raise UserError(f"{path} is damaged ({first_line(error)}); fetch it again") from None
    members = sorted((each for each in archive.infolist() if not each.is_dir()), key=lambda each: each.filename)
    if any(each.filename in ("[Content_Types].xml", "mimetype") for each in members):
        raise UserError(f"{path} is an office document or e-book; save it as plain text first")
    if any(each.flag_bits & 1 or each.compress_type not in _ZIP_METHODS for each in members):
        raise UserError(f"{path} is encrypted or packed in a rare way; unpack it first")
    _check_unpacked_size(sum(each.file_size for each in members), path.stat().st_size, str(path))
    wanted = [each for each in members if not any(map(_is_clutter, PurePosixPath(each.filename).parts))]
    return [SourceFile(path, member, archive) for member in wanted]


def _check_unpacked_size(unpacked: int, packed: int, name: str) -> None:
    if unpacked > max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed):
        raise UserError(f"{name} unpacks to over {MAX_RATIO} times its size; if you trust it, unpack it yourself")
