"""Text as people save it."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import random
import resource
import tarfile
import unicodedata
import zipfile
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pyarrow
import pytest
from helpers import WRAPPED, as_parquet, refusal
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet

from alibi_plugin import UserError
from alibi_plugin.text import encoding as decoding
from alibi_plugin.text.containers import InputFile, files_in
from alibi_plugin.text.documents import Reader, is_hard_wrapped, unwrapped

TEXT = "Le café était fermé .\n\nZoë said “ wait ” – twice\n"
LINES = TEXT.splitlines(keepends=True)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def tarred(members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            (entry := tarfile.TarInfo(name)).size = len(content or b"")
            entry.type = tarfile.SYMTYPE if content is None else tarfile.REGTYPE
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    reader = Reader(**options)
    return "".join(
        chunk for file in files_in(tmp_path / name) for each in reader.documents(file) for chunk in each.chunks
    )


SAME_TEXT = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "crlf.txt": TEXT.replace("\n", "\r\n").encode(),
    "cr.txt": TEXT.replace("\n", "\r").encode(),
    "utf16.txt": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "utf16be.txt": codecs.BOM_UTF16_BE + TEXT.encode("utf-16-be"),
    "utf16-unmarked.txt": TEXT.encode("utf-16-le"),
    "utf32.txt": TEXT.encode("utf-32"),
    "joined.txt": b"".join(line.encode("utf-8-sig") for line in LINES),
    "no final newline.txt": TEXT.rstrip().encode(),
    "décomposé.txt": unicodedata.normalize("NFD", TEXT).encode(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode("utf-16")),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "misnamed.txt": gzip.compress(TEXT.encode()),
    "a.zip": zipped({"../../a.txt": TEXT, "__MACOSX/._a.txt": b"\0\5", ".DS_Store": b"\0"}),
    "a.jsonl.gz": gzip.compress(json.dumps({"id": 1, "text": TEXT.replace("\n", "\r\n")}).encode("utf-8-sig")),
    "rows.txt": json.dumps({"text": TEXT}).encode(),
    "a.zst": pyarrow.compress(TEXT.encode(), "zstd", asbytes=True),
    "a.tar": tarred({"./b/2.txt": LINES[2].encode(), "./b/._1.txt": b"\0\5", "./b/1.txt": "".join(LINES[:2]).encode()}),
    "a.tgz": gzip.compress(tarred({"a.xz": lzma.compress(TEXT.encode())})),
    "array.json": json.dumps([{"text": "".join(LINES[:2])}, {"text": LINES[2]}], indent=2).encode("utf-16"),
    "strings.json": json.dumps([TEXT]).encode(),
    "strings.txt": json.dumps(LINES).encode(),
    "notepad.csv.txt": "".join(
        ["id,text\n  \n", *(f'1,"{line.replace(chr(34), chr(34) * 2)}"\n' for line in LINES)]
    ).encode(),
    "object.json": json.dumps({"text": TEXT}, indent=2).encode(),
    "joined.jsonl": b"".join((json.dumps({"text": x}) + "\r\n").encode("utf-8-sig") for x in LINES),
    "a.csv": f'id,text\n1,"{TEXT}"\n'.encode(),
    "excel.csv": f'Id; Text \n;\n1;"{TEXT}"\n;\n'.replace("\n", "\r\n").encode("utf-8-sig"),
    "a.tsv.gz": gzip.compress(f'text\tnote, or two\n"{TEXT}"\tx\n'.encode("utf-16")),
    "a.parquet.gz": gzip.compress(as_parquet(text=[TEXT])),
    "a.parquet": as_parquet(title=["x"], text=[TEXT.rstrip()]),
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_form_gives_the_clean_text(tmp_path, name):
    assert read(tmp_path, name, SAME_TEXT[name]) == TEXT
    assert [path.name for path in tmp_path.iterdir()] == [name]


@pytest.mark.slow
@given(
    st.lists(st.text("ab é語😀", max_size=9), min_size=1, max_size=20),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 30),
)
def test_line_ends_encodings_and_chunks_never_change_the_text(tmp_path_factory, lines, line_end, encoding, chunk):
    def chunks(content):
        (path := tmp_path_factory.getbasetemp() / "saved.txt").write_bytes(content)
        with mock.patch.object(decoding, "CHUNK_CHARS", chunk):
            return [chunk for each in Reader().documents(InputFile(path)) for chunk in each.chunks]

    text = "".join(line + "\n" for line in lines)
    saved = chunks(text.replace("\n", line_end).encode(encoding))
    assert "".join(saved) == text
    assert saved == chunks(text.encode())
    assert all(before.endswith("\n") or after.startswith(" ") for before, after in pairwise(saved))


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [1, 3, 200_000])
def test_cp1252_is_refused_with_file_line_and_remedy(tmp_path, line_end, line):
    text = f"plain text{line_end}" * (line - 1) + "café “x”\n"
    with pytest.raises(UserError, match=rf"old.txt, line {line}, is not valid utf-8.*--encoding cp1252"):
        read(tmp_path, "old.txt", text.encode("cp1252"))
    assert read(tmp_path, "old.txt", text.encode("cp1252"), encoding="cp1252").endswith("café “x”\n")


def test_an_encoding_does_not_garble_utf8_files_and_says_when_it_gives_way(tmp_path, caplog):
    assert read(tmp_path, "a.txt", "目录很长\n".encode("gbk"), encoding="gbk") == "目录很长\n"
    assert read(tmp_path, "a.txt", "一\n".encode("utf-16-le"), encoding="utf-16-le") == "一\n"
    assert read(tmp_path, "a.txt", TEXT.encode("utf-16"), encoding="cp1252") == TEXT
    assert read(tmp_path, "a.txt", TEXT.encode(), encoding="UTF8") == TEXT
    assert not caplog.text
    assert read(tmp_path, "both.txt", "目录\n".encode("gbk"), encoding="gbk") == "Ŀ¼\n"
    assert "both.txt is valid UTF-8, and is read as that despite --encoding gbk" in caplog.text
    assert read(tmp_path, "new.txt", TEXT.encode(), encoding="cp1252") == TEXT
    assert read(tmp_path, "new.txt", b"ascii\n", encoding="utf-16-le") == "ascii\n"
    with pytest.raises(UserError, match=r"line 4, is not valid utf-8; correct that line"):
        read(tmp_path, "new.txt", TEXT.encode() + b"\xe9\n")


POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
REFUSED = {
    "image.png": (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(range(256)), "not plain text"),
    "paper.pdf": (b"%PDF-1.4\n1 0 obj\n", "not plain text"),
    "ids.bin": (b"".join(number.to_bytes(2, "little") for number in [4, 5, 6, 7, 2] * 50), "not plain text"),
    "nul.txt": (b"fine\n" * 9000 + b"a\0b\n", "line 9001, has a NUL byte"),
    "cut.txt": ("é".encode()[:1], "line 1, is not valid utf-8"),
    "pad.txt": (b"a<pad>\nb <pad> c\n", "line 2, has the word <pad>"),
    "cut.gz": (gzip.compress(TEXT.encode())[:-9], "is damaged"),
    "cut.zip": (zipped({"a": TEXT})[:-30], "is damaged"),
    "bomb.gz": (gzip.compress(b"a b\n" * 2**20) * 20, "unpacks to over 100 times"),
    "bomb.zip": (zipped({"a.txt": b"a b\n" * 17 * 2**20}), "unpacks to over 100 times"),
    "book.docx": (zipped({"[Content_Types].xml": "<x/>"}), "office document"),
    "cut.tar": (tarred({"a": b"one", "b": b"two"})[:1100], "is damaged"),
    "cut.zst": (SAME_TEXT["a.zst"][:-9], "is damaged"),
    "page.zip": (b"Not found\n", "not the archive that its name says"),
    "page.txt.gz": (b"<!DOCTYPE html><p>Sign in", "is not compressed"),
    "pointer.parquet": (POINTER, "Git LFS pointer"),
    "pointer.txt": (POINTER, "Git LFS pointer"),
    "marked pointer.txt": (codecs.BOM_UTF8 + POINTER, "Git LFS pointer"),
    "link.tar": (tarred({"a": b"one", "valid.txt": None}), "holds the link valid.txt"),
    "nested.zip": (zipped({"a.tar": tarred({"a": b"one"})}), "is an archive inside an archive"),
    "titled.csv": (b"My export\nid,text\n1,one\n", "first line must be the header"),
    "semicolons.csv": (b"id;body\n1;one\n", r"pass --text-column, from \['id', 'body'\]"),
    "empty.csv": (b"", "has no column 'text'"),
    "cells.jsonl": (b'["1", "one"]\n["2", "two"]\n', "line 2, is not JSON; give one array"),
    "chat.jsonl": (b'{"text": [{"role": "user", "content": "Hello"}]}', "'text' but a list"),
    "chat.parquet": (as_parquet(text=[[{"role": "user", "content": "Hello"}]]), "'text' but a list"),
    "unquoted.tsv": (b'id\ttext\n1\t"Hello,\n2\tand\n3\tgoodbye."\n', "opens in one row and closes in another"),
    "prose.parquet": (TEXT.encode(), "not readable Parquet"),
    "other.csv": (b"id,body\n1,hello\n", r"no column 'text'; pass --text-column, from \['id', 'body'\]"),
    "unquoted.csv": (b"id,text\n1,fine\n2,hello, you\n", "line 3, is not valid CSV"),
    "open.csv": (b'text\n"never closed\nmore\n', "is not valid CSV"),
    "cut.json": (b'[\n{"text": "a"},\n{"te', "line 3, is not JSON"),
    "cut.jsonl": (b'{"text": "a"}\n\n{"te', "line 3, is not JSON"),
    "other.jsonl": (b'{"text": "a"}\n{"body": "b"}\n', r"row 2, has no column 'text'.*\['body'\]"),
    "rows.txt": (b'{"content": "a"}\n', "has no column 'text'"),
    "array.txt": (b'[\n {\n  "content": "a"}]\n', "has no column 'text'"),
    "half.jsonl": (rb'{"text": "\ud83d"}', "row 1, line 1, is not valid utf-8"),
    "other.parquet": (as_parquet(body=["a"]), r"no column 'text'; pass --text-column, from \['body'\]"),
    "null.parquet": (as_parquet(text=["a", None]), "row 2 has no text"),
    "cut.parquet": (as_parquet(text=["a"])[:-5], "not readable Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_text_is_refused_by_name(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content, pretokenized=True)


def repeating_parquet(path, store_schema):
    rows = pyarrow.DictionaryArray.from_arrays(pyarrow.array([0] * 8000, "int32"), ["a b c d " * 2**17])
    parquet.write_table(pyarrow.table({"text": rows}), path, compression="zstd", store_schema=store_schema)


def many_small(folder, suffix, content):
    folder.mkdir()
    for number in range(9):
        (folder / f"{number}{suffix}").write_bytes(content)


PACKED = gzip.compress(b"a b\n" * 2**22)  # 16 MB
TOO_LARGE = {
    "one stream": lambda path: path.write_bytes(gzip.compress(TEXT.encode()) + PACKED * 400),
    "streams in a folder": lambda path: many_small(path, ".gz", PACKED),
    "streams in an archive": lambda path: path.write_bytes(tarred({f"{number}.gz": PACKED for number in range(9)})),
    "archives in a folder": lambda path: many_small(path, ".zip", zipped({"a": gzip.decompress(PACKED)})),
    "parquet": lambda path: repeating_parquet(path, store_schema=False),
    "parquet with categories": lambda path: repeating_parquet(path, store_schema=True),
}


@pytest.mark.parametrize("form", TOO_LARGE)
def test_what_unpacks_beyond_the_limit_is_refused_before_any_text_is_given(tmp_path, form):
    TOO_LARGE[form](tmp_path / "text")
    with pytest.raises(UserError, match="unpacks to over 100 times"):
        next(
            chunk for file in files_in(tmp_path / "text") for each in Reader().documents(file) for chunk in each.chunks
        )


def test_small_parquet_files_share_the_limit_of_their_folder(tmp_path):
    many_small(tmp_path / "text", ".parquet", as_parquet(text=["a b c d " * 2**11] * 2**10))  # 16 MB each
    size = 0
    with pytest.raises(UserError, match="text unpacks to over 100 times"):
        for file in files_in(tmp_path / "text"):
            for each in Reader().documents(file):
                size += sum(map(len, each.chunks))
    assert size < 65 * 2**20


@pytest.mark.slow
def test_eval_refuses_it_too(trained, tmp_path, capsys):
    TOO_LARGE["one stream"](tmp_path / "text")
    assert "unpacks to over" in refusal(capsys, "eval --first-tokens 9 --text", tmp_path / "text", "--path", trained())


def test_only_the_start_of_a_large_ordinary_file_is_read_ahead(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(random.Random(0).randbytes(2**20).hex().encode(), 1) * 20)
    assert 2**20 < files_in(tmp_path / "a.gz")[0].limits[0].unpacked < 8 * 2**20


def test_more_archives_than_may_be_open_at_once_and_a_broken_link_that_is_left_out(tmp_path):
    for number in range(300):
        (tmp_path / f"{number:03}.zip").write_bytes(zipped({"book.txt": f"{number}\n"}))
    (tmp_path / "cover.jpg").symlink_to("gone")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(list(Path("/dev/fd").iterdir())) + 100, limits[1]))
    try:
        files = list(files_in(tmp_path, "*.txt"))
        numbers = [int(chunk) for file in files for each in Reader().documents(file) for chunk in each.chunks]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert numbers == list(range(300))
    with pytest.raises(UserError, match=r"cover.jpg is a broken link"):
        list(files_in(tmp_path))


def test_stray_returns_and_odd_spaces_are_counted(tmp_path, caplog):
    assert read(tmp_path, "a.txt", b"one\rtwo\nthree\n") == "one\ntwo\nthree\n"
    reader = Reader(pretokenized=True)
    assert list(reader.text("10\u00a0000 a\u200bb\n", "text")) == ["10\u00a0000 a\u200bb\n"]
    reader.report()
    assert "has stray carriage returns" in caplog.text
    assert "2 unusual spaces" in caplog.text


def test_only_hard_wrapped_text_is_unwrapped(tmp_path):
    paragraph = " ".join(WRAPPED.split("\n")[:4]) + "\n"
    assert read(tmp_path, "book.txt", WRAPPED.encode(), unwrap="auto") == paragraph * 5
    assert "".join(unwrapped(WRAPPED.splitlines(keepends=True))) == paragraph * 5
    sentences = ("Each of these lines is one whole sentence of about equal length.\n" * 4 + "\n") * 5
    code = (
        "def add(a, b):\n    total = a + b\n    print('the sum of the two numbers is', total)\n    return total\n\n" * 9
    )
    assert not any(map(is_hard_wrapped, [sentences, code, paragraph * 20, (paragraph + "\n") * 20]))
