"""The real download code, against a server on loopback with the Hugging Face Hub's layout."""

import hashlib
import json
import os
import socket
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest
from helpers import alibi_lm, as_parquet, assert_same_files, chain_text, refusal, run, text_of, wordpiece_vocabulary
from huggingface_hub import constants

from alibi_plugin.data import hub
from alibi_plugin.data.corpus import read_manifest

COMMIT = hub.CORPORA["wikitext-2"].revision


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.answer(with_body=False)

    def do_GET(self):
        self.answer(with_body=True)

    def answer(self, with_body):
        path, files = unquote(urlsplit(self.path).path), self.server.files
        if "/tree/" in path:
            content = json.dumps(
                [{"type": "file", "path": name, "size": len(files[name]), "oid": "0" * 40} for name in files]
            ).encode()
        elif path.startswith("/api/datasets/"):
            content = json.dumps(
                {"id": "a/b", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            ).encode()
        else:
            name = path.partition("/resolve/")[2].partition("/")[2]
            content = None if name in self.server.withheld else files.get(name)
            if name in self.server.busy:
                self.server.busy.remove(name)
                self.send_error(429)
                return
            self.server.fetched += [name] * with_body
        self.send_response(404 if content is None else 200)
        self.send_header("X-Repo-Commit", COMMIT)
        self.send_header("ETag", f'"{hashlib.sha256(content or b"").hexdigest()}"')
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        self.wfile.write((content or b"") * with_body)

    def log_message(self, *_):
        pass


def point_hub_at(monkeypatch, tmp_path, port):
    """What HF_ENDPOINT and HF_HUB_CACHE set when the library is first imported."""
    from huggingface_hub import hf_api

    address = f"http://127.0.0.1:{port}"
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "ENDPOINT", address)
    monkeypatch.setattr(hf_api.api, "endpoint", address)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", address + "/{repo_id}/resolve/{revision}/{filename}")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)


@pytest.fixture
def server(monkeypatch, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.files, server.fetched, server.busy, server.withheld = {}, [], set(), set()
        point_hub_at(monkeypatch, tmp_path, server.server_port)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def wikitext(server, tmp_path):
    """Serves text with WikiText-2's line counts, and keeps the same text as local files."""
    (tmp_path / "local").mkdir()
    corpus = hub.CORPORA["wikitext-2"]
    for split in corpus.files:
        name = f"wikitext-2-v1/{split.replace('valid', 'validation')}-00000-of-00001.parquet"
        lines = [f" w{line % 9} {split} \n" if line % 3 else " \n" for line in range(corpus.rows[split])]
        (tmp_path / f"local/wiki.{split}.tokens").write_text("".join(lines))
        server.files[name] = as_parquet(text=[line if line.strip() else "" for line in lines])
    return server


def test_wikitext_by_name_equals_the_original_files(wikitext, tmp_path):
    alibi_lm("prepare wikitext-2 --destdir", tmp_path / "fetched")
    alibi_lm("prepare", tmp_path / "local", "--destdir", tmp_path / "read")
    assert_same_files(tmp_path / "fetched", tmp_path / "read")
    assert read_manifest(tmp_path / "fetched")["splits"] == read_manifest(tmp_path / "read")["splits"]


@pytest.mark.slow
def test_a_new_process_downloads_with_its_output_in_a_pipe(wikitext, tmp_path):
    hub_settings = {"HF_ENDPOINT": constants.ENDPOINT, "HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "0"}
    run("alibi-lm", "prepare wikitext-2 --workers 1 --destdir", tmp_path / "out", env=os.environ | hub_settings)
    assert read_manifest(tmp_path / "out")["splits"]["test"]["lines"] == hub.CORPORA["wikitext-2"].rows["test"]


def test_a_busy_server_is_asked_again(wikitext, tmp_path, monkeypatch):
    monkeypatch.setattr("time.sleep", lambda _: None)
    wikitext.busy = set(wikitext.files)
    alibi_lm("prepare wikitext-2 --destdir", tmp_path / "out")
    assert read_manifest(tmp_path / "out")["splits"]["valid"]["lines"] == 3760


def test_a_rerun_keeps_the_files_that_finished(wikitext, tmp_path, capsys):
    train, valid, test = wikitext.files
    wikitext.withheld = {test}
    assert "pass local files instead" in refusal(capsys, "prepare wikitext-2 --destdir", tmp_path / "out")
    wikitext.withheld = set()
    alibi_lm("prepare wikitext-2 --destdir", tmp_path / "out")
    assert sorted(wikitext.fetched) == sorted([train, valid, test])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (as_parquet(text=["a"]), "has 1 rows instead of 36,718"),
        (b"<Error>AccessDenied</Error>", "is not a Parquet file"),
    ],
    ids=["rows", "error page"],
)
def test_a_wrong_download_is_refused(wikitext, tmp_path, capsys, content, message):
    wikitext.files[next(iter(wikitext.files))] = content
    assert message in refusal(capsys, "prepare wikitext-2 --destdir", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_wikitext_103_is_checked_against_its_hashes(server, tmp_path, capsys):
    server.files["wikitext-103-v1/train-00000-of-00002.parquet"] = as_parquet(text=["a"])
    assert "does not have its published SHA-256" in refusal(capsys, "prepare wikitext-103 --destdir", tmp_path / "out")


def test_bookcorpus_lists_its_shards_and_says_which_copy_it_is(server, tmp_path, monkeypatch, caplog):
    small = {"rows": {"train": 6}, "first_file": "train-00000-of-00002-0abc.parquet"}
    monkeypatch.setitem(hub.CORPORA, "bookcorpus", replace(hub.CORPORA["bookcorpus"], **small))
    server.files = {"README.md": b"card"} | {
        f"data/train-0000{shard}-of-00002-{shard}abc.parquet": as_parquet(
            text=[chain_text(9, 3 * shard + book) + "\0" for book in range(3)]
        )
        for shard in range(2)
    }
    alibi_lm(
        "prepare bookcorpus --tokenizer-model", wordpiece_vocabulary(tmp_path / "v.txt"), "--destdir", tmp_path / "out"
    )
    assert text_of(tmp_path / "out", "valid") in [chain_text(9, book) for book in range(6)]
    assert "README.md" not in server.fetched
    assert all(words in caplog.text for words in ("withdrawn", "lucadiliello/bookcorpusopen", "not the paper's"))


def test_a_new_upload_of_bookcorpus_is_refused(server, tmp_path, capsys):
    server.files["data/train-00000-of-00001-1abc.parquet"] = as_parquet(text=["a"] * 17_868)
    assert "its text has changed" in refusal(capsys, "prepare bookcorpus --destdir", tmp_path / "out")


def test_a_download_that_changed_in_the_cache_is_refused(wikitext, tmp_path, capsys):
    (valid,) = hub.fetch_corpus("wikitext-2")["valid"]
    valid.write_bytes(as_parquet(text=[" other \n"] * 3760))
    assert "does not have its published SHA-256" in refusal(capsys, "prepare wikitext-2 --destdir", tmp_path / "out")


def test_berts_vocabulary_is_checked_too(server, texts, tmp_path, capsys):
    server.files["vocab.txt"] = b"[UNK]\n"
    assert "vocab.txt does not have its published" in refusal(
        capsys, "prepare", texts, "--tokenizer wordpiece --destdir", tmp_path / "out"
    )


@pytest.mark.parametrize("name", ["wikitext-103", "bookcorpus"])
def test_offline_it_says_how_to_pass_local_files_without_waiting(tmp_path, monkeypatch, capsys, name):
    waits = []
    monkeypatch.setattr("time.sleep", waits.append)
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        point_hub_at(monkeypatch, tmp_path, unanswered.getsockname()[1])
        assert "alibi-lm prepare FOLDER_OR_FILE" in refusal(capsys, "prepare", name, "--destdir", tmp_path / "out")
    assert sum(waits) < 2
