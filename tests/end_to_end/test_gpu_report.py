"""The script behind `make test-gpu`."""

import json
import os

from helpers import (
    ROOT,
)


def test_the_gpu_report_lists_every_failure_and_keeps_its_time(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_report import Step, report

    (tmp_path / "test_x.py").write_text("def test_a(): assert 0\ndef test_b(): assert 1\ndef test_c(): assert not 1\n")
    tests = [
        "-m",
        "pytest",
        str(tmp_path),
        "--rootdir",
        str(tmp_path),
        "-c",
        os.devnull,
        f"--junitxml={tmp_path}/x.xml",
    ]
    steps = [
        Step("slow", ["-c", "import time; time.sleep(999)"], 1),
        Step("tests", tests, 50),
        Step("last", ["-c", "print(7)"], 9),
    ]
    failures = report(steps, tmp_path / "x.xml", 330, tmp_path / "report.json")
    assert [each.split(":")[0] for each in failures] == ["slow", "tests", "test_a", "test_c"]
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["complete"] and saved["results"][2]["output"] == "7\n"
