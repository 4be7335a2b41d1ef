"""Score checkpoints at several window lengths."""

import importlib
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import replace

from alibi_plugin.cli import scoring
from alibi_plugin.errors import UserError

_OUTPUTS = {
    "json": "write the results here, row by row",
    "plot": "plot perplexity against length (.png, .svg or .pdf)",
    "position_plot": "plot loss against position in the longest window",
    "token_log_probs": "write each token's log-probability as Parquet",
    "per_document": "write each document's loss (.json, .jsonl, .csv or .parquet)",
}


def add_arguments(parser: ArgumentParser) -> None:
    scoring.add_arguments(parser, _OUTPUTS)


def run(args: Namespace) -> None:
    sweeps = scoring.planned_sweeps(args, _OUTPUTS)
    if args.per_document and not sweeps[0].text.documents:
        raise UserError(f"{args.data} does not mark its documents; prepare it with --mark-documents, or use --text")
    if args.token_log_probs or (args.per_document and args.per_document.suffix.lower() == ".parquet"):
        importlib.import_module("pyarrow")  # if it is missing, that should not wait until after the scoring

    from alibi_plugin.evaluation.jobs import eval_rows
    from alibi_plugin.evaluation.results import Result
    from alibi_plugin.evaluation.sweep import Sweep
    from alibi_plugin.reporting import columns, details, plots

    def rows_of(sweeps: list[Sweep]) -> Iterator[Result]:
        for row in eval_rows(sweeps):  # each token's loss takes much memory
            yield row if args.token_log_probs or args.per_document else replace(row, losses=None, sample=None)

    def write_files(rows: list[Result]) -> None:
        if args.token_log_probs:
            details.write_token_log_probs(rows, sweeps, args.token_log_probs)
        if args.per_document:
            details.write_documents(rows, sweeps, args.per_document)
        if args.plot:
            plots.plot_perplexity(rows, args.plot)
        if args.position_plot:
            plots.plot_loss_by_position(rows, args.position_plot)

    scoring.score(args, _OUTPUTS, sweeps, rows_of, write_files, columns.print_results)
