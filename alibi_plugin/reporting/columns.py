"""The columns of the tables that `eval` and `context` print. A column that is empty in every row is left out."""

import logging
from collections.abc import Sequence

from alibi_plugin.evaluation.results import ContextResult, Result, percent_change
from alibi_plugin.evaluation.statistics import FEWEST_FOR_AN_INTERVAL, Interval
from alibi_plugin.reporting.tables import interval, number, print_table

logger = logging.getLogger(__name__)


def print_results(results: list[Result]) -> None:
    updates_differ = len({result.updates for result in results} - {None}) > 1
    print_table([_eval_columns(result, updates_differ) for result in results], text_columns=2)
    _explain_missing_intervals(results)
    warn_of_notes(results)


def _explain_missing_intervals(results: Sequence[Result]) -> None:
    if any(row.tokens and row.interval is None for row in results):
        print(f"There are no intervals, since those need a text of at least {FEWEST_FOR_AN_INTERVAL:,} tokens.")


def warn_of_notes(results: Sequence[Result]) -> None:
    for text in dict.fromkeys(result.cache["chosen_on"] for result in results if result.cache):
        if text:
            logger.info("the neural cache's sharpness and share were chosen on %s", text)
    for note in dict.fromkeys(result.note for result in results if result.note):
        logger.warning("%s", note)


def _eval_columns(result: Result, with_updates: bool) -> dict[str, str]:
    return {
        "checkpoint": result.checkpoint,
        "position": result.method,
        "updates": number(result.updates, 0) if with_updates else "",
        "trained": result.trained_at if result.train_length else "",
        "length": f"{result.length} (beyond the text)" if result.beyond_text else str(result.length),
        "stride": str(result.stride or "stream"),
        "tokens": number(result.tokens or None, 0),
        "perplexity": number(result.perplexity) or "n/a",
        "95% interval": interval(result.interval, 1),
        "÷ first": number(result.ratio_to_first, 3),
        "paired 95%": interval(result.ratio_interval, 3),
        "per word": number(result.word_perplexity, 1),
        "bits/byte": number(result.bits_per_byte, 3),
        "unknown": f"{result.unknown_rate:.2%}" if result.unknown_rate else "",
        "cache": _cache_settings(result),
        "tokens/s": number(result.tokens_per_second, 0),
    }


def _cache_settings(result: Result) -> str:
    """As --cache-settings takes them."""
    return "{sharpness:g},{share:g}".format(**result.cache) if result.cache else ""


def print_context(rows: list[ContextResult]) -> None:
    first = next(row for row in rows if row.tokens)
    print(f"The same targets after more and more context. Changes are in perplexity, from length {first.length}.")
    print_table([_name(row) | _same_targets(row) for row in rows], text_columns=2)
    if first.control_data:
        print(f"\nIn the control, all but the nearest {first.length} tokens come from {first.control_data}.")
    print(f"\nCopying, in nats: targets whose bigram last stood over {first.length} tokens back, and a repeated span.")
    print_table([_name(row) | _copying(row) for row in rows if row.tokens], text_columns=2)
    if first.needles:
        print("\nRetrieval: accuracy on the repeated span, by the depth of its first copy (0 is the window's start).")
        print_table([_name(row) | _retrieval(row) for row in rows if row.needles], text_columns=2)
    print("\nLoss in nats by position, in the longest window. Each column has other targets.")
    print_table([_name(row) | _by_position(row) for row in rows if row.loss_by_position], text_columns=2)
    _explain_missing_intervals(rows)
    warn_of_notes(rows)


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
        "cache": _cache_settings(row),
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


def _retrieval(row: ContextResult) -> dict[str, str]:
    return {f"at {each.depth:g}": f"{each.accuracy:.0%}" for each in row.needles}


def _by_position(row: ContextResult) -> dict[str, str]:
    return {f"to {each['last']}": number(each["nll"]) for each in row.loss_by_position[-8:]}


def _percent(gain: float | None) -> str:
    return "" if gain is None else f"{percent_change(gain):+.2f}%"


def _percent_interval(bounds: Interval | None) -> str:
    return "" if bounds is None or not any(bounds) else f"{_percent(bounds[1])} to {_percent(bounds[0])}"
