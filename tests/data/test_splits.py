"""Held-out text is never trained on, and documents stay documents."""

import csv
import json
import math
import random
import re
import textwrap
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


@pytest.mark.parametrize(("books", "warns"), [(6, True), (100, False)])
def test_holding_out_far_more_than_was_asked_is_reported(tmp_path, caplog, books, warns):
    manifest = prepared(tmp_path, {f"{book}.txt": chain_text(200, book) for book in range(books)})
    tokens = {split: counts["tokens"] for split, counts in manifest["splits"].items()}
    shares = re.findall(r"(\d+)% of the text is held out and not 4%", caplog.text)
    expected = [100 - 100 * tokens["train"] / sum(tokens.values())] * warns
    assert [int(share) for share in shares] == pytest.approx(expected, abs=1)


@pytest.mark.parametrize("books", [1, 4, 6])
def test_cutting_documents_is_reported(tmp_path, caplog, books):
    caplog.set_level("INFO")
    files = prepared(tmp_path, {f"{book}.txt": chain_text(200, book) for book in range(books)})["files"]
    assert ("passages that were cut" in caplog.text) == bool({*files["valid"]} & {*files["train"]}) == (books < 5)


def rows(texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


@given(
    st.sampled_from(["", "wiki.", "c4-", "my books_", "en_", "test_corpus/", "data/", "2024/news-"]),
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
        ("night_train.txt night_train_2.txt emma.txt", ["train"] * 3),
        ("trains.txt contest.txt valley.txt devil.txt testament.txt holden.txt doctest.py", ["train"] * 7),
        ("books_train.txt books_test.txt night_train.txt", ["train", "test", "train"]),
        ("train_eng.txt train_deu.txt dev_eng.txt", ["train", "train", "valid"]),
        ("emma.txt val.en test-00000-of-00002.parquet", ["train", "valid", "test"]),
        ("training_data/train.txt training_data/valid.txt", ["train", "valid"]),
        ("dev-notes/a.txt dev-notes/b.txt", ["train", "train"]),
        ("valid/a.txt valid/b.txt", ["valid", "valid"]),
        ("trainset.txt valset.txt testdata.txt", ["train", "valid", "test"]),
        ("corpus.train corpus.dev myTrain.txt myTest.txt", ["train", "valid", "train", "test"]),
    ],
)
def test_names_that_are_clear(names, splits):
    assert splits_named(names.split()) == splits


@pytest.mark.parametrize(
    "names",
    [
        "notes.txt train.txt valid.txt",
        "corpus_test.txt corpus.txt",
        "wiki_eval.txt wiki_train.txt",
        "eval.txt corpus.txt",
        "Held-out.txt corpus.txt",
        "holdout/a.txt b.txt",
        "newstest2014.txt corpus.txt",
        "mytest.txt train.txt",
        "wikivalid.txt wikitrain.txt",
        "my_val/x.txt y.txt",
        "eng.testa eng.train",
        "train_heldout.txt train.txt",
        "train/valid.txt train/a.txt test/b.txt",
    ],
)
def test_the_first_of_these_names_is_refused_as_unclear(names):
    with pytest.raises(UserError, match=f"the split of {names.split()[0]} is unclear"):
        splits_named(names.split())


def test_a_plain_name_is_refused_with_the_name_that_makes_it_unclear():
    with pytest.raises(UserError, match=r"the split of more.txt is unclear .* beside valid.txt; "):
        splits_named(["more.txt", "train.txt", "valid.txt"])


def test_a_title_can_be_trained_on_when_asked(tmp_path):
    manifest = prepared(tmp_path, {"acid_test.txt": chain_text(50), "emma.txt": chain_text(50, 1)}, "--ignore-names")
    assert manifest["files"]["train"] == ["acid_test.txt", "emma.txt"]


def test_each_file_is_said_and_recorded_to_go_to_its_split(tmp_path, caplog):
    manifest = prepared(tmp_path, {"a.txt": "one\n", "night_train.txt": "two\n", "val.txt": "three\n"})
    assert [text_of(tmp_path / "out", split) for split in manifest["splits"]] == ["one\ntwo\n", "<unk>\n"]
    assert manifest["files"] == {"train": ["a.txt", "night_train.txt"], "valid": ["val.txt"]}
    assert f"valid comes from {tmp_path}/in/val.txt" in caplog.text


def words_in(folder, split):
    """Each word of `unique_text` has one place, so a held-out word is known only if train has a copy."""
    return set(text_of(folder, split).split()) - {"<unk>"}


def unique_text(name, lines, words=9):
    draw = random.Random(name)
    return "".join(draw.randbytes(4 * words).hex(" ", 4) + "\n" for _ in range(lines))


BOOK, VERSE = unique_text("book", 300), unique_text("verse", 900, words=2)
COPIES = {
    "the same file": (BOOK, BOOK),
    "its tail": (BOOK, BOOK[-2000:]),
    "its tail, among new text": (BOOK, BOOK[-2000:] + unique_text("new", 200)),
    "other line ends and indents": (BOOK, BOOK[-2000:].replace("\n", " \r\n\t")),
    "lines in another order": (BOOK, "".join(BOOK.splitlines(keepends=True)[::-9])),
    "other line breaks": (BOOK, textwrap.fill(BOOK[-4000:], 60)),
    "short lines": (VERSE, VERSE[-2000:]),
    "part of one long line": (BOOK.replace("\n", " "), BOOK.replace("\n", " ")[-2000:]),
}


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize("split", ["valid", "test"])
def test_a_named_split_that_train_repeats_is_refused(tmp_path, capsys, copy, split):
    for name, text in zip(("train", split), COPIES[copy], strict=True):
        (tmp_path / f"{name}.txt").write_text(text)
    line = refusal(capsys, "prepare", tmp_path, "--tokenizer none --destdir", tmp_path / "out")
    assert re.search(rf"has copies of \d+% of the {split} split", line)


def test_named_splits_keep_the_little_that_they_share(tmp_path, caplog):
    header = "Licensed under the terms that stand at the top of each of these files\n"
    texts = {name: "".join(header + unique_text(f"{name}{n}", 4) for n in range(30)) for name in ("train", "valid")}
    manifest = prepared(tmp_path, texts)
    assert text_of(tmp_path / "out", "train") == texts["train"]
    assert manifest["splits"]["valid"]["lines"] == 150
    assert "of the valid split also occurs in the training text" in caplog.text


CHAPTERS = {f"{number}.txt": unique_text(f"chapter{number}", 20) for number in range(50)}
WHOLE = "".join(CHAPTERS.values())


@pytest.mark.parametrize("flags", ["", "--mark-documents"])
@pytest.mark.parametrize(
    "files",
    [
        CHAPTERS | {"whole.txt": WHOLE},
        CHAPTERS | {f"again{name}": f"{text}\n" for name, text in CHAPTERS.items()},
        {"rows.jsonl": rows(f"{line}{end}" for end in ("", " ") for line in WHOLE.splitlines())},
    ],
    ids=["chapters and book", "editions", "rows"],
)
def test_copies_of_drawn_text_leave_train_and_nothing_else_does(tmp_path, files, flags):
    prepared(tmp_path, files, flags)
    assert not words_in(tmp_path / "out", "valid") | words_in(tmp_path / "out", "test")
    train = text_of(tmp_path / "out", "train")
    assert set(train.splitlines()) <= {"", *WHOLE.splitlines()}
    assert len(set(train.splitlines())) > 850
    assert not flags or "\n\n\n" not in "\n\n" + train


@pytest.mark.parametrize("width", [25, 10**6])
def test_a_copy_with_other_line_breaks_leaves_train(tmp_path, width):
    chapters = {f"{number}.txt": unique_text(f"chapter{number}", 100) for number in range(20)}
    copies = {f"again{name}": textwrap.fill(text, width) for name, text in chapters.items()}
    counts = prepared(tmp_path, chapters | copies, "--unwrap no")["splits"]
    assert counts["valid"]["unknown"] > 0.95 * (counts["valid"]["tokens"] - counts["valid"]["lines"])
    assert len(words_in(tmp_path / "out", "train")) > 0.75 * 20 * 900


def test_a_copy_inside_a_document_leaves_it_one_document(tmp_path):
    inner = [unique_text(f"inner{number}", 9) for number in range(60)]
    outer = [f"start{number}\n{text}end{number}\n" for number, text in enumerate(inner)]
    prepared(tmp_path, {"a.jsonl": rows(inner + outer)}, "--mark-documents --holdout 0.1")
    documents = [each.split() for each in text_of(tmp_path / "out", "train").split("\n\n")[:-1]]
    framed = [each for each in documents if each[0].startswith("start")]
    assert all(each[-1] == each[0].replace("start", "end") for each in framed)
    assert min(map(len, framed)) == 2


def test_text_that_only_repeats_itself_is_refused(tmp_path, capsys):
    (tmp_path / "text").write_text(unique_text("same", 1) * 500)
    assert "none is left to train on" in refusal(capsys, "prepare", tmp_path / "text", "--destdir", tmp_path / "out")


LINES = [line for line in chain_text(3000).splitlines(keepends=True) if len(line) > 40]
GROWTH = {
    "more files": lambda count: {f"{number}.txt": "".join(LINES[5 * number :][:5]) for number in range(count)},
    "more rows": lambda count: {"a.jsonl": rows(LINES[:count][::-1])},
    "appended lines": lambda count: {"a.txt": "".join(LINES[: 5 * count])},
}


@pytest.mark.parametrize("growth", GROWTH)
def test_a_corpus_that_grows_holds_out_nothing_that_was_in_train(tmp_path, growth):
    prepared(tmp_path / "first", GROWTH[growth](300))
    prepared(tmp_path, GROWTH[growth](400), "--srcdict", tmp_path / "first/out/dict.txt")
    held_out = text_of(tmp_path / "out", "valid") + text_of(tmp_path / "out", "test")
    assert set(held_out.splitlines()).isdisjoint(text_of(tmp_path / "first/out", "train").splitlines())


@pytest.mark.parametrize("flags", ["--tokenizer none", "--vocab-size 400", "--tokenizer none --shards 3"])
def test_text_that_the_dictionarys_corpus_trained_on_is_never_held_out(texts, tmp_path, capsys, flags):
    """That corpus was split in another way, as are those of earlier releases."""
    alibi_lm("prepare", texts, flags, "--destdir", first := tmp_path / "first")
    again = ["--srcdict", max(first.rglob("dict.txt")), "--destdir", tmp_path / "second"]
    (new := tmp_path / "new.txt").write_text(chain_text(400, seed=9))
    for words in ([texts / "train.txt"], [new, "--valid", texts / "train.txt"]):
        line = refusal(capsys, "prepare", *words, *again)
        assert re.search(r"the train split beside .* has copies of \d+% of the valid split", line)
    alibi_lm("prepare", new, *again)


def test_nothing_is_drawn_for_a_model_whose_training_text_is_not_at_hand(texts, trained, tmp_path, capsys):
    words = [
        "prepare",
        texts / "train.txt",
        "--srcdict",
        trained().with_name("dict.txt"),
        "--destdir",
        tmp_path / "out",
    ]
    assert "no train split lies beside" in refusal(capsys, *words)
    alibi_lm(*words, "--valid", texts / "valid.txt")


def test_a_drawn_document_leaves_no_copy_in_train(tmp_path):
    documents = [f"name{number} {chain_text(9, number)}" for number in range(40)]
    prepared(tmp_path, {"a.jsonl": rows(documents * 2)})
    assert text_of(tmp_path / "out", "valid").startswith("<unk> ")
    assert "name" not in text_of(tmp_path / "out", "valid") + text_of(tmp_path / "out", "test")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_the_held_out_share_is_by_bytes_and_the_manifest_names_its_books(tmp_path, seed):
    draw = random.Random(seed)
    books = {f"{number}.txt": unique_text(number, draw.choice([1, 3, 10, 30])) for number in range(600)}
    manifest = prepared(tmp_path, books, "--holdout 0.1 --seed", seed)
    total = sum(map(len, books.values()))
    for split in ("valid", "test"):
        assert manifest["splits"][split]["bytes"] == sum(len(books[name]) for name in manifest["files"][split])
        assert 0.04 < manifest["splits"][split]["bytes"] / total < 0.16
    assert sorted(each["path"] for each in manifest["sources"]) == sorted(books)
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


@pytest.mark.slow
@pytest.mark.parametrize("line_end", ["\n", " "])
def test_a_share_cut_out_of_documents_joins_none_of_them(tmp_path, line_end):
    numbers = [random.Random(word).choices(range(99), k=60_000) for word in "xyz"]
    texts = [
        "".join(f"{word} {word}{each}{line_end}" for each in drawn) for word, drawn in zip("xyz", numbers, strict=True)
    ]
    prepared(tmp_path, dict(zip("xyz", texts, strict=True)), "--mark-documents --holdout 0.3")
    splits = [text_of(tmp_path / "out", split) for split in ("train", "valid", "test")]
    assert all(text.endswith("\n\n") and "\n\n\n" not in text and not text.startswith("\n") for text in splits)
    assert {len({word[0] for word in document.split()}) for text in splits for document in text.split("\n\n")[:-1]} == {
        1
    }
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_complete_doc_scores_each_document_on_its_own(marked):
    folder, checkpoint, documents = marked
    model = alibi_plugin.load(checkpoint)
    log_probs = [each for document in documents for each in model.score(document).log_probs]
    upstream = fairseq_eval_lm(folder / "out", checkpoint, "--sample-break-mode complete_doc --tokens-per-sample 99")
    assert upstream == pytest.approx(math.exp(-np.mean(log_probs)), rel=1e-5)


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


def test_no_file_that_an_earlier_corpus_of_a_chain_trained_on_is_held_out(tmp_path, capsys):
    for number in range(4):
        (tmp_path / f"{number}.txt").write_text(chain_text(40, number))

    def words(train, valid, srcdict=None):
        chain = [] if srcdict is None else ["--srcdict", tmp_path / f"c{srcdict}/dict.txt"]
        source = [tmp_path / f"{train}.txt", "--valid", tmp_path / f"{valid}.txt", "--tokenizer none"]
        return ["prepare", *source, *chain, "--destdir", tmp_path / f"c{train}"]

    alibi_lm(*words(0, 3))
    alibi_lm(*words(1, 3, srcdict=0))
    assert "0.txt was training text" in refusal(capsys, *words(2, 0, srcdict=1))
    alibi_lm(*words(2, 3, srcdict=1))


def test_a_title_with_the_word_train_makes_no_hint_of_other_titles():
    titles = ["The Great Train Robbery.txt", "The Greatest Thing.txt", "The Devil.txt"]
    assert splits_named(titles) == ["train"] * 3


@pytest.mark.parametrize("flags", ["--tokenizer none", "--vocab-size 400"])
def test_what_the_dictionarys_corpus_held_out_is_never_trained_on(texts, tmp_path, capsys, flags):
    alibi_lm("prepare", texts, flags, "--destdir", tmp_path / "first")
    held_out = {line for line in (texts / "valid.txt").read_text().splitlines() if len(line) >= 40}
    (tmp_path / "more.txt").write_text(chain_text(400, seed=9) + (texts / "valid.txt").read_text())
    (tmp_path / "unseen.txt").write_text(chain_text(30, seed=10))
    words = ["prepare", tmp_path / "more.txt", "--srcdict", tmp_path / "first/dict.txt", "--destdir", tmp_path / "out"]
    assert "held out from that model" in refusal(capsys, *words, "--valid", tmp_path / "unseen.txt")
    alibi_lm(*words)
    assert held_out and held_out.isdisjoint(text_of(tmp_path / "out", "train").splitlines())


def test_a_file_that_an_earlier_corpus_partly_trained_on_is_not_held_out_whole(tmp_path, capsys):
    for number in range(3):
        (tmp_path / f"{number}.txt").write_text(chain_text(400, number))
    alibi_lm("prepare", tmp_path / "0.txt", "--tokenizer none --destdir", tmp_path / "a")
    alibi_lm("prepare", tmp_path / "1.txt", "--srcdict", tmp_path / "a/dict.txt", "--destdir", tmp_path / "b")
    last = [tmp_path / "2.txt", "--valid", tmp_path / "0.txt", "--srcdict", tmp_path / "b/dict.txt"]
    assert "0.txt was training text" in refusal(capsys, "prepare", *last, "--destdir", tmp_path / "c")
