"""Key-value recall: can a model that learnt to look things up at one length do so at longer ones?"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.options import names, numbers, positive

_MULTIPLES = (1, 2, 4, 8, 16, 32, 64)
_TEST_SIZE = 100


def add_arguments(parser: ArgumentParser) -> None:
    add, whole = parser.add_argument, positive
    methods = "one model for each; bam+scalable-softmax adds a switch, and rotary+base=500 an option"
    add("--positions", "--position", type=names, default=["alibi", "nape"], metavar="A,B", help=methods)
    add("--train-length", type=positive, default=128, metavar="L")
    add("--lengths", type=numbers, metavar="128,2048", help=f"default: L to {_MULTIPLES[-1]}L")
    add("--pairs", default=8, help="to recall from each sequence", type=whole, metavar="N")
    add("--symbols", default=128, help="that keys, values and distractors are drawn from", type=whole, metavar="N")
    add("--no-key-shift", action="store_true", help="recall then takes two layers, and many more --steps")
    for name, default in {"layers": 2, "width": 64, "heads": 4, "batch-size": 32, "steps": 1000}.items():
        add(f"--{name}", default=default, type=whole, metavar="N")
    add("--lr", type=float, default=3e-3)


def run(args: Namespace) -> dict[str, Any]:
    arguments.fill_defaults(args, {"seeds": [1], "test_size": _TEST_SIZE})

    from alibi_plugin.probes.fitting import Schedule
    from alibi_plugin.probes.recall.experiment import Experiment, run_recall
    from alibi_plugin.probes.recall.task import Recall

    lengths = args.lengths or [args.train_length * multiple for multiple in _MULTIPLES]
    experiment = Experiment(
        task=Recall(args.pairs, args.symbols),
        models=tuple(args.positions),
        layers=args.layers,
        width=args.width,
        heads=args.heads,
        key_shift=not args.no_key_shift,
        schedule=Schedule(args.steps, args.lr, weight_decay=0.01, warmup=min(100, args.steps), clip=1.0),
        batch=args.batch_size,
        train_length=args.train_length,
        lengths=tuple(sorted({args.train_length, *lengths})),
        test_size=args.test_size,
        seeds=tuple(args.seeds),
    )
    return run_recall(experiment, args.workers)


def print_results(results: dict[str, Any]) -> None:
    from alibi_plugin.probes.recall.experiment import DEPTHS, PASS_MARK, depth_length
    from alibi_plugin.reporting.tables import print_table

    settings, ranking, rows, shown = results["settings"], results["ranking"], results["results"], depth_length(results)
    names = [*ranking, *(name for name in settings["models"] if name not in ranking)]
    table = {name: {"model": name, "rank": ""} | dict.fromkeys(map(str, settings["lengths"]), "n/a") for name in names}
    for row in rows:
        rank = str(ranking.index(row["model"]) + 1) if row["model"] in ranking else ""
        margin = max(abs(bound - row["accuracy"]) for bound in row["interval"])
        table[row["model"]]["rank"] = rank if row["learned"] else f"failed at {row['train_length']}"
        table[row["model"]][str(row["length"])] = f"{100 * row['accuracy']:.1f} ± {100 * margin:.1f}"
    print(f"Values recalled by length, in %. Trained at {settings['train_length']}; chance is {rows[0]['chance']:.1%}.")
    print_table(list(table.values()), text_columns=2)
    print(f"\n95% intervals are over {results['intervals_over']}.")
    if not all(row["learned"] for row in rows):
        print(f"A model under {PASS_MARK:.0%} at the training length, with any seed, is not ranked; try more --steps.")
    bands = [f"{100 * at // DEPTHS}-{100 * (at + 1) // DEPTHS}%" for at in range(DEPTHS)]
    by_depth = [
        {"model": row["model"]}
        | {
            band: "" if share is None else f"{100 * share:.1f}"
            for band, share in zip(bands, row["by_depth"], strict=True)
        }
        for name in names
        for row in rows
        if (row["model"], row["length"], row["learned"]) == (name, shown, True)
    ]
    if by_depth:
        print(f"\nAt {shown}, by the pair's depth. The first band is the farthest from the question.")
        print_table(by_depth)


def plot(results: dict[str, Any], path: Path) -> None:
    from alibi_plugin.probes.recall.experiment import plot_recall

    plot_recall(results, path)
