"""Score checkpoints at several window lengths."""

import importlib
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.protocol import DEFAULT_MULTIPLES
from alibi_plugin.options import flag, numbers, positive

if TYPE_CHECKING:
    from alibi_plugin.reporting.details import Scored

_OUTPUTS = ("json", "plot", "position_plot", "token_log_probs", "per_document")


def add_arguments(parser: ArgumentParser) -> None:
    add, multiples = parser.add_argument, f"{DEFAULT_MULTIPLES[0]} to {DEFAULT_MULTIPLES[-1]}"
    arguments.add_models(parser)
    arguments.add_source(parser)
    add("--lengths", type=numbers, metavar="64,256", help=f"default: {multiples} times the training length")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode("--stride", type=int, metavar="S", help="new tokens in each window (default: all; 1 is the slowest)")
    mode("--stream", action="store_true", help="one pass, with each layer seeing the last LENGTH tokens")
    add("--isolate-documents", action="store_true", help="score each document as if it were given alone")
    add("--first-tokens", type=positive, metavar="N", help="score only the first N tokens")
    add("--json", type=Path, metavar="F", help="write the results here, row by row")
    add("--plot", type=Path, metavar="F", help="plot perplexity against length (.png, .svg or .pdf)")
    add("--position-plot", type=Path, metavar="F", help="plot loss against position in the longest window")
    add("--token-log-probs", type=Path, metavar="F", help="write each token's log-probability as Parquet")
    add("--per-document", type=Path, metavar="F", help="write each document's loss (.json, .jsonl, .csv or .parquet)")
    arguments.add_scoring_options(parser, "choosing the cache's settings")


def run(args: Namespace) -> None:
    """If it is interrupted, the table and the JSON hold the rows that finished."""
    windows = {name: getattr(args, name) for name in ("lengths", "stride", "stream", "isolate_documents")}
    protocol = arguments.protocol(args, **windows)
    if args.other_text and not protocol.chooses_cache:
        raise UserError("--other-text is only for choosing the settings of --cache; drop it")
    source = replace(arguments.source(args), first_tokens=args.first_tokens, other_text=args.other_text)
    arguments.check_files([(flag(name), getattr(args, name)) for name in _OUTPUTS], args.path, source.paths())
    arguments.import_user_dir(args)
    if args.token_log_probs or (args.per_document and args.per_document.suffix.lower() == ".parquet"):
        importlib.import_module("pyarrow")  # if it is missing, that should not wait until after the scoring

    from alibi_plugin.devices import choose_device, joined_ranks
    from alibi_plugin.evaluation.jobs import checked_jobs, scored_rows
    from alibi_plugin.evaluation.results import Result, saved_as_they_come
    from alibi_plugin.files import only_writer_of
    from alibi_plugin.reporting.columns import print_results

    jobs = checked_jobs(args.path, args.position, source, protocol, trusts_code=args.trust_remote_code)
    if args.per_document and not jobs[0].tokens.documents:
        raise UserError(f"{args.data} does not mark its documents; prepare it with --mark-documents, or use --text")
    scored: Scored = []
    rows: list[Result] = []
    with joined_ranks(choose_device(args.device)) as ranks:
        outputs = [getattr(args, name) for name in _OUTPUTS if ranks.rank == 0]
        try:
            with only_writer_of(outputs), saved_as_they_come(args.json if outputs else None, rows) as save:
                for row, job in scored_rows(jobs, protocol, arguments.model_options(args), ranks):
                    rows.append(
                        row if args.token_log_probs or args.per_document else replace(row, losses=None, sample=None)
                    )
                    scored.append((rows[-1], job))
                    save()
                if not any(row.tokens for row in rows):
                    raise UserError(rows[0].note)
            if ranks.rank == 0:
                _write(scored, args)
        finally:
            if ranks.rank == 0 and any(row.tokens for row in rows):
                print_results(rows)


def _write(scored: "Scored", args: Namespace) -> None:
    from alibi_plugin.reporting import details, plots

    results = [row for row, _ in scored]
    if args.token_log_probs:
        details.write_token_log_probs(args.token_log_probs, scored)
    if args.per_document:
        details.write_documents(args.per_document, scored)
    if args.plot:
        plots.plot_perplexity(plots.by_checkpoint(results), args.plot)
    if args.position_plot:
        plots.plot_loss_by_position(plots.by_checkpoint(results), args.position_plot)
