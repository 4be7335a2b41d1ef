"""Check the installation, or a fairseq-train command before it is queued."""

import os
from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.options import positive

if TYPE_CHECKING:
    from alibi_plugin.training.rehearsal import Plan, Timing


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the findings here")
    parser.add_argument("--time", type=positive, metavar="N", help="with --train: also time N real updates")
    parser.add_argument("--train", nargs=REMAINDER, help="check these arguments of fairseq-train instead")


def run(args: Namespace) -> None:
    from alibi_plugin.files import write_findings
    from alibi_plugin.installation import findings

    arguments.check_files([("--json", args.json)])
    if args.train is not None:
        return _check_training(args)
    if args.time:
        raise UserError("--time needs a command to time; add --train with the arguments of fairseq-train")
    found = []
    for finding in findings():
        print(f"{'PROBLEM' if finding.is_problem else 'ok':8}{finding.topic + ':':15}{finding.text}", flush=True)
        found.append(finding)
    if args.json:
        write_findings(args.json, {"results": [each._asdict() for each in found]})
    if problems := [each.topic for each in found if each.is_problem]:
        raise UserError(f"there are problems with: {', '.join(problems)}; their lines give the remedies")
    return None


def _check_training(args: Namespace) -> None:
    from alibi_plugin.files import write_findings

    check_fairseq("training")
    from alibi_plugin.training.rehearsal import parsed, plan_training, time_training

    finder = ArgumentParser(prog="alibi-lm doctor", add_help=False, allow_abbrev=False)
    finder.add_argument("--time", type=positive, default=args.time)  # it may come after --train too
    own, words = finder.parse_known_args(args.train)
    if os.environ.get("RANK", "0") != "0":  # under torchrun
        if own.time:
            time_training(words, own.time)
        return
    plan = plan_training(words)
    _print_plan(plan)
    found = vars(plan)
    if timing := own.time and time_training(words, own.time):
        hours = timing.hours(parsed(words), plan.updates, plan.updates_an_epoch) if plan.updates else None
        found = found | vars(timing) | {"hours": hours}
        _print_timing(timing, hours, plan)
    if args.json:
        write_findings(args.json, {"results": [found]})
    print("The flags, the data and the save folder are in order.")
    if plan.notice:
        print(plan.notice)


def _print_plan(plan: "Plan") -> None:
    import torch

    passes = plan.updates and plan.updates * plan.tokens_per_update / plan.training_tokens
    updates = f"; {plan.updates:,} updates make {passes:,.2f} passes" if plan.updates else ""
    finished = f"has finished at update {plan.resumes_at:,}, and would train nothing unless {plan.finished} is raised"
    print(f"the run:           {finished if plan.finished else plan.start}")
    print(f"parameters:        {plan.parameters:,}")
    print(f"tokens an update:  {plan.tokens_per_update:,}")
    print(f"training tokens:   {plan.training_tokens:,}{updates}")
    if plan.device_bytes:
        print(f"memory, estimated: {plan.device_bytes / 1e9:,.1f} GB for each process, in {plan.precision}")
    else:
        print("memory, estimated: only for the plugin's architectures; --time 20 measures it for any")
    disk = f"{plan.disk_bytes / 1e9:,.2f} GB in checkpoints of {plan.checkpoint_bytes / 1e9:,.2f} GB"
    print(f"disk, estimated:   {disk}, with {plan.free_disk_bytes / 1e9:,.0f} GB free", flush=True)
    if plan.disk_bytes > plan.free_disk_bytes:
        print("warning: the disk may fill up; make room, or keep fewer checkpoints")
    if torch.cuda.is_available() and (plan.device_bytes or 0) > torch.cuda.get_device_properties(0).total_memory:
        print("warning: that is more memory than this GPU has; lower --max-tokens, or add --checkpoint-activations")


def _print_timing(timing: "Timing", hours: float | None, plan: "Plan") -> None:
    print(f"speed, measured:   {timing.tokens_per_second:,.0f} tokens a second")
    print(f"memory, measured:  {timing.peak_bytes / 1e9:,.2f} GB at the peak, for each process")
    if hours is None or plan.updates is None:
        print("the whole run:     has no end; for its hours, give --max-update or --max-epoch")
        return
    left = f"; {_hours(hours * max(0, 1 - plan.resumes_at / plan.updates))} are left" if plan.resumes_at else ""
    print(f"the whole run:     {_hours(hours)}, with its validations{left}")


def _hours(hours: float) -> str:
    return f"{hours:,.2f} hours" if hours >= 1 else f"{hours:.4f} hours"
