"""Use of context as tables and as a plot."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from alibi_plugin.evaluation import report
from alibi_plugin.evaluation.context import ContextResult
from alibi_plugin.evaluation.statistics import Interval
from alibi_plugin.output import charts
from alibi_plugin.output.tables import interval, number, print_table


def change(gain: float) -> float:
    """Of the perplexity, in percent."""
    return 100 * math.expm1(-gain) + 0.0


def print_context(rows: list[ContextResult]) -> None:
    first = next(row for row in rows if row.tokens)
    print(f"The same targets after more and more context. Changes are in perplexity, from length {first.length}.")
    print_table([_name(row) | _same_targets(row) for row in rows], text_columns=2)
    print(f"\nIn the control, all but the nearest {first.length} tokens come from {first.control_data}.")
    print(f"\nCopying, in nats: targets whose bigram last stood over {first.length} tokens back, and a repeated span.")
    print_table([_name(row) | _copying(row) for row in rows if row.tokens], text_columns=2)
    print("\nLoss in nats by position, in the longest window. Each column has other targets.")
    print_table([_name(row) | _by_position(row) for row in rows if row.loss_by_position], text_columns=2)
    report.warn_of_notes(rows)


def _name(row: ContextResult) -> dict[str, str]:
    return {"checkpoint": row.checkpoint, "position": row.method, "length": str(row.length)}


def _same_targets(row: ContextResult) -> dict[str, str]:
    return {
        "targets": number(row.tokens or None, 0),
        "perplexity": number(row.perplexity) or "n/a",
        "bits/byte": number(row.bits_per_byte, 3),
        "change": _percent(row.gain),
        "paired 95%": _percent_interval(row.gain_interval),
        "control": _percent(row.control_gain),
        "control's 95%": _percent_interval(row.control_gain_interval),
        "÷ first": number(row.ratio_to_first, 3),
        "its 95%": interval(row.ratio_interval, 3),
        "cache": report.cache_cell(row),
    }


def _copying(row: ContextResult) -> dict[str, str]:
    return {
        "far bigrams": number(row.far_bigram_tokens, 0),
        "their loss": number(row.far_bigram_nll, 3),
        "their gain": number(row.far_bigram_gain, 3),
        "paired 95%": interval(row.far_bigram_gain_interval if row.gain else None, 3),
        "span's gap": number(row.repeat_gap, 0),
        "its loss": number(row.repeat_nll, 3),
        "gain over a new span": number(row.repeat_gain, 3),
        "its 95%": interval(row.repeat_gain_interval, 3),
    }


def _by_position(row: ContextResult) -> dict[str, str]:
    return {f"to {each['last']}": number(each["nll"]) for each in row.loss_by_position[-8:]}


def _percent(gain: float | None) -> str:
    return "" if gain is None else f"{change(gain):+.2f}%"


def _percent_interval(bounds: Interval | None) -> str:
    return "" if bounds is None or not any(bounds) else f"{_percent(bounds[1])} to {_percent(bounds[0])}"


def plot_context(series: Mapping[str, Sequence[ContextResult]], path: Path) -> None:
    rows = [row for each in series.values() for row in each if row.tokens]
    with charts.chart(path, panels=2, rows=2, size=(10.5, 7.6)) as (same, by_position, bigrams, span):
        for index, (label, each) in enumerate(series.items()):
            charts.draw_curve(same, _points(each, "gain", change), index, label)
            charts.draw_curve(same, _points(each, "control_gain", change), index, linestyle=":")
            charts.draw_curve(bigrams, _points(each, "far_bigram_gain"), index)
            charts.draw_curve(span, _points(each, "repeat_gain", along="repeat_gap"), index)
        report.draw_loss_by_position(by_position, series)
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
