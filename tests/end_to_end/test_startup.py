"""The start-up hook, registration with fairseq, and the upstream commands as a user starts them."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest
from fairseq.options import get_training_parser
from helpers import (
    ADAPTIVE,
    BEATS_GUESSING,
    ROOT,
    evaluate,
    fairseq_eval_lm,
    metrics_of,
    parsed,
    run,
    train_words,
    weights,
)
from omegaconf import OmegaConf

REGISTERED = "from fairseq.models import ARCH_MODEL_REGISTRY as known; assert 'transformer_lm_alibi_tiny' in known"
USER_DIR = "from argparse import Namespace; from fairseq.utils import import_user_module as use"


@pytest.fixture(autouse=True)
def no_shortcuts(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")


def python(code, status=0, **options):
    done = subprocess.run([sys.executable, "-c", code], text=True, capture_output=True, **options)
    assert done.returncode == status, done.stderr[-2000:]
    return done.stdout + done.stderr


def test_the_other_tests_shortcuts_leave_configs_as_they_are(corpus):
    commands = [train_words(corpus, "run", flags) for flags in (f"{ADAPTIVE} --bf16", "--alibi-slopes 1,2,3,4")]
    showing = "[OmegaConf.to_container(parsed(get_training_parser, words)) for words in commands]"
    imports = "from helpers import parsed; from omegaconf import OmegaConf; from fairseq.options import *"
    printed = python(f"{imports}; commands = {commands!r}; print({showing})", cwd=ROOT / "tests" / "support")
    assert repr([OmegaConf.to_container(parsed(get_training_parser, words)) for words in commands]) in printed


def test_the_hook_imports_nothing_else_at_start_up():
    listing, off = "import sys; print(*sys.modules)", os.environ | {"ALIBI_NO_STARTUP_HOOK": "1"}
    assert python(listing) == python(listing, env=off)
    assert "alibi_plugin" not in python(listing).split()


def test_hydra_needs_the_hook_and_the_switch_turns_it_off():
    python("import hydra.conf")
    assert "mutable default" in python("import hydra.conf", 1, env=os.environ | {"ALIBI_NO_STARTUP_HOOK": "1"})


def test_other_dataclasses_are_left_alone():
    import dataclasses

    import fairseq  # noqa: F401

    inner = dataclasses.make_dataclass("Inner", ["value"])
    assert dataclasses.dataclass.__module__ == "dataclasses"
    with pytest.raises(ValueError, match="mutable default"):
        dataclasses.make_dataclass("Outer", [("inner", inner, inner(1))])


def test_help_loads_neither_torch_nor_fairseq():
    loaded = python("import sys; from alibi_plugin import cli; cli._parser(); print(*sys.modules)").split()
    assert not {"torch", "fairseq", "numpy"} & set(loaded)
    assert "prepare" in run("alibi-lm", "--help")


def test_import_first_and_then_every_spelling_of_the_user_dir(tmp_path):
    (tmp_path / "link").symlink_to(ROOT / "alibi_plugin")
    folders = [
        "alibi_plugin",
        "alibi_plugin/",
        "link",
        f"{ROOT}/alibi_plugin/",
        os.path.relpath(ROOT / "alibi_plugin", tmp_path),
    ]
    uses = "; ".join(f"use(Namespace(user_dir={folder!r}))" for folder in folders)
    assert "already imported" not in python(f"import alibi_plugin; {REGISTERED}; {USER_DIR}; {uses}", cwd=tmp_path)


def test_a_forgotten_user_dir_is_named(corpus, trained):
    printed = run("fairseq-eval-lm", corpus, "--gen-subset valid --path", trained(), status=1)
    assert printed.endswith("comes from a plugin; add --user-dir alibi_plugin\n")
    assert "Traceback" not in printed


def test_a_checkouts_folder_wins_over_the_installed_copy(tmp_path):
    shutil.copytree(ROOT / "alibi_plugin", tmp_path / "checkout" / "alibi_plugin")
    code = f"{USER_DIR}; use(Namespace(user_dir='checkout/alibi_plugin')); {REGISTERED}"
    code += "; import alibi_plugin; print(alibi_plugin.__file__)"
    assert str(tmp_path / "checkout") in python(code, cwd=tmp_path)


def test_a_submodule_that_imports_fairseq_can_come_first():
    python(f"import alibi_plugin.compat; {REGISTERED}")


@pytest.mark.parametrize("change", ["version", "code"])
def test_another_fairseq_gets_a_warning_and_no_patch(change):
    differ = {"version": "fairseq.__version__ = '0.13.0'", "code": "Trainer.load_checkpoint = Trainer.zero_grad"}[
        change
    ]
    code = f"import fairseq.checkpoint_utils as saving, fairseq; from fairseq.trainer import Trainer; {differ}"
    code += "; before = dict(vars(saving)), dict(vars(Trainer)); import alibi_plugin.attention"
    printed = python(code + "; assert before == (vars(saving), vars(Trainer))")
    assert "nothing was patched" in printed
    assert {"version": "this is fairseq 0.13.0", "code": "differs in Trainer.load_checkpoint"}[change] in printed


@pytest.mark.parametrize(("version", "hook"), [("0.12.3", False), ("0.13.0", False), ("0.13.0", True)])
def test_a_run_has_every_patch_or_is_refused(corpus, tmp_path, version, hook):
    """Without the hook's wrapper, fairseq imports a user dir's models by itself."""
    upstream = "next(c.cell_contents for c in fairseq.utils.import_user_module.__closure__)"
    words = train_words(corpus, tmp_path, "--user-dir", ROOT / "alibi_plugin")
    code = f"import sys, fairseq; fairseq.__version__ = {version!r}; sys.argv[1:] = {words!r}"
    code += "" if hook else f"; fairseq.utils.import_user_module = {upstream}"
    printed = python(f"{code}; from fairseq_cli.train import cli_main; cli_main()", status=int(version == "0.13.0"))
    assert (tmp_path / "metrics.jsonl").exists() == (version == "0.12.3")
    assert version == "0.12.3" or printed.splitlines()[-1].startswith("error: alibi_plugin needs the official fairseq")


def test_scoring_in_python_leaves_the_programs_logging_alone(corpus, trained):
    scoring = f"alibi_plugin.load({str(trained())!r}).evaluate({str(corpus)!r}, lengths=[16])"
    printed = python(f"import alibi_plugin, logging; {scoring}; print(logging.root.handlers, logging.root.level)")
    assert printed.startswith("[] 30") and "INFO" not in printed


def test_the_wheel_holds_the_hook_and_every_module(tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "alibi_plugin", source / "alibi_plugin")
    for name in ("_alibi_startup.py", "setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    python("from setuptools import build_meta; build_meta.build_wheel('..')", cwd=source)
    names = set(zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist())
    modules = {str(path.relative_to(ROOT)) for path in (ROOT / "alibi_plugin").rglob("*.py")}
    assert names >= {
        "alibi_startup.pth",
        "_alibi_startup.py",
        "alibi_plugin/probes/report.html.jinja",
        *modules,
    }


def test_upstream_commands_train_short_and_score_long_from_any_folder(corpus, tmp_path):
    run("fairseq-train", *train_words(corpus, "run", "--position sinusoidal"), cwd=tmp_path)
    scoring = ["--user-dir alibi_plugin --path run/checkpoint_last.pt --gen-subset valid --tokens-per-sample 300"]
    printed = run("fairseq-eval-lm", corpus, *scoring, cwd=tmp_path)
    (row,) = evaluate(tmp_path, corpus, "--path", tmp_path / "run/checkpoint_last.pt", "--lengths 300")
    assert f"Evaluated {row['tokens']:,} tokens" in printed
    assert float(re.search(r"Perplexity: (\S+)", printed)[1]) == pytest.approx(row["perplexity"], abs=0.006)


def test_a_mistake_in_an_upstream_command_gets_one_line(corpus, tmp_path):
    printed = run("fairseq-train", *train_words(corpus, tmp_path, "--position alibbi"), status=1)
    assert printed.splitlines()[-1].startswith("error: unknown position method 'alibbi'")
    assert "Traceback" not in printed


def test_a_mistake_in_our_command_prints_that_one_line_alone(tmp_path):
    (tmp_path / "empty.txt").touch()
    printed = run("alibi-lm", "prepare empty.txt --destdir out", status=1, cwd=tmp_path)
    assert printed == "alibi-lm prepare: error: empty.txt is empty; give a file with text in it\n"


def test_hydra_train_uses_the_named_architectures_sizes(corpus, tmp_path):
    overrides = f"task.data={corpus} checkpoint.save_dir=. optimization.max_update=40 task.tokens_per_sample=16"
    run(
        "fairseq-hydra-train",
        "--config-dir",
        ROOT / "examples",
        "--config-name hydra",
        overrides,
        "lr_scheduler.warmup_updates=1 task.valid_lengths=64",
        cwd=tmp_path,
    )
    assert weights(tmp_path / "checkpoint_last.pt")["decoder.layers.1.fc1.weight"].shape == (512, 128)
    assert fairseq_eval_lm(corpus, tmp_path / "checkpoint_last.pt", "--tokens-per-sample 16") < BEATS_GUESSING
    assert [row["length"] for row in metrics_of(tmp_path, "valid")][-2:] == [16, 64]
    printed = run(
        "fairseq-hydra-train",
        "--config-dir",
        ROOT / "examples",
        "--config-name hydra",
        overrides,
        "optimization.lr=[-1]",
        cwd=tmp_path,
        status=1,
    )
    assert printed.splitlines()[-1] == "error: --lr -1.0 must be at least 0; change it" and "Traceback" not in printed


def test_fairseqs_parser_reads_optional_types_as_python_3_14_spells_them():
    from fairseq.dataclass.utils import interpret_dc_type

    assert [interpret_dc_type(each) for each in (int | None, list[str] | None, float)] == [int, list[str], float]
