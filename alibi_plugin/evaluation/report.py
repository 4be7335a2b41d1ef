"""Results as a table and as plots."""

from __future__ import annotations

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.output import charts
from alibi_plugin.output.tables import interval, number, print_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes

logger = logging.getLogger(__name__)

Key = TypeVar("Key", bound=Hashable)
Series = Mapping[str, Sequence[Result]]  # by label; rows of one length are seeds, and are averaged


def print_results(results: list[Result]) -> None:
    print_table([_cells(result) for result in results], text_columns=2)
    warn_of_notes(results)


def warn_of_notes(results: Sequence[Result]) -> None:
    for text in dict.fromkeys(result.cache["chosen_on"] for result in results if result.cache):
        if text:
            logger.info("the cache's sharpness and share were chosen on %s", text)
    for note in dict.fromkeys(result.note for result in results if result.note):
        logger.warning("%s", note)


def _cells(result: Result) -> dict[str, str]:
    return {
        "checkpoint": result.checkpoint,
        "position": result.method,
        "trained": result.trained_at * bool(result.train_length),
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
        "cache": cache_cell(result),
        "tokens/s": number(result.tokens_per_second, 0),
    }


def cache_cell(result: Result) -> str:
    """As --cache-settings takes them."""
    return "{sharpness:g},{share:g}".format(**result.cache) if result.cache else ""


def grouped(results: Iterable[Row], label: Callable[[Row], Key]) -> dict[Key, list[Row]]:
    series: dict[Key, list[Row]] = defaultdict(list)
    for result in results:
        series[label(result)].append(result)
    return series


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
    scored = [row for row in rows if row.tokens]
    in_bits = len({row.data_sha256 for row in scored}) > 1 and all(row.bits_per_byte for row in scored)
    with charts.chart(path) as (axes,):
        for index, (label, each) in enumerate(series.items()):
            (_draw_bits if in_bits else draw_perplexity)(axes, each, index, label)
        for length in {row.train_length for row in rows if 0 < row.train_length <= max(each.length for each in rows)}:
            axes.axvline(length, color="grey", linestyle=":")
        modes = " and ".join(sorted({row.mode for row in rows}))
        charts.log_x(axes, (row.length for row in rows), f"window length in tokens ({modes})")
        charts.wide_range_y(axes, f"{'bits per byte' if in_bits else 'perplexity'} (lower is better)")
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
