"""Perplexity of large models on the same targets, each model at its own lengths, with paired 95% intervals.

This is the first measure of `alibi-lm context`, with many targets for each long window and without the other measures.
The targets end passages that are spread evenly over the split. Each has over three quarters of its window before it.
"""

import argparse
import hashlib
import math
from functools import partial
from pathlib import Path

import numpy as np

import alibi_plugin
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.data.corpus import read_split
from alibi_plugin.devices import Ranks, use_huge_pages
from alibi_plugin.evaluation.scoring import Scorer, batch_tokens_for, network_nll
from alibi_plugin.evaluation.statistics import Sample, exp_mean_interval
from alibi_plugin.files import sha256, written_aside
from alibi_plugin.reporting.tables import interval, number, print_table
from alibi_plugin.text.codec import TokenStream
from alibi_plugin.text.vocabulary import Vocabulary


def model_and_lengths(text: str) -> list[tuple[Path, int]]:
    path, _, lengths = text.rpartition(":")
    return [(Path(path), int(length)) for length in lengths.split(",")]


def losses_of(path: Path, length: int, text: TokenStream, stops: np.ndarray, targets: int) -> np.ndarray:
    """(passages, targets) nats. They are kept beside the checkpoint, so that the same command resumes."""
    block = math.gcd(targets, length // 4)
    ends = (stops[:, None] - np.arange(0, targets, block)[::-1]).ravel()
    rows = text.ids[ends[:, None] + np.arange(-length - 1, 0)].astype(np.int64)
    name = hashlib.sha256(f"{sha256(path)} {length} {block}".encode() + rows.tobytes()).hexdigest()[:16]
    if not (kept := path.with_name(f".losses-{name}.npy")).exists():
        network = alibi_plugin.load(path).network
        nll, ranks = partial(network_nll, network), Ranks(network.device)
        scorer = Scorer(nll, text.start_id, network.dtype, batch_tokens_for(network), ranks)
        with written_aside(kept) as aside, aside.open("wb") as file:
            np.save(file, scorer.in_rows(rows, block, lambda _: None))
    return np.load(kept).astype(np.float64).reshape(len(stops), targets)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("data", type=Path, help="a corpus from `prepare --srcdict`")
    add("models", type=model_and_lengths, nargs="+", metavar="CKPT:256,1024")
    add("--against", type=model_and_lengths, nargs="*", default=[], metavar="CKPT:1024", help="for paired ratios")
    add("--split", default="test")
    add("--passages", type=int, default=16)
    add("--targets", type=int, default=512, help="in each passage")
    add("--longest", type=int, default=16_384, help="the room before the first passage")
    args = parser.parse_args()
    use_huge_pages()
    rows, references = ([each for group in groups for each in group] for groups in (args.models, args.against))
    text, first = read_split(args.data, args.split), args.longest + args.targets
    if max(length for _, length in rows + references) > args.longest or len(text.ids) < first:
        raise SystemExit(f"--longest must be from the longest length to {len(text.ids) - args.targets:,}")
    for path, _ in rows + references:
        Checkpoint.open(path).vocabulary.check_same_as(Vocabulary.from_folder(args.data))
    stops = first + (2 * np.arange(args.passages) + 1) * (len(text.ids) - first) // (2 * args.passages)
    sample = Sample(stops - 1, len(text.ids), [end for _, end in text.documents])
    losses = {each: losses_of(*each, text, stops, args.targets) for each in dict.fromkeys(rows + references)}
    table = []
    for path, length in rows:
        own = losses[path, length]
        cells = {"model": str(path), "length": f"{length:,}", "perplexity": number(math.exp(own.mean()))}
        for other in references:
            difference = own - losses[other]
            bounds = interval(exp_mean_interval(difference, sample), 3) or "no interval"
            cells["÷ {} at {:,}".format(*other)] = f"{math.exp(difference.mean()):.3f} ({bounds})"
        table.append(cells)
    print(f"{args.passages * args.targets:,} targets in {text.name}\n")
    print_table(table)


if __name__ == "__main__":
    main()
