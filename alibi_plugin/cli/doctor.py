"""Check the installation, or a fairseq-train command before it is queued."""

from argparse import REMAINDER, ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="F", help="also write the findings here")
    parser.add_argument("--train", nargs=REMAINDER, help="check these arguments of fairseq-train instead")


def run(args: Namespace) -> None:
    from alibi_plugin.diagnosis.installation import findings
    from alibi_plugin.output.files import write_findings

    arguments.check_files([("--json", args.json)])
    if args.train is not None:
        return _check_training(args)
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
    import torch

    from alibi_plugin.diagnosis.training import plan_training
    from alibi_plugin.output.files import write_findings

    plan = plan_training(args.train)
    passes = plan.updates and plan.updates * plan.tokens_per_update / plan.training_tokens
    updates = f"; {plan.updates:,} updates make {passes:,.2f} passes" if plan.updates else ""
    print(f"parameters:        {plan.parameters:,}")
    print(f"tokens an update:  {plan.tokens_per_update:,}")
    print(f"training tokens:   {plan.training_tokens:,}{updates}")
    if plan.resumes_at:
        print(f"resumes at update: {plan.resumes_at:,}")
    if plan.device_bytes:
        print(f"memory, estimated: {plan.device_bytes / 1e9:,.1f} GB for each process, in {plan.precision}")
    disk = f"{plan.disk_bytes / 1e9:,.2f} GB in checkpoints of {plan.checkpoint_bytes / 1e9:,.2f} GB"
    print(f"disk, estimated:   {disk}, with {plan.free_disk_bytes / 1e9:,.0f} GB free")
    if plan.disk_bytes > plan.free_disk_bytes:
        print("warning: the disk may fill up; make room, or keep fewer checkpoints")
    if torch.cuda.is_available() and (plan.device_bytes or 0) > torch.cuda.get_device_properties(0).total_memory:
        print("warning: that is more memory than this GPU has; lower --max-tokens, or add --checkpoint-activations")
    if args.json:
        write_findings(args.json, {"results": [vars(plan)]})
    print("The flags, the data and the save folder are in order.")
