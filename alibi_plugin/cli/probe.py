"""Measure a position method on a small synthetic task."""

import importlib
from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.files import write_findings
from alibi_plugin.options import positive
from alibi_plugin.probes.settings import FORMAT_VERSION, PROBES
from alibi_plugin.workers import cores


def add_arguments(parser: ArgumentParser) -> None:
    probes = parser.add_subparsers(dest="probe", required=True, metavar="PROBE")
    for name, kind in PROBES.items():
        probe = probes.add_parser(name, help=kind.__doc__, description=kind.__doc__)
        arguments.add_options(probe, kind)
        probe.add_argument("--workers", type=positive, default=cores(), metavar="N", help="runs side by side")
        probe.add_argument("--json", type=Path, metavar="FILE", help="write the results here")
        probe.add_argument("--plot", type=Path, metavar="FILE", help=".png, .svg or .pdf")
        arguments.add_user_dir(probe)


def run(args: Namespace) -> None:
    settings = arguments.settings(PROBES[args.probe], args)
    arguments.check_files([("--json", args.json), ("--plot", args.plot)])
    arguments.import_user_dir(args)
    workers = 1 if args.user_dir else args.workers  # other processes would not know its methods
    probe = importlib.import_module(f"alibi_plugin.probes.{args.probe.replace('-', '_')}")
    results = probe.run(settings, workers)
    if args.json:
        about = {"intervals_over": settings.intervals_over, "settings": vars(settings)}
        write_findings(args.json, {"format_version": FORMAT_VERSION, **results, **about})
    if args.plot:
        probe.plot(settings, results, args.plot)
    probe.print_results(settings, results)
    print(f"\n95% intervals are over {settings.intervals_over}.")
