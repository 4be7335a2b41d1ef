import csv
import json
import math
import re
import shutil
import subprocess
from dataclasses import replace

import pytest
from helpers import ROOT, alibi_lm, chain_text, evaluate, fairseq_train, metrics_of, prepare_text, refusal
from matplotlib.figure import Figure

import alibi_plugin
from alibi_plugin.evaluation.results import Result, read_results, write_results
from alibi_plugin.reporting.aggregate import by_model, curves
from alibi_plugin.reporting.plots import draw_curves
from alibi_plugin.reporting.training_curves import course, read_runs

NASTY = "=[a]_b & 100% {x} $y$ #1 ~ ^ \\input{z} <b>|*c* --d `e`\nf"


def row(checkpoint, perplexity, length=64, **more):
    return Result(
        checkpoint,
        "alibi",
        64,
        length,
        length,
        "text",
        tokens=5000 * bool(perplexity),
        perplexity=perplexity,
        **{"settings_sha256": "alike"} | more,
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


def test_bands_are_over_seeds_if_any_curve_has_several_and_otherwise_over_the_text():
    def bands(rows):
        draw_curves(axes := Figure().subplots(), curves(by_model(rows)), "length")
        return [sorted(set(band.get_paths()[0].vertices[:, 1])) for band in axes.collections]

    seeds = [row("a", 10.0, seed=1, interval=(9, 11)), row("b", 14.0, seed=2, interval=(12, 17))]
    other = row("c", 20.0, label="other", interval=(19, 22))
    assert bands([seeds[0], other]) == [[9, 11], [19, 22]]
    assert bands([*seeds, other]) == [pytest.approx([12 - 2 * 12.706, 12 + 2 * 12.706]), [20]]


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"seed": None},
        {"settings_sha256": "other"},
        {"training_sha256": "other"},
        {"updates": 7},
        {"data": "other"},
        {"isolated": True},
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


@pytest.mark.slow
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


@pytest.mark.parametrize(("finished", "seeds"), [((True, True), ["2", "1"]), ((False, True), ["1", "1", "1"])])
def test_seeds_with_other_updates_are_averaged_only_if_their_runs_ended(tmp_path, finished, seeds):
    new = [row(f"{n}.pt", 20.0, seed=n, updates=10**n, settings_sha256="s", finished=finished[n - 1]) for n in (1, 2)]
    of_an_earlier_release = row("1.pt", 19.0, 128, seed=1, settings_sha256=None)
    assert [each["seeds"] for each in reported(tmp_path, [*new, of_an_earlier_release])] == seeds


def test_seeds_that_were_scored_before_and_after_an_upgrade_are_averaged(tmp_path):
    """Release 0.1 wrote this hash for that checkpoint, and whole paths."""
    runs = ROOT / "tests/support/format-1/runs"
    (new,) = alibi_plugin.load(runs / "alibi.pt").evaluate(runs / "corpus", lengths=[16])
    assert new.settings_sha256 == "549c62998dff0cf11fe718dd1a393cec80a241f59aed791e6f1a5ddfa81c6de9"
    old = replace(
        new, seed=2, checkpoint="/home/a/b.pt", checkpoint_sha256="b", data="the valid split of /home/a/corpus"
    )
    assert [each["seeds"] for each in reported(tmp_path, [old, new])] == ["2"]


@pytest.mark.slow
def test_other_training_text_and_another_first_model_are_no_seeds(corpus, trained, tmp_path):
    other = prepare_text(tmp_path, chain_text(200, 5), chain_text(9, 6), "--srcdict", corpus / "dict.txt")
    tuned = [
        trained(f"--seed {seed} --finetune-from-model {base}")
        for seed, base in ((3, trained()), (4, trained("--seed 2")))
    ]
    paths = [trained(), fairseq_train(other, tmp_path / "run", "--seed 2 --max-update 30"), *tuned]
    evaluate(tmp_path, corpus, "--lengths 16 --path", *paths)
    assert [each["seeds"] for each in reported(tmp_path, read_results(tmp_path / "scores.json"))] == ["1"] * 4


def test_a_strided_curve_is_one_model_also_in_an_older_file(corpus, trained, tmp_path):
    evaluate(tmp_path, corpus, "--path", trained(), "--lengths 16,32 --stride 16")
    rows = read_results(tmp_path / "scores.json")
    for saved in (rows, [replace(each, strided=False) for each in rows]):
        assert [each["model"] for each in reported(tmp_path, saved)] == ["alibi"] * 2


def test_other_tokenizers_are_compared_in_bits_and_other_texts_are_marked(tmp_path):
    def scored(name, tokens, nll, size=9000):
        bits = nll * tokens / size / math.log(2)
        return replace(
            row(name, math.exp(nll), label=name, data_sha256=name), tokens=tokens, nll=nll, bits_per_byte=bits
        )

    words, letters = scored("words", 2000, 4.0), scored("letters", 9000, 1.5)
    assert [float(each["bits per byte"]) for each in reported(tmp_path, [words, letters])] == [
        each.bits_per_byte for each in (words, letters)
    ]
    for rows, flags in (
        ([words, letters], "--metric perplexity"),
        ([words, scored("letters", 9000, 1.5, 9900)], "--metric bits-per-byte"),
    ):
        assert [each["model"] for each in reported(tmp_path, rows, flags)] == ["words [text A]", "letters [text B]"]
        assert "can't be compared" in (tmp_path / "out.md").read_text()


@pytest.mark.parametrize(
    "change",
    [
        {"perplexity": "19.5"},
        {"length": "128"},
        {"tokens": None},
        {"label": 16},
        {"nll": math.nan},
        {"interval": ["a"]},
    ],
)
def test_an_edited_file_is_named_with_its_field(tmp_path, capsys, change):
    (path := tmp_path / "edited.json").write_text(
        json.dumps({"format_version": 1, "results": [row("a", 9.0).as_json() | change]})
    )
    assert f"as a row's {next(iter(change))}" in refusal(capsys, "report", path)


def test_released_results_open_and_the_plot_suits_a_paper(tmp_path, capsys):
    released = ROOT / "tests/support/format-1/results.json"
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
    for text in ("", "[]", "[" * 100_000, '{"results": [{"accuracy": 1}], "format_version": 1}'):
        (tmp_path / "bad.json").write_text(text)
        assert "holds no results" in refusal(capsys, "report", tmp_path / "bad.json")
    (tmp_path / "bad.json").write_text('{"format_version": 1,\n"results": [,]}')
    assert "JSON breaks at line 2" in refusal(capsys, "report", tmp_path / "bad.json")
    assert "two different results" in refusal(capsys, "report", good, other)
    assert "no known format" in refusal(capsys, "report", good, "--table", tmp_path / "a.docx")
    assert "no bits-per-byte" in refusal(capsys, "report", good, "--metric bits-per-byte")
    assert "the labels are 'alibi'" in refusal(capsys, "report", good, "--rename x y")
    assert "drop --section" in refusal(capsys, "report", good, "--section context")


@pytest.mark.slow
def test_converted_checkpoints_are_seeds_only_if_their_runs_and_their_averaging_are_alike(corpus, trained, tmp_path):
    other = prepare_text(tmp_path, chain_text(200, 5), chain_text(9, 6), "--srcdict", corpus / "dict.txt")
    first, second = (trained(f"--seed {seed} --store-ema") for seed in (1, 2))
    elsewhere = fairseq_train(other, tmp_path / "run", "--seed 3 --max-update 30")

    def seeds(name, *conversions):
        paths = [tmp_path / f"{name}{number}.pt" for number in range(len(conversions))]
        for path, words in zip(paths, conversions, strict=True):
            alibi_lm("convert --out", path, "--path", *words)
        evaluate(tmp_path, corpus, "--lengths 16 --path", *paths)
        return [each["seeds"] for each in reported(tmp_path, read_results(tmp_path / "scores.json"))]

    assert seeds("plain", [first], [second], [elsewhere]) == ["2", "1"]
    assert seeds("ema", [first, "--ema"], [second, "--ema"]) == ["2"]
    assert seeds("mixed", [first, "--ema"], [second]) == seeds("mean", [first, first], [second]) == ["1", "1"]


def test_results_without_a_hash_of_the_settings_are_averaged_only_under_one_name(tmp_path):
    names = ["small-seed1/last.pt", "small-seed2/last.pt", "large-seed3/last.pt"]
    found = reported(tmp_path, [row(name, 100.0, settings_sha256=None) for name in names])
    assert [each["seeds"] for each in found] == ["2", "1"]


def test_a_difference_that_rounds_to_zero_has_no_sign(tmp_path):
    reported(tmp_path, [row("a.pt", 20.0, seed=1, label="a"), row("b.pt", 19.9999, seed=1, label="b")], "--baseline a")
    assert "| b | 0.000 |" in (tmp_path / "out.md").read_text()


def test_a_baseline_pairs_by_seed(tmp_path, capsys):
    base = [row(f"a{seed}", 100.0 * seed, seed=seed, label="base") for seed in (1, 2, 3, 4)]
    other = [row(f"b{seed}", 100.0 * seed - 10 - seed, seed=seed, label="new") for seed in (3, 1, 2, 9)]
    (found,) = reported(tmp_path, base + other, "--rename base B --baseline B --plot", tmp_path / "a.png")
    assert (found["model"], found["seeds"], found["perplexity minus B's"]) == ("new", "3", "-12.0")
    assert float(found["high"]) == pytest.approx(-12 + 4.303 / 3**0.5)
    for rows, message in [
        (base, "among several"),
        (base + other[3:], "shares no seed"),
        (base + [replace(each, data="else") for each in other], "labels are|one text"),
    ]:
        write_results(tmp_path / "in.json", rows)
        assert re.search(message, refusal(capsys, "report", tmp_path / "in.json", "--baseline base"))


def test_save_folders_become_curves_over_the_updates_that_all_seeds_have(corpus, tmp_path, capsys):
    folders = [tmp_path / name for name in ("fast-seed1", "fast-seed2", "slow-seed1")]
    for folder, flags in zip(folders, ["--seed 1", "--seed 2 --max-update 6", "--lr 1e-4"], strict=True):
        fairseq_train(corpus, folder, "--valid-lengths 16,64 --validate-interval-updates 2", flags)
    logged = [{(x["length"], x["updates"]): x for x in metrics_of(folder, "valid")} for folder in folders]
    with (folders[0] / "metrics.jsonl").open("a") as file:
        file.write('{"split": "val')
    alibi_lm("report", *folders, "--table", tmp_path / "out.csv", "--plot", tmp_path / "a.svg")
    with (tmp_path / "out.csv").open(newline="") as file:
        found = {(x["model"], int(x["length"])): float(x["last valid loss in nats"]) for x in csv.DictReader(file)}
    assert found["fast", 64] == pytest.approx((logged[0][64, 4]["nll"] + logged[1][64, 4]["nll"]) / 2)
    assert found["slow", 16] == logged[2][16, 4]["nll"]
    points = course(read_runs(folders)[1]["slow"], 64, "tokens")
    assert [(x, at.mean) for x, at in points] == [(logged[2][64, n]["tokens"], logged[2][64, n]["nll"]) for n in (2, 4)]
    assert "has no metrics.jsonl" in refusal(capsys, "report", tmp_path)
    assert "report them apart" in refusal(capsys, "report", folders[0], tmp_path / "out.csv")


def save_folders(tmp_path, updates_by_name):
    for name, last in updates_by_name.items():
        rows = [
            {"split": "valid", "length": 8, "updates": n, "tokens": 100 * n, "seconds": n, "nll": 9 - n}
            for n in range(1, last + 1)
        ]
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in rows))
    return [tmp_path / name for name in updates_by_name]


@pytest.mark.parametrize(
    ("names", "seeds"),
    [
        ("muon/seed1 adam/seed2", {"muon": [1], "adam": [2]}),
        ("a/run-seed1 b/run-seed2 b/run-seed3", {"a/run": [1], "b/run": [2, 3]}),
        ("muon/seed1 muon/seed2", {"muon": [1, 2]}),
        ("seed1/muon seed2/muon seed1/adam", {"muon": [1, 2], "adam": [1]}),
    ],
)
def test_folders_are_seeds_only_if_nothing_else_in_their_paths_differs(tmp_path, names, seeds):
    _, models = read_runs(save_folders(tmp_path, dict.fromkeys(names.split(), 2)))
    assert {label: [*runs] for label, runs in models.items()} == seeds


def test_losses_after_different_amounts_of_text_are_labelled_and_never_subtracted(tmp_path, capsys):
    *folders, empty = save_folders(tmp_path, {"a-seed1": 3, "a-seed2": 3, "b-seed1": 3, "b-seed2": 1, "c": 0})
    alibi_lm("report", *folders, "--table", table := folders[0] / "out.md")
    assert (
        "| a, after 300 tokens | 2 | 6.00" in table.read_text()
        and "| b, after 100 tokens | 2 | 8.00" in table.read_text()
    )
    assert "as many tokens (a 300, b 100)" in refusal(capsys, "report", *folders, "--baseline b")
    assert "c has logged no loss" in refusal(capsys, "report", folders[0], empty)
    assert "give its folder" in refusal(capsys, "report", folders[0] / "metrics.jsonl")


def test_a_results_file_may_end_as_a_metrics_file_does(tmp_path, capsys):
    write_results(tmp_path / "scores.jsonl", [row("a.pt", 20.0)])
    alibi_lm("report", tmp_path / "scores.jsonl")
    assert "20.00" in capsys.readouterr().out
