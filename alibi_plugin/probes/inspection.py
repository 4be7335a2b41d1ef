"""What a trained language model attends to in real text, as numbers and as one HTML page that needs no other file."""

import base64
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from alibi_plugin.attention import Call, DecayBias
from alibi_plugin.attention.backends.reference import attention_weights
from alibi_plugin.attention.bias import distances
from alibi_plugin.attention.reach import call_reach
from alibi_plugin.errors import UserError
from alibi_plugin.files import write_bytes, write_findings
from alibi_plugin.network import Transformer
from alibi_plugin.network.layer import narrowest
from alibi_plugin.probes import measures
from alibi_plugin.probes.settings import FORMAT_VERSION, MAX_INSPECTED
from alibi_plugin.progress import progress
from alibi_plugin.reporting import charts

PAGE, DATA = "report.html", "inspection.json"
FILES = (PAGE, DATA, "context.png", "heads.png")

_CURVES = ("gradient", "rollout", "rollout_with_residuals")
_EXAMPLE_TOKENS = 256


def inspect_model(
    network: Transformer, symbols: list[str], ids: np.ndarray, length: int, windows: int
) -> dict[str, Any]:
    """Means over `windows` windows spread evenly through the text. Curves run by distance from the last token."""
    longest = min(MAX_INSPECTED, len(ids) - 1)
    if not 2 <= length <= longest:
        raise UserError(f"--length must be from 2 to {longest:,} for this text, not {length:,}")
    network.check_length(length)
    network.embed_tokens.requires_grad_(True)  # the gradient is taken at the embeddings, even if they were frozen
    starts = np.unique(np.linspace(0, len(ids) - length - 1, windows).astype(int))
    measured = []
    with progress("inspecting", len(starts)) as advance:
        for start in starts:
            text = torch.tensor(ids[start : start + length + 1].astype(np.int64), device=network.device)
            measured.append(_measure(network, text))
            advance(1)
    mean = {name: torch.stack([each[name] for each in measured]).mean(0).cpu() for name in measured[0]}
    if not mean["gradient"].isfinite().all():
        raise UserError("the model's gradients are not finite; it has diverged, or needs --dtype float32")
    return {
        "format_version": FORMAT_VERSION,
        "position": network.config.position,
        "train_length": network.config.tokens_per_sample,
        "length": length,
        "windows": len(starts),
        "receptive_field": _tokens_for_99_percent(mean["gradient"]),
        "gradient_beyond_training_length": mean["gradient"][network.config.tokens_per_sample :].sum().item(),
        "uniform_sink": mean["uniform_sink"][0].item(),
        "heads": _heads(mean, reach=torch.stack([each["reach"] for each in measured]).amax(0)),
        "kv_cache": _kv_cache(network),
        "by_distance": {name: mean[name].tolist() for name in _CURVES},
        "example": {  # the last window
            "tokens": [symbols[token] for token in text.tolist()],
            "gradient": measured[-1]["gradient"].flip(0).tolist(),
        },
    }


def _kv_cache(network: Transformer) -> dict[str, Any]:
    """For one text in generation. The limits are None for layers that keep every token."""
    config, layers = network.config, zip(network.layers, network.lasting_reaches(), strict=True)
    in_layer = 2 * config.key_heads * config.head_width * network.dtype.itemsize
    kept = [narrowest(layer.self_attn.window, reach) for layer, reach in layers]
    most = sum(filter(None, kept)) * in_layer if all(kept) else None
    return {"bytes_per_token": in_layer * len(kept), "most_tokens": kept, "most_bytes": most}


def describe_kv_cache(kv_cache: dict[str, Any]) -> str:
    kilobytes, kept = kv_cache["bytes_per_token"] / 1e3, kv_cache["most_tokens"]
    size = f"In generation, keys and values take {kilobytes:,.2f} kB a token"
    if not any(kept):
        return f"{size}, and all tokens are kept."
    tokens, growing = max(filter(None, kept)), kept.count(None)
    if growing:
        later = f"{kilobytes * growing / len(kept):,.2f} kB a token after {tokens:,} tokens"
        return f"{size} at first, and {later}: all tokens are kept in {growing} of the {len(kept)} layers."
    return f"{size}, and level off at {kv_cache['most_bytes'] / 1e6:,.3f} MB: no layer keeps over {tokens:,} tokens."


def _tokens_for_99_percent(by_distance: Tensor) -> int:
    """How many of the nearest tokens hold that much of the total."""
    return int((by_distance.cumsum(0) < 0.99 * by_distance.sum()).sum()) + 1


def _measure(network: Transformer, text: Tensor) -> dict[str, Tensor]:
    hiddens: list[Tensor] = []
    calls: list[Call] = []
    with torch.enable_grad():
        prediction = network.predict(network.as_window(text[None, :-1]), hiddens=hiddens, observer=calls.append)
        layers = [_measure_layer(call) for call in calls]
        only_last = F.pad(text[None, -1:], (len(text) - 2, 0), value=network.config.pad_id)
        (gradient,) = torch.autograd.grad(prediction.loss(only_last), hiddens[0])
    norms = gradient[0].double().norm(dim=-1).flip(0)  # the receptive field of Chi et al., arXiv 2212.10356
    averaged = [layer.pop("head_average") for layer in layers]
    return {name: torch.stack([layer[name] for layer in layers]) for name in layers[0]} | {
        "gradient": norms / norms.sum(),
        "rollout": measures.rollout(averaged).flip(0),
        "rollout_with_residuals": measures.rollout(averaged, residual=True).flip(0),
    }


@torch.no_grad()
def _measure_layer(call: Call) -> dict[str, Tensor]:
    weights = attention_weights(call)[0]
    heads, length, _ = weights.shape
    # Only the later half of the queries, since the earlier ones have no distant keys to attend to.
    later = weights[:, length // 2 :]
    distance = distances(slice(length // 2, length), slice(0, length), weights.device).clamp(min=0).flatten()
    visible = measures.visibility(call)
    return {
        "by_distance": weights.new_zeros(heads, length).index_add_(1, distance, later.flatten(1)) / later.size(1),
        "sink": measures.sink_scores(weights, visible)[:, 0],
        "uniform_sink": measures.uniform_sink_scores(visible)[0],
        "reach": torch.tensor(call_reach(call)),
        "slope": _slopes(call),
        "head_average": weights.mean(0),
    }


def _slopes(call: Call) -> Tensor:
    """(H,): a decay's mean fall from token to token, and NaN for any other bias."""
    if isinstance(call.bias, DecayBias):
        return -call.bias.levels[0].diff().mean(1).cpu()
    slopes = None if call.bias is None else call.bias.slopes
    return torch.as_tensor([torch.nan] * call.q.size(1) if slopes is None else slopes, dtype=torch.float64).cpu()


def _heads(mean: dict[str, Tensor], reach: Tensor) -> list[dict[str, Any]]:
    return [
        {
            "layer": layer + 1,
            "head": head + 1,
            "slope": None if mean["slope"][layer, head].isnan() else mean["slope"][layer, head].item(),
            "mean_distance": (weights * torch.arange(len(weights))).sum().item(),
            "tokens_for_99_percent": _tokens_for_99_percent(weights),
            "reach": int(reach[layer, head].ceil()) if reach[layer, head].isfinite() else None,
            "sink": mean["sink"][layer, head].item(),
        }
        for layer, by_head in enumerate(mean["by_distance"])
        for head, weights in enumerate(by_head)
    ]


def write_report(inspection: dict[str, Any], folder: Path) -> None:
    images = {}
    for name, plot in (("context", _plot_context), ("heads", _plot_heads)):
        plot(inspection, folder / f"{name}.png")
        images[name] = base64.b64encode((folder / f"{name}.png").read_bytes()).decode()
    *tokens, predicted = inspection["example"]["tokens"][-_EXAMPLE_TOKENS - 1 :]
    shares = np.array(inspection["example"]["gradient"][-_EXAMPLE_TOKENS:])
    shaded = zip(tokens, shares, np.sqrt(shares / shares.max()), strict=True)
    template = jinja2.Template(Path(__file__).with_name("report.html.jinja").read_text("utf-8"), autoescape=True)
    write_findings(folder / DATA, inspection)
    kv_cache = describe_kv_cache(inspection["kv_cache"])
    page = template.render(inspection, images=images, shaded=shaded, predicted=predicted, kv_cache=kv_cache)
    write_bytes(folder / PAGE, page.encode())


def _plot_context(inspection: dict[str, Any], path: Path) -> None:
    length = inspection["length"]
    with charts.chart(path, panels=2, size=(10, 3.6)) as (each_token, cumulative):
        for colour, name in zip(charts.COLOURS, _CURVES, strict=False):
            shares = np.array(inspection["by_distance"][name])
            each_token.plot(np.arange(length, 0, -1), np.where(shares > 1e-12, shares, np.nan), color=colour)
            cumulative.plot(np.arange(1, length + 1), shares.cumsum(), color=colour, label=name.replace("_", " "))
        each_token.set(xlabel="position in the window", ylabel="share of the last prediction", yscale="log")
        charts.plain_numbers(each_token)
        cumulative.axvline(inspection["train_length"], color="grey", linestyle=":", label="training length")
        charts.log_x(cumulative, [2**power for power in range(length.bit_length())], "nearest tokens")
        cumulative.set(ylabel="their share", ylim=(0, 1.02))
        charts.legend_beside(cumulative)


def _plot_heads(inspection: dict[str, Any], path: Path) -> None:
    heads = inspection["heads"]
    places = [head["layer"] - 0.4 + 0.8 * head["head"] / (heads[-1]["head"] + 1) for head in heads]
    labels = {"mean_distance": "mean distance", "tokens_for_99_percent": "99% of the weight"}
    with charts.chart(path, size=(10, 3.2)) as (axes,):
        for index, (name, label) in enumerate(labels.items()):
            values = [head[name] or np.nan for head in heads]  # a logarithmic axis has no 0
            axes.plot(places, values, linestyle="", label=label, **charts.series_style(index))  # type: ignore[arg-type]
        axes.axhline(inspection["length"], color="grey", linestyle=":", label="window length")
        axes.set(xlabel="layer, with its heads side by side", xticks=range(1, heads[-1]["layer"] + 1))
        charts.wide_range_y(axes, "tokens")
        charts.legend_beside(axes)
