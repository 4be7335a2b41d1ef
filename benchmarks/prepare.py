"""`alibi-lm prepare` against `fairseq-preprocess`, on a generated corpus of WikiText-103's size."""

import argparse
import filecmp
import os
import tempfile
from pathlib import Path

from commands import run, write_zipf_text

TYPES = 267_735


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=102_272_727)
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        train, quarter, valid, upstream, ours = (
            Path(scratch, name) for name in ("train", "quarter", "valid", "upstream", "ours")
        )
        tokens = args.tokens
        for seed, (path, count) in enumerate({train: tokens, quarter: tokens // 4, valid: 217_646}.items()):
            write_zipf_text(path, count, TYPES, seed)
        shared = ("--workers", args.workers, "--destdir")
        small = run(
            "alibi-lm", "prepare", quarter, "--valid", valid, "--tokenizer none", *shared, Path(scratch, "small")
        )
        fast = run("alibi-lm", "prepare", train, "--valid", valid, "--tokenizer none", *shared, ours)
        slow = run("fairseq-preprocess", "--only-source --trainpref", train, "--validpref", valid, *shared, upstream)
        names = ["dict.txt", "train.bin", "train.idx", "valid.bin", "valid.idx"]
        if filecmp.cmpfiles(upstream, ours, names, shallow=False)[0] != names:
            raise SystemExit("wrong result: the two corpora differ")
        print(f"{train.stat().st_size / 1e6:.0f} MB, {tokens:,} tokens, {args.workers} workers, {os.cpu_count()} cores")
    print("The dictionary and all four binary files are identical. Memory is summed over all processes.\n")
    for name, finished in {
        "fairseq-preprocess": slow,
        "alibi-lm prepare": fast,
        "  a quarter of the text": small,
    }.items():
        print(f"{name:24}{finished.seconds:7.1f} s{finished.peak_bytes / 1e9:7.2f} GB")
    print(f"\nspeed-up {slow.seconds / fast.seconds:.1f}×")


if __name__ == "__main__":
    main()
