"""Run lm-evaluation-harness on a checkpoint. All other flags, such as --tasks, are passed on to it."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError, import_extra
from alibi_plugin.options import positive


def add_arguments(parser: ArgumentParser) -> None:
    parser.allow_abbrev = False
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT", help="a checkpoint")
    add("--data", metavar="DIR", help="the corpus, if the checkpoint has no dictionary in it or beside it")
    window = "tokens in a window (default: the training length, and at least 2048 if the method extrapolates)"
    add("--max-length", type=positive, metavar="N", help=window)
    arguments.add_model_options(parser)
    parser.set_defaults(passed_on=[])


def run(args: Namespace) -> None:
    given = {word.partition("=")[0] for word in args.passed_on}
    if given & {"--model", "-M"}:
        raise UserError("the model is the checkpoint in --path; drop --model")
    if not given & {"--tasks", "-t", "--config", "-C"}:
        raise UserError("there is no task to run; give --tasks with the harness's names, or a task's YAML file")
    if (args.path / "config.json").is_file():
        raise UserError(f"{args.path} is a Hugging Face model, which the harness runs itself; use `lm-eval --model hf`")
    import_extra("lm_eval", "harness")
    model = arguments.language_model(args)

    from alibi_plugin.interop.harness import HarnessModel, run_harness

    run_harness(HarnessModel(model, args.max_length), args.passed_on)
