"""Several models on one text, each compared with the first."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from alibi_plugin.devices import Ranks
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.evaluation.results import Result, Row
from alibi_plugin.evaluation.statistics import exp_mean_interval
from alibi_plugin.evaluation.sweep import Scorable, Sweep, unknown_rate
from alibi_plugin.evaluation.texts import Source

logger = logging.getLogger(__name__)


def planned(models: Sequence[Scorable], source: Source, scoring: Scoring, with_control: bool = False) -> list[Sweep]:
    """Reads and checks every text before any is scored, so that a mistake costs no time."""
    sweeps: list[Sweep] = []
    for model in models:
        alike = [each for each in sweeps if each.model.codec.vocabulary.files == model.codec.vocabulary.files]
        sweeps.append(replace(alike[0], model=model) if alike else _sweep(model, source, scoring, with_control))
        scoring.lengths_for(model.base_length)  # which checks them
        model.check(scoring, sweeps[-1].text)
    if scoring.rope_scaling and not any(model.is_rotary for model in models):
        raise UserError(f"{models[0].name} is not rotary, or transformers runs it; drop --rope-scaling")
    if not all(_have_same_tokens(sweeps[0], each) for each in sweeps[1:]):
        logger.warning("these models have different vocabularies, so compare bits per byte, not perplexities")
    return sweeps


def _sweep(model: Scorable, source: Source, scoring: Scoring, with_control: bool) -> Sweep:
    vocabulary = model.codec.vocabulary
    text = source.tokens(vocabulary, scoring.isolate_documents)
    if scoring.isolate_documents and not text.documents:
        raise UserError(f"{text.name} does not mark its documents; prepare it with --mark-documents, or use --text")
    if source.text and (unknown := unknown_rate(text, model.codec)) > 0.5:
        raise UserError(
            f"{unknown:.0%} of {text.name} is unknown to {model.name}, and <unk> is easy to predict; "
            "tokenize the text as the training text was, or score a model of `prepare`'s default tokenizer"
        )
    longest = max(scoring.lengths_for(model.base_length))
    control = source.other_tokens(vocabulary, text, longest, ("valid", "train")) if with_control else None
    tuning = source.other_tokens(vocabulary, text, longest, ("valid",)) if scoring.tunes_cache else None
    if scoring.tunes_cache and source.data and tuning is None:
        raise UserError(
            "--cache needs other text to choose its settings on, and the model has learned the train split; "
            "score --split test, or give --other-text or --cache-settings"
        )
    return Sweep(model, text, scoring, Ranks(model.device), tuning_text=tuning, control_text=control)


def eval_rows(sweeps: list[Sweep]) -> Iterator[Result]:
    """A corpus's tokenizer may unwrap lines or drop blank ones, and --first-tokens cuts each at another place."""
    sizes = [sweep.text.size for sweep in sweeps if sweep.text.size]
    if not sizes or max(sizes) <= 1.001 * min(sizes):
        return compared(sweeps, Sweep.rows)
    note = (
        f"bits per byte are withheld, since these models read different texts, of {min(sizes):,} to {max(sizes):,} "
        "bytes; score a split of a prepared corpus, without --first-tokens"
    )
    without_sizes = [replace(sweep, text=replace(sweep.text, size=None)) for sweep in sweeps]
    return (row.noted(note) for row in compared(without_sizes, Sweep.rows))


def compared(sweeps: list[Sweep], rows_of: Callable[[Sweep], Iterable[Row]]) -> Iterator[Row]:
    """Each model's rows, with the ratio of the perplexity to the first model's where both scored the same tokens."""
    first_losses: dict[int, np.ndarray] = {}
    for sweep in sweeps:
        for row in rows_of(sweep):
            if row.losses is not None and sweep is sweeps[0]:
                first_losses[row.length] = row.losses
            elif row.losses is not None and row.length in first_losses and _have_same_tokens(sweep, sweeps[0]):
                difference = row.losses.astype(np.float64) - first_losses[row.length]
                interval = exp_mean_interval(difference, row.sample)
                row = replace(row, ratio_to_first=math.exp(difference.mean()), ratio_interval=interval)
            yield row
        sweep.model.release()


def _have_same_tokens(a: Sweep, b: Sweep) -> bool:
    return a.model.codec.symbols == b.model.codec.symbols and np.array_equal(a.text.ids, b.text.ids)
