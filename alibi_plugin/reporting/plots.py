"""Every plot of `eval`, `context`, `compare`, `demo` and `report`."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING

from alibi_plugin.evaluation.results import Needle, Result
from alibi_plugin.reporting import charts
from alibi_plugin.reporting.aggregate import (
    Curves,
    Models,
    by_model,
    count_texts,
    curves,
    grouped,
    has_seeds,
    over_seeds,
)
from alibi_plugin.reporting.training_curves import Runs, course, lengths_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DASHES = ("-", (0, (4, 1.5)), (0, (1, 1.2)), (0, (5, 1.2, 1, 1.2)))  # with the markers, these do without colour
_LABEL_CHARACTERS_AN_INCH = 18
_COURSES = (("tokens", "training tokens, millions", 1e6), ("seconds", "training time, minutes", 60))
_PAPER_STYLE = {
    "font.size": 8,
    "legend.fontsize": 7,
    "lines.linewidth": 1.1,
    "lines.markersize": 3.5,
    "savefig.dpi": 300,
    "svg.fonttype": "path",
}


def draw_curves(axes: Axes, found: Curves, x_label: str, linestyle: str = "-", text_bands: bool = True) -> None:
    """All bands have one meaning: they are over seeds if any curve has several, and otherwise over the text."""
    text_bands = text_bands and not has_seeds(found)
    for index, (label, curve) in enumerate(found.items()):
        points = [(x, at.mean, at.text_interval if text_bands else at.seed_interval) for x, at in curve.items() if at]
        charts.draw_curve(axes, points, index, label if linestyle == "-" else None, linestyle)
    charts.log_x(axes, (x for curve in found.values() for x in curve), x_label)


def plot_perplexity(rows: list[Result], path: Path) -> None:
    """In bits per byte instead, where the models' tokens differ."""
    metric, y_label = "perplexity", "perplexity (lower is better)"
    if count_texts(rows, metric) > 1:
        if all(row.bits_per_byte for row in rows if row.tokens):
            metric, y_label = "bits_per_byte", "bits per byte (lower is better)"
        else:
            y_label = "perplexity (not comparable: the tokens differ)"
    modes = " and ".join(sorted({row.mode for row in rows}))
    with charts.chart(path) as (axes,):
        draw_curves(axes, curves(by_model(rows, metric), metric), f"window length in tokens ({modes})")
        charts.mark_training_lengths(axes, (row.train_length for row in rows))
        charts.wide_range_y(axes, y_label)
        charts.legend_beside(axes)


def plot_loss_by_position(rows: list[Result], path: Path) -> None:
    with charts.chart(path) as (axes,):
        x_label = "position in the window (each point: from the previous one up to here)"
        _draw_loss_by_position(axes, by_model(rows), x_label)
        charts.legend_beside(axes)


def _draw_loss_by_position(axes: Axes, models: Models, x_label: str) -> None:
    """Each model in its longest window."""
    found: Curves = {}
    for label, rows in models.items():
        longest = max((row.length for row in rows if row.loss_by_position), default=0)
        seeds = {row.seed: row for row in rows if row.length == longest}.values()  # a copied checkpoint counts once
        bins = grouped((each for row in seeds for each in row.loss_by_position), lambda each: each["last"])
        found[f"{label}, at {max(bins, default=0):,}"] = {
            last: over_seeds([(each["nll"], each.get("interval")) for each in alike]) for last, alike in bins.items()
        }
    draw_curves(axes, found, x_label)
    charts.mark_training_lengths(axes, (row.train_length for rows in models.values() for row in rows))
    axes.set_ylabel("loss in nats per token")


def plot_context(rows: Sequence[Result], path: Path) -> None:
    models = by_model(row for row in rows if row.tokens)
    gaps = {row.length: getattr(row, "repeat_gap", 0) or 1 for row in rows if row.tokens}
    repeats = {
        label: {gaps[length]: estimate for length, estimate in curve.items()}
        for label, curve in curves(models, "repeat_gain").items()
    }
    with charts.chart(path, panels=2, rows=2, size=(10.5, 7.6)) as (same, by_position, bigrams, span):
        draw_curves(same, curves(models, "gain"), "tokens of context")
        draw_curves(same, curves(models, "control_gain"), "tokens of context", linestyle=":")
        same.set(title="The same targets (dotted: the control)", ylabel="change in perplexity, %")
        _draw_loss_by_position(by_position, models, "position in the longest window")
        by_position.set(title="Loss by position")
        draw_curves(bigrams, curves(models, "far_bigram_gain"), "tokens of context")
        bigrams.set(title=f"Targets whose bigram was last over {min(gaps)} tokens back", ylabel="nats gained")
        draw_curves(span, repeats, "tokens between the two")
        span.set(title="A repeated span", ylabel="nats gained over a new span")
        for axes in (same, bigrams, span):
            axes.axhline(0, color="grey", linewidth=0.8)
            charts.mark_training_lengths(axes, (row.train_length for row in rows))
        charts.legend_below(same)


def plot_needles(needles: list[Needle], path: Path) -> None:
    """A heat map of length by depth for each model. Lengths that a model can't take are blank."""
    models = grouped(needles, lambda each: each.checkpoint)
    lengths, depths = sorted({each.length for each in needles}), sorted({each.depth for each in needles})
    size = (1.2 + len(models) * max(3, 0.4 + 0.7 * len(lengths)), 1.4 + 0.45 * len(depths))
    with charts.chart(path, panels=len(models), size=size, style={"axes.grid": False}) as panels:
        for axes, (name, own) in zip(panels, models.items(), strict=True):
            grid = [[math.nan] * len(lengths) for _ in depths]
            for each in own:
                row, column = depths.index(each.depth), lengths.index(each.length)
                grid[row][column] = each.accuracy
                colour = "black" if each.accuracy > 0.55 else "white"
                axes.text(column, row, f"{each.accuracy:.0%}", ha="center", va="center", color=colour)
            image = axes.imshow(grid, cmap="viridis", vmin=0, vmax=1, aspect="auto")
            axes.set_xticks(range(len(lengths)), [f"{length:,}" for length in lengths])
            axes.set_yticks(range(len(depths)), [f"{depth:g}" for depth in depths])
            axes.set(title=fill(name, 30), xlabel="window length in tokens")
        panels[0].set_ylabel("depth of the first copy\n(0: start, 1: end)")
        panels[0].figure.colorbar(image, ax=panels, label="accuracy on the repeat", format="{x:.0%}")


def plot_strides(windows: list[Result], sliding: list[Result], path: Path) -> None:
    with charts.chart(path, panels=2, size=(9.5, 4.2)) as (left, right):
        right.sharey(left)
        for axes, rows, title in ((left, windows, "non-overlapping windows"), (right, sliding, "stride 1")):
            draw_curves(axes, curves(by_model(rows)), "window length in tokens")
            charts.mark_training_lengths(axes, (row.train_length for row in rows))
            axes.set_title(title)
        charts.wide_range_y(left, "perplexity on the first tokens")
        charts.legend_beside(right)


def plot_bars(labels: list[str], panels: dict[str, list[float]], path: Path) -> None:
    colours = [charts.series_style(index)["color"] for index in range(len(labels))]
    with charts.chart(path, panels=len(panels), size=(9.5, 1.2 + 0.32 * len(labels))) as all_axes:
        for axes, (title, values) in zip(all_axes, panels.items(), strict=True):
            axes.bar_label(axes.barh(labels, values, color=colours), fmt="%.3g", padding=2)
            axes.set(xlabel=title, xmargin=0.2, ylim=(len(labels) - 0.4, -0.6))
            axes.grid(axis="y", visible=False)
            axes.tick_params(labelleft=axes is all_axes[0])


def plot_for_paper(
    found: Curves, quantity: str, path: Path, inches: float, trained_at: set[int], from_zero: bool
) -> None:
    characters = int(inches * _LABEL_CHARACTERS_AN_INCH)
    columns = max(1, min(len(found), characters // (max(map(len, found)) + 6)))
    height = min(0.62 * inches, 2.8) + 0.16 * math.ceil(len(found) / columns)
    lengths = sorted({length for curve in found.values() for length in curve})
    with charts.chart(path, size=(inches, height), style=_PAPER_STYLE) as (axes,):
        draw_curves(axes, found, "", text_bands=False)
        for index, line in enumerate(axes.lines):
            line.set(linestyle=_DASHES[index % len(_DASHES)], markerfacecolor="white" if index % 2 else None)
        charts.log_x(axes, lengths[:: math.ceil(len(lengths) / int(2 * inches))], "length in tokens")
        charts.wide_range_y(axes, fill(quantity, 32))
        labels = [fill(label, characters - 12) for label in found]
        axes.figure.legend(axes.lines, labels, loc="outside lower center", ncols=columns, handlelength=3.2)
        charts.mark_training_lengths(axes, trained_at)
        if from_zero:
            axes.set_yscale("linear")
            axes.axhline(0, color="grey", linewidth=0.8)


def plot_training(models: dict[str, Runs], quantity: str, path: Path, inches: float) -> None:
    """A row of panels for each length: against tokens, and against time."""
    lengths = sorted({length for runs in models.values() for length in lengths_of(runs)})
    size = (inches, 0.28 * inches * len(lengths) + 0.3 + 0.16 * math.ceil(len(models) / 3))
    with charts.chart(path, panels=2, rows=len(lengths), size=size, style=_PAPER_STYLE) as panels:
        for axes, (length, (axis, x_label, unit)) in zip(panels, product(lengths, _COURSES), strict=True):
            for index, (label, runs) in enumerate(models.items()):
                points = [(x / unit, at.mean, at.seed_interval) for x, at in course(runs, length, axis)]
                charts.draw_curve(axes, points, index, label, marked=len(points) < 20)
            axes.set(xlabel=x_label, ylabel=f"{quantity} at {length:,}, nats")
            axes.locator_params("x", nbins=5)
        charts.legend_below(panels[0])
