"""In-context retrieval (Wu et al., ICML 2025): does a network favour early or late items?"""

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.options import positive

_DEFAULT_PE = "rope"
_SHARED = {"classes": 2048, "seq_length": 8, "burst": 4, "wd": 1e-6, "gamma": 0.8, "eps": 0.75, "lamb": 0.75}
_SHARED |= {"window_size": 5, "num_prefixes": 4}
_PRESETS: dict[str, dict[str, Any]] = {
    "small": {"features": 32, "labels": 8, "bs": 64, "lr": 3e-3, "iter": 4500, "test_size": 2000, "seeds": [1, 2, 3]},
    "paper": {
        "features": 64,
        "labels": 32,
        "bs": 128,
        "lr": 1e-3,
        "iter": 100_000,
        "test_size": 10_000,
        "seeds": [1, 2, 3, 4, 5],
    },
}


def add_arguments(parser: ArgumentParser) -> None:
    def add(name: str, help: str, *aliases: str, **options: Any) -> None:
        """In our spelling and in the original's."""
        defaults = dict.fromkeys(str((_SHARED | preset).get(name)) for preset in _PRESETS.values())
        help += "" if "None" in defaults else f" (default: {'; paper: '.join(defaults)})"
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}", *aliases])
        parser.add_argument(*spellings, help=help, **options)

    whole = {"type": positive, "metavar": "N"}
    masks = ("full", "causal", "window", "prefix", "decay")
    add("mask", "decay is causal with --pe decay", choices=masks, default="causal")
    add("window_size", "for --mask window", **whole)
    add("num_prefixes", "for --mask prefix; 1 is the causal mask", **whole)
    add("pe", f"no, sin, rope, decay, or any --position method (default: {_DEFAULT_PE})", "--position")
    add("gamma", "the factor for each step of distance, for --pe decay", type=float)
    add("num_attn_layers", "", default=2, **whole)
    add("residual", "use residual connections (the default)", action="store_true", default=True)
    add("no_residual", "don't", "--not_res", "--not-res", action="store_false", dest="residual")
    add("data_type", "", choices=("gaussian", "fixed"), default="gaussian")
    add("eps", "noise of gaussian items", type=float)
    add("lamb", "shared offset of fixed items", type=float)
    add(
        "scale",
        "of the vectors: 1/√D as in the paper, or 1/D as in its code",
        choices=("paper", "code"),
        default="paper",
    )
    add("train_bias", "train only on queries about the --index slots", action="store_true")
    add("index", "slots from 0, or -1 for the last, as in 0,-1 (default: 0)", type=_slots, metavar="I,J")
    for name, help in {"classes": "classes", "labels": "labels", "features": "width", "seq_length": "items"}.items():
        add(name, help, **whole)
    add("burst", "occurrences of each class in a sequence", **whole)
    add("bs", "batch size", "--batch-size", **whole)
    add("iter", "training steps", "--steps", **whole)
    add("lr", "AdamW's rate", type=float)
    add("wd", "weight decay", type=float)


def _slots(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(",")))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a list of slots such as 0,-1") from None


def run(args: Namespace) -> dict[str, Any]:
    args.pe = args.pe or ("decay" if args.mask == "decay" else _DEFAULT_PE)
    if args.mask == "decay":
        if args.pe not in ("no", "none", "decay"):
            raise UserError("--mask decay is itself a position method; drop --pe")
        args.mask, args.pe = "causal", "decay"
    _refuse_idle_options(args)
    arguments.fill_defaults(args, _SHARED | _PRESETS[args.preset])

    from alibi_plugin.probes.fitting import Schedule
    from alibi_plugin.probes.position_bias.experiment import Experiment, run_position_bias
    from alibi_plugin.probes.position_bias.network import NetworkSettings
    from alibi_plugin.probes.position_bias.task import RetrievalSettings

    fixed = args.data_type == "fixed"
    task = RetrievalSettings(
        classes=args.classes,
        labels=args.labels,
        features=args.features,
        items=args.seq_length,
        burst=args.burst,
        fixed_vocabulary=fixed,
        noise=args.lamb if fixed else args.eps,
        code_scale=args.scale == "code",
        train_slots=(args.index or (0,)) if args.train_bias else (),
    )
    window = args.window_size if args.mask == "window" else None
    if window and window >= task.tokens:
        raise UserError(
            f"--window-size {window} hides none of the {task.tokens} tokens; lower it, or use --mask causal"
        )
    if args.mask == "prefix" and args.num_prefixes >= task.tokens:
        raise UserError(f"--num-prefixes {args.num_prefixes} covers all {task.tokens} tokens; use --mask full")
    prefix = {"full": task.tokens, "prefix": args.num_prefixes}.get(args.mask, 0)
    network = NetworkSettings(args.pe, args.gamma, args.num_attn_layers, args.residual, window, prefix)
    schedule = Schedule(args.iter, args.lr, args.wd)
    return run_position_bias(
        Experiment(task, network, schedule, args.bs, args.test_size, tuple(args.seeds)), args.workers
    )


def _refuse_idle_options(args: Namespace) -> None:
    needs = {
        "window_size": ("--mask window", args.mask == "window"),
        "num_prefixes": ("--mask prefix", args.mask == "prefix"),
        "gamma": ("--pe decay", args.pe in ("decay", "alibi")),
        "eps": ("--data-type gaussian", args.data_type == "gaussian"),
        "lamb": ("--data-type fixed", args.data_type == "fixed"),
        "index": ("--train-bias", args.train_bias),
    }
    arguments.refuse_idle_options(args, needs)


def print_results(results: dict[str, Any]) -> None:
    from alibi_plugin.reporting.tables import print_table

    def row(label: str, name: str, value: float, sign: str, baseline: str) -> dict[str, str]:
        margin = results["intervals"][name][1] - value
        return {"measure": label, "value": f"{value:{sign}.3f}", "± 95%": f"{margin:.3f}", "baseline": baseline}

    guessing = f"guessing: {results['chance']:.3f}"
    rows = [row("accuracy", "accuracy", results["accuracy"], "", guessing)]
    rows += [row("accuracy on training data", "train_accuracy", results["train_accuracy"], "", guessing)]
    rows += [row(f"gap, {name.replace('_', ' vs ')}", name, gap, "+", "") for name, gap in results["gaps"].items()]
    for name, label in (("sinks", "sink score of token 0"), ("rollout", "rollout to token 0")):
        baseline = f"uniform: {results[f'uniform_{name}'][0]:.3f}"
        rows.append({"measure": label, "value": f"{results[name][0]:.3f}", "baseline": baseline})
    print_table(rows)
    print(f"\nA positive gap favours the earlier place. Intervals are over {results['intervals_over']}.")
    if results["accuracy"] < results["chance"] + 0.05:
        print("Accuracy is near guessing, so these gaps show where the model guesses from, not how it retrieves.")


def plot(results: dict[str, Any], path: Path) -> None:
    from alibi_plugin.probes.position_bias.experiment import plot_position_bias

    plot_position_bias(results, path)
