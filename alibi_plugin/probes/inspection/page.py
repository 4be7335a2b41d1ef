"""An inspection as one HTML file that needs no other."""

import base64
from importlib import resources
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from alibi_plugin.files import write_bytes, write_findings
from alibi_plugin.reporting import charts

PAGE, DATA = "report.html", "inspection.json"
FILES = (PAGE, DATA, "context.png", "heads.png")

_CURVES = {"gradient": "gradient", "rollout": "rollout", "rollout_with_residuals": "rollout with residuals"}
_EXAMPLE_TOKENS = 256


def write_report(inspection: dict[str, Any], folder: Path) -> None:
    images = {}
    for name, plot in (("context", _plot_context), ("heads", _plot_heads)):
        plot(inspection, folder / f"{name}.png")
        images[name] = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
    *tokens, predicted = inspection["example"]["tokens"][-_EXAMPLE_TOKENS - 1 :]
    shares = np.array(inspection["example"]["gradient"][-_EXAMPLE_TOKENS:])
    shaded = zip(tokens, shares, np.sqrt(shares / shares.max()), strict=True)
    template = jinja2.Template(
        resources.files(__package__).joinpath("report.html.jinja").read_text("utf-8"), autoescape=True
    )
    write_findings(folder / DATA, inspection)
    write_bytes(folder / PAGE, template.render(inspection, images=images, shaded=shaded, predicted=predicted).encode())


def _plot_context(inspection: dict[str, Any], path: Path) -> None:
    length = inspection["length"]
    with charts.chart(path, panels=2, size=(10, 3.6)) as (each_token, cumulative):
        for colour, (name, label) in zip(charts.COLOURS, _CURVES.items(), strict=False):
            shares = np.array(inspection["by_distance"][name])
            each_token.plot(np.arange(length, 0, -1), np.where(shares > 1e-12, shares, np.nan), color=colour)
            cumulative.plot(np.arange(1, length + 1), shares.cumsum(), color=colour, label=label)
        each_token.set(xlabel="position in the window", ylabel="share of the last prediction", yscale="log")
        charts.plain_numbers(each_token)
        cumulative.axvline(inspection["train_length"], color="grey", linestyle=":", label="training length")
        charts.log_x(cumulative, [2**power for power in range(length.bit_length())], "nearest tokens")
        cumulative.set(ylabel="their share", ylim=(0, 1.02))
        charts.legend_beside(cumulative)


def _plot_heads(inspection: dict[str, Any], path: Path) -> None:
    heads = inspection["heads"]
    with charts.chart(path, size=(10, 3.2)) as (axes,):
        names = {"mean_distance": "mean distance", "tokens_for_99_percent": "99% of the weight"}
        for index, (name, label) in enumerate(names.items()):
            points = [
                (head["layer"] - 0.4 + 0.8 * head["head"] / (heads[-1]["head"] + 1), head[name]) for head in heads
            ]
            if shown := [point for point in points if point[1]]:
                style = charts.series_style(index)
                axes.plot(*zip(*shown, strict=True), style["marker"], color=style["color"], label=label)
        axes.axhline(inspection["length"], color="grey", linestyle=":", label="window length")
        axes.set(xlabel="layer, with its heads side by side", xticks=range(1, heads[-1]["layer"] + 1))
        charts.wide_range_y(axes, "tokens")
        charts.legend_beside(axes)
