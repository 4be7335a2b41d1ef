"""What `eval` and `context` share: opening the models, and saving and printing rows as they come."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import Scoring, TextOptions
from alibi_plugin.options import ModelOptions, flag

if TYPE_CHECKING:
    from alibi_plugin.evaluation.results import Result
    from alibi_plugin.evaluation.sweep import Scorable, Sweep
    from alibi_plugin.evaluation.texts import Source

Outputs = dict[str, str]  # the name of each file's option, with its help


def add_arguments(parser: ArgumentParser, outputs: Outputs, without: tuple[str, ...] = ()) -> None:
    kinds = "checkpoints, or Hugging Face models by name or folder; each is compared with the first"
    parser.add_argument("--path", type=Path, nargs="+", required=True, metavar="CKPT", help=kinds)
    arguments.add_source(parser)
    arguments.add_options(parser, TextOptions, only=("first_tokens", "other_text"), without=without)
    arguments.add_options(parser, Scoring, without=without)
    for name, content in outputs.items():
        parser.add_argument(flag(name), type=Path, metavar="FILE", help=content)
    parser.add_argument("--trust-remote-code", action="store_true", help="run a Hugging Face model's own code")
    arguments.add_model_options(parser)


def planned_sweeps(args: Namespace, outputs: Outputs, with_control: bool = False) -> "list[Sweep]":
    scoring = arguments.settings(Scoring, args)
    if args.other_text and not (with_control or scoring.tunes_cache):
        raise UserError("--other-text is only for choosing the settings of --cache; drop it")
    source = arguments.source(args)
    arguments.check_files([(flag(name), getattr(args, name)) for name in outputs], args.path, source.paths())
    arguments.import_user_dir(args)

    from alibi_plugin.devices import use_huge_pages
    from alibi_plugin.evaluation.jobs import planned

    use_huge_pages()
    return planned(_models(args, source), source, scoring, with_control)


def _models(args: Namespace, source: "Source") -> "list[Scorable]":
    """Their weights stay on disk until each one's turn."""
    from alibi_plugin.checkpoints.checkpoint import Checkpoint
    from alibi_plugin.checkpoints.reading import read_checkpoint
    from alibi_plugin.checkpoints.record import may_hide_its_position
    from alibi_plugin.devices import choose_device
    from alibi_plugin.interop.baselines import Baseline, Repository, is_pretrained
    from alibi_plugin.language_model import LanguageModel
    from alibi_plugin.names import short_names

    names = short_names(args.path)
    device = choose_device(args.device)
    options = arguments.settings(ModelOptions, args)
    vocabulary = source.vocabulary()
    ours = [path for path in names if not is_pretrained(path)]
    if args.position and not ours:
        raise UserError("--position can't change a model that transformers runs; drop it")
    # --position is for the checkpoints that don't record their method. If there are none, each must agree with it.
    unsure = [path for path in ours if args.position and may_hide_its_position(read_checkpoint(path, verify=False))]
    positions = dict.fromkeys(unsure or ours, args.position)
    models: dict[Path, Scorable] = {}
    for path in ours:
        checkpoint = Checkpoint.open(path, positions.get(path), vocabulary)
        models[path] = LanguageModel(replace(checkpoint, name=names[path]), device, options)
    base_length = models[ours[0]].base_length if ours else None
    return [
        models.get(path) or Baseline(Repository(path, args.trust_remote_code), name, device, options, base_length)
        for path, name in names.items()
    ]


def score(
    args: Namespace,
    outputs: Outputs,
    sweeps: "list[Sweep]",
    rows_of: "Callable[[list[Sweep]], Iterable[Result]]",
    write_files: Callable[[list[Any]], None],
    print_rows: Callable[[list[Any]], None],
) -> None:
    """Only the first rank writes. If it is interrupted, the table and the JSON hold the rows that finished."""
    from alibi_plugin.devices import joined_ranks
    from alibi_plugin.evaluation.results import saved_as_they_come
    from alibi_plugin.files import only_writer_of

    rows: list[Result] = []
    with joined_ranks(sweeps[0].model.device) as ranks:
        writes = ranks.rank == 0
        paths = [getattr(args, name) for name in outputs if writes]
        try:
            with only_writer_of(paths), saved_as_they_come(args.json if writes else None, rows) as save:
                for row in rows_of([replace(each, ranks=ranks, shows_progress=writes) for each in sweeps]):
                    rows.append(row)
                    save()
                if not any(row.tokens for row in rows):
                    raise UserError(rows[0].note)
            if writes:
                write_files(rows)
        finally:
            if writes and any(row.tokens for row in rows):
                print_rows(rows)
