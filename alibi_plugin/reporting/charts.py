"""The look that all plots share."""

from __future__ import annotations

import io
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Any

from alibi_plugin.errors import UserError
from alibi_plugin.files import check_writable, write_bytes

if TYPE_CHECKING:  # scoring must work without matplotlib
    from matplotlib.axes import Axes

FORMATS = (".png", ".svg", ".pdf")

# Okabe and Ito's colours, which readers with colour blindness can tell apart, and two more.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#777777", "#000000", "#882255")
MARKERS = "os^vDPX*h"

Point = tuple[float, float, Sequence[float] | None]  # x, y, and the ends of y's interval

_STYLE: dict[Any, Any] = {
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "grid.alpha": 0.25,
    "legend.frameon": False,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
    "svg.fonttype": "none",
    "text.parse_math": False,  # a $ in a user's file name stays a $
}


def check_plot_path(path: Path, flag: str = "--plot") -> None:
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"{flag} {path} has no known format; end the name with {', '.join(FORMATS)}")
    if not find_spec("matplotlib"):
        raise UserError(
            f"{flag} needs matplotlib; install it, or save --json and give that to `alibi-lm report` elsewhere"
        )
    check_writable(path, flag)


@contextmanager
def chart(
    path: Path, panels: int = 1, size: tuple[float, float] = (7.5, 4.2), rows: int = 1, style: Any = None
) -> Iterator[list[Axes]]:
    """Yields the axes, row by row, and saves the figure when they are drawn."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(_STYLE | (style or {})):
        figure = Figure(figsize=size, dpi=130, layout="constrained")
        yield list(figure.subplots(rows, panels, squeeze=False).flat)
        image = io.BytesIO()
        figure.savefig(image, format=path.suffix[1:].lower())
    write_bytes(path, image.getvalue())


def series_style(index: int) -> dict[str, str]:
    return {"color": COLOURS[index % len(COLOURS)], "marker": MARKERS[index % len(MARKERS)]}


def draw_curve(
    axes: Axes, points: Iterable[Point], index: int, label: str | None = None, linestyle: str = "-", marked: bool = True
) -> None:
    """A line, with the points' intervals as a band."""
    points, style = sorted(points, key=lambda point: point[0]), series_style(index)
    xs = [x for x, _, _ in points]
    marker = style["marker"] if marked and linestyle == "-" else None
    axes.plot(xs, [y for _, y, _ in points], label=label, linestyle=linestyle, color=style["color"], marker=marker)
    low, high = ([end(interval or [y]) for _, y, interval in points] for end in (min, max))
    # Where bands overlap their faint fills mix, so each has an edge in its own colour.
    face, edge = ((style["color"], alpha * (1 if linestyle == "-" else 0.5)) for alpha in (0.07, 0.5))
    axes.fill_between(xs, low, high, facecolor=face, edgecolor=edge if low != high else "none", linewidth=0.5)


def mark_training_lengths(axes: Axes, lengths: Iterable[int]) -> None:
    for length in {each for each in lengths if 0 < each <= axes.dataLim.x1}:
        axes.axvline(length, color="grey", linestyle=":", linewidth=0.9)
        place: Any = {"xycoords": ("data", "axes fraction"), "xytext": (-1, 0), "textcoords": "offset points"}
        axes.annotate("trained", (length, 1), color="grey", size="small", rotation=90, va="top", ha="right", **place)


def log_x(axes: Axes, ticks: Iterable[int], label: str) -> None:
    values = sorted(set(ticks))
    shown = values[:: -(-len(values) // 10)] if values else []
    if values and not axes.dataLim.x1 > 0:
        axes.set_xlim(values[0] / 2, values[-1] * 2)  # an empty panel's own limits have no logarithm
    axes.set_xscale("log", base=2)
    axes.set_xticks(shown, [f"{value:,}" for value in shown])
    axes.xaxis.set_minor_formatter("")
    axes.set_xlabel(label)


def wide_range_y(axes: Axes, label: str) -> None:
    """A logarithmic scale with plain numbers, if the values span more than a factor of 3."""
    from matplotlib.ticker import LogLocator

    low, high = axes.dataLim.intervaly
    if low > 0 and high > 3 * low:
        axes.set_yscale("log")
        axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5) if high < 100 * low else (1,)))
        plain_numbers(axes)
    axes.set_ylabel(label)


def plain_numbers(axes: Axes) -> None:
    """For a logarithmic y axis, whose usual labels are the mathematical markup that the style turns off."""
    axes.yaxis.set_major_formatter("{x:,g}")
    axes.yaxis.set_minor_formatter("")


def legend_beside(axes: Axes) -> None:
    lines, labels = axes.get_legend_handles_labels()
    axes.legend(lines, [fill(label, 28) for label in labels], loc="upper left", bbox_to_anchor=(1, 1))


def legend_below(axes: Axes) -> None:
    """Of these axes' curves, under the whole figure."""
    lines, labels = axes.get_legend_handles_labels()
    axes.figure.legend(lines, [fill(label, 36) for label in labels], loc="outside lower center", ncols=3)
