"""What `compare` writes and prints."""

from dataclasses import dataclass, field, replace
from pathlib import Path

from alibi_plugin.evaluation.results import FORMAT_VERSION, Result
from alibi_plugin.files import write_findings
from alibi_plugin.reporting import plots
from alibi_plugin.reporting.aggregate import by_model, curves
from alibi_plugin.reporting.columns import warn_of_notes
from alibi_plugin.reporting.curve_tables import print_curves
from alibi_plugin.reporting.tables import number, print_table

_COSTS = {  # each one's title and unit
    "training_tokens_per_second": ("training: 1,000 tokens/s", 1e3),
    "scoring_tokens_per_second": ("scoring: 1,000 tokens/s", 1e3),
    "training_peak_bytes": ("training: peak memory, GB", 1e9),
}


@dataclass(frozen=True)
class Findings:
    windows: list[Result] = field(default_factory=list)  # non-overlapping, on the whole split
    head_windows: list[Result] = field(default_factory=list)  # the same, on its first tokens
    head_sliding: list[Result] = field(default_factory=list)  # on those, at stride 1
    context: list[Result] = field(default_factory=list)
    costs: list[tuple[Result, dict[str, float]]] = field(default_factory=list)  # each with a row of its model


def report_comparison(findings: Findings, out: Path) -> None:
    _write_json(findings, out / "results.json")
    windows, head_windows, head_sliding, context = (
        _as_seeds(rows) for rows in (findings.windows, findings.head_windows, findings.head_sliding, findings.context)
    )
    _print("Perplexity in non-overlapping windows", windows)
    plots.plot_perplexity(windows, out / "extrapolation.png")
    plots.plot_loss_by_position(windows, out / "loss_by_position.png")
    if tokens := max((row.tokens for row in head_sliding), default=0):
        _print(f"The first {tokens:,} tokens, in non-overlapping windows", head_windows)
        _print(f"The first {tokens:,} tokens, at stride 1", head_sliding)
        plots.plot_strides(head_windows, head_sliding, out / "stride.png")
    if context:
        _print(f"Perplexity of the same {context[0].tokens:,} targets, by the length of their context", context)
        _print(f"Its change from length {context[0].length}, in %", context, "gain")
        if getattr(context[0], "control_data", ""):
            _print("The same in the control, where the far context is another text", context, "control_gain")
        plots.plot_context(context, out / "context.png")
    if findings.costs:
        _report_costs(findings.costs, out / "cost.png")
    warn_of_notes([row for row in (*windows, *head_sliding, *context) if row.tokens])
    print(f"Wrote {out / 'results.json'}, and the figures beside it")


def _as_seeds(rows: list[Result]) -> list[Result]:
    """`compare` has checked that its runs were trained alike, even if different releases trained or hashed them."""
    return [replace(row, settings_sha256="alike", training_sha256=None, finished=True) for row in rows]


def _print(title: str, rows: list[Result], metric: str = "perplexity") -> None:
    print_curves(title, curves(by_model(rows), metric))
    print()


def _report_costs(costs: list[tuple[Result, dict[str, float]]], plot: Path) -> None:
    labels = list(by_model(row for row, _ in costs))
    panels = {title: [cost[key] / unit for _, cost in costs] for key, (title, unit) in _COSTS.items()}
    print("Speed and memory at the training length")
    cells = [{title: number(cost[key] / unit) for key, (title, unit) in _COSTS.items()} for _, cost in costs]
    print_table([{"Model": label} | row for label, row in zip(labels, cells, strict=True)])
    print()
    plots.plot_bars(labels, panels, plot)


def _write_json(findings: Findings, path: Path) -> None:
    first_tokens = [*findings.head_windows, *findings.head_sliding]
    sections = {"results": findings.windows, "first_tokens": first_tokens, "context": findings.context}
    saved = {name: [row.as_json() for row in rows] for name, rows in sections.items()}
    costs = [
        {"position": row.variant or row.position, "train_length": row.train_length, "label": row.label, **cost}
        for row, cost in findings.costs
    ]
    write_findings(path, {"format_version": FORMAT_VERSION, "complete": True, **saved, "costs": costs})
