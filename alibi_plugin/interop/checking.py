"""The sample on which a model is compared with its twin in another tool."""

import math
import random
from collections.abc import Callable
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.network import Transformer
from alibi_plugin.options import SPECIALS
from alibi_plugin.text.codec import TextCodec

SCORED = 32  # of the sample's last positions
TOLERANCE = 1e-3  # of their mean difference, in nats
GELU_TOLERANCE = 5e-3  # where the other tool only approximates the model's GELU

_MOST_BEYOND = 512
_REMEDY = "use another format, or the model as it is"
_LINES = ("It was 7 o'clock, and “naïve” cafés—all 1,024—shut.", "  Two  spaces,\ta tab ", "", "東京 🙂 Ⅳ", "a <b> c")


class Answer(NamedTuple):
    """The other tool's, to a text."""

    ids: list[int]
    logits: Tensor  # (up to SCORED, V), at the last positions


class MissingTool(Exception):
    """Its message names the tool, and how to get it."""


def sample_text(network: Transformer, codec: TextCodec, limit: float = math.inf, as_written: bool = False) -> str:
    """Awkward lines and random words, for longer than the training length if the model can take that.

    For a tool that takes text `as_written`, it has only lines that need no normalising.
    """
    trained, limit = network.config.tokens_per_sample, min(limit, network.embed_positions.max_length or limit)
    wanted = trained + min(trained, _MOST_BEYOND)
    draw, words = random.Random(0), sorted({*range(len(SPECIALS), len(codec.symbols))} - {*network.config.fillers})
    drawn = (codec.decode(draw.choices(words, k=6)) for _ in range(20 * wanted))
    text, tokens = "", 0
    for line in (each for each in chain(_LINES, drawn) if _suits(each, codec, as_written)):
        text, tokens = text + line + "\n", tokens + len(codec.prompt_ids(line + "\n"))
        if tokens > wanted:
            break
    while len(codec.prompt_ids(text)) >= limit:
        text = text[: len(text) * 9 // 10]
    return text.rstrip()


def _suits(line: str, codec: TextCodec, as_written: bool) -> bool:
    if not line.replace("\t", " ").isprintable() or "<pad>" in line:
        return False
    ids = codec.prompt_ids(line)
    return not as_written or (codec.unknown_id not in ids and codec.decode(ids) == line)


def own_ids(network: Transformer, codec: TextCodec, text: str) -> list[int]:
    return [network.config.start_token, *codec.prompt_ids(text)]


@torch.inference_mode()
def compared(
    network: Transformer, ids: list[int], tool: str, answer: Callable[[], Answer], tolerance: float = TOLERANCE
) -> str:
    """A line for the user. A difference beyond rounding is an error."""
    try:
        theirs = answer()
    except MissingTool as missing:
        return f"not checked, since {missing}"
    except UserError:
        raise
    except Exception as error:  # a user's own position method runs there, and may raise anything
        cause = first_line(error)[:160]
        raise UserError(f"{tool} fails on a sample text ({cause}), so nothing was written; {_REMEDY}") from error
    if theirs.ids != ids:
        place = next((i for i, pair in enumerate(zip(ids, theirs.ids, strict=False)) if pair[0] != pair[1]), len(ids))
        raise UserError(f"{tool} cuts a sample text differently, from token {place}, so nothing was written; {_REMEDY}")
    ours = network.predict(torch.tensor([ids]), last=len(theirs.logits)).log_probs()[0]
    differences = (theirs.logits.double().log_softmax(-1) - ours).abs()
    mean, largest = float((differences * ours.exp()).sum(1).mean()), float(differences.max())
    if not mean <= tolerance:
        raise UserError(
            f"log-probabilities in {tool} differ by {mean:.1e} on a sample text, so nothing was written; {_REMEDY}"
        )
    return (
        f"checked in {tool} on {len(ids):,} tokens: the same ids, and log-probabilities that differ by "
        f"{mean:.1e} on average and {largest:.1e} at most"
    )
