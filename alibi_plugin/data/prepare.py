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
from alibi_plugin.data.holdout import gathered, hold_out, without_copies
from alibi_plugin.data.options import DEFAULT_SUBWORDS, PrepareOptions
from alibi_plugin.data.overlap import BLOCK_BYTES, Copies
from alibi_plugin.data.sources import SPLITS, Sources, find_sources
from alibi_plugin.data.spool import Span, Spool, tokenize_spans
from alibi_plugin.data.srcdict import check_fits, check_unseen, earlier_held_out, earlier_train
from alibi_plugin.errors import UserError
from alibi_plugin.files import sha256, write_json
from alibi_plugin.options import UNK
from alibi_plugin.progress import progress
from alibi_plugin.text.codec import Tokenized
from alibi_plugin.text.containers import SourceFile
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.tokenizers import Tokenizer, train_sentencepiece
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 32 * 2**20  # of the train split, to train SentencePiece on

_SAMPLE_PART_BYTES = 2**16
_MAX_SAMPLE_LINE_CHARS = 4000  # SentencePiece skips longer lines

Texts = dict[str, Span]  # by split
Files = dict[str, list[SourceFile]]


def prepare(options: PrepareOptions) -> dict[str, Any]:
    """Builds the corpus and returns its manifest."""
    given = options.given_dictionary()
    with building(options.destdir, options.overwrite) as (folder, scratch):
        sources = find_sources(options)
        if "train" not in sources.splits and (given is None or options.shards > 1):
            raise UserError(f"{options.source} has no train split; add one, or pass --srcdict without --shards")
        tokenizer = options.chosen_tokenizer(sources.usual_tokenizer, max(map(len, sources.splits.values())) == 1)
        reader = tokenizer.reader(encoding=options.encoding, column=options.text_column, drops_nul=sources.downloaded)
        texts, files = _read(sources, reader, scratch, options)
        drawn = [split for split in texts if split not in sources.splits]
        _report(files, drawn, options.seed)
        tokenizer = _fitted(tokenizer, reader, texts, options)
        if options.srcdict:
            check_unseen(options.srcdict, tokenizer, texts, drawn)
        described = _describe(files)
        earlier = earlier_train(options.srcdict, described) if options.srcdict else []

        numbering = Drafts()
        drafts = {
            split: numbering.write(_tokenized(tokenizer, text, split, options.workers), scratch / f"{split}.ids")
            for split, text in texts.items()
        }
        for text in texts.values():
            text.path.unlink()
        words = given or _dictionary(numbering, drafts["train"], tokenizer, options.vocab_size)
        vocabulary = Vocabulary({DICTIONARY: words, **tokenizer.files()}, str(options.destdir / DICTIONARY))
        final_ids = numbering.final_ids(vocabulary)
        if options.srcdict:
            for split, draft in drafts.items():
                check_fits(options.srcdict, vocabulary, tokenizer, numbering.counts(draft), split)
        shards = [f"shard{number}" for number in range(options.shards)] if options.shards > 1 else []
        for split, draft in drafts.items():
            parts = shards if shards and split == "train" else [""]
            write_split(draft, final_ids, [folder / part / split for part in parts])
        vocabulary.save(folder)
        manifest = {
            "format_version": FORMAT_VERSION,
            "sources": described,
            "earlier_train": earlier,
            "files": {split: [file.short_name for file in each] for split, each in files.items()},
            "held_out": {"splits": drawn, "seed": options.seed},
            "tokenizer": {"name": tokenizer.name, "unwrapped_documents": reader.unwrapped_documents},
            "marks_documents": tokenizer.marks_documents,
            "types": len(vocabulary.symbols),
            "splits": {split: _count(draft, final_ids) for split, draft in drafts.items()},
            "shards": shards,
        }
        write_json(folder / MANIFEST, manifest)
        _share_with_shards(folder, shards)
    return manifest


def _read(sources: Sources, reader: Reader, scratch: Path, options: PrepareOptions) -> tuple[Texts, Files]:
    # fairseq-train needs a valid split. Who gives only that wants no test split.
    has_all = "valid" in sources.splits or "train" not in sources.splits
    missing = [] if has_all else [each for each in SPLITS[1:] if each not in sources.splits]
    if options.holdout is not None and not missing:
        raise UserError("a valid split is given, so nothing is held out; drop --holdout")
    spools = {split: Spool(scratch / split, options.seed) for split in sources.splits}
    for split, spool in spools.items():
        with progress(f"reading {split} (bytes)", None) as advance:
            spool.fill(sources.splits[split], reader, advance)
    reader.report()
    texts = {split: spool.text for split, spool in spools.items()}
    files = {split: spool.files_behind([spool.text]) for split, spool in spools.items()}
    if "train" in texts:
        _check_apart(texts["train"], {split: texts[split] for split in sources.users_held_out})
    if missing:
        for split, spans in hold_out(spools["train"], missing, options.holdout).items():
            files[split] = spools["train"].files_behind(spans)
            texts[split] = gathered(spans, scratch / f"{split}.drawn", reader.marks_documents)
        spools["train"].path.unlink()
        drawn = {split: texts[split] for split in missing}
        if options.srcdict:
            earlier = earlier_held_out(options.srcdict, scratch)
            drawn |= {f"earlier {split}": text for split, text in earlier.items()}
        texts["train"] = without_copies(texts["train"], drawn, reader.marks_documents)
    present = [split for split in SPLITS if split in texts]
    return {split: texts[split] for split in present}, {split: files[split] for split in present}


def _check_apart(train: Span, held_out: Texts) -> None:
    """Splits that the user named are never changed, so that they stay those of fairseq-preprocess and of papers."""
    if not held_out:
        return
    copies = Copies({split: text.blocks(BLOCK_BYTES) for split, text in held_out.items()}, train.blocks(BLOCK_BYTES))
    for split in held_out:
        if (overlap := copies.overlap(split)).is_large:
            raise UserError(
                f"the training text has copies of {max(overlap):.0%} of the {split} split; "
                "remove them, or give only the training text, and prepare will hold out a share of that"
            )
        overlap.report(f"the {split} split", "the training text")


def _report(files: Files, drawn: list[str], seed: int) -> None:
    if drawn:
        logger.info("held out %s from the training text, with --seed %d", " and ".join(drawn), seed)
    for split, each in files.items():
        more = f" and {len(each) - 3:,} more, which {MANIFEST} lists" if len(each) > 3 else ""
        logger.info("%s comes from %s%s", split, ", ".join(file.name for file in each[:3]), more)


def _fitted(tokenizer: Tokenizer, reader: Reader, texts: Texts, options: PrepareOptions) -> Tokenizer:
    """With a model, if it needs one, and unwrapping only if this text did."""
    logger.info("tokenizing with the tokenizer %s", tokenizer.name)
    if tokenizer.subwords and not tokenizer.model:
        size, normalization = options.vocab_size or DEFAULT_SUBWORDS, options.normalize or "none"
        sample = _sample(texts["train"], options.seed)
        tokenizer = replace(tokenizer, model=train_sentencepiece(sample, size, normalization))
    return tokenizer if reader.unwrapped_documents or options.srcdict else replace(tokenizer, unwrap="no")


def _sample(train: Span, seed: int) -> Iterator[str]:
    share, draw = SAMPLE_BYTES / train.size, random.Random(seed).random
    for part in (part for part in train.cut(_SAMPLE_PART_BYTES) if draw() < share):
        for line in part.read_bytes().decode().split("\n"):
            yield from (line[at : at + _MAX_SAMPLE_LINE_CHARS] for at in range(0, len(line), _MAX_SAMPLE_LINE_CHARS))


def _tokenized(tokenizer: Tokenizer, text: Span, split: str, workers: int) -> Iterator[Tokenized]:
    with progress(f"tokenizing {split}", text.size) as advance:
        for chunk in tokenize_spans(tokenizer, text, workers):
            advance(chunk.size)
            yield chunk


def _dictionary(numbering: Drafts, train: Draft, tokenizer: Tokenizer, size: int | None) -> bytes:
    numbering.dictionary(train, tokenizer.symbols(), None if tokenizer.subwords else size).save(saved := io.StringIO())
    return saved.getvalue().encode()


def _count(draft: Draft, final_ids: np.ndarray) -> dict[str, Any]:
    unknown = int(draft.counts[final_ids[: len(draft.counts)] == UNK].sum())
    sizes = {"tokens": draft.tokens, "lines": draft.lines, "words": draft.words, "bytes": draft.size}
    return sizes | {"unknown": unknown, "unknown_rate": unknown / draft.tokens}


def _describe(files: Files) -> list[dict[str, Any]]:
    """By name and hash alone: people publish corpora, and a folder's path may hold their user name."""
    paths = dict.fromkeys((split, file.path) for split, each in files.items() for file in each)
    facts = {path: {"bytes": path.stat().st_size, "sha256": sha256(path)} for path in {path for _, path in paths}}
    return [{"split": split, "path": path.name, **facts[path]} for split, path in paths]


def _share_with_shards(folder: Path, shards: list[str]) -> None:
    """fairseq reads the dictionary and the valid split from whichever shard is listed first."""
    for file in [path for path in folder.iterdir() if path.is_file()]:
        for shard in shards:
            try:
                os.link(file, folder / shard / file.name)
            except OSError:  # a file system without hard links
                shutil.copyfile(file, folder / shard / file.name)
