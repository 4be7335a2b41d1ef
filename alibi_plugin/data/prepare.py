"""From sources to a finished corpus."""

import logging
import os
import random
import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from alibi_plugin.data.binarizing import TokenizedSplit, build_dictionary
from alibi_plugin.data.corpus import FORMAT_VERSION, MANIFEST, OWN_IDS_FORMAT_VERSION
from alibi_plugin.data.holdout import gathered, hold_out, without_copies
from alibi_plugin.data.overlap import check_apart
from alibi_plugin.data.prepare_options import DEFAULT_SUBWORDS, PrepareOptions
from alibi_plugin.data.scratch import ScratchText, Span
from alibi_plugin.data.sources import SPLITS, Files, SplitFiles, find_files
from alibi_plugin.data.srcdict import check_fits, check_unseen, earlier_held_out, earlier_train
from alibi_plugin.errors import UserError
from alibi_plugin.files import real_path, replaced_whole, sha256, write_json
from alibi_plugin.text.documents import Reader
from alibi_plugin.text.tokenizers import Tokenizer, train_sentencepiece
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES, Vocabulary

logger = logging.getLogger(__name__)

SAMPLE_BYTES = 32 * 2**20  # of the train split, to train SentencePiece on

_SAMPLE_PART_BYTES = 2**16
_MAX_SAMPLE_LINE_CHARS = 4000  # SentencePiece skips longer lines
_SHARD = re.compile(r"shard\d+")
_CORPUS_FILE = re.compile(r"(train|valid|test)\d*\.(bin|idx)|preprocess\.log|\.DS_Store")


def prepare(options: PrepareOptions) -> dict[str, Any]:
    """Builds the corpus and returns its manifest."""
    destination = real_path(options.destdir)
    if ":" in str(options.destdir):
        raise UserError(f"fairseq reads the colon in {options.destdir} as a list of shards; choose another --destdir")
    if destination.is_mount() or destination == Path.cwd():
        raise UserError(f"{options.destdir} can't be renamed into place; make --destdir a folder inside it")
    with replaced_whole(destination, partial(_check_replaceable, destination, options.overwrite)) as folder:
        scratch = folder / "scratch"
        scratch.mkdir(parents=True)
        manifest = _build(options, folder, scratch)
        shutil.rmtree(scratch)
        write_json(folder / MANIFEST, manifest)
        _share_with_shards(folder, manifest["shards"])
    return manifest


def _build(options: PrepareOptions, folder: Path, scratch: Path) -> dict[str, Any]:
    dictionary = options.given_dictionary()
    given = find_files(options)
    if "train" not in given.splits and (dictionary is None or options.shards > 1):
        raise UserError(f"{options.source} has no train split; add one, or pass --srcdict without --shards")
    tokenizer = options.chosen_tokenizer(given.usual_tokenizer, max(map(len, given.splits.values())) == 1)
    reader = tokenizer.reader(encoding=options.encoding, column=options.text_column, drops_nul=given.downloaded)
    texts, files = _read(given, reader, scratch, options)
    drawn = [split for split in texts if split not in given.splits]
    sources = _describe(files)

    tokenizer = _fitted(tokenizer, reader, texts, options)
    earlier = []
    if options.srcdict and options.was_trained:
        check_unseen(options.srcdict, tokenizer, texts, drawn)
        earlier = earlier_train(options.srcdict, sources)
    splits = {}
    for split, text in texts.items():
        splits[split] = TokenizedSplit(split, text, tokenizer, options.workers)
        text.path.unlink()

    if dictionary is None:
        size = None if tokenizer.subwords else options.vocab_size
        dictionary = build_dictionary(splits["train"].counts, tokenizer.symbols(), size)
    vocabulary = Vocabulary({DICTIONARY: dictionary, **tokenizer.files()}, str(options.destdir / DICTIONARY))
    vocabulary.save(folder)
    shards = [f"shard{number}" for number in range(options.shards)] if options.shards > 1 else []
    counts = {}
    for split, tokens in splits.items():
        if options.srcdict:
            check_fits(options.srcdict, vocabulary, tokenizer, tokens.counts, split)
        parts = shards if shards and split == "train" else [""]
        counts[split] = tokens.write(vocabulary, [folder / part / split for part in parts])
    return {
        "format_version": OWN_IDS_FORMAT_VERSION if vocabulary.pretrained else FORMAT_VERSION,
        "sources": sources,
        "earlier_train": earlier,
        "files": {split: [file.short_name for file in each] for split, each in files.items()},
        "held_out": {"splits": drawn, "seed": options.seed},
        "tokenizer": {"name": tokenizer.name, "unwrapped_documents": reader.unwrapped_documents},
        "marks_documents": tokenizer.marks_documents,
        "types": len(vocabulary.symbols),
        "splits": counts,
        "shards": shards,
    }


def _read(given: SplitFiles, reader: Reader, scratch: Path, options: PrepareOptions) -> tuple[dict[str, Span], Files]:
    """Each split's text, and the files that it comes from."""
    # fairseq-train needs a valid split. Who gives only that wants no test split.
    has_all = "valid" in given.splits or "train" not in given.splits
    missing = [] if has_all else [split for split in SPLITS if split not in given.splits]
    if options.holdout is not None and not missing:
        raise UserError("a valid split is given, so nothing is held out; drop --holdout")
    read = {split: ScratchText(scratch / split, each, reader, options.seed) for split, each in given.splits.items()}
    reader.report()
    texts = {split: text.span for split, text in read.items()}
    files = {split: text.files for split, text in read.items()}
    if "train" in texts:  # splits that the user named are never changed, so that they stay those of papers
        held_out = {f"the {split} split": texts[split].blocks() for split in given.users_held_out}
        remedy = "remove them, or give only the training text, and prepare will hold out a share of that"
        check_apart(held_out, texts["train"].blocks(), "the training text", remedy)
    if missing:
        for split, spans in hold_out(read["train"], missing, options.holdout).items():
            files[split] = read["train"].files_behind(spans)
            texts[split] = gathered(spans, scratch / f"{split}.drawn", reader.marks_documents)
        read["train"].span.path.unlink()
        unseen = [texts[split] for split in missing]
        if options.srcdict:
            unseen += earlier_held_out(options.srcdict, scratch)
        texts["train"] = without_copies(texts["train"], unseen, reader.marks_documents)
        logger.info("held out %s from the training text, with --seed %d", " and ".join(missing), options.seed)
    present = [split for split in SPLITS if split in texts]
    for split in present:
        more = f" and {len(files[split]) - 3:,} more, which {MANIFEST} lists" if len(files[split]) > 3 else ""
        logger.info("%s comes from %s%s", split, ", ".join(file.name for file in files[split][:3]), more)
    return {split: texts[split] for split in present}, {split: files[split] for split in present}


def _fitted(tokenizer: Tokenizer, reader: Reader, texts: dict[str, Span], options: PrepareOptions) -> Tokenizer:
    """With a model, if it needs one, and unwrapping only if this text did."""
    logger.info("tokenizing with the tokenizer %s", tokenizer.name)
    if tokenizer.subwords and not tokenizer.model:
        sample = _sample(texts["train"], options.seed)
        model = train_sentencepiece(sample, options.vocab_size or DEFAULT_SUBWORDS, options.normalize or "none")
        tokenizer = replace(tokenizer, model=model)
    return tokenizer if reader.unwrapped_documents or options.srcdict else replace(tokenizer, unwrap="no")


def _sample(train: Span, seed: int) -> Iterator[str]:
    draw = random.Random(seed).random
    for part in (part for part in train.cut(_SAMPLE_PART_BYTES) if draw() < SAMPLE_BYTES / train.size):
        for line in part.read_bytes().decode().split("\n"):
            yield from (line[at : at + _MAX_SAMPLE_LINE_CHARS] for at in range(0, len(line), _MAX_SAMPLE_LINE_CHARS))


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


def _check_replaceable(destination: Path, overwrite: bool) -> None:
    if destination.exists() and not destination.is_dir():
        raise UserError(f"{destination} is a file; give a folder as --destdir")
    contents = sorted(destination.rglob("*"))
    was_prepared = (destination / DICTIONARY).is_file() and any(path.suffix == ".bin" for path in contents)
    for path in contents:
        pattern = _SHARD if path.is_dir() else _CORPUS_FILE
        if not (was_prepared and (path.name in (MANIFEST, *FILE_NAMES) or pattern.fullmatch(path.name))):
            raise UserError(f"{path} is not part of a corpus and would be lost; choose a new or empty --destdir")
    if contents and not overwrite:
        raise UserError(f"{destination} already holds a corpus; pass --overwrite to replace it")
