"""From sources to a finished corpus."""

import io
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from alibi_plugin.data import hub
from alibi_plugin.data.binarizing import Draft, Drafts, write_split
from alibi_plugin.data.choosing import choose_tokenizer, inherits_tokenizer, trained
from alibi_plugin.data.corpus import FORMAT_VERSION, MANIFEST
from alibi_plugin.data.destination import building
from alibi_plugin.data.options import PrepareOptions
from alibi_plugin.data.sources import SPLITS, Sources, find_sources
from alibi_plugin.data.spool import Span, hold_out, joined, spool
from alibi_plugin.data.tokenizing import Tokenized, tokenize_spans
from alibi_plugin.errors import UserError
from alibi_plugin.output.files import write_json
from alibi_plugin.output.progress import progress
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.tokenizers import Tokenizer
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

logger = logging.getLogger(__name__)


def prepare(options: PrepareOptions) -> dict[str, Any]:
    """Builds the corpus and returns its manifest."""
    given = _given_dictionary(options)
    with building(options.destdir, options.overwrite) as (folder, scratch):
        sources = find_sources(options)
        if "train" not in sources.splits and (given is None or options.shards > 1):
            raise UserError(f"{options.source} has no train split; add one, or pass --srcdict without --shards")
        tokenizer = choose_tokenizer(options, sources.usual_tokenizer)
        reader = Reader(
            options.encoding, options.text_column, _unwrap(options, sources, tokenizer), tokenizer.pretokenized
        )
        texts = _read(sources, reader, scratch, options)
        tokenizer = trained(tokenizer, texts.get("train", []), options)
        logger.info("tokenizing with the tokenizer %s", tokenizer.name)
        if not inherits_tokenizer(options):
            tokenizer.unwrap = reader.unwrap if reader.unwrapped_documents else "no"

        numbering = Drafts()
        drafts = {
            split: numbering.write(_tokenized(tokenizer, spans, split, options.workers), scratch / f"{split}.ids")
            for split, spans in texts.items()
        }
        for text in scratch.glob("*.txt"):
            text.unlink()
        vocabulary = _vocabulary(given, numbering, drafts, tokenizer, options)
        final_ids = numbering.final_ids(vocabulary)
        shards = [f"shard{number}" for number in range(options.shards)] if options.shards > 1 else []
        for split, draft in drafts.items():
            parts = shards if shards and split == "train" else [""]
            write_split(draft, final_ids, [folder / part / split for part in parts])
        vocabulary.save(folder)
        manifest = {
            "format_version": FORMAT_VERSION,
            "sources": _describe(sources),
            "held_out": {"splits": [each for each in texts if each not in sources.splits], "seed": options.seed},
            "tokenizer": {"name": tokenizer.name, "unwrapped_documents": reader.unwrapped_documents},
            "types": len(vocabulary.dictionary),
            "splits": {split: _count(draft, final_ids, vocabulary) for split, draft in drafts.items()},
            "shards": shards,
        }
        write_json(folder / MANIFEST, manifest)
        _share_with_shards(folder, shards)
    return manifest


def _given_dictionary(options: PrepareOptions) -> Vocabulary | None:
    if options.srcdict is None:
        return None
    given = Vocabulary({DICTIONARY: options.srcdict.read_bytes()}, str(options.srcdict))
    if len(given.symbols) == given.dictionary.nspecial:
        raise UserError(f"--srcdict {options.srcdict} is empty; check the path")
    return given


def _unwrap(options: PrepareOptions, sources: Sources, tokenizer: Tokenizer) -> str:
    """One tokenized file to a split must give what `fairseq-preprocess` gives, so its lines are left alone."""
    if options.unwrap != "auto" or inherits_tokenizer(options):
        return tokenizer.unwrap if options.unwrap == "auto" else options.unwrap
    one_file_each = all(len(files) == 1 for files in sources.splits.values())
    return "no" if tokenizer.pretokenized and one_file_each else "auto"


def _read(sources: Sources, reader: Reader, scratch: Path, options: PrepareOptions) -> dict[str, list[Span]]:
    # fairseq-train needs a valid split. Who gives only that wants no test split.
    missing = [] if "valid" in sources.splits else [each for each in SPLITS[1:] if each not in sources.splits]
    if options.holdout is not None and not missing:
        raise UserError("a valid split is given, so nothing is held out; drop --holdout")
    texts = {}
    for split, files in sources.splits.items():
        with progress(f"reading {split} (bytes)", None) as advance:
            texts[split] = spool(files, reader, scratch / f"{split}.txt", advance)
    reader.report()
    if missing:
        texts |= hold_out(texts["train"], missing, options.holdout, options.seed)
        logger.info("held out %s from the training text, with --seed %d", " and ".join(missing), options.seed)
    return {split: joined(texts[split]) for split in SPLITS if split in texts}


def _tokenized(tokenizer: Tokenizer, spans: list[Span], split: str, workers: int) -> Iterator[Tokenized]:
    with progress(f"tokenizing {split}", sum(span.size for span in spans)) as advance:
        for chunk in tokenize_spans(tokenizer, spans, workers):
            advance(chunk.size)
            yield chunk


def _vocabulary(
    given: Vocabulary | None, numbering: Drafts, drafts: dict[str, Draft], tokenizer: Tokenizer, options: PrepareOptions
) -> Vocabulary:
    if given is not None:
        # As given, since saving it again would lose any #fairseq:overwrite flag. fairseq can't read a BOM.
        text = given.files[DICTIONARY].decode("utf-8-sig")
    else:
        size = None if tokenizer.subwords else options.vocab_size
        numbering.dictionary(drafts["train"], tokenizer.symbols(), size).save(saved := io.StringIO())
        text = saved.getvalue()
    return Vocabulary({DICTIONARY: text.encode(), **tokenizer.files()}, str(options.destdir / DICTIONARY))


def _count(draft: Draft, final_ids: np.ndarray, vocabulary: Vocabulary) -> dict[str, Any]:
    unknown = int(draft.counts[final_ids[: len(draft.counts)] == vocabulary.dictionary.unk()].sum())
    sizes = {"tokens": draft.tokens, "lines": draft.lines, "words": draft.words, "bytes": draft.size}
    return sizes | {"unknown": unknown, "unknown_rate": unknown / draft.tokens}


def _describe(sources: Sources) -> list[dict[str, Any]]:
    paths = {(split, file.path): None for split, files in sources.splits.items() for file in files}
    hashes = {path: hub.sha256(path) for path in {path for _, path in paths}}
    return [
        {"split": split, "path": str(path), "bytes": path.stat().st_size, "sha256": hashes[path]}
        for split, path in paths
    ]


def _share_with_shards(folder: Path, shards: list[str]) -> None:
    """fairseq reads the dictionary and the valid split from whichever shard is listed first."""
    for file in [path for path in folder.iterdir() if path.is_file()]:
        for shard in shards:
            try:
                os.link(file, folder / shard / file.name)
            except OSError:  # a file system without hard links
                shutil.copyfile(file, folder / shard / file.name)
