"""From sources to a finished corpus."""

import io
import logging
import os
import random
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data.binarizing import Draft, Drafts, write_split
from alibi_plugin.data.corpus import FORMAT_VERSION, MANIFEST
from alibi_plugin.data.destination import building
from alibi_plugin.data.holdout import hold_out, without_copies
from alibi_plugin.data.options import DEFAULT_SUBWORDS, PrepareOptions
from alibi_plugin.data.sources import SPLITS, Sources, find_sources
from alibi_plugin.data.spool import Span, Spool, joined, tokenize_spans
from alibi_plugin.errors import UserError
from alibi_plugin.options import UNK
from alibi_plugin.output.files import sha256, write_json
from alibi_plugin.output.progress import progress
from alibi_plugin.text.codec import Tokenized
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.tokenizers import Tokenizer, train_sentencepiece
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 32 * 2**20  # of the train split, to train SentencePiece on

_SAMPLE_PART_BYTES = 2**16
_MAX_SAMPLE_LINE_CHARS = 4000  # SentencePiece skips longer lines

Texts = dict[str, list[Span]]  # by split


def prepare(options: PrepareOptions) -> dict[str, Any]:
    """Builds the corpus and returns its manifest."""
    given = options.given_dictionary()
    with building(options.destdir, options.overwrite) as (folder, scratch):
        sources, spool = find_sources(options), Spool(scratch)
        if "train" not in sources.splits and (given is None or options.shards > 1):
            raise UserError(f"{options.source} has no train split; add one, or pass --srcdict without --shards")
        tokenizer = options.chosen_tokenizer(sources.usual_tokenizer, max(map(len, sources.splits.values())) == 1)
        reader = tokenizer.reader(encoding=options.encoding, column=options.text_column, drops_nul=sources.downloaded)
        texts = _read(sources, reader, spool, options)
        files = {split: spool.files_behind(spans) for split, spans in texts.items()}
        _report(files, [split for split in texts if split not in sources.splits], options.seed)
        tokenizer = _fitted(tokenizer, reader, texts.get("train", []), options)

        numbering = Drafts()
        drafts = {
            split: numbering.write(_tokenized(tokenizer, spans, split, options.workers), scratch / f"{split}.ids")
            for split, spans in texts.items()
        }
        spool.path.unlink()
        words = given or _dictionary(numbering, drafts["train"], tokenizer, options.vocab_size)
        vocabulary = Vocabulary({DICTIONARY: words, **tokenizer.files()}, str(options.destdir / DICTIONARY))
        final_ids = numbering.final_ids(vocabulary)
        shards = [f"shard{number}" for number in range(options.shards)] if options.shards > 1 else []
        for split, draft in drafts.items():
            parts = shards if shards and split == "train" else [""]
            write_split(draft, final_ids, [folder / part / split for part in parts])
        vocabulary.save(folder)
        manifest = {
            "format_version": FORMAT_VERSION,
            "sources": _describe(files),
            "files": {split: [file.name for file in each] for split, each in files.items()},
            "held_out": {"splits": [each for each in texts if each not in sources.splits], "seed": options.seed},
            "tokenizer": {"name": tokenizer.name, "unwrapped_documents": reader.unwrapped_documents},
            "marks_documents": tokenizer.marks_documents,
            "types": len(vocabulary.symbols),
            "splits": {split: _count(draft, final_ids) for split, draft in drafts.items()},
            "shards": shards,
        }
        write_json(folder / MANIFEST, manifest)
        _share_with_shards(folder, shards)
    return manifest


def _read(sources: Sources, reader: Reader, spool: Spool, options: PrepareOptions) -> Texts:
    # fairseq-train needs a valid split. Who gives only that wants no test split.
    has_all = "valid" in sources.splits or "train" not in sources.splits
    missing = [] if has_all else [each for each in SPLITS[1:] if each not in sources.splits]
    if options.holdout is not None and not missing:
        raise UserError("a valid split is given, so nothing is held out; drop --holdout")
    texts = {}
    for split, files in sources.splits.items():
        with progress(f"reading {split} (bytes)", None) as advance:
            texts[split] = spool.add(files, reader, advance)
    reader.report()
    if "train" in texts and len(texts) > 1:
        texts["train"] = without_copies(spool, texts)
    if missing:
        texts |= hold_out(texts["train"], missing, options.holdout, options.seed)
        texts["train"] = without_copies(spool, texts)
    return {split: joined(texts[split]) for split in SPLITS if split in texts}


def _report(files: dict[str, list[SourceFile]], drawn: list[str], seed: int) -> None:
    if drawn:
        logger.info("held out %s from the training text, with --seed %d", " and ".join(drawn), seed)
    for split, each in files.items():
        more = f" and {len(each) - 3:,} more, which {MANIFEST} lists" if len(each) > 3 else ""
        logger.info("%s comes from %s%s", split, ", ".join(file.name for file in each[:3]), more)


def _fitted(tokenizer: Tokenizer, reader: Reader, train: list[Span], options: PrepareOptions) -> Tokenizer:
    """With a model, if it needs one, and unwrapping only if this text did."""
    logger.info("tokenizing with the tokenizer %s", tokenizer.name)
    if tokenizer.subwords and not tokenizer.model:
        size, normalization = options.vocab_size or DEFAULT_SUBWORDS, options.normalize or "none"
        tokenizer = replace(tokenizer, model=train_sentencepiece(_sample(train, options.seed), size, normalization))
    return tokenizer if reader.unwrapped_documents or options.srcdict else replace(tokenizer, unwrap="no")


def _sample(train: list[Span], seed: int) -> Iterator[str]:
    share, draw = SAMPLE_BYTES / sum(span.size for span in train), random.Random(seed).random
    for part in (part for span in train for part in span.cut(_SAMPLE_PART_BYTES) if draw() < share):
        for line in part.read_bytes().decode().split("\n"):
            yield from (line[at : at + _MAX_SAMPLE_LINE_CHARS] for at in range(0, len(line), _MAX_SAMPLE_LINE_CHARS))


def _tokenized(tokenizer: Tokenizer, spans: list[Span], split: str, workers: int) -> Iterator[Tokenized]:
    with progress(f"tokenizing {split}", sum(span.size for span in spans)) as advance:
        for chunk in tokenize_spans(tokenizer, spans, workers):
            advance(chunk.size)
            yield chunk


def _dictionary(numbering: Drafts, train: Draft, tokenizer: Tokenizer, size: int | None) -> bytes:
    numbering.dictionary(train, tokenizer.symbols(), None if tokenizer.subwords else size).save(saved := io.StringIO())
    return saved.getvalue().encode()


def _count(draft: Draft, final_ids: np.ndarray) -> dict[str, Any]:
    unknown = int(draft.counts[final_ids[: len(draft.counts)] == UNK].sum())
    sizes = {"tokens": draft.tokens, "lines": draft.lines, "words": draft.words, "bytes": draft.size}
    return sizes | {"unknown": unknown, "unknown_rate": unknown / draft.tokens}


def _describe(files: dict[str, list[SourceFile]]) -> list[dict[str, Any]]:
    paths = dict.fromkeys((split, file.path) for split, each in files.items() for file in each)
    facts = {path: {"bytes": path.stat().st_size, "sha256": sha256(path)} for path in {path for _, path in paths}}
    return [{"split": split, "path": str(path), **facts[path]} for split, path in paths]


def _share_with_shards(folder: Path, shards: list[str]) -> None:
    """fairseq reads the dictionary and the valid split from whichever shard is listed first."""
    for file in [path for path in folder.iterdir() if path.is_file()]:
        for shard in shards:
            try:
                os.link(file, folder / shard / file.name)
            except OSError:  # a file system without hard links
                shutil.copyfile(file, folder / shard / file.name)
