"""Text as people save it."""

import bz2
import codecs
import gzip
import io
import json
import lzma
import unicodedata
import zipfile
from contextlib import nullcontext
from unittest import mock

import pytest
from helpers import WRAPPED, as_parquet
from hypothesis import given
from hypothesis import strategies as st

from alibi_plugin import UserError
from alibi_plugin.text import encoding as decoding
from alibi_plugin.text.containers import files_in
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.unwrapping import is_hard_wrapped, unwrapped

TEXT = "Le café était fermé .\n\nZoë said “ wait ” – twice\n"
LINES = TEXT.splitlines(keepends=True)


def zipped(members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def read(tmp_path, name, content, **options):
    (tmp_path / name).write_bytes(content)
    reader = Reader(**options)
    return "".join(chunk for file in files_in(tmp_path / name) for each in reader.documents(file) for chunk in each)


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
    "a.parquet": as_parquet(title=["x"], text=[TEXT.rstrip()]),
}


@pytest.mark.parametrize("name", SAME_TEXT)
def test_every_form_gives_the_clean_text(tmp_path, name):
    assert read(tmp_path, name, SAME_TEXT[name]) == TEXT
    assert [path.name for path in tmp_path.iterdir()] == [name]


@given(
    st.lists(st.text("ab é語😀", max_size=9), min_size=1, max_size=20),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 20),
    st.integers(1, 30),
)
def test_blocks_and_chunks_never_change_the_text(lines, line_end, encoding, block, chunk):
    def chunks(content, block):
        with mock.patch.multiple(decoding, BLOCK_BYTES=block, CHUNK_CHARS=chunk):
            return list(decoding.chunks(decoding.decoded(lambda: nullcontext(io.BytesIO(content)), "f"), "f"))

    text = "".join(line + "\n" for line in lines)
    saved = chunks(text.replace("\n", line_end).encode(encoding), block)
    assert "".join(saved) == text
    assert saved == chunks(text.encode(), 1000)
    assert all(each[-1] in " \n" for each in saved)


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("line", [1, 3, 200_000])
def test_cp1252_is_refused_with_file_line_and_remedy(tmp_path, line_end, line):
    text = f"plain text{line_end}" * (line - 1) + "café “x”\n"
    with pytest.raises(UserError, match=rf"old.txt, line {line}, is not valid utf-8.*--encoding cp1252"):
        read(tmp_path, "old.txt", text.encode("cp1252"))
    assert read(tmp_path, "old.txt", text.encode("cp1252"), encoding="cp1252").endswith("café “x”\n")


def test_an_encoding_does_not_garble_utf8_files(tmp_path):
    assert read(tmp_path, "new.txt", TEXT.encode(), encoding="cp1252") == TEXT
    assert read(tmp_path, "new.txt", b"ascii\n", encoding="utf-16-le") == "ascii\n"
    with pytest.raises(UserError, match=r"line 4, is not valid utf-8; the text before it is, so mend that line"):
        read(tmp_path, "new.txt", TEXT.encode() + b"\xe9\n")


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
    "table.csv": (b"id,text\n1,hello\n", "is a table"),
    "list.json": (b'[{"text": "a"}]', "line 1, is not a JSON object"),
    "other.jsonl": (b'{"text": "a"}\n{"body": "b"}\n', "row 2 has no text in 'text'"),
    "half.jsonl": (rb'{"text": "\ud83d"}', "lone surrogate"),
    "other.parquet": (as_parquet(body=["a"]), r"no column 'text'; pass --text-column, from \['body'\]"),
    "null.parquet": (as_parquet(text=["a", None]), "row 2 has no text"),
    "cut.parquet": (as_parquet(text=["a"])[:-5], "not readable Parquet"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_text_is_refused_by_name(tmp_path, name):
    content, message = REFUSED[name]
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(tmp_path, name, content, pretokenized=True)


def test_stray_returns_and_odd_spaces_are_counted(tmp_path, caplog):
    assert read(tmp_path, "a.txt", b"one\rtwo\nthree\n") == "one\ntwo\nthree\n"
    reader = Reader(pretokenized=True)
    assert list(reader.text("10\u00a0000 a\u200bb\n", "text")) == ["10\u00a0000 a\u200bb\n"]
    reader.report()
    assert "1 stray carriage returns" in caplog.text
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
