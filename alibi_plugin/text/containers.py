"""Files inside folders, archives and compressed streams.

No member of an archive is ever written out under its name, so no name can make us write anywhere.
"""

import bz2
import codecs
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
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from importlib import import_module
from pathlib import Path, PurePosixPath
from typing import IO, Any

from alibi_plugin.errors import UserError, first_line

MAX_RATIO = 100  # text packs 3 to 10 times
ALWAYS_ALLOWED_BYTES = 64 * 2**20
LFS_POINTER = b"version https://git-lfs.github.com/spec/"

_USUAL_RATIO = 20
_SAMPLE_BYTES = 2**21  # of a compressed file, before its ratio is believed
_DECOMPRESSORS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\x00": lzma.open,
    rb"BZh[1-9](1AY&SY|\x17rE8P\x90)": bz2.open,
    rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18": lambda stream: import_module("pyarrow").CompressedInputStream(stream, "zstd"),
}
_COMPRESSED_NAME = re.compile(r"\.(gz|xz|bz2|zstd?)$")
_ARCHIVE_NAME = re.compile(r"\.(zip|tar(\.(gz|xz|bz2|zstd?))?|tgz|txz|tbz2?|tzst)$", re.IGNORECASE)
_ARCHIVE_START = re.compile(rb"PK\x03\x04|PK\x05\x06|.{257}ustar(\x0000|  \x00)", re.DOTALL)
_DAMAGE = (EOFError, OSError, lzma.LZMAError, tarfile.TarError, zipfile.BadZipFile, zlib.error)
_ZIP_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
_CLUTTER = re.compile(r"\.(?!\.?$).*|__MACOSX|Thumbs\.db|desktop\.ini")


class UnpackLimit:
    """How much some files may unpack to together. A file that is read twice counts once."""

    def __init__(self, name: str, packed: int) -> None:
        self.name = name
        self.most = max(ALWAYS_ALLOWED_BYTES, MAX_RATIO * packed)
        self.unpacked = 0
        self._sizes = Counter[str]()

    def count(self, file_name: str, size: int) -> None:
        more = max(0, size - self._sizes[file_name])
        self._sizes[file_name] += more
        self.unpacked += more
        if self.unpacked > self.most:
            raise UserError(f"{self.name} unpacks to over {MAX_RATIO} times its size; if you trust it, unpack it first")


@dataclass(frozen=True)
class InputFile:
    path: Path
    member: str = ""  # of the archive at `path`
    limits: tuple[UnpackLimit, ...] = ()  # that of `path`, and that of all that is read with it

    @property
    def name(self) -> str:
        return f"{self.path}/{self.member}" if self.member else str(self.path)

    @property
    def short_name(self) -> str:
        """Without folders."""
        return PurePosixPath(self.name).name

    @property
    def base_name(self) -> str:
        """In lower case, without folders or a compression suffix."""
        return _COMPRESSED_NAME.sub("", self.short_name.lower())

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        """The content, decompressed if its first bytes call for that."""
        with _members(replace(self, member=""))[self.member]() if self.member else self.path.open("rb") as stream:
            try:
                magic = next((magic for magic in _DECOMPRESSORS if re.match(magic, stream.peek(16))), None)
                if magic is None and _COMPRESSED_NAME.search(self.name):  # such as a saved error page
                    raise UserError(f"{self.name} is not compressed, as its name says; fetch it again, or rename it")
                yield stream if magic is None else io.BufferedReader(_Decompressed(stream, magic, self))
            except _DAMAGE as error:
                if isinstance(error, OSError) and error.errno:  # the system's fault, such as a full disk
                    raise
                raise UserError(f"{self.name} is damaged ({first_line(error)}); fetch it again") from None

    def head(self, size: int = 512) -> bytes:
        with self.open() as stream:
            return stream.read(size)

    def check_unpacked_size(self, size: int) -> None:
        for limit in self.limits:
            limit.count(self.name, size)


class _Decompressed(io.RawIOBase):
    """Checks the limits as it is read."""

    def __init__(self, packed: Any, magic: bytes, file: InputFile) -> None:
        self._packed = packed
        self._stream = _DECOMPRESSORS[magic](packed)
        self._file = file
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._stream.readinto(buffer)
        self._size += count
        self._file.check_unpacked_size(self._size)
        return count

    def read_ahead(self) -> None:
        """Past the start, only for as long as the file packs unusually well."""
        while self.read(2**20) and self._packed.tell() <= max(_SAMPLE_BYTES, self._size / _USUAL_RATIO):
            pass


def files_in(path: Path, include: str | None = None, without: Path | None = None) -> list[InputFile]:
    """A file, or the files in a folder or archive, by name. Hidden ones and the folder `without` are left out."""
    if not path.exists():
        raise UserError(f"{path} does not exist; check the path")
    if not (path.is_dir() or path.is_file()):
        raise UserError(f"{path} is a pipe or device, and input is read more than once; save it to a file")

    def is_wanted(file: InputFile) -> bool:
        return include is None or file.name == str(path) or fnmatch.fnmatch(file.short_name, include)

    paths = paths_in(path, {without.resolve()} if without else set())
    sizes = {each: each.stat().st_size if each.is_file() else 0 for each in paths}
    together = UnpackLimit(str(path), sum(sizes.values()))
    on_disk = (InputFile(each, limits=(UnpackLimit(str(each), size), together)) for each, size in sizes.items())
    files = [file for each in on_disk for file in _unpacked(each, is_wanted)]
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


def _unpacked(file: InputFile, is_wanted: Callable[[InputFile], bool]) -> Iterator[InputFile]:
    """The file, or its members if it is an archive."""
    if not (is_wanted(file) or _ARCHIVE_NAME.search(file.name)):
        return
    if not file.path.is_file():
        raise UserError(f"{file.path} is a broken link or no regular file; remove it, or leave it out with --include")
    with file.open() as stream:
        head = stream.read(512)
        is_archive = _ARCHIVE_START.match(head)
        if not is_archive and isinstance(raw := getattr(stream, "raw", None), _Decompressed):
            raw.read_ahead()  # so that it is refused before any of it is tokenized
    if head.removeprefix(codecs.BOM_UTF8).startswith(LFS_POINTER):
        raise UserError(f"{file.name} is a Git LFS pointer, not the file itself; run `git lfs pull` in its repository")
    if not is_archive and _ARCHIVE_NAME.search(file.name):
        raise UserError(f"{file.name} is not the archive that its name says; fetch it again, or rename it")
    if not is_archive:
        yield file
    elif file.member:
        raise UserError(f"{file.name} is an archive inside an archive; unpack {file.path} first")
    else:
        for name in sorted(name for name in _members(file) if not any(map(_CLUTTER.fullmatch, name.split("/")))):
            yield from _unpacked(replace(file, member=name), is_wanted)


@lru_cache(maxsize=4)  # only these few stay open, however many archives there are
def _members(file: InputFile) -> dict[str, Callable[[], Any]]:
    """For each file of an archive, the function that opens it."""
    with file.open() as stream:
        if stream.seekable():
            whole: IO[bytes] = file.path.open("rb")
        else:  # members are read in order of name, which a compressed stream allows only through a nameless copy
            whole = tempfile.TemporaryFile()  # noqa: SIM115
            shutil.copyfileobj(stream, whole)
            whole.seek(0)
        return _zip_members(file, whole) if file.head(4) in (b"PK\3\4", b"PK\5\6") else _tar_members(file, whole)


def _zip_members(file: InputFile, stream: IO[bytes]) -> dict[str, Callable[[], Any]]:
    archive = zipfile.ZipFile(stream)
    members = [each for each in archive.infolist() if not each.is_dir()]
    if any(each.filename in ("[Content_Types].xml", "mimetype") for each in members):
        raise UserError(f"{file.name} is an office document or e-book; save it as plain text first")
    if any(each.flag_bits & 1 or each.compress_type not in _ZIP_METHODS for each in members):
        raise UserError(f"{file.name} is encrypted or packed in a rare way; unpack it first")
    file.check_unpacked_size(sum(each.file_size for each in members))
    return {each.filename: partial(archive.open, each) for each in members}


def _tar_members(file: InputFile, stream: IO[bytes]) -> dict[str, Callable[[], Any]]:
    archive = tarfile.TarFile(fileobj=stream)
    members = [each for each in archive if each.isfile() or each.issym() or each.islnk()]
    stream.seek(archive.offset)
    if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):  # tarfile takes a cut or bad header for the end
        raise EOFError("it ends too early")
    file.check_unpacked_size(sum(each.size for each in members))

    def opened(member: tarfile.TarInfo) -> Any:
        if not member.isfile():
            raise UserError(f"{file.name} holds the link {member.name}; unpack it, or choose files with --include")
        return archive.extractfile(member)

    return {each.name.removeprefix("./"): partial(opened, each) for each in members}
