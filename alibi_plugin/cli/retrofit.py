"""Give a pretrained model any length: ALiBi in place of a position table, or a sliding window for rotary."""

import math
import shlex
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from alibi_plugin.errors import UserError
from alibi_plugin.options import positive

if TYPE_CHECKING:
    from alibi_plugin.evaluation.results import Result

_OUR_OWN = {"--save-dir": "--out", "--finetune-from-model": "--path", "--max-update": "--updates"}


def _count(text: str) -> int:
    if not text.isdecimal():
        raise ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT", help="a checkpoint, or a Hugging Face name or folder")
    add("--text", required=True, metavar="SOURCE", help="anything that `prepare` reads, or a corpus for this model")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for model.pt; a repeat resumes there")
    length = (
        "the length of fine-tuning (default: 256), or a rotary model's attention window (default: the model's limit)"
    )
    add("--length", type=positive, metavar="L", help=length)
    add("--updates", type=_count, metavar="N", help="updates of fine-tuning (default: 400, and 0 for a rotary model)")
    add("flags", nargs="*", metavar="-- FLAGS", help="more flags for fairseq-train, which override the recipe's")


def run(args: Namespace) -> None:
    for word in {word.partition("=")[0] for word in args.flags} & _OUR_OWN.keys():
        raise UserError(f"retrofit sets {word} itself; use {_OUR_OWN[word]}")

    from alibi_plugin.interop.retrofit import MODEL, Retrofit
    from alibi_plugin.reporting.tables import number, print_table

    retrofit = Retrofit(args.path, args.text, args.out, args.length, args.updates, tuple(args.flags))
    before, after = retrofit.carry_out()
    print(f"Perplexity on {after[0].tokens:,} held-out tokens, in windows that don't overlap")
    perplexities = {row.length: number(row.perplexity) for row in before}
    cells = ((f"{row.length:,}", perplexities.get(row.length, "n/a"), number(row.perplexity)) for row in after)
    print_table([dict(zip(("length", "before", "after"), row, strict=True)) for row in cells], text_columns=0)
    print(f"\n{_verdict(before, after)}\nWrote {args.out / MODEL}.")
    lengths = [str(row.length) for row in after if 1.25 * row.length <= row.tokens]  # with room for the targets
    if len(lengths) > 1:
        words = ["alibi-lm", "context", str(retrofit.data), "--path", str(retrofit.original), str(args.out / MODEL)]
        words += ["--lengths", ",".join(lengths), "--targets", "512", "--depths", "0,0.5,1"]
        print(f"To see how far back the two models retrieve, run:\n{shlex.join(words)}")


def _nll(row: "Result") -> float:
    if row.nll is None:
        raise UserError(f"there is no score at {row.length:,} tokens; log.txt in --out says why")
    return row.nll


def _verdict(before: "list[Result]", after: "list[Result]") -> str:
    """The original at its best length, against the new model at that length and at its longest."""
    best = min(before, key=_nll)
    compared = {row.length: row for row in after if row.length in (best.length, after[-1].length)}
    changes = {length: math.expm1(_nll(row) - _nll(best)) for length, row in compared.items()}
    figures = " and ".join(f"{change:+.1%} at {length:,}" for length, change in changes.items())
    line = f"Against the original at {best.length:,} tokens, the perplexity changed by {figures}."
    if after[-1].length <= before[-1].length:
        line += (
            f"\nNothing beyond the original's limit was measured, since only {after[-1].tokens:,} tokens are held out."
        )
    if round(max(changes.values()), 3) <= 0:
        return line
    return f"{line}\nThe model got worse. More --updates or a longer --length, in a new --out, may make up for that."
