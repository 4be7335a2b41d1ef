"""The manual's commands run as written, its outputs and signatures are the real ones, and its links lead somewhere.

Each page runs in a folder of its own, with a twentieth of the updates. Small stand-ins take the place of downloads.
"""

import fcntl
import importlib
import inspect
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from string import Template
from typing import NamedTuple

import pytest
from fairseq import options
from helpers import BIN, ROOT, alibi_lm, chain_text, copy_smallest_modules, parsed
from random_models import their_model

from alibi_plugin import cli
from alibi_plugin.experiments import demo

PAGES = sorted(str(page.relative_to(ROOT)) for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
# Their commands take hours.
MEASUREMENTS = ("docs/results.md", "docs/probe-results.md", "docs/performance.md")
FENCE = re.compile(r"^```(\w*)\n(.*?)^```\n", re.M | re.S)
UPDATES = re.compile(r"(--(?:max-update|updates|warmup-updates|save-interval-updates) |checkpoint_1_)(\d+)")
SMALLER = {
    "alibi-lm retrofit": "--updates=2",
    "alibi-lm compare": "--first-tokens 4096 --sliding-tokens 256",
    "alibi-lm probe recall": "--steps 20 --test-size 8",
    "alibi-lm probe bayes": "--steps 20 --test-size 50",
    "alibi-lm probe position-bias": "--steps 20 --test-size 50",
}


class Step(NamedTuple):
    language: str
    code: str
    shown: str  # the output that the page prints right below the code

    @property
    def can_run(self):
        need = re.match(r"# Needs (.+)\.\n", self.code)
        at_hand = ["a download", *["llama.cpp"] * bool(shutil.which("llama-simple"))]
        return need[1] in at_hand if need else not self.code.startswith("make ")


def steps_of(page):
    """Python blocks in a row make one program."""
    text, steps, end = (ROOT / page).read_text(), [], 0
    for block in FENCE.finditer(text):
        (language, code), between, end = block.groups(), text[end : block.start()], block.end()
        if language == "text" and not between.strip():
            steps[-1] = steps[-1]._replace(shown=steps[-1].shown + code)
        elif language == "python" and steps and steps[-1].language == "python":
            steps[-1] = steps[-1]._replace(code=steps[-1].code + code)
        elif language == "console":
            command, _, shown = code.removeprefix("$ ").partition("\n")
            steps.append(Step("sh", f"! {command}", shown))
        elif language in ("sh", "python"):
            steps.append(Step(language, code, ""))
    return steps


def reduced(code):
    for command, flags in SMALLER.items():
        code = code.replace(command, f"{command} {flags}")
    return UPDATES.sub(lambda found: f"{found[1]}{int(found[2]) // 20}", code)


def words_in(line):
    """Without the numbers, which depend on the size of the run."""
    return " ".join(re.findall(r"(?<![\w.])[^\W\d_]{2,}", line))


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """What a page may assume. The first of pytest's workers to get here makes it for all."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "manual"
    with folder.with_suffix(".lock").open("w") as lock, pytest.MonkeyPatch.context() as patch:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            made = tmp_path_factory.mktemp("inputs")
            patch.chdir(made)
            patch.setattr(demo, "_copy_standard_library", copy_smallest_modules)
            alibi_lm("demo --updates 12")
            make_stand_ins(made)
            made.rename(folder)
    return folder


def make_stand_ins(folder):
    for name, seed in (("my-text", 0), ("more-text", 100)):
        (folder / name).mkdir()
        for book in range(12):
            (folder / name / f"{book}.txt").write_text(chain_text(300, seed + book))
    (folder / "wikitext-103").mkdir()
    for seed, split in enumerate(("train", "valid", "test")):
        (folder / f"wikitext-103/wiki.{split}.tokens").write_text(chain_text(50, seed))
    their_model(folder / "distilbert/distilgpt2", "gpt2", specials={"eos_token": "<|endoftext|>"})
    for name in ("README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    for name in ("examples", "scripts"):
        shutil.copytree(ROOT / name, folder / name)
    for recipe in folder.glob("examples/*.sh"):
        recipe.write_text(reduced(recipe.read_text()))


def run_step(step, folder):
    if saved := re.match(r"# Save this as (\S+)\n", step.code):
        (folder / saved[1]).parent.mkdir(exist_ok=True)
        (folder / saved[1]).write_text(step.code)
        return
    program = [sys.executable, "-c", step.code] if step.language == "python" else ["bash", "-ec", reduced(step.code)]
    variables = {"PATH": f"{BIN}:{os.environ['PATH']}", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / ".hub")}
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    done = subprocess.run(program, cwd=folder, env=os.environ | variables, text=True, timeout=600, **streams)
    assert done.returncode == 0, f"{step.code}\n{done.stdout[-3000:]}"
    printed = words_in(done.stdout)
    assert [line for line in step.shown.splitlines() if words_in(line) not in printed] == [], done.stdout


def dry_run(program, *words):
    if program == "alibi-lm":
        cli._parsed(words)
    elif program == "fairseq-train":
        parsed(options.get_training_parser, words)
    elif program == "make":
        subprocess.run(["make", "--dry-run", *words, "HAVE=freeze.txt"], cwd=ROOT, check=True, capture_output=True)
    elif program.startswith("examples/"):
        subprocess.run([ROOT / program, "--dry-run", *words], check=True, capture_output=True)
    elif program == "python":
        script = ROOT / words[0]
        source = script.read_text() + script.with_name("common.py").read_text() if "benchmarks" in words[0] else ""
        assert script.is_file()
        assert [word for word in words if word.startswith("--") and f'"{word}"' not in source] == []
    else:
        assert program in ("git", "llama-quantize", "llama-simple", "pip", "sbatch", "source")


@pytest.mark.parametrize("page", [page for page in PAGES if steps_of(page)])
def test_a_pages_code_runs(page, inputs, tmp_path):
    shutil.copytree(inputs, tmp_path, dirs_exist_ok=True)
    variables = {}
    for step in steps_of(page):
        if step.can_run and page not in MEASUREMENTS:
            run_step(step, tmp_path)
            continue
        for line in step.code.replace("\\\n", " ").splitlines():
            words = shlex.split(Template(line).substitute(variables), comments=True)
            if assigned := re.match(r"(\w+)=", line):
                variables[assigned[1]] = words[0].removeprefix(assigned[0])
            elif words:
                dry_run(*words)


def anchors_of(page):
    headings = re.findall(r"^#+ (.+)", FENCE.sub("", page.read_text()), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}  # as GitHub does


def links_of(page):
    found = re.findall(r'\]\(([^)\s]+)\)|src="([^"]+)"', FENCE.sub("", (ROOT / page).read_text()))
    return ["".join(each) for each in found if not "".join(each).startswith("https://")]


@pytest.mark.parametrize("page", PAGES)
def test_links_and_anchors_exist(page):
    for link in links_of(page):
        name, _, anchor = link.partition("#")
        target = (ROOT / page).parent / name if name else ROOT / page
        assert target.is_file(), link
        assert not anchor or anchor in anchors_of(target), link


def test_every_page_and_image_is_linked():
    assert set(PAGES) - {"README.md"} <= {link.partition("#")[0] for link in links_of("README.md")}
    shown = {Path(link).name for page in PAGES for link in links_of(page)}
    assert {image.name for image in ROOT.glob("docs/images/*")} <= shown


def test_the_pages_that_the_source_names_exist():
    sources = [each for name in ("alibi_plugin/**/*.py", "benchmarks/*.py", "examples/*") for each in ROOT.glob(name)]
    assert {page for each in sources for page in re.findall(r"docs/[\w-]+\.md", each.read_text())} <= set(PAGES)


def test_the_python_references_signatures_are_the_real_ones():
    listings = re.findall(r"From `(\S+)`:\n\n```text\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.S)
    assert len(listings) == 6
    for module, listing in listings:
        for name, arguments in re.findall(r"^(\w+)(?:\((.*?)\))?$", listing, re.M | re.S):
            offered = getattr(importlib.import_module(module), name)
            for argument, default in re.findall(r"(\w+)(?:=([^,]+))?", arguments):
                real = inspect.signature(offered).parameters[argument]
                assert default in ("", repr(real.default)), (name, argument)
