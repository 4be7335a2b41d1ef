"""The paper's figures, and the table and JSON behind them, from a finished comparison."""

import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from alibi_plugin.evaluation.context import change
from alibi_plugin.evaluation.results import FORMAT_VERSION, Result
from alibi_plugin.experiments.compare import Outcome
from alibi_plugin.files import write_findings
from alibi_plugin.reporting import charts, plots
from alibi_plugin.reporting import columns as tables
from alibi_plugin.reporting.tables import number, print_table

_COST_PANELS = (
    ("training_tokens_per_second", "training: 1,000 tokens/s", 1e3),
    ("scoring_tokens_per_second", "scoring: 1,000 tokens/s", 1e3),
    ("training_peak_bytes", "training: peak memory, GB", 1e9),
)


def write_report(outcomes: list[Outcome], out: Path) -> list[Path]:
    """Returns the files that it wrote."""
    windows = _series(outcomes, "windows")
    files: dict[str, Callable[[Path], None]] = {
        "results.json": lambda path: write_findings(path, _as_json(outcomes)),
        "extrapolation.png": lambda path: plots.plot_perplexity(windows, path),
        "loss_by_position.png": lambda path: plots.plot_loss_by_position(windows, path),
    }
    if any(outcome.head_sliding for outcome in outcomes):
        files["stride.png"] = lambda path: _plot_strides(outcomes, path)
    if context := _series(outcomes, "context"):
        files["context.png"] = lambda path: plots.plot_context(context, path)
    if any(outcome.cost for outcome in outcomes):
        files["cost.png"] = lambda path: _plot_costs(outcomes, path)
    for name, write in files.items():
        write(out / name)
    return [out / name for name in files]


def print_report(outcomes: list[Outcome]) -> None:
    _print_perplexities("Perplexity in non-overlapping windows (± deviation over seeds)", outcomes, "windows")
    if sliding := [row for outcome in outcomes for row in outcome.head_sliding if row.tokens]:
        head = f"The first {sliding[0].tokens:,} tokens"
        _print_perplexities(f"{head}, in non-overlapping windows", outcomes, "head_windows")
        _print_perplexities(f"{head}, at stride 1", outcomes, "head_sliding")
    if any(outcome.context for outcome in outcomes):
        _print_context(outcomes)
    costs = [
        {"method": _label(each, outcomes)}
        | {title: number(getattr(each.cost, key) / unit) for key, title, unit in _COST_PANELS}
        for each in outcomes
        if each.cost
    ]
    if costs:
        print("Speed and memory at the training length")
        print_table(costs)
        print()
    tables.warn_of_notes(
        [row for each in outcomes for row in (*each.windows, *each.head_sliding, *each.context) if row.tokens]
    )


def _label(outcome: Outcome, outcomes: list[Outcome]) -> str:
    run = outcome.run
    if run.label:
        names = {each.run.name for each in outcomes}
        lengths = {each.run.length for each in outcomes if each.run.label == run.label}
        return f"{run.name}, " * (len(names) > 1) + run.label + f", trained at {run.length}" * (len(lengths) > 1)
    return run.name if run.length == outcomes[0].run.length else f"{run.name}, trained at {run.length}"


def _series(outcomes: list[Outcome], kind: str) -> dict[str, list[Any]]:
    series: dict[str, list[Any]] = {}
    for outcome in outcomes:
        series.setdefault(_label(outcome, outcomes), []).extend(getattr(outcome, kind))
    return {label: rows for label, rows in series.items() if rows}


def _print_context(outcomes: list[Outcome]) -> None:
    first = outcomes[0].context[0]
    title = f"Perplexity of the same {first.tokens:,} targets, by the length of their context"
    _print_perplexities(title, outcomes, "context")
    title = f"Its change from length {first.length}, in %"
    _print_perplexities(title, outcomes, "context", lambda row: change(row.gain))
    if first.control_data:
        title = "The same in the control, where the far context is another text"
        _print_perplexities(title, outcomes, "context", lambda row: change(row.control_gain))


def _print_perplexities(
    title: str, outcomes: list[Outcome], kind: str, value: Callable[[Any], float] = lambda row: row.perplexity
) -> None:
    series = _series(outcomes, kind)
    lengths = sorted({row.length for rows in series.values() for row in rows})
    print(title)
    print_table(
        [{"method": label} | {str(n): _cell(rows, n, value) for n in lengths} for label, rows in series.items()]
    )
    print()


def _cell(rows: list[Result], length: int, value: Callable[[Any], float]) -> str:
    rows = [row for row in rows if row.length == length]
    values = [value(row) for row in rows if row.perplexity is not None and not row.beyond_text]
    if not values:
        return "n/a" if rows else ""
    digits = 2 if abs(statistics.mean(values)) < 100 else 1
    deviation = f" ± {statistics.stdev(values):.{digits}f}" if len(values) > 1 else ""
    return number(statistics.mean(values), digits) + deviation


def _as_json(outcomes: list[Outcome]) -> dict[str, Any]:
    def label(outcome: Outcome) -> str:
        return _label(outcome, outcomes) if outcome.run.label else ""

    def rows(*kinds: str) -> list[dict[str, Any]]:
        pairs = ((each, row) for each in outcomes for kind in kinds for row in getattr(each, kind))
        return [row.as_json() | {"seed": each.run.seed, "label": label(each)} for each, row in pairs]

    costs = [
        {"position": each.run.position, "train_length": each.run.length, "label": label(each), **vars(each.cost)}
        for each in outcomes
        if each.cost
    ]
    sections = {"results": rows("windows"), "first_tokens": rows("head_windows", "head_sliding"), "costs": costs}
    return {"format_version": FORMAT_VERSION, "complete": True, **sections, "context": rows("context")}


def _plot_strides(outcomes: list[Outcome], path: Path) -> None:
    panels = {"non-overlapping windows": "head_windows", "stride 1": "head_sliding"}
    with charts.chart(path, panels=2, size=(9.5, 4.2)) as all_axes:
        all_axes[1].sharey(all_axes[0])
        for axes, (title, kind) in zip(all_axes, panels.items(), strict=True):
            series = _series(outcomes, kind)
            for index, (label, rows) in enumerate(series.items()):
                plots.draw_perplexity(axes, rows, index, label)
            charts.log_x(axes, (row.length for rows in series.values() for row in rows), "window length in tokens")
            axes.set_title(title)
        charts.wide_range_y(all_axes[0], "perplexity on the first tokens")
        charts.legend_beside(all_axes[1])


def _plot_costs(outcomes: list[Outcome], path: Path) -> None:
    measured = [outcome for outcome in outcomes if outcome.cost]
    labels = [_label(outcome, outcomes) for outcome in measured]
    colours = [charts.series_style(index)["color"] for index in range(len(measured))]
    with charts.chart(path, panels=3, size=(9.5, 1.2 + 0.32 * len(measured))) as all_axes:
        for axes, (key, title, unit) in zip(all_axes, _COST_PANELS, strict=True):
            bars = axes.barh(labels, [getattr(outcome.cost, key) / unit for outcome in measured], color=colours)
            axes.bar_label(bars, fmt="%.3g", padding=2)
            axes.set(xlabel=title, xmargin=0.2, ylim=(len(measured) - 0.4, -0.6))
            axes.grid(axis="y", visible=False)
            axes.tick_params(labelleft=axes is all_axes[0])
