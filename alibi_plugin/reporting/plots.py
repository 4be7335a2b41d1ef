"""The plots of `eval`, `context` and `compare`."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from alibi_plugin.evaluation.context import ContextResult, change
from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.aggregate import count_texts, grouped

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Series = Mapping[str, Sequence[Result]]  # by label; rows of one length are seeds, and are averaged


def by_checkpoint(results: list[Row]) -> dict[str, list[Row]]:
    """Labelled by method, and by file too where that doesn't tell them apart."""
    series = grouped(results, lambda row: row.method + f", trained at {row.trained_at}" * bool(row.train_length))
    if len(series) == len({result.checkpoint for result in results}):
        return series
    numbers = {name: index for index, name in enumerate(dict.fromkeys(each.checkpoint for each in results), 1)}
    return grouped(results, lambda result: f"{numbers[result.checkpoint]}. {result.method} ({result.checkpoint[-40:]})")


def plot_perplexity(series: Series, path: Path) -> None:
    """In bits per byte instead, where the models' tokens differ."""
    rows = [row for each in series.values() for row in each]
    tokens_differ = count_texts(rows, per_token=True) > 1
    in_bits = tokens_differ and all(row.bits_per_byte for row in rows if row.tokens)
    advice = "not comparable: the tokens differ" if tokens_differ and not in_bits else "lower is better"
    with charts.chart(path) as (axes,):
        for index, (label, each) in enumerate(series.items()):
            (_draw_bits if in_bits else draw_perplexity)(axes, each, index, label)
        for length in {row.train_length for row in rows if 0 < row.train_length <= max(each.length for each in rows)}:
            axes.axvline(length, color="grey", linestyle=":")
        modes = " and ".join(sorted({row.mode for row in rows}))
        charts.log_x(axes, (row.length for row in rows), f"window length in tokens ({modes})")
        charts.wide_range_y(axes, f"{'bits per byte' if in_bits else 'perplexity'} ({advice})")
        charts.legend_beside(axes)


def draw_perplexity(axes: Axes, rows: Sequence[Result], index: int, label: str | None, linestyle: str = "-") -> None:
    points = [(row.length, row.perplexity, row.interval) for row in rows if row.perplexity and not row.beyond_text]
    charts.draw_curve(axes, points, index, label, linestyle)


def _draw_bits(axes: Axes, rows: Sequence[Result], index: int, label: str) -> None:
    points = [
        (row.length, row.bits_per_byte, [row.bits_per_byte * math.log(each) / row.nll for each in row.interval or ()])
        for row in rows
        if row.bits_per_byte and row.nll and not row.beyond_text
    ]
    charts.draw_curve(axes, points, index, label)


def plot_loss_by_position(series: Series, path: Path) -> None:
    with charts.chart(path) as (axes,):
        draw_loss_by_position(axes, series)
        charts.legend_beside(axes)


def draw_loss_by_position(axes: Axes, series: Series) -> None:
    """Each series in its longest window."""
    edges: list[int] = []
    for index, (label, rows) in enumerate(series.items()):
        longest = max((row.length for row in rows if row.loss_by_position), default=0)
        bins = [each for row in rows if row.length == longest for each in row.loss_by_position]
        if bins:
            points = [(each["last"], each["nll"], each.get("interval")) for each in bins]
            charts.draw_curve(axes, points, index, f"{label}, at {bins[-1]['last']:,}")
            edges += [each["last"] for each in bins]
    charts.log_x(axes, edges, "position in the window (each point: from the previous one up to here)")
    axes.set_ylabel("loss in nats per token")


def plot_context(series: Mapping[str, Sequence[ContextResult]], path: Path) -> None:
    rows = [row for each in series.values() for row in each if row.tokens]
    with charts.chart(path, panels=2, rows=2, size=(10.5, 7.6)) as (same, by_position, bigrams, span):
        for index, (label, each) in enumerate(series.items()):
            charts.draw_curve(same, _points(each, "gain", change), index, label)
            charts.draw_curve(same, _points(each, "control_gain", change), index, linestyle=":")
            charts.draw_curve(bigrams, _points(each, "far_bigram_gain"), index)
            charts.draw_curve(span, _points(each, "repeat_gain", along="repeat_gap"), index)
        draw_loss_by_position(by_position, series)
        same.set(title="The same targets (dotted: the control)", ylabel="change in perplexity, %")
        by_position.set(title="Loss by position", xlabel="position in the longest window")
        shortest = min(row.length for row in rows)
        bigrams.set(title=f"Targets whose bigram was last over {shortest} tokens back", ylabel="nats gained")
        span.set(title="A repeated span", ylabel="nats gained over a new span")
        for axes in (same, bigrams):
            charts.log_x(axes, (row.length for row in rows), "tokens of context")
        charts.log_x(span, (row.repeat_gap or 1 for row in rows), "tokens between the two")
        for axes in (same, bigrams, span):
            axes.axhline(0, color="grey", linewidth=0.8)
        charts.legend_below(same)


def _points(
    rows: Sequence[ContextResult], name: str, scaled: Callable[[float], float] = float, along: str = "length"
) -> list[charts.Point]:
    measured = [row for row in rows if getattr(row, name) is not None]
    return [
        (getattr(row, along), scaled(getattr(row, name)), [*map(scaled, getattr(row, f"{name}_interval") or ())])
        for row in measured
    ]
