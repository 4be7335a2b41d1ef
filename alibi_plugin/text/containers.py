"""Files inside folders, archives and compressed streams.

No member of an archive is ever written out under its name, so no name can make us write anywhere.
"""

import bz2
import fnmatch
import gzip
import io
import lzma
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from alibi_plugin.errors import UserError, first_line

MAX_RATIO = 100  # text packs 3 to 10 times
ALWAYS_ALLOWED_BYTES = 64 * 2**20
MAX_NESTING = 3
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

_USUAL_RATIO = 20
_SAMPLE_BYTES = 2**21  # of a compressed file, before its ratio is believed
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda stream: import_module("pyarrow").CompressedInputStream(stream, "zstd"),
}
_COMPRESSED = re.compile(r"\.(gz|xz|bz2|zstd?)$")
_ARCHIVE_NAME = re.compile(r"\.(zip|tar(\.(gz|xz|bz2|zstd?))?|tgz|txz|tbz2?|tzst)$", re.IGNORECASE)
_ARCHIVE_START = re.compile(rb"PK\x03\x04|PK\x05\x06|.{257}ustar(\x0000|  \x00)", re.DOTALL)
_WEB_PAGE = re.compile(rb"\s*<(!doctype|html|\?xml)", re.IGNORECASE)
_DAMAGE = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_CLUTTER = re.compile(r"\.(?!\.?$).*|__MACOSX|Thumbs\.db|desktop\.ini")


@dataclass(frozen=True)
class SourceFile:
    path: Path
    members: tuple[str, ...] = ()  # the way into the archive at `path`

    @property
    def name(self) -> str:
        return "/".join([str(self.path), *self.members])

    @property
    def short_name(self) -> str:
        """Without folders."""
        return PurePosixPath(self.name).name

    @property
    def base_name(self) -> str:
        """In lower case, without folders or a compression suffix."""
        return _COMPRESSED.sub("", self.short_name.lower())

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The content, decompressed if its first bytes call for that."""
        with self._member().open() if self.members else self.path.open("rb") as stream:
            try:
                if _WEB_PAGE.match(head := stream.peek(16)) and _COMPRESSED.search(self.name):
                    raise EOFError("it is a web page")
                magic = next((magic for magic in _DECOMPRESSORS if re.match(magic, head)), None)
                yield stream if magic is None else io.BufferedReader(_Limited(stream, _DECOMPRESSORS[magic], self))
            except _DAMAGE as error:
                if isinstance(error, OSError) and error.errno:  # the system's fault, such as a full disk
                    raise
                raise UserError(f"{self.name} is damaged ({first_line(error)}); fetch it again") from None

    def head(self, size: int = 512) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def check_unpacked_size(self, size: int) -> None:
        _check_size(size, self.path.stat().st_size, self.name)

    def unpacked_sizes(self) -> Iterator[int]:
        """They add up to its size. A large compressed file is only read for as long as it packs unusually well."""
        with self.open() as stream:
            if not isinstance(limited := getattr(stream, "raw", None), _Limited):
                yield self._member().size if self.members else self.path.stat().st_size
                return
            while block := stream.read(2**20):
                yield len(block)
                if limited.packed.tell() > max(_SAMPLE_BYTES, limited.unpacked / _USUAL_RATIO):
                    return

    def _member(self) -> "_Member":
        return _members(SourceFile(self.path, self.members[:-1]))[self.members[-1]]


class _Member(NamedTuple):
    size: int
    open: Callable[[], Any]


def most_unpacked(packed: int) -> int:
    return max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed)


def _check_size(unpacked: int, packed: int, name: str) -> None:
    if unpacked > most_unpacked(packed):
        raise UserError(f"{name} unpacks to over {MAX_RATIO} times its size; if you trust it, unpack it first")


class _Limited(io.RawIOBase):
    def __init__(self, packed: Any, decompressor: Callable[[Any], Any], file: SourceFile) -> None:
        self.packed, self.unpacked, self._stream, self._file = packed, 0, decompressor(packed), file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self.unpacked += count
        self._file.check_unpacked_size(self.unpacked)
        return count


def files_in(path: Path, include: str | None = None, without: Path | None = None) -> list[SourceFile]:
    """A file, or the files in a folder or archive, by name. Hidden ones and the folder `without` are left out.

    What unpacks beyond the limit is refused here, before any of it is tokenized.
    """
    if not path.exists():
        raise UserError(f"{path} does not exist; check the path")
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"{path} is a pipe or device, and input is read more than once; save it to a file")

    def wanted(name: str) -> bool:
        return include is None or name == str(path) or fnmatch.fnmatch(PurePosixPath(name).name, include)

    _members.cache_clear()  # an archive may have changed since it was last read
    paths = list(paths_in(path, {without.resolve()} if without else set()))
    files, unpacked, packed = [], 0, sum(each.stat().st_size for each in paths if each.is_file())
    for file in (file for each in paths for file in _unpacked(SourceFile(each), wanted)):
        files.append(file)
        for size in file.unpacked_sizes():
            _check_size(unpacked := unpacked + size, packed, str(path))
    if not files:
        raise UserError(f"{path} holds no files" + (f" that match {include}" if include else "") + "; check the path")
    return files


def paths_in(path: Path, visited: set[Path]) -> Iterator[Path]:
    """Unlike `rglob`, this follows links to folders, each once."""
    if not path.is_dir():
        yield path
    elif path.resolve() not in visited:
        visited.add(path.resolve())
        for child in sorted(child for child in path.iterdir() if not _CLUTTER.fullmatch(child.name)):
            yield from paths_in(child, visited)


def check_is_no_pointer(start: str, name: str) -> None:
    if start.startswith(LFS_POINTER.decode()):
        raise UserError(f"{name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")


def _unpacked(file: SourceFile, wanted: Callable[[str], bool]) -> Iterator[SourceFile]:
    if not (wanted(file.name) or _ARCHIVE_NAME.search(file.name)):
        return
    if not file.path.is_file():
        raise UserError(f"{file.path} is a broken link or no regular file; remove it, or leave it out with --include")
    check_is_no_pointer((head := file.head()).decode("latin-1"), file.name)
    if not _ARCHIVE_START.match(head):
        if _ARCHIVE_NAME.search(file.name):
            raise UserError(f"{file.name} is not the archive that its name says; fetch it again, or rename it")
        yield file
    elif len(file.members) == MAX_NESTING:
        raise UserError(f"{file.name} is an archive inside {MAX_NESTING} others; unpack them first")
    else:
        for name in sorted(name for name in _members(file) if not any(map(_CLUTTER.fullmatch, name.split("/")))):
            yield from _unpacked(SourceFile(file.path, (*file.members, name)), wanted)


@lru_cache(maxsize=MAX_NESTING + 1)  # only these few stay open, however many archives there are
def _members(file: SourceFile) -> dict[str, _Member]:
    """The files of an archive."""
    with file.open() as stream:
        if stream.seekable() and not file.members:
            whole: IO[bytes] = file.path.open("rb")
        else:  # members are read in order of name, which a packed stream allows only through a nameless copy
            shutil.copyfileobj(stream, whole := tempfile.TemporaryFile())  # noqa: SIM115
            whole.seek(0)
        return _zip_members(file, whole) if file.head(4) in (b"PK\3\4", b"PK\5\6") else _tar_members(file, whole)


def _zip_members(file: SourceFile, stream: IO[bytes]) -> dict[str, _Member]:
    archive = zipfile.ZipFile(stream)
    members = [each for each in archive.infolist() if not each.is_dir()]
    if any(each.filename in ("[Content_Types].xml", "mimetype") for each in members):
        raise UserError(f"{file.name} is an office document or e-book; save it as plain text first")
    if any(each.flag_bits & 1 or each.compress_type not in _ZIP_METHODS for each in members):
        raise UserError(f"{file.name} is encrypted or packed in a rare way; unpack it first")
    file.check_unpacked_size(sum(each.file_size for each in members))
    return {each.filename: _Member(each.file_size, partial(archive.open, each)) for each in members}


def _tar_members(file: SourceFile, stream: IO[bytes]) -> dict[str, _Member]:
    archive = tarfile.TarFile(fileobj=stream)
    members = [each for each in archive if each.isfile() or each.issym() or each.islnk()]
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut or bad header for the end
        raise EOFError("it ends too early")
    file.check_unpacked_size(sum(each.size for each in members))

    def opened(member: tarfile.TarInfo) -> Any:
        if not member.isfile():
            raise UserError(
                f"{file.name} holds the link {member.name}; unpack it first, or choose files with --include"
            )
        return archive.extractfile(member)

    return {each.name.removeprefix("./"): _Member(each.size, partial(opened, each)) for each in members}
