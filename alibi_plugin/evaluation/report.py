"""Results as a table and as plots."""

import logging
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes

from alibi_plugin.evaluation.results import Result
from alibi_plugin.output import charts
from alibi_plugin.output.tables import interval, number, print_table

logger = logging.getLogger(__name__)

Series = dict[str, list[Result]]  # by label; rows of one length are seeds, and are averaged


def print_results(results: list[Result]) -> None:
    print_table([_cells(result) for result in results], text_columns=2)
    warn_of_notes(results)


def warn_of_notes(results: list[Result]) -> None:
    for note in dict.fromkeys(result.note for result in results if result.note):
        logger.warning("%s", note)


def _cells(result: Result) -> dict[str, str]:
    window = f", window {result.attention_window}" if result.attention_window else ""
    return {
        "checkpoint": result.checkpoint,
        "position": result.position + window + (", interpolated" if result.interpolated_slopes else ""),
        "trained": str(result.train_length),
        "length": f"{result.length}{' (beyond the text)' * result.beyond_text}",
        "stride": str(result.stride or "stream"),
        "tokens": number(result.tokens or None, 0),
        "perplexity": number(result.perplexity) or "n/a",
        "95% interval": interval(result.interval, 1),
        "÷ first": number(result.ratio_to_first, 3),
        "paired 95%": interval(result.ratio_interval, 3),
        "per word": number(result.word_perplexity, 1),
        "bits/byte": number(result.bits_per_byte, 3),
        "unknown": f"{result.unknown_rate:.2%}" if result.unknown_rate else "",
        "tokens/s": number(result.tokens_per_second, 0),
    }


def grouped(results: list[Result], label: Callable[[Result], str]) -> Series:
    series: Series = defaultdict(list)
    for result in results:
        series[label(result)].append(result)
    return series


def by_checkpoint(results: list[Result]) -> Series:
    """Labelled by method, and by file too where that doesn't tell them apart."""
    series = grouped(results, lambda result: f"{result.position}, trained at {result.train_length}")
    if len(series) == len({result.checkpoint for result in results}):
        return series
    numbers = {name: index for index, name in enumerate(dict.fromkeys(each.checkpoint for each in results), 1)}
    return grouped(
        results, lambda result: f"{numbers[result.checkpoint]}. {result.position} ({result.checkpoint[-40:]})"
    )


def plot_perplexity(series: Series, path: Path) -> None:
    rows = [row for each in series.values() for row in each]
    with charts.chart(path) as (axes,):
        for index, (label, each) in enumerate(series.items()):
            draw_perplexity(axes, each, index, label)
        for length in {row.train_length for row in rows}:
            axes.axvline(length, color="grey", linestyle=":")
        modes = " and ".join(sorted({row.mode for row in rows}))
        charts.log_x(axes, (row.length for row in rows), f"window length in tokens ({modes})")
        charts.wide_range_y(axes, "perplexity (lower is better)")
        charts.legend_beside(axes)


def draw_perplexity(axes: Axes, rows: list[Result], index: int, label: str | None, linestyle: str = "-") -> None:
    """The mean over seeds, with their range shaded."""
    by_length = defaultdict(list)
    for row in rows:
        if row.perplexity is not None and not row.beyond_text:
            by_length[row.length].append(row.perplexity)
    lengths, style = sorted(by_length), charts.series_style(index)
    low, mean, high = ([float(of(by_length[length])) for length in lengths] for of in (np.min, np.mean, np.max))
    axes.plot(lengths, mean, label=label, linestyle=linestyle, color=style["color"], marker=style["marker"])
    axes.fill_between(lengths, low, high, color=style["color"], alpha=0.18, linewidth=0)


def plot_loss_by_position(series: Series, path: Path) -> None:
    """Each series in its longest window."""
    with charts.chart(path) as (axes,):
        edges: list[int] = []
        for index, (label, rows) in enumerate(series.items()):
            scored = [row for row in rows if row.loss_by_position]
            longest = max((row.length for row in scored), default=0)
            curves = [row.loss_by_position for row in scored if row.length == longest]
            if curves:
                ends = [int(each["last"]) for each in curves[0]]
                nll = np.mean([[each["nll"] for each in curve] for curve in curves], axis=0)
                style = charts.series_style(index)
                axes.plot(ends, nll, label=f"{label}, at {ends[-1]:,}", color=style["color"], marker=style["marker"])
                edges += ends
        charts.log_x(axes, edges, "position in the window (each point: from the previous one up to here)")
        axes.set_ylabel("loss in nats per token")
        charts.legend_beside(axes)
