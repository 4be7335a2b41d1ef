"""Turn text into a binarized corpus that fairseq-train reads."""

from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from alibi_plugin.cli import arguments

_MAX_DEFAULT_WORKERS = 8


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "source",
        metavar="SOURCE",
        help="wikitext-103, wikitext-2, their -raw forms, bookcorpus; or a file, folder or zip of text, "
        "JSON Lines or Parquet, which may be compressed with gz, xz or bz2",
    )
    add("--destdir", type=Path, required=True, metavar="DIR", help="the corpus folder to make")
    add("--overwrite", action="store_true", help="replace a corpus that is already there")
    add("--valid", type=Path, metavar="F", help="validation text (default: held out from SOURCE)")
    add("--test", type=Path, metavar="F", help="test text (default: held out, unless --valid is given)")
    add("--holdout", type=float, metavar="SHARE", help="of each held-out split (default: 0.02, at most 8 MB)")
    add("--seed", type=int, default=1, help="for the held-out share and the tokenizer's sample (default: 1)")
    add(
        "--tokenizer",
        choices=("none", "moses", "sentencepiece", "wordpiece"),
        help="default: none for WikiText and other .tokens files, wordpiece for bookcorpus, "
        "that of --srcdict if it is given, and otherwise sentencepiece",
    )
    add("--tokenizer-model", type=Path, metavar="F", help="an existing SentencePiece model or WordPiece vocab.txt")
    add("--language", metavar="CODE", help="for the moses tokenizer (default: en)")
    add("--vocab-size", type=int, metavar="N", help="default: 8000 for sentencepiece, and all words otherwise")
    add("--srcdict", type=Path, metavar="F", help="use this dict.txt, and the tokenizer that lies beside it")
    arguments.add_text_options(parser)
    add("--include", metavar="GLOB", help="read only the files with such names, as in '*.txt'")
    add("--unwrap", default="auto", choices=("auto", "yes", "no"), help="join hard-wrapped paragraphs (auto)")
    add("--shards", type=int, default=1, metavar="N", help="write the train split as N shards")
    workers = min(arguments.cores(), _MAX_DEFAULT_WORKERS)
    add("--workers", type=int, default=workers, metavar="N", help=f"tokenizing processes (default: {workers})")


def run(args: Namespace) -> None:
    from alibi_plugin.data.options import PrepareOptions

    options = PrepareOptions(**{each.name: getattr(args, each.name) for each in fields(PrepareOptions)})

    from alibi_plugin.data.prepare import prepare

    _print_summary(prepare(options), args.destdir)


def _print_summary(manifest: dict[str, Any], folder: Path) -> None:
    from alibi_plugin.output.tables import print_table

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
