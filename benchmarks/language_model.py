"""Training and scoring through the real commands, against upstream `transformer_lm` without the plugin.

The model has 4 layers × 256, 8 heads and 33,280 tied words. The text is generated.
With --recipe it only trains, at the sizes of examples/bookcorpus.sh: 16 layers × 1,024.
"""

import argparse
import json
import math
import re
import shutil
import statistics
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from commands import Finished, run, write_zipf_text

LAYERS, WIDTH, FEED_FORWARD, WORDS, LENGTH, BATCH = 4, 256, 1024, 33_280, 512, 4096
RECIPE_LAYERS, RECIPE_WIDTH, RECIPE_BATCH = 16, 1024, 9216
SIZES = f"--decoder-layers {LAYERS} --decoder-embed-dim {WIDTH} --decoder-ffn-embed-dim {FEED_FORWARD}"
UPSTREAM = f"--decoder-input-dim {WIDTH} --decoder-output-dim {WIDTH} --decoder-normalize-before"
UPSTREAM_RECIPE = f"--arch transformer_lm_big --decoder-layers {RECIPE_LAYERS} --decoder-attention-heads 8"
OURS = "--user-dir alibi_plugin"
TIED = "--share-decoder-input-output-embed"
ADAPTIVE = "--adaptive-input-cutoff 2500,7500 --adaptive-softmax-cutoff 2500,7500"  # the paper's shares of the words
UPSTREAM_ADAPTIVE = "--criterion adaptive_loss --ddp-backend legacy_ddp"
RUNS = {
    "upstream": f"--arch transformer_lm {SIZES} {UPSTREAM} {TIED}",
    "ours": f"--arch transformer_lm_alibi {SIZES} {OURS} {TIED}",
    "upstream-paper": f"--arch transformer_lm_wiki103 {SIZES} {ADAPTIVE} {UPSTREAM_ADAPTIVE}",
    "ours-paper": f"--arch transformer_lm_alibi_wiki103 {SIZES} {OURS} {ADAPTIVE}",
    "upstream-recipe": f"{UPSTREAM_RECIPE} {TIED} --no-save",
    "ours-recipe": f"--arch transformer_lm_alibi_bookcorpus {OURS} --no-save",
}
SPLITS = {"short": 64, "stride": LENGTH + 256, "valid": 16_384, "long": 65_536}

LAYER_FLOPS = 2 * (4 * WIDTH**2 + 2 * WIDTH * FEED_FORWARD)  # for one token, without attention's scores
PASS_FLOPS = LAYERS * LAYER_FLOPS + 2 * WIDTH * WORDS
ADAPTIVE_PASS_FLOPS = LAYERS * LAYER_FLOPS + 2 * WIDTH * 2500  # without the rare words' clusters
RECIPE_PASS_FLOPS = RECIPE_LAYERS * 24 * RECIPE_WIDTH**2 + 2 * RECIPE_WIDTH * WORDS
STRIDE_FLOPS = LENGTH * ((LAYERS - 1) * LAYER_FLOPS + 4 * WIDTH**2)


@dataclass(frozen=True)
class Measured:
    tokens_per_second: float
    peak_bytes: int
    loss: float  # nats


@dataclass
class Bench:
    folder: Path
    device: str
    rounds: int
    rows: list[tuple[str, Measured | None, Measured, float]] = field(default_factory=list)
    peaks: list[float] = field(default_factory=list)

    def prepare(self, splits: dict[str, int]) -> None:
        """One corpus, with a split for each size of text."""
        words = Path(self.folder, "words.txt")
        write_zipf_text(words, 2**21, WORDS - 4)
        run("alibi-lm", "prepare", words, "--tokenizer none --destdir", self.folder / "data")
        for name, tokens in splits.items():
            write_zipf_text(words, tokens, WORDS - 4, seed=1)
            dictionary = self.folder / "data" / "dict.txt"
            run(
                "fairseq-preprocess",
                "--only-source --validpref",
                words,
                "--srcdict",
                dictionary,
                "--destdir",
                self.folder / name,
            )
            for suffix in (".bin", ".idx"):
                shutil.move(self.folder / name / f"valid{suffix}", self.folder / "data" / f"{name}{suffix}")

    def train(self, name: str, batch: int = BATCH) -> Measured:
        updates = 7 if self.device == "cpu" else 60
        shutil.rmtree(self.folder / name, ignore_errors=True)
        finished = run(
            "fairseq-train",
            self.folder / "data",
            f"--task language_modeling {RUNS[name]} --tokens-per-sample {LENGTH} --max-tokens {batch}",
            f"--optimizer adam --lr 1e-4 --max-update {updates} --disable-validation --no-save-optimizer-state",
            f"--num-workers 0 --log-format json --log-interval 1 --distributed-world-size 1 {self._upstream_device()}",
            "--save-dir",
            self.folder / name,
        )
        steps = [json.loads(line) for line in re.findall(r"train_inner \| (.*)", finished.output)]
        check(float(steps[-1]["loss"]) < float(steps[0]["loss"]), f"the loss of {name} did not fall")
        speed = statistics.median(float(step["wps"]) for step in steps[2:])
        return Measured(speed, finished.peak_bytes, float(steps[-1]["loss"]) * math.log(2))

    def upstream_score(self, name: str, split: str, length: int, flags: str = "") -> Measured:
        limits = {"tokens_per_sample": length, "max_target_positions": length}
        finished = run(
            "fairseq-eval-lm",
            self.folder / "data",
            "--path",
            self.folder / name / "checkpoint_last.pt",
            f"--gen-subset {split} --tokens-per-sample {length} --num-workers 0 {self._upstream_device()} {flags}",
            f"--model-overrides {str(limits).replace(' ', '')}",
        )
        tokens, speed = re.search(r"Evaluated ([\d,]+) tokens .*\(([\d.]+) tokens/s", finished.output).groups()
        check(int(tokens.replace(",", "")) == SPLITS[split], "upstream fairseq skipped tokens")
        return Measured(float(speed), finished.peak_bytes, _upstream_loss(finished))

    def our_score(self, name: str, split: str, length: int, flags: str = "") -> Measured:
        finished = run(
            "alibi-lm",
            "eval",
            self.folder / "data",
            "--path",
            self.folder / name / "checkpoint_last.pt",
            f"--split {split} --lengths {length} --device {self.device} {flags}",
            "--dtype float16" if self.device == "cuda" else "",
            "--json",
            self.folder / "scores.json",
        )
        (row,) = json.loads((self.folder / "scores.json").read_text())["results"]
        # Our first window scores all its tokens at once, which would flatter so short a text at stride 1.
        counted = row["tokens"] - (length - 1) * (row["stride"] == 1)
        return Measured(row["tokens_per_second"] * counted / row["tokens"], finished.peak_bytes, row["nll"])

    def race(self, *contenders: Callable[[], Measured]) -> list[Measured]:
        """They take turns, and each keeps its best round: a shared machine only ever slows a run down."""
        rounds = [[contender() for contender in contenders] for _ in range(self.rounds)]
        return [max(each, key=lambda measured: measured.tokens_per_second) for each in zip(*rounds, strict=True)]

    def _upstream_device(self) -> str:
        return "--cpu" if self.device == "cpu" else "--fp16"


def _upstream_loss(finished: Finished) -> float:
    return float(re.search(r"Loss \(base 2\): ([\d.]+)", finished.output)[1]) * math.log(2)


def check(condition: bool, problem: str) -> None:
    if not condition:
        raise SystemExit(f"wrong result: {problem}")


def race_training(bench: Bench, work: str, suffix: str, flops: int) -> None:
    upstream, ours = bench.race(lambda: bench.train(f"upstream{suffix}"), lambda: bench.train(f"ours{suffix}"))
    check(math.isclose(upstream.loss, ours.loss, rel_tol=0.1), f"losses {upstream.loss} and {ours.loss} in training")
    bench.rows.append((work, upstream, ours, 3 * flops))


def measure_training(bench: Bench) -> None:
    race_training(bench, "train", "", PASS_FLOPS)
    race_training(bench, "train, paper's shape", "-paper", ADAPTIVE_PASS_FLOPS)


def measure_recipe(bench: Bench) -> None:
    """Each loss must fall. Two different models of this size, with no warm-up, need not have the same loss."""
    batch = RECIPE_BATCH if bench.device == "cuda" else LENGTH
    upstream, ours = bench.race(
        lambda: bench.train("upstream-recipe", batch), lambda: bench.train("ours-recipe", batch)
    )
    bench.rows.append(("train as bookcorpus.sh", upstream, ours, 3 * RECIPE_PASS_FLOPS))


def measure_scoring(bench: Bench) -> None:
    tolerance = 1e-4 if bench.device == "cpu" else 1e-2
    # Upstream fairseq is at its fastest on a CPU in small batches, not in its default of 36,000 tokens.
    batch = f"--max-tokens {BATCH}" if bench.device == "cpu" else ""
    cases = [
        ("score at 512", "", LENGTH, batch, PASS_FLOPS),
        ("score at 8,192", "", 8192, "--batch-size 1", PASS_FLOPS),
        ("score at 512, paper's shape", "-paper", LENGTH, batch, ADAPTIVE_PASS_FLOPS),
    ]
    for work, suffix, length, flags, flops in cases:
        upstream, ours = bench.race(
            lambda: bench.upstream_score(f"upstream{suffix}", "valid", length, flags),  # noqa: B023
            lambda: bench.our_score(f"ours{suffix}", "valid", length),  # noqa: B023
        )
        same_model = bench.our_score(f"upstream{suffix}", "valid", length)
        check(abs(same_model.loss - upstream.loss) < tolerance, f"the two commands differ on one checkpoint: {work}")
        bench.rows.append((work, upstream, ours, flops))
    reference = bench.our_score("ours", "valid", 2048, "--first-tokens 4096 --attention-backend reference")
    fast = bench.our_score("ours", "valid", 2048, "--first-tokens 4096")
    check(abs(fast.loss - reference.loss) < tolerance, "attention within reach differs from the reference")


def measure_stride_one(bench: Bench) -> None:
    upstream, sliding, stream = bench.race(
        lambda: bench.upstream_score("upstream", "short", LENGTH, f"--context-window {LENGTH - 1} --batch-size 8"),
        lambda: bench.our_score("ours", "stride", LENGTH, "--stride 1"),
        lambda: bench.our_score("ours", "valid", LENGTH, "--stream"),
    )
    bench.rows += [
        ("stride 1 at 512", upstream, sliding, STRIDE_FLOPS),
        ("--stream at 512", upstream, stream, PASS_FLOPS),
    ]


def measure_one_window(bench: Bench) -> None:
    short, long = bench.race(
        lambda: bench.our_score("ours", "valid", 16_384), lambda: bench.our_score("ours", "long", 65_536)
    )
    bench.rows += [
        ("one window of 16,384", None, short, PASS_FLOPS),
        ("one window of 65,536", None, long, PASS_FLOPS),
    ]


def report(bench: Bench) -> None:
    # Imported last: a child's peak memory, as the system reports it, starts at its parent's.
    from common import machine

    from alibi_plugin.reporting.tables import number, print_table

    peak = max(bench.peaks)
    print(f"{machine(bench.device)}; matrix-multiply peak {peak / 1e9:,.0f} GFLOP/s; best of {bench.rounds}\n")
    table = []
    for work, upstream, ours, flops in bench.rows:
        ratio = upstream and ours.tokens_per_second / upstream.tokens_per_second
        table.append(
            {
                "work": work,
                "upstream, tokens/s": number(upstream and upstream.tokens_per_second, 1),
                "ours, tokens/s": number(ours.tokens_per_second, 1),
                "speed-up": f"{ratio:,.2f}×" if ratio else "",
                "of peak": f"{ours.tokens_per_second * flops / peak:.0%}",
                "upstream, host GB": number(upstream and upstream.peak_bytes / 1e9),
                "ours, host GB": number(ours.peak_bytes / 1e9),
            }
        )
    print_table(table)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"), help="cuda runs both sides in float16")
    parser.add_argument("--rounds", type=int, default=1, help="each side keeps its best")
    parser.add_argument("--recipe", action="store_true", help="only train, a model of 236M parameters")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(Path(scratch), args.device, args.rounds)
        bench.prepare({} if args.recipe else SPLITS)
        small = [measure_training, measure_scoring, measure_stride_one, measure_one_window]
        for measure in [measure_recipe] if args.recipe else small:
            measure(bench)
            # Several times, since a shared machine has slow spells.
            measured = run("python", Path(__file__).with_name("common.py"), args.device)
            bench.peaks.append(float(re.search(r"peak (\S+)", measured.output)[1]))
    report(bench)


if __name__ == "__main__":
    main()
