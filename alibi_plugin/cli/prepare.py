"""Turn text into a binarized corpus that fairseq-train reads."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments
from alibi_plugin.data.hub import CORPORA
from alibi_plugin.data.options import DEFAULT_SHARE, DEFAULT_SUBWORDS, MOST_HELD_OUT_BYTES, PrepareOptions
from alibi_plugin.text.documents import UNWRAP_CHOICES
from alibi_plugin.text.tokenizers import NORMALIZATIONS, TOKENIZERS, Tokenizer
from alibi_plugin.workers import cores

_MAX_DEFAULT_WORKERS = 8


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help=f"{', '.join(CORPORA)}; or a file, folder, zip or tar of text, JSON, CSV or Parquet, "
        "which may be compressed with gz, xz, bz2 or zstd",
    )
    add("--destdir", type=Path, required=True, metavar="DIR", help="the corpus folder to make")
    add("--overwrite", action="store_true", help="replace a corpus that is already there")
    add("--valid", type=Path, metavar="F", help="validation text (default: held out from SOURCE)")
    add("--test", type=Path, metavar="F", help="test text (default: held out, unless --valid is given)")
    add("--ignore-names", action="store_true", help="take no name of a file in SOURCE for that of a split")
    share = f"of the bytes for each held-out split (default: {DEFAULT_SHARE}, at most {MOST_HELD_OUT_BYTES >> 20} MB)"
    add("--holdout", type=float, metavar="SHARE", help=share)
    add("--seed", type=int, default=PrepareOptions.seed, help="for the held-out share and the tokenizer's sample")
    add("--mark-documents", action="store_true", help="end each document with a blank line, and drop inner ones")
    add(
        "--tokenizer",
        choices=list(TOKENIZERS),
        help="default: none for WikiText and other .tokens files, wordpiece for bookcorpus, "
        "that of --srcdict or --tokenizer-model if one is given, and otherwise sentencepiece",
    )
    add("--tokenizer-model", type=Path, metavar="F", help="a SentencePiece model, tokenizer.json or vocab.txt")
    add("--normalize", choices=NORMALIZATIONS, help="nfkc makes a new SentencePiece model fold spaces and look-alikes")
    add("--language", metavar="CODE", help=f"for the moses tokenizer (default: {Tokenizer.language})")
    add("--vocab-size", type=int, metavar="N", help=f"default: {DEFAULT_SUBWORDS} for sentencepiece, else all words")
    add("--srcdict", type=Path, metavar="F", help="use a corpus's dict.txt, and the tokenizer that lies beside it")
    arguments.add_text_options(parser)
    add("--include", metavar="GLOB", help="read only the files with such names, as in '*.txt'")
    add("--unwrap", default=PrepareOptions.unwrap, choices=UNWRAP_CHOICES, help="join hard-wrapped paragraphs")
    add("--shards", type=int, default=PrepareOptions.shards, metavar="N", help="write the train split as N shards")
    add("--workers", type=int, default=min(cores(), _MAX_DEFAULT_WORKERS), metavar="N", help="tokenizing processes")


def run(args: Namespace) -> None:
    options = PrepareOptions(**{name: getattr(args, name) for name in PrepareOptions.__annotations__})

    from alibi_plugin.data.prepare import prepare

    _print_summary(prepare(options), args.destdir)


def _print_summary(manifest: dict[str, Any], folder: Path) -> None:
    from alibi_plugin.reporting.tables import print_table

    print_table(
        [
            {
                "split": split,
                "lines": f"{n['lines']:,}",
                "tokens": f"{n['tokens']:,}",
                "unknown": f"{n['unknown_rate']:.2%}",
            }
            for split, n in manifest["splits"].items()
        ]
    )
    print(f"\ntokenizer: {manifest['tokenizer']['name']}, {manifest['types']:,} types")
    print("data for fairseq-train:", ":".join(str(folder / shard) for shard in manifest["shards"] or [""]))
