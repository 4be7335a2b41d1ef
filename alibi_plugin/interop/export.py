"""Writes a checkpoint in another tool's format, and checks on a sample text that the tool gives the same numbers."""

import math
import pkgutil
import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.attention.bias import geometric_slopes
from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import built_aside, check_writable
from alibi_plugin.interop.formats import FORMATS
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.options import DEFAULT_BACKEND, SPECIALS, flag
from alibi_plugin.text.codec import TextCodec

SCORED = 32  # of the sample's last positions

_TOLERANCE = 1e-3  # of their mean difference, in nats
_APPROXIMATE_TOLERANCE = 5e-3
_MOST_BEYOND = 512  # tokens of the sample past the training length
_LONGEST_SAMPLED = 4096  # of training lengths; a pretrained model's may take an hour to read
_LINES = ("It was 7 o'clock, and “naïve” cafés—all 1,024—shut.", "  Two  spaces,\ta tab ", "", "東京 🙂 Ⅳ", "a <b> c")


class ToolOutput(NamedTuple):
    ids: list[int]  # of the whole text
    logits: Tensor  # (up to SCORED, V), at its last positions


class Tool(NamedTuple):
    name: str
    find: Callable[[], object]  # returns None if it is not installed
    remedy: str  # for that
    run: Callable[[Path, str], ToolOutput]  # on an export and a text


def transformers_tool(run: Callable[[Path, str], ToolOutput]) -> Tool:
    return Tool("transformers", lambda: find_spec("transformers"), "the extra `transformers` has it", run)


@dataclass(frozen=True, kw_only=True)
class Format:
    # It holds the settings that have one of these names among their `formats` in network/config.py: "plain" for a plain
    # ALiBi model, and a name of its own for any more. None is for a format that carries our network's own code.
    holds: tuple[str, ...] | None
    write: Callable[[Checkpoint, Transformer, Path], None]  # it makes the path, or raises a UserError
    tool: Tool | None = None  # the program that reads the format, in which each export is checked
    is_folder: bool = True
    normalises_text: bool = True  # the tool treats accents and unknown words as we do
    approximates: tuple[str, ...] = ()  # the activations that the tool does not compute exactly


def export(checkpoint: Checkpoint, format_name: str, destination: Path) -> str:
    """Returns a line on what the check found. The export takes its name only after that check."""
    format: Format = pkgutil.resolve_name(FORMATS[format_name])
    _check_destination(destination, format)
    if format.holds is not None and (setting := _first_not_held(checkpoint.config, format.holds)):
        raise cannot_hold(setting)
    network = checkpoint.network(attention_backend=DEFAULT_BACKEND)
    tolerance = _APPROXIMATE_TOLERANCE if network.config.activation_fn in format.approximates else _TOLERANCE
    with built_aside(destination) as aside:
        format.write(checkpoint, network, aside)
        if (tool := format.tool) is None:
            return "not checked, since no program runs this format"
        if tool.find() is None:
            return f"not checked, since {tool.name} is not installed; {tool.remedy}"
        text = sample_text(
            network.config, checkpoint.codec, network.embed_positions.max_length, as_written=not format.normalises_text
        )
        return check_in_tool(network, checkpoint.codec, text, tool.name, partial(tool.run, aside), tolerance)


def cannot_hold(what: str) -> UserError:
    return UserError(f"this format can't hold a model with {what}; use --format transformers")


def _check_destination(path: Path, format: Format) -> None:
    is_empty_folder = format.is_folder and path.is_dir() and not any(path.iterdir())
    if path.is_symlink() or (path.exists() and not is_empty_folder):
        raise UserError(f"{path} already exists; choose a new name for --out")
    if is_empty_folder and path.samefile("."):
        raise UserError("an export is renamed into place, so it can't be the current folder; name one inside it")
    check_writable(path / "file" if is_empty_folder else path, "--out")


def _first_not_held(config: NetworkConfig, holds: tuple[str, ...]) -> str | None:
    """A setting, as it is typed."""
    if config.slopes == geometric_slopes(config.heads):
        config = replace(config, alibi_slopes=None)
    for name in config.beyond_format(*holds):
        value = getattr(config, name)
        return flag(name) if value is True else f"{flag(name)} {value}"
    return None


def sample_text(config: NetworkConfig, codec: TextCodec, limit: int | None, as_written: bool = False) -> str:
    """Awkward lines and random words, for longer than the training length if the model's `limit` allows that.

    For a tool that takes text `as_written`, it has only lines that need no normalising.
    """
    trained = min(config.tokens_per_sample, _LONGEST_SAMPLED)
    wanted = trained + min(trained, _MOST_BEYOND)
    words = sorted({*range(len(SPECIALS), len(codec.symbols))} - {*config.fillers})
    draw = random.Random(0)
    drawn = (codec.decode(draw.choices(words, k=6)) for _ in range(20 * wanted))
    text, tokens = "", 0
    for line in (each for each in chain(_LINES, drawn) if _suits(each, codec, as_written)):
        text += line + "\n"
        tokens += len(codec.prompt_ids(line + "\n"))
        if tokens > wanted:
            break
    while len(codec.prompt_ids(text)) >= (limit or math.inf):
        text = text[: len(text) * 9 // 10]
    return text.rstrip()


def _suits(line: str, codec: TextCodec, as_written: bool) -> bool:
    if not line.replace("\t", " ").isprintable() or "<pad>" in line:
        return False
    ids = codec.prompt_ids(line)
    return not as_written or (codec.unknown_id not in ids and codec.decode(ids) == line)


@torch.inference_mode()
def check_in_tool(
    network: Transformer,
    codec: TextCodec,
    text: str,
    tool: str,
    run: Callable[[str], ToolOutput],
    tolerance: float = _TOLERANCE,
) -> str:
    """Returns a line for the user. A difference beyond rounding is an error."""
    outcome = "so nothing was written; use another format, or the model as it is"
    try:
        theirs = run(text)
    except UserError:
        raise
    except Exception as error:  # a user's own position method runs there, and may raise anything
        raise UserError(f"{tool} fails on a sample text ({first_line(error)[:160]}), {outcome}") from error
    ids = [network.config.start_token, *codec.prompt_ids(text)]
    if theirs.ids != ids:
        raise UserError(f"{tool} cuts a sample text into other tokens, {outcome}")
    ours = network.predict(torch.tensor([ids]), last=len(theirs.logits)).log_probs()[0]
    differences = (theirs.logits.double().log_softmax(-1) - ours).abs()
    mean = float((differences * ours.exp()).sum(1).mean())
    if not mean <= tolerance:
        raise UserError(f"log-probabilities in {tool} differ by {mean:.1e} on a sample text, {outcome}")
    return (
        f"checked in {tool} on {len(ids):,} tokens: the same ids, and log-probabilities that differ by "
        f"{mean:.1e} on average and {differences.max():.1e} at most"
    )
