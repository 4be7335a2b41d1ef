"""Measure a position method on a small synthetic task."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments, probe_bayes, probe_position_bias, probe_recall
from alibi_plugin.errors import UserError
from alibi_plugin.files import write_findings
from alibi_plugin.options import numbers, positive
from alibi_plugin.workers import cores

_PROBES = {"position-bias": probe_position_bias, "bayes": probe_bayes, "recall": probe_recall}


def add_arguments(parser: ArgumentParser) -> None:
    probes = parser.add_subparsers(dest="probe", required=True, metavar="PROBE")
    for name, module in _PROBES.items():
        probe = probes.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(probe)
        add = probe.add_argument
        if module is not probe_recall:
            add("--preset", default="small", choices=("small", "paper"), help="where defaults come from")
        add("--seeds", "--seed", type=numbers, metavar="1,2,3", help="one run for each")
        add("--test-size", "--test_size", type=positive, metavar="N", help="sequences in each test set")
        add("--workers", type=positive, default=cores(), metavar="N", help="runs side by side")
        add("--json", type=Path, metavar="F")
        add("--plot", type=Path, metavar="F", help=".png, .svg or .pdf")
        arguments.add_user_dir(probe)


def run(args: Namespace) -> None:
    if args.test_size == 1:
        raise UserError("--test-size must be at least 2 for an interval")
    if args.seeds and max(args.seeds) >= 2**28:
        raise UserError("--seeds must be below 268,435,456")
    arguments.check_files([("--json", args.json), ("--plot", args.plot)])
    if args.user_dir:
        arguments.import_user_dir(args)
        args.workers = 1  # other processes would not know its methods
    module = _PROBES[args.probe]
    results = module.run(args)
    if args.json:
        write_findings(args.json, results)
    if args.plot:
        module.plot(results, args.plot)
    module.print_results(results)
