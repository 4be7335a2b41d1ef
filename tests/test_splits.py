"""Held-out text is never trained on, and documents stay documents."""

import csv
import json
import math
import random
import re
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    SHARED,
    alibi_lm,
    as_parquet,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    needs_shared,
    refusal,
    text_of,
)
from hypothesis import given
from hypothesis import strategies as st
from oracles import naive_losses
from pyarrow import parquet

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.data.corpus import read_manifest, read_split
from alibi_plugin.data.sources import splits_named

SPELLINGS = {
    "train": ["train", "training"],
    "valid": ["val", "valid", "validation", "dev"],
    "test": ["test", "testing"],
}


def prepared(tmp_path, files, *flags):
    for name, text in files.items():
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).write_text(text)
    alibi_lm("prepare", tmp_path / "in", "--tokenizer none --overwrite --destdir", tmp_path / "out", *flags)
    return read_manifest(tmp_path / "out")


def rows(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@given(
    st.sampled_from(["", "wiki.", "c4-", "my books_", "en_", "test_corpus.", "data/", "2024/news-"]),
    st.sampled_from(
        [
            "",
            ".en",
            "-de",
            "_set",
            "_clean",
            "{shard}",
            "_{shard}",
            ".0000{shard}-of-01024",
            "-0-of-2-e4034{shard}a9a752",
        ]
    ),
    st.sampled_from(["", ".txt", ".jsonl.zst", ".tokens", "/part.txt", ".zip/a.txt"]),
    st.sampled_from([str, str.upper, str.title]),
    st.data(),
)
def test_split_names_as_people_write_them(prefix, suffix, ending, case, data):
    splits = data.draw(st.permutations(["train", "train", "valid", "test"]))
    words = [case(data.draw(st.sampled_from(SPELLINGS[split]))) for split in splits]
    names = [f"{prefix}{word}{suffix.format(shard=shard)}{ending}" for shard, word in enumerate(words)]
    assert splits_named(names) == splits


@pytest.mark.parametrize(
    ("names", "splits"),
    [
        ("night_train.txt acid_test.txt emma.txt", [None] * 3),
        ("night_train.txt night_train_2.txt", [None] * 2),
        ("train_to_busan.txt test_of_courage.txt trains.txt contest.txt valley.txt", [None] * 5),
        ("books_train.txt books_test.txt night_train.txt", ["train", "test", None]),
        ("train/acid_test.txt val/night_train.txt", ["train", "valid"]),
        ("trainset.txt valset.txt testdata.txt", ["train", "valid", "test"]),
        ("corpus.train corpus.dev myTrain.txt myTest.txt", ["train", "valid", "train", "test"]),
    ],
)
def test_a_title_is_not_a_split(names, splits):
    assert splits_named(names.split()) == splits


def test_each_file_is_said_and_recorded_to_go_to_its_split(tmp_path, caplog):
    manifest = prepared(tmp_path, {"a.txt": "one\n", "night_train.txt": "two\n", "val.txt": "three\n"})
    assert [text_of(tmp_path / "out", split) for split in manifest["splits"]] == ["one\ntwo\n", "<unk>\n"]
    names = {split: [Path(name).name for name in each] for split, each in manifest["files"].items()}
    assert names == {"train": ["a.txt", "night_train.txt"], "valid": ["val.txt"]}
    assert f"valid comes from {tmp_path}/in/val.txt" in caplog.text


@pytest.mark.parametrize(
    "other", ["notes.txt valid.txt", "wiki_val.txt", "eval.txt", "Held-out.txt", "newstest2014.txt", "my_val/x.txt"]
)
def test_a_file_of_unclear_split_is_refused(tmp_path, capsys, other):
    for name in ("train.txt", *other.split()):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    assert f"{other.split()[0]} lies among" in refusal(capsys, "prepare", tmp_path, "--destdir", tmp_path / "out")


def test_names_that_only_hint_at_splits_get_a_warning_and_more_train_is_train(tmp_path, caplog):
    prepared(tmp_path / "hinted", {"eng.train": chain_text(50), "eng.testa": chain_text(50, 1)})
    assert "eng.testa is used as training text" in caplog.text
    manifest = prepared(tmp_path, {name: name for name in ("train_eng.txt", "train_deu.txt", "dev_eng.txt")})
    assert [len(manifest["files"][split]) for split in ("train", "valid")] == [2, 1]


@pytest.mark.parametrize("form", ["file", "row"])
def test_a_copy_of_a_held_out_file_is_left_out_of_train(tmp_path, caplog, form):
    book, others = "HELD " + chain_text(9), [chain_text(9, seed) for seed in (1, 2)]
    (tmp_path / "held.txt").write_text(book.replace("\n", "\r\n"), encoding="utf-16", newline="")
    files = {"a.txt": others[0], "b.txt": book, "c.txt": others[1]}
    prepared(tmp_path, files if form == "file" else {"a.jsonl": rows(files.values())}, "--valid", tmp_path / "held.txt")
    assert text_of(tmp_path / "out", "train") == "".join(others)
    assert "copies of held-out text were left out of train" in caplog.text


def test_a_drawn_document_leaves_no_copy_in_train(tmp_path):
    documents = [f"name{number} {chain_text(9, number)}" for number in range(40)]
    prepared(tmp_path, {"a.jsonl": rows(documents * 2)})
    assert text_of(tmp_path / "out", "valid").startswith("<unk> ")
    assert "name" not in text_of(tmp_path / "out", "valid") + text_of(tmp_path / "out", "test")


@pytest.mark.parametrize("seed", range(4))
def test_the_held_out_share_is_by_bytes_and_the_manifest_names_its_books(tmp_path, seed):
    draw = random.Random(seed)
    books = {f"{number}.txt": f"book{number} some words\n" * draw.choice([1, 3, 10, 30, 300]) for number in range(100)}
    manifest = prepared(tmp_path, books, "--holdout 0.1 --seed", seed)
    total = sum(map(len, books.values()))
    for split in ("valid", "test"):
        assert manifest["splits"][split]["bytes"] == sum(
            len(books[Path(name).name]) for name in manifest["files"][split]
        )
        assert 0.08 < manifest["splits"][split]["bytes"] / total < 0.125
    assert sorted(Path(each["path"]).name for each in manifest["sources"]) == sorted(books)
    assert all(each["path"] in manifest["files"][each["split"]] for each in manifest["sources"])


@pytest.mark.parametrize("lines", [[1400, 150, 150, 150, 150], [700, 700, 700], [2000, 1]])
def test_train_keeps_most_of_a_few_long_books(tmp_path, lines):
    books = {f"{number}.txt": chain_text(count, number) for number, count in enumerate(lines)}
    for seed in range(3):
        assert prepared(tmp_path, books, "--seed", seed)["splits"]["train"]["lines"] > 0.8 * sum(lines)


def test_text_that_cannot_be_cut_is_not_called_short(tmp_path, capsys):
    (tmp_path / "dna").write_text("ACGT" * 9000)
    assert "no line ends or spaces" in refusal(capsys, "prepare", tmp_path / "dna", "--destdir", tmp_path / "out")


def test_marked_documents_end_with_one_blank_line_and_have_no_other(tmp_path):
    files = {"train/a.jsonl": rows(["\na b\n\n \nc", "", "d\n\n\n"]), "train/b.txt": "a\n\nb", "val.txt": "c\n"}
    assert prepared(tmp_path, files, "--mark-documents")["marks_documents"]
    assert text_of(tmp_path / "out", "train") == "a b\nc\n\nd\n\na\nb\n\n"


@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_share_cut_out_of_documents_joins_none_of_them(tmp_path, line_end):
    prepared(
        tmp_path,
        {f"{word}.txt": f"{word} {word}{line_end}" * 60_000 for word in "xyz"},
        "--mark-documents --holdout 0.3",
    )
    splits = [text_of(tmp_path / "out", split) for split in ("train", "valid", "test")]
    assert all(text.endswith("\n\n") and "\n\n\n" not in text and not text.startswith("\n") for text in splits)
    assert {len(set(document.split())) for text in splits for document in text.split("\n\n")[:-1]} == {1}
    assert sum(len(text.split()) for text in splits) == 360_000


@pytest.mark.parametrize("form", ["text", "parquet"])
def test_a_wikitext_article_is_a_document(tmp_path, form):
    lines = [
        " \n",
        " = A = \n",
        " \n",
        " a \n",
        " = Caption = \n",
        " \n",
        " = = Part = = \n",
        " \n",
        " \n",
        " = B = \n",
        " \n",
        " b \n",
    ]
    content = "".join(lines).encode() if form == "text" else as_parquet(text=[x if x.strip() else "" for x in lines])
    (source := tmp_path / f"wiki.{form}").write_bytes(content)
    alibi_lm("prepare", source, "--valid", source, "--mark-documents --tokenizer none --destdir", tmp_path / "out")
    assert text_of(tmp_path / "out", "valid") == "= A =\na\n= Caption =\n= = Part = =\n\n= B =\nb\n\n"


@needs_shared
def test_wikitext_2_has_its_published_articles(tmp_path):
    alibi_lm("prepare", SHARED / "wikitext-2", "--mark-documents --workers 1 --destdir", tmp_path / "out")
    assert [len(read_split(tmp_path / "out", split).documents) for split in ("train", "valid", "test")] == [600, 60, 60]


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A corpus, a model of its documents, and the valid ones."""
    folder, documents = tmp_path_factory.mktemp("marked"), [chain_text(2, seed) for seed in range(106)]
    prepared(folder, {"train.jsonl": rows(documents[6:]), "val.jsonl": rows(documents[:6])}, "--mark-documents")
    checkpoint = fairseq_train(
        folder / "out", folder / "run", "--sample-break-mode complete_doc --tokens-per-sample 99"
    )
    return folder, checkpoint, documents[:6]


def test_long_lines_are_refused_before_training_and_their_skipped_share_is_said(marked, tmp_path, caplog):
    data, flags = marked[0] / "out", "--sample-break-mode complete_doc --max-tokens 20"
    with pytest.raises(UserError, match="longer than a whole batch"):
        fairseq_train(data, tmp_path, flags)
    assert "begin training" not in caplog.text
    fairseq_train(data, tmp_path, flags, "--max-tokens-valid 99")
    assert re.search(r"\d\d\.\d% of the tokens are skipped", caplog.text)
    assert "begin training" in caplog.text


def test_complete_doc_scores_each_document_on_its_own(marked):
    folder, checkpoint, documents = marked
    model = alibi_plugin.load(checkpoint)
    log_probs = [each for document in documents for each in model.score(document).log_probs]
    stock = fairseq_eval_lm(folder / "out", checkpoint, "--sample-break-mode complete_doc --tokens-per-sample 99")
    assert stock == pytest.approx(math.exp(-np.mean(log_probs)), rel=1e-5)


@pytest.mark.parametrize(
    ("name", "read"),
    [
        ("a.json", lambda path: json.loads(path.read_text())["results"]),
        ("a.jsonl", lambda path: list(map(json.loads, path.read_text().splitlines()))),
        ("a.csv", lambda path: list(csv.DictReader(path.read_text().splitlines()))),
        ("a.parquet", lambda path: parquet.read_table(path).to_pylist()),
    ],
)
@pytest.mark.parametrize("from_text", [False, True])
def test_each_document_gets_a_row_with_its_share_of_the_loss(marked, tmp_path, name, read, from_text):
    folder, checkpoint, documents = marked
    source = ["--text", folder / "in/val.jsonl"] if from_text else [folder / "out"]
    evaluate(tmp_path, *source, "--path", checkpoint, "--lengths 20 --per-document", tmp_path / name)
    sizes = [len(document.split()) + 3 for document in documents]  # with two line ends and the blank line
    losses = naive_losses(alibi_plugin.load(checkpoint).model, read_split(folder / "out", "valid").ids, 20, 20)
    written = read(tmp_path / name)
    assert [int(row["tokens"]) for row in written] == sizes
    assert [float(row["nll"]) for row in written] == pytest.approx(
        [x.mean().item() for x in losses.split(sizes)], abs=1e-5
    )
    assert written[2]["name"].endswith("val.jsonl, row 3") == from_text


def test_a_documents_name_stays_text_in_a_spreadsheet(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("=A1.txt").write_text("w1 w2\n")
    alibi_lm("eval --text =A1.txt --lengths 2 --per-document a.csv --path", trained())
    assert ",'=A1.txt," in Path("a.csv").read_text()


def test_an_unmarked_corpus_has_no_rows_by_document(corpus, trained, tmp_path, capsys):
    assert "--mark-documents" in refusal(capsys, "eval", corpus, "--path", trained(), "--per-document", tmp_path / "a")
