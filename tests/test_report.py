import csv
import json
import shutil
import subprocess
from dataclasses import replace

import pytest
from helpers import ROOT, alibi_lm, evaluate, refusal

from alibi_plugin.evaluation.results import Result, write_results

NASTY = "=[a]_b & 100% {x} $y$ #1 ~ ^ \\input{z} <b>|*c* --d `e`\nf"


def row(checkpoint, perplexity, length=64, **more):
    return Result(
        checkpoint, "alibi", 64, length, length, "text", tokens=5000 * bool(perplexity), perplexity=perplexity, **more
    )


def reported(tmp_path, rows, *words):
    write_results(tmp_path / "in.json", rows)
    alibi_lm("report", tmp_path / "in.json", "--table", tmp_path / "out.csv", "--table", tmp_path / "out.md", *words)
    with (tmp_path / "out.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_seeds_become_a_mean_and_its_interval(tmp_path):
    seeds = [row(f"{seed}.pt", 1000.0 + 10 * seed, seed=seed) for seed in (1, 2, 3)]
    found = reported(tmp_path, [*seeds, seeds[0], row("1.pt", None, 128, seed=1), row("1.pt", 9.0, 8192, seed=1)])
    assert [(each["length"], each["seeds"], each["perplexity"]) for each in found] == [
        ("64", "3", "1020.0"),
        ("128", "0", ""),
        ("8192", "0", ""),
    ]
    assert float(found[0]["high"]) == pytest.approx(1020 + 4.303 * 10 / 3**0.5)
    assert "| alibi | 3 | 1,020.0 ± 24.8 | n/a | n/a |" in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"seed": None},
        {"settings_sha256": "other"},
        {"data": "other"},
        {"tokens": 900},
        {"stride": 1},
        {"train_length": 32},
        {"dtype": "bfloat16"},
        {"cache": {"share": 0.1}},
    ],
)
def test_only_seeds_are_averaged(change, tmp_path):
    found = reported(tmp_path, [row("a.pt", 20.0, seed=1), replace(row("b.pt", 30.0, seed=2), **change)])
    assert [each["perplexity"] for each in found] == ["20.0", "30.0"]
    assert found[0]["model"] != found[1]["model"]


def test_real_runs_are_grouped_by_their_settings(corpus, trained, tmp_path):
    paths = [trained(), trained("--seed 2"), trained("--seed 3 --lr 0.003")]
    rows = evaluate(tmp_path, corpus, "--lengths 16 --path", *paths)
    alibi_lm("report", tmp_path / "scores.json", "--table", tmp_path / "out.csv")
    found = [
        (each["seeds"], float(each["perplexity"]))
        for each in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    ]
    assert found == [
        ("2", pytest.approx((rows[0]["perplexity"] + rows[1]["perplexity"]) / 2)),
        ("1", rows[2]["perplexity"]),
    ]


def test_gains_from_other_lengths_or_targets_stay_apart(corpus, trained, tmp_path):
    for name, flags, lengths in (("a", "", "16,64"), ("b", "--seed 2", "32,64"), ("c", "--seed 2", "16,128")):
        alibi_lm(
            "context", corpus, "--targets 32 --path", trained(flags), "--lengths", lengths, "--json", tmp_path / name
        )
    alibi_lm("report", *(tmp_path / name for name in "abc"), "--metric gain --table", tmp_path / "out.csv")
    found = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [each["seeds"] for each in found] == ["1"] * 6 and len({each["model"] for each in found}) == 3


def test_an_unfinished_seed_gets_a_warning_and_old_rows_join_new_ones(tmp_path, caplog):
    new = [row(f"{seed}.pt", 20.0, seed=seed, updates=10**seed, settings_sha256="s") for seed in (1, 2)]
    assert [each["seeds"] for each in reported(tmp_path, [*new, row("1.pt", 19.0, 128, seed=1)])] == ["2", "1"]
    assert "from 10 to 100 updates" in caplog.text


def test_released_results_open_and_the_plot_suits_a_paper(tmp_path, capsys):
    released = ROOT / "tests/data/format-1/results.json"
    alibi_lm("report", released, "--plot", tmp_path / "plot.pdf")
    printed, pdf = capsys.readouterr().out, (tmp_path / "plot.pdf").read_bytes()
    assert all(f"{each['perplexity']:.2f}" in printed for each in json.loads(released.read_text())["results"])
    assert b"/FontFile2" in pdf and b"/Type3" not in pdf and b"/Subtype /Image" not in pdf
    assert b"/MediaBox [ 0 0 234 " in pdf


def test_names_stay_text(tmp_path):
    found = reported(tmp_path, [row("a.pt", 20.0, label=NASTY)], "--plot", tmp_path / "plot.svg")
    assert found[0]["model"] == "'" + NASTY
    markdown_it = pytest.importorskip("markdown_it")
    tokens = markdown_it.MarkdownIt().enable("table").parse((tmp_path / "out.md").read_text())
    cells = [[(part.type, part.content) for part in each.children] for each in tokens if each.type == "inline"]
    assert cells[-2:] == [[("text", NASTY.replace("\n", " "))], [("text", "20.00")]]


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="needs LaTeX and poppler")
def test_the_latex_compiles_and_shows_the_names(tmp_path):
    rows = [
        row("a.pt", 20.0, label=NASTY, seed=1),
        row("b.pt", 21.0, label=NASTY, seed=2),
        row("c.pt", 5.0, label="[1]*"),
    ]
    reported(tmp_path, rows, "--table", tmp_path / "table.tex")
    (tmp_path / "paper.tex").write_text(r"\documentclass{article}\begin{document}\input{table}\end{document}")
    subprocess.run(
        ["pdflatex", "-halt-on-error", "-no-shell-escape", "paper"], cwd=tmp_path, check=True, capture_output=True
    )
    shown = subprocess.run(["pdftotext", "-layout", tmp_path / "paper.pdf", "-"], capture_output=True, text=True).stdout
    assert all(part in shown for part in ("& 100% {x} $y$ #1", "\\input{z} <b>|*c* --d", "20.50 ± 6.35", "[1]*"))


def test_mistakes_get_one_line(tmp_path, capsys):
    write_results(good := tmp_path / "good.json", [row("a.pt", 20.0)])
    write_results(other := tmp_path / "other.json", [row("a.pt", 25.0)])
    for text in ("", "[]", '{"results": [{"accuracy": 1}], "format_version": 1}'):
        (tmp_path / "bad.json").write_text(text)
        assert "holds no results" in refusal(capsys, "report", tmp_path / "bad.json")
    (tmp_path / "bad.json").write_text('{"format_version": 1,\n"results": [,]}')
    assert "JSON breaks at line 2" in refusal(capsys, "report", tmp_path / "bad.json")
    assert "two different results" in refusal(capsys, "report", good, other)
    assert "no known format" in refusal(capsys, "report", good, "--table", tmp_path / "a.docx")
    assert "no bits-per-byte" in refusal(capsys, "report", good, "--metric bits-per-byte")
    assert "the labels are 'alibi'" in refusal(capsys, "report", good, "--rename x y")
    assert "drop --section" in refusal(capsys, "report", good, "--section context")
