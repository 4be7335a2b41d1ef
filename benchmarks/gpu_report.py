"""Runs the GPU tests and benchmarks within a time limit, goes on after a failure, and writes one JSON file."""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from xml.etree import ElementTree

from alibi_plugin.workers import cores

ROOT = Path(__file__).resolve().parent.parent
_BYTES_A_WORKER = 12 * 2**30  # for the formula in float64


class Step(NamedTuple):
    name: str
    words: list[str]  # for Python
    share: float  # of the time. What earlier steps leave over goes to the later ones.
    wind_up: float = 5  # seconds from the interruption to the kill


def gpu_bytes() -> int:
    """Asked in another process, so that this one holds none of them."""
    question = "import torch; print(torch.cuda.get_device_properties(0).total_memory)"
    return int(subprocess.run([sys.executable, "-c", question], capture_output=True, text=True).stdout or 0)


def steps(device: str, junit: Path, memory: int) -> list[Step]:
    workers = str(max(1, min(8, cores() // 2, memory // _BYTES_A_WORKER)))
    tests = [*f"-m pytest tests/end_to_end/test_gpu.py -q -n {workers} --dist worksteal".split(), f"--junitxml={junit}"]
    attention = f"benchmarks/attention.py --device {device} --dtype".split()
    return [
        Step("doctor", ["-m", "alibi_plugin", "doctor"], 1.5),
        Step("tests", tests, 7, wind_up=15),  # pytest gives its busy workers 10 seconds
        Step("attention in bfloat16", [*attention, "bfloat16"], 2),
        Step("attention in float16 at head size 128", [*attention, "float16", "--head-size", "128"], 1.5),
        Step("a recipe", ["benchmarks/language_model.py", "--device", device, "--recipe"], 4),
        Step("attention beside FlexAttention", [*attention, "bfloat16", "--flex"], 3),
        Step("variants", ["benchmarks/variants.py", "--device", device], 1),
    ]


def run(step: Step, seconds: float) -> dict[str, Any]:
    """A step that runs out of time is interrupted, so that pytest still reports the tests that it has done."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        words = [sys.executable, "-u", *step.words]
        process = subprocess.Popen(words, cwd=ROOT, stdout=log, stderr=log, start_new_session=True)
        try:
            outcome = "failed" if process.wait(max(0, seconds - step.wind_up)) else "passed"
        except subprocess.TimeoutExpired:
            outcome = "out of time"
            process.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                process.wait(step.wind_up)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        log.seek(0)
        return {
            "name": step.name,
            "outcome": outcome,
            "seconds": time.monotonic() - started,
            "output": log.read()[-20_000:],
        }


def test_outcomes(junit: Path) -> list[dict[str, Any]]:
    found = []
    for case in ElementTree.parse(junit).iterfind(".//testcase[@name]") if junit.exists() else ():
        mark = next((each for each in case if each.tag in ("failure", "error", "skipped")), None)
        outcome = "passed" if mark is None else "skipped" if mark.tag == "skipped" else "failed"
        details = {} if mark is None else {"message": mark.get("message", ""), "details": (mark.text or "")[-4000:]}
        found.append({"name": case.get("name"), "outcome": outcome, "seconds": float(case.get("time", 0)), **details})
    return found


def report(planned: list[Step], junit: Path, seconds: float, out: Path) -> list[str]:
    """Returns a line for each failure. The file is written after every step."""
    deadline, done = time.monotonic() + seconds, []
    for index, step in enumerate(planned):
        share = step.share / sum(each.share for each in planned[index:])
        done.append(result := run(step, (deadline - time.monotonic()) * share))
        print(
            f"== {step.name}: {result['outcome']} after {result['seconds']:.0f} s\n{result['output'][-3000:]}",
            flush=True,
        )
        tests = test_outcomes(junit)
        failures = [f"{each['name']}: {each['outcome']}" for each in done if each["outcome"] != "passed"]
        failures += [f"{each['name']}: {each['message'][:200]}" for each in tests if each["outcome"] == "failed"]
        content = {"complete": len(done) == len(planned), "failures": failures, "results": done, "tests": tests}
        out.write_text(json.dumps(content, indent=1) + "\n")
    return failures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, default=Path("gpu-report.json"))
    parser.add_argument("--seconds", type=float, default=520, help="for all steps together")
    args = parser.parse_args()
    memory = gpu_bytes()
    with tempfile.TemporaryDirectory() as scratch:
        planned = steps("cuda", junit := Path(scratch, "tests.xml"), memory)
        no_gpu = Step("a GPU", ["-c", "exit('torch finds no CUDA device; `alibi-lm doctor` says why')"], 1)
        failures = report(planned if memory else [planned[0], no_gpu], junit, args.seconds, args.json)
    print(*failures, f"{len(failures)} failures; all output is in {args.json}", sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
