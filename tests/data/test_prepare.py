import hashlib
import json
import random
import shutil
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from fairseq.data import Dictionary
from fairseq.data.indexed_dataset import MMapIndexedDataset, best_fitting_int_dtype
from helpers import (
    BIN,
    BINARIES,
    SHARED,
    WRAPPED,
    alibi_lm,
    assert_same_files,
    chain_text,
    evaluate,
    fairseq_train,
    needs_shared,
    refusal,
    text_of,
    upstream_preprocess,
    wordpiece_vocabulary,
    words_of,
)

import alibi_plugin
from alibi_plugin.data import binarizing, index, scratch
from alibi_plugin.data.corpus import read_manifest, read_split
from alibi_plugin.files import built_aside
from alibi_plugin.text import encoding as decoding
from alibi_plugin.text.documents import is_hard_wrapped
from alibi_plugin.text.vocabulary import Vocabulary

SENTENCE = "The café, she said, wasn't open on Sunday."


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def books(tmp_path):
    (tmp_path / "my bøøks").mkdir()
    for number in range(10):
        text = "".join(f"book{number} {line}" for line in chain_text(30, number).splitlines(keepends=True))
        (tmp_path / "my bøøks" / f"{number}.txt").write_text(f"{text}{SENTENCE}\n")
    return tmp_path / "my bøøks"


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "vocabulary"), [(1, ""), (2, "50")])
def test_files_are_byte_for_byte_those_of_fairseq_preprocess(tmp_path, monkeypatch, workers, vocabulary):
    monkeypatch.setattr(binarizing, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(decoding, "CHUNK_CHARS", 700)
    monkeypatch.setattr(binarizing, "_TOKENS_AT_ONCE", 97)
    monkeypatch.setattr(index, "_LINES_AT_ONCE", 7)
    monkeypatch.setattr(scratch, "_LOOK_AHEAD", 64)
    odd = "\n \t\n<unk> a </s> <s> b\u00a0c\u2028d\x0ce\u200bf madeupword0000 #fairseq:overwrite\r\n"
    for seed, split in enumerate(("train", "valid", "test")):
        long_line = chain_text(40, 9 + seed).replace("\n", " ")
        (tmp_path / split).write_text(f"{chain_text(60, seed, 70 + seed)}{odd}{long_line}\nlast{seed}", newline="")
    train, valid, test = (tmp_path / split for split in ("train", "valid", "test"))
    upstream_preprocess(
        "--trainpref",
        train,
        "--validpref",
        valid,
        "--testpref",
        test,
        "--destdir",
        tmp_path / "upstream",
        vocabulary and f"--nwordssrc {vocabulary}",
    )
    alibi_lm(
        "prepare",
        train,
        "--valid",
        valid,
        "--test",
        test,
        "--tokenizer none --workers",
        workers,
        "--destdir",
        tmp_path / "ours",
        vocabulary and f"--vocab-size {vocabulary}",
    )
    assert_same_files(tmp_path / "upstream", tmp_path / "ours")


@pytest.mark.slow
@pytest.mark.parametrize(("words", "dtype"), [(65_492, np.uint16), (65_493, np.uint32)])
def test_ids_get_wider_where_fairseqs_do(tmp_path, words, dtype):
    (train := tmp_path / "train").write_text(" ".join(f"w{number}" for number in range(words)) + "\n")
    (valid := tmp_path / "valid").write_text("w2 w1\n")
    alibi_lm("prepare", train, "--valid", valid, "--tokenizer none --destdir", tmp_path / "out")
    theirs = MMapIndexedDataset(str(tmp_path / "out/train"))
    assert theirs._index.dtype == dtype == best_fitting_int_dtype(read_manifest(tmp_path / "out")["types"])
    assert theirs[0].tolist() == read_split(tmp_path / "out", "train").ids.tolist()


@pytest.mark.slow
def test_a_corpus_is_made_and_read_without_fairseq(texts, corpus, tmp_path):
    script = f"""
import sys
sys.modules.update(fairseq=None, hydra=None, omegaconf=None, torch=None)
from alibi_plugin.cli import main
from alibi_plugin.data.corpus import read_split
assert not main({words_of("prepare", texts, "--tokenizer none --destdir", tmp_path / "out")!r})
print(read_split({str(tmp_path / "out")!r}, "valid").ids.tolist())
"""
    printed = subprocess.run([sys.executable, "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    assert_same_files(tmp_path / "out", corpus)
    assert printed.splitlines()[-1] == str(torch.cat(list(MMapIndexedDataset(str(corpus / "valid")))).tolist())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: b"", "does not match its index"),
        (lambda content: content[:20], "does not match its index"),
        (lambda content: content[:-1], "does not match its index"),
        (lambda content: b"X" + content[1:], "does not match its index"),
        (lambda content: content[:17] + b"\x63" + content[18:], "does not match its index"),
        (lambda content: content[:18] + b"\xff" * 8 + content[26:], "does not match its index"),
        (lambda content: content[:18] + bytes(8), "has no tokens"),
        (lambda content: content[:-8] + bytes(8), "has wrong offsets"),
    ],
)
def test_a_damaged_index_is_refused(corpus, tmp_path, monkeypatch, damage, message):
    monkeypatch.setattr(index, "_LINES_AT_ONCE", 7)
    path = shutil.copytree(corpus, tmp_path / "copy") / "valid.idx"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(alibi_plugin.UserError, match=message):
        read_split(path.parent, "valid")


@pytest.mark.parametrize("form", ["raw", "lazy"])
def test_fairseqs_older_formats_give_the_same_ids(texts, corpus, tmp_path, form):
    split = "--validpref", texts / "valid.txt", "--srcdict", corpus / "dict.txt"
    upstream_preprocess(*split, "--destdir", tmp_path / "old", "--dataset-impl", form)
    for path in (tmp_path / "old").glob("*.None-None"):
        path.rename(path.with_suffix(""))
    assert read_split(tmp_path / "old", "valid").ids.tolist() == read_split(corpus, "valid").ids.tolist()


def test_a_folder_with_files_is_never_replaced_unchecked(tmp_path):
    with pytest.raises(alibi_plugin.UserError, match="could not write"), built_aside(tmp_path / "out") as folder:
        folder.mkdir()
        (tmp_path / "out").mkdir()
        (tmp_path / "out/mine").write_text("mine")
    assert sorted(tmp_path.rglob("*")) == [tmp_path / "out", tmp_path / "out/mine"]


def test_the_manifest_records_sources_counts_and_unknown_words(tmp_path):
    (tmp_path / "a").write_text("x y\nx\n")
    (tmp_path / "b").write_text("x new <unk>\n")
    alibi_lm("prepare", tmp_path / "a", "--valid", tmp_path / "b", "--tokenizer none --destdir", tmp_path / "out")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["format_version"], manifest["tokenizer"]["name"], manifest["types"]) == (1, "none", 8)
    assert manifest["sources"][0]["sha256"] == hashlib.sha256(b"x y\nx\n").hexdigest()
    assert manifest["splits"]["valid"] == {
        "tokens": 4,
        "lines": 1,
        "words": 4,
        "bytes": 12,
        "unknown": 2,
        "unknown_rate": 0.5,
    }
    assert list(manifest["splits"]) == ["train", "valid"]


@pytest.mark.parametrize("form", ["folder", "rows"])
def test_whole_books_are_held_out_by_seed(books, tmp_path, form):
    source = books if form == "folder" else tmp_path / "books.jsonl"
    (tmp_path / "books.jsonl").write_text(
        "".join(json.dumps({"text": path.read_text()}) + "\n" for path in sorted(books.iterdir()))
    )
    vocabulary = wordpiece_vocabulary(tmp_path / "v.txt")

    def held_out(seed, name):
        out = tmp_path / name
        alibi_lm("prepare", source, "--holdout 0.2 --seed", seed, "--tokenizer-model", vocabulary, "--destdir", out)
        return [
            {word for word in text_of(out, split).split() if "book" in word} for split in ("train", "valid", "test")
        ]

    splits = held_out(1, "a")
    assert all(splits)
    assert sum(map(len, splits)) == len(set().union(*splits)) == 10
    assert held_out(1, "b") == splits != held_out(2, "c")


@pytest.mark.parametrize("line_end", ["\n", " "], ids=["lines", "one line"])
def test_a_share_of_a_single_file_is_held_out_without_losing_a_word(tmp_path, line_end):
    words = random.Random(0).choices([f"w{number}" for number in range(50)], k=200_000)
    (tmp_path / "text").write_text(
        "".join(word + (" " if index % 10 else line_end) for index, word in enumerate(words))
    )
    alibi_lm("prepare", tmp_path / "text", "--tokenizer none --destdir", tmp_path / "out")
    train, valid, test = (text_of(tmp_path / "out", split).split() for split in ("train", "valid", "test"))
    assert sorted(train + valid + test) == sorted(words)
    assert 0.008 < len(valid) / len(words) < 0.1


def test_a_valid_file_inside_the_source_folder_is_not_trained_on(books, tmp_path):
    alibi_lm("prepare", books, "--valid", books / "3.txt", "--tokenizer none --destdir", tmp_path / "out")
    assert "book3" not in text_of(tmp_path / "out", "train")


@pytest.mark.slow
def test_a_corpus_beside_small_files_is_not_held_out_whole(tmp_path):
    (tmp_path / "in").mkdir()
    for name, lines in {"corpus.txt": 2000, "about.txt": 2, "notes.txt": 3}.items():
        (tmp_path / "in" / name).write_text(chain_text(lines, seed=lines))
    for seed in range(4):
        alibi_lm("prepare", tmp_path / "in", "--tokenizer none --overwrite --seed", seed, "--destdir", tmp_path / "out")
        assert 1800 < read_manifest(tmp_path / "out")["splits"]["train"]["lines"] < 1980


@pytest.mark.parametrize("pattern", ["{}/part.txt", "books_{}.txt", "{}-00000-of-00001.txt"])
def test_splits_are_found_by_folder_or_file_name(texts, corpus, tmp_path, pattern):
    for split in ("train", "valid", "test"):
        path = tmp_path / "in" / pattern.format(split)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes((texts / f"{split}.txt").read_bytes())
    alibi_lm("prepare", tmp_path / "in", "--tokenizer none --destdir", tmp_path / "out")
    assert_same_files(tmp_path / "out", corpus)


def test_copies_other_formats_and_the_destination_are_not_read_as_books(books, tmp_path, caplog):
    alibi_lm("prepare", books, "--tokenizer none --destdir", tmp_path / "plain")
    (books / "copy.txt").write_text((books / "4.txt").read_text(), encoding="utf-16")
    (books / "4.epub").write_bytes(b"PK\x03\x04")
    for _ in range(2):
        alibi_lm("prepare", books, "--tokenizer none --include *.txt --overwrite --destdir", books / "out")
    assert_same_files(tmp_path / "plain", books / "out")
    assert "copy.txt has the same text as" in caplog.text


@pytest.mark.slow
def test_srcdict_keeps_the_choice_not_to_unwrap(tmp_path):
    (tmp_path / "book").write_text(WRAPPED)
    (tmp_path / "other").write_text(WRAPPED.replace(" the ", " a "))
    text = [tmp_path / "book", "--valid", tmp_path / "other"]
    alibi_lm("prepare", *text, "--tokenizer moses --unwrap no --destdir", tmp_path / "a")
    alibi_lm("prepare", *text, "--srcdict", tmp_path / "a/dict.txt", "--destdir", tmp_path / "b")
    assert_same_files(tmp_path / "a", tmp_path / "b", ["valid.bin"])


def test_a_folder_that_only_looks_like_a_corpus_is_never_replaced(texts, tmp_path, capsys):
    (tmp_path / "tokenizer.model").write_text("mine")
    assert "would be lost" in refusal(capsys, "prepare", texts, "--overwrite --destdir", tmp_path)


@pytest.mark.slow
def test_shards_hold_the_train_split_and_train(texts, corpus, tmp_path, capsys):
    alibi_lm("prepare", texts, "--tokenizer none --shards 3 --destdir", tmp_path / "out")
    data = capsys.readouterr().out.splitlines()[-1].removeprefix("data for fairseq-train: ")
    shards = [read_split(Path(folder), "train").ids for folder in data.split(":")]
    assert np.array_equal(np.concatenate(shards), read_split(corpus, "train").ids)
    assert max(map(len, shards)) < 1.05 * min(map(len, shards))
    checkpoint = fairseq_train(Path(data), tmp_path / "run", "--max-update 30")
    assert evaluate(tmp_path, Path(data), "--path", checkpoint, "--lengths 16")[0]["tokens"] == len(
        read_split(corpus, "valid").ids
    )
    with pytest.raises(alibi_plugin.UserError, match="list its shards"):
        fairseq_train(tmp_path / "out", tmp_path / "other")


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["none", "moses", "sentencepiece", "wordpiece"])
def test_each_tokenizer_travels_into_the_checkpoint(books, tmp_path, tokenizer):
    more = {
        "sentencepiece": ["--vocab-size 200"],
        "wordpiece": ["--tokenizer-model", wordpiece_vocabulary(tmp_path / "v.txt")],
    }
    alibi_lm(
        "prepare",
        books,
        "--valid",
        books / "0.txt",
        "--tokenizer",
        tokenizer,
        *more.get(tokenizer, []),
        "--destdir",
        tmp_path / "data",
    )
    checkpoint = fairseq_train(tmp_path / "data", tmp_path / "run", "--max-update 1")
    assert Vocabulary.from_folder(tmp_path / "run").files == Vocabulary.from_folder(tmp_path / "data").files
    alone = checkpoint.rename(tmp_path / "alone.pt")
    (split,) = evaluate(tmp_path, tmp_path / "data", "--path", alone, "--lengths 64")
    (text,) = evaluate(tmp_path, "--text", books / "0.txt", "--path", alone, "--lengths 64")
    for name in ("tokens", "nll", "word_perplexity", "bits_per_byte"):
        assert text[name] == split[name]
    if tokenizer in ("moses", "wordpiece"):  # one does not know the word book0, and the other drops capitals
        assert text["bits_per_byte"] is None
    elif tokenizer != "none":
        saved, total = (books / "0.txt").read_text(), text["nll"] * text["tokens"]
        assert text["bits_per_byte"] == pytest.approx(total / len(saved.encode()) / np.log(2))
        assert text["word_perplexity"] == pytest.approx(np.exp(total / (len(saved.split()) + saved.count("\n"))))
    model = alibi_plugin.load(alone)
    expected = "the cafe, she said, wasn ' t open on sunday." if tokenizer == "wordpiece" else SENTENCE
    assert model.codec.decode(model.codec.prompt_ids(SENTENCE)) == expected
    assert not {"▁", "#"} & set(model.generate(SENTENCE, 30, sample=True))


def test_srcdict_brings_its_tokenizer_and_a_model_can_be_given(books, tmp_path):
    splits = ["--valid", books / "0.txt", "--test", books / "1.txt"]
    alibi_lm("prepare", books, *splits, "--vocab-size 150 --destdir", tmp_path / "a")
    alibi_lm("prepare", books, *splits, "--srcdict", tmp_path / "a/dict.txt", "--destdir", tmp_path / "b")
    alibi_lm(
        "prepare", books, *splits, "--tokenizer-model", tmp_path / "a/tokenizer.model", "--destdir", tmp_path / "c"
    )
    assert_same_files(tmp_path / "a", tmp_path / "b", [*BINARIES, "tokenizer.model"])
    assert_same_files(tmp_path / "a", tmp_path / "c", [*BINARIES, "tokenizer.model"])


def test_a_dictionary_that_does_not_fit_the_text_is_refused(texts, tmp_path, capsys):
    alibi_lm("prepare", texts, "--vocab-size 400 --destdir", tmp_path / "a")
    (tmp_path / "dict.txt").write_bytes((tmp_path / "a/dict.txt").read_bytes())
    again = ["--srcdict", tmp_path / "dict.txt", "--destdir", tmp_path / "b"]
    assert "lists subwords, but has no tokenizer" in refusal(capsys, "prepare", texts, *again)
    alibi_lm("prepare", texts, "--tokenizer-model", tmp_path / "a/tokenizer.model", *again)
    assert_same_files(tmp_path / "a", tmp_path / "b")
    (tmp_path / "dict.txt").write_text("w1 9\nw2 9\n")
    assert "of the train split is unknown" in refusal(capsys, "prepare", texts, "--overwrite", *again)


def test_text_that_is_already_in_subwords_needs_no_tokenizer(tmp_path):
    (tmp_path / "dict.txt").write_text("▁the 2\n▁bar 1\nge 1\n")
    (text := tmp_path / "text").write_text("▁the ▁bar ge ▁new\n")
    alibi_lm("prepare", text, "--valid", text, "--srcdict", tmp_path / "dict.txt", "--destdir", tmp_path / "out")
    assert list(read_manifest(tmp_path / "out")["splits"]) == ["valid"]
    assert text_of(tmp_path / "out", "valid") == "▁the ▁bar ge <unk>\n"


def test_no_file_of_a_corpus_holds_a_folders_name(texts, tmp_path):
    (home := tmp_path / "private_name").mkdir()
    (home / "a.txt").write_text(chain_text(200))
    with tarfile.open(home / "b.tar", "w") as archive:
        archive.add(shutil.copy(texts / "test.txt", tmp_path / "b.txt"), "/home/private_name/b.txt")
    alibi_lm("prepare", home, "--vocab-size 100 --shards 2 --destdir", out := tmp_path / "out")
    assert not [path for path in out.rglob("*") if path.is_file() and b"private_name" in path.read_bytes()]
    assert {each["path"] for each in read_manifest(out)["sources"]} == {"a.txt", "b.tar"}


@pytest.mark.parametrize(
    "edit",
    ["[" * 100_000, "[]", {"format_version": "1"}, {"shards": [1]}, {"shards": "ab"}, {"splits": []}]
    + [{"splits": {"valid": counts}} for counts in (7, {"tokens": 9}, {"tokens": 9, "words": "9", "bytes": 9})],
    ids=lambda edit: str(edit)[:30],
)
def test_an_edited_manifest_is_refused_by_name(corpus, tmp_path, edit):
    (tmp_path / "manifest.json").write_text(edit if isinstance(edit, str) else json.dumps(read_manifest(corpus) | edit))
    with pytest.raises(alibi_plugin.UserError, match=r"manifest\.json is damaged"):
        read_manifest(tmp_path)


def test_sentencepiece_never_sees_held_out_text_and_spells_what_is_new(books, tmp_path):
    (tmp_path / "valid").write_text("zqzqzq 語 <pad>\n" * 500)
    alibi_lm("prepare", books, "--valid", tmp_path / "valid", "--vocab-size 1000 --destdir", tmp_path / "out")
    assert "zq" not in (tmp_path / "out/dict.txt").read_text()
    assert text_of(tmp_path / "out", "valid") == "zqzqzq 語 <pad>\n" * 500


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("absent.txt", "absent.txt does not exist"),
        ("empty.txt", "empty.txt is empty"),
        ("blank.txt", "blank.txt is empty"),
        ("word.txt", "too short to hold out"),
        ("nothing", "holds no files"),
        ("text.txt --valid absent.txt", "absent.txt does not exist"),
        ("text.txt --valid empty.txt", "empty.txt is empty"),
        ("text.txt --tokenizer bpe", "invalid choice"),
        ("text.txt --vocab-size 9", "too small for this text's alphabet"),
        ("text.txt --encoding klingon", "unknown --encoding"),
        ("text.txt --encoding zlib", "unknown --encoding"),
        ("text.txt --encoding idna", "unknown --encoding"),
        ("text.txt --tokenizer moses --language zz", "unknown --language 'zz'"),
        ("text.txt --tokenizer huggingface", "needs its model"),
        ("text.txt --tokenizer huggingface --tokenizer-model word.txt", "not a Hugging Face tokenizer"),
        ("text.txt --tokenizer none --normalize nfkc", "--normalize is for sentencepiece"),
        ("text.txt --srcdict text.txt", "not a valid dictionary"),
        ("text.txt --srcdict twice.txt", "Duplicate word 'a' on line 2"),
        ("text.txt --tokenizer-model word.txt", "not a WordPiece vocabulary"),
        ("text.txt --tokenizer sentencepiece --tokenizer-model word.txt", "not a SentencePiece model"),
        ("text.txt --tokenizer none --language de", "is for the moses tokenizer"),
        ("text.txt --tokenizer none --shards 500", "too few lines for 500 shards"),
        ("text.txt --holdout 5", "below 0.5"),
        ("text.txt --workers 0", "--workers must be between"),
        ("text.txt --destdir a:b", "reads the colon"),
        ("text.txt --destdir word.txt", "is a file"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    files = {"empty": "", "blank": " \n\n", "word": "word\n", "twice": "a 2\na 1\n", "text": chain_text(200)}
    for name, text in files.items():
        Path(f"{name}.txt").write_text(text)
    Path("nothing").mkdir()
    before = sorted(tmp_path.rglob("*"))
    assert message in refusal(capsys, "prepare --destdir new/out", flags)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_corpus_is_replaced_only_on_request_and_other_files_never(books, texts, tmp_path, capsys):
    out = ["--tokenizer none --destdir", tmp_path / "out"]
    alibi_lm("prepare", texts, *out)
    old = contents(tmp_path / "out")
    assert "pass --overwrite" in refusal(capsys, "prepare", books, *out)
    (books / "bad.txt").write_bytes(b"caf\xe9\n")
    assert "bad.txt, line 1" in refusal(capsys, "prepare", books, *out, "--overwrite")
    assert contents(tmp_path / "out") == old
    alibi_lm("prepare", books, *out, "--overwrite --include [0-9].txt")
    assert "book" in text_of(tmp_path / "out", "train")
    (tmp_path / "out/notes.md").write_text("mine")
    assert "notes.md is not part of a corpus" in refusal(capsys, "prepare", texts, *out, "--overwrite")


def test_a_second_run_into_the_same_folder_is_refused(texts, tmp_path, capsys):
    with built_aside(tmp_path / "out") as folder:
        folder.mkdir()
        assert "another run is writing" in refusal(capsys, "prepare", texts, "--destdir", tmp_path / "out")
        assert folder.is_dir()


@pytest.mark.slow
def test_a_killed_run_leaves_the_old_corpus_and_a_rerun_works(texts, tmp_path):
    out, large = (["--tokenizer none --overwrite --workers 2 --destdir", tmp_path / "out"], tmp_path / "large.txt")
    out += ["--valid", texts / "test.txt"]
    large.write_text(chain_text(1000) * 150)
    alibi_lm("prepare", texts, *out)
    old = contents(tmp_path / "out")
    with subprocess.Popen([BIN / "alibi-lm", *words_of("prepare", large, *out)], stdout=subprocess.PIPE) as process:
        numbers = tmp_path / ".out.building/new/out/scratch/train.numbers"
        while process.poll() is None and not (numbers.exists() and numbers.stat().st_size):
            time.sleep(0.005)
        process.kill()
        process.communicate(timeout=60)  # returns only once the workers, which hold the pipe, have ended too
    assert process.returncode == -9
    assert contents(tmp_path / "out") == old
    alibi_lm("prepare", large, *out)
    assert read_manifest(tmp_path / "out")["splits"]["train"]["lines"] == 150_000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["large.txt", "out"]


def test_a_kill_between_the_two_renames_loses_nothing(texts, tmp_path, capsys):
    alibi_lm("prepare", texts, "--tokenizer none --destdir", tmp_path / ".out.building/old")
    old = contents(tmp_path / ".out.building/old")
    assert "pass --overwrite" in refusal(capsys, "prepare", texts, "--destdir", tmp_path / "out")
    assert contents(tmp_path / "out") == old


@pytest.mark.slow
@needs_shared
@pytest.mark.parametrize(("name", "types"), [("wikitext-2", 33_280), ("wikitext-103", 267_744)])
def test_wikitext_has_the_published_counts_and_fairseqs_ids(tmp_path, name, types):
    source, expected = SHARED / name, {"train": 2_088_628, "valid": 217_646, "test": 245_569}
    given = ["--srcdict", source / "dict.txt"] if name == "wikitext-103" else []
    alibi_lm("prepare", source, *given, "--workers 1 --destdir", tmp_path / "ours")
    manifest = read_manifest(tmp_path / "ours")
    assert manifest["types"] == types == len(Dictionary.load(str(source / "dict.txt")))
    assert {split: counts["tokens"] for split, counts in manifest["splits"].items()} == {
        split: expected[split] for split in list(expected)[len(given) // 2 :]
    }
    upstream_preprocess(
        "--validpref",
        source / "wiki.valid.tokens",
        "--srcdict",
        source / "dict.txt",
        "--destdir",
        tmp_path / "upstream",
    )
    assert_same_files(tmp_path / "upstream", tmp_path / "ours", ["dict.txt", "valid.bin", "valid.idx"])


@needs_shared
def test_all_the_novels_are_seen_as_hard_wrapped_and_wikitext_is_not():
    assert [path.name for path in (SHARED / "novels").iterdir() if not is_hard_wrapped(path.read_text())] == []
    assert not is_hard_wrapped((SHARED / "wikitext-raw/wiki.valid.raw").read_text())
