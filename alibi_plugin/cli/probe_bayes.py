"""Bayesian wind tunnels: how close do a transformer and fair controls come to an exact posterior?"""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.options import names, numbers, positive

_COLUMNS = ("layers", "width", "heads", "batch_size", "steps", "lr", "warmup", "symbols", "states", "train_length")
_PRESETS = {
    ("bijection", "small"): (1, 64, 2, 64, 2500, 1e-2, 50, 20, None, 12),
    ("bijection", "paper"): (6, 192, 6, 128, 100_000, 3e-4, 2000, 20, None, 19),
    ("hmm", "small"): (3, 32, 4, 32, 2500, 3e-3, 50, 3, 3, 10),
    ("hmm", "paper"): (9, 256, 8, 64, 7850, 3e-4, 1000, 5, 5, 20),
}
_SHARED = {"seeds": [1], "test_size": 2000, "floor": 0.05, "stickiness": 0.0}


def add_arguments(parser: ArgumentParser) -> None:
    add, whole = parser.add_argument, positive
    add("--task", required=True, choices=("bijection", "hmm"))
    add(
        "--positions",
        "--position",
        type=names,
        default=["alibi", "sinusoidal"],
        metavar="A,B",
        help="one transformer for each method",
    )
    add("--train-length", type=whole, metavar="K", help="predictions in a training sequence")
    add("--lengths", type=numbers, metavar="10,25", help="default: 1, 1.5 and 2.5 times the training length")
    add("--targets", choices=("soft", "sampled"), help="default: sampled answers for bijection, the posterior for hmm")
    add(
        "--last",
        type=numbers,
        default=[1, 2, 4],
        metavar="1,2,4",
        help="filters that see only so many symbols",
    )
    add("--no-trained-controls", action="store_true", help="leave out the LSTM and the MLP")
    add("--symbols", type=whole, metavar="N")
    add("--repeats", action="store_true", default=None, help="bijection: draw keys with replacement")
    add("--states", type=whole, metavar="N", help="hmm")
    add("--stickiness", type=float, metavar="P", help="hmm: extra chance of staying in a state, as in 0.9")
    add(
        "--floor",
        type=float,
        metavar="P",
        help=f"hmm: the least probability, in hundredths (default: {_SHARED['floor']})",
    )
    for name in ("layers", "width", "heads", "batch-size", "steps", "warmup"):
        add(f"--{name}", type=whole, metavar="N", help="default: the preset's")
    add("--lr", type=float, help="default: the preset's")


def run(args: Namespace) -> dict[str, Any]:
    is_hmm = args.task == "hmm"
    hmm_only = dict.fromkeys(("states", "stickiness", "floor"), ("--task hmm", is_hmm))
    arguments.refuse_idle_options(args, hmm_only | {"repeats": ("--task bijection", not is_hmm)})
    arguments.fill_defaults(args, _SHARED | dict(zip(_COLUMNS, _PRESETS[args.task, args.preset], strict=True)))
    if not 0 < args.floor < 1 or round(args.floor, 2) != args.floor or 0 in (*args.last, *(args.lengths or ())):
        raise UserError("--floor must be whole hundredths, and each of --lengths and --last at least 1")

    from alibi_plugin.probes.bayes.experiment import Experiment, run_bayes
    from alibi_plugin.probes.bayes.learners import Size
    from alibi_plugin.probes.bayes.tunnels import Bijection, Hmm, Tunnel
    from alibi_plugin.probes.fitting import Schedule

    lengths = [round(args.train_length * multiple) for multiple in (1, 1.5, 2.5)]
    tunnel: Tunnel
    if is_hmm:
        tunnel = Hmm(args.states, args.symbols, round(100 * args.floor), args.stickiness, args.preset == "paper")
    else:
        tunnel = Bijection(args.symbols, bool(args.repeats))
        lengths = lengths if args.repeats else [min(length, args.symbols) for length in lengths]
    weight_decay = 0.1 if (args.task, args.preset) == ("bijection", "paper") else 0.01
    experiment = Experiment(
        tunnel=tunnel,
        positions=tuple(args.positions),
        size=Size(args.layers, args.width, args.heads),
        schedule=Schedule(args.steps, args.lr, weight_decay, args.warmup, clip=1.0),
        batch=args.batch_size,
        soft_targets=args.targets == "soft" if args.targets else is_hmm,
        train_length=args.train_length,
        lengths=tuple(sorted({args.train_length, *(args.lengths or lengths)})),
        memories=tuple(args.last),
        trained_controls=not args.no_trained_controls,
        test_size=args.test_size,
        seeds=tuple(args.seeds),
    )
    return run_bayes(experiment, args.workers)


def print_results(results: dict[str, Any]) -> None:
    from alibi_plugin.reporting.tables import number, print_table

    lengths, table = results["settings"]["lengths"], {}
    for row in results["results"]:
        name, length = row["model"], row["length"]
        if name not in table:
            table[name] = {"model": name, "weights": number(results["parameters"].get(name), 0)}
            table[name] |= {f"{measure} at {each}": "n/a" for measure in ("KL", "entropy error") for each in lengths}
        table[name][f"KL at {length}"] = f"{row['kl_bits']:.4f} ± {row['intervals']['kl_bits'][1] - row['kl_bits']:.4f}"
        table[name][f"entropy error at {length}"] = f"{row['entropy_mae_bits']:.4f}"
    print_table(list(table.values()))
    print("\nBits, as the mean over all predictions up to each length.", end=" ")
    print(f"Trained at {results['settings']['train_length']}. 95% intervals are over {results['intervals_over']}.")


def plot(results: dict[str, Any], path: Path) -> None:
    from alibi_plugin.probes.bayes.experiment import plot_bayes

    plot_bayes(results, path)
