"""The named corpora, fetched with `huggingface_hub` and checked before use."""

import logging
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import sha256

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedCorpus:
    repository: str
    revision: str
    tokenizer: str
    files: dict[str, str]  # a pattern for each split
    rows: dict[str, int]
    hashes: tuple[str, ...] = ()  # each file's SHA-256, where that is published
    notice: str = ""
    first_file: str = ""  # where the revision is not pinned: a name with a hash, which a new upload would change


def _wikitext(config: str, train_rows: int, hashes: tuple[str, ...] = ()) -> NamedCorpus:
    return NamedCorpus(
        repository="Salesforce/wikitext",
        revision="b08601e04326c79dfdd32d625aee71d232d685c3",
        tokenizer="sentencepiece" if "raw" in config else "none",
        files={split: f"{config}/{split}*.parquet" for split in ("train", "valid", "test")},
        rows={"train": train_rows, "valid": 3760, "test": 4358},
        hashes=hashes,
    )


_WIKITEXT_103_HASHES = (
    "c2ecca8c3250e79518e45d125f3a9a757d8014f6b2d8435c602be87c1f79ec3b",
    "720f2503551f33c25bb822aad74d699fee4d5331a7373d0c262f1bfb01354fcf",
    "a586125adab06f115018c43507ac267ea70850ce6218cbb96e08bb3b4db0899b",
    "abdfc9f83b1103b502924072460d4c92f277c9b49c313cef3e48cfcf7428e125",
)

CORPORA = {
    "wikitext-103": _wikitext("wikitext-103-v1", 1_801_350, _WIKITEXT_103_HASHES),
    "wikitext-103-raw": _wikitext("wikitext-103-raw-v1", 1_801_350),
    "wikitext-2": _wikitext("wikitext-2-v1", 36_718),
    "wikitext-2-raw": _wikitext("wikitext-2-raw-v1", 36_718),
    "bookcorpus": NamedCorpus(
        repository="lucadiliello/bookcorpusopen",
        revision="main",
        tokenizer="wordpiece",
        files={"train": "data/train-*.parquet"},
        rows={"train": 17_868},
        first_file="train-00000-of-00014-e40347a4a9a752dd.parquet",
        notice="The original BookCorpus is withdrawn. This is lucadiliello/bookcorpusopen, a 2020 re-crawl of "
        "17,868 books, so its perplexities are not the paper's.",
    ),
}


def fetch_corpus(name: str) -> dict[str, list[Path]]:
    """Each split's files, in the Hugging Face cache. Files that finished in an earlier run are kept."""
    corpus = CORPORA[name]
    if corpus.notice:
        logger.warning("%s", corpus.notice)
    remedy = "pass local files instead: alibi-lm prepare FOLDER_OR_FILE [--valid FILE --test FILE] --destdir DIR"
    where = {"repo_type": "dataset", "revision": corpus.revision, "allow_patterns": list(corpus.files.values())}
    folder = _fetched("snapshot_download", corpus.repository, remedy, **where)
    splits = {split: sorted(folder.glob(pattern)) for split, pattern in corpus.files.items()}
    files = [path for paths in splits.values() for path in paths]
    if corpus.first_file and corpus.first_file not in (path.name for path in files):
        raise UserError(f"{corpus.repository} no longer has {corpus.first_file}, so its text has changed; {remedy}")
    for path, expected in zip(files, corpus.hashes or map(_hubs_hash, files), strict=False):
        _check_hash(path, expected)
    for split, paths in splits.items():
        rows, expected_rows = sum(map(_count_rows, paths)), corpus.rows[split]
        if rows != expected_rows:
            raise UserError(f"the {split} split of {name} has {rows:,} rows instead of {expected_rows:,}; {remedy}")
    return splits


def fetch_bert_vocabulary() -> bytes:
    remedy = "pass a local vocab.txt as --tokenizer-model"
    path = _fetched("hf_hub_download", "google-bert/bert-base-uncased", remedy, filename="vocab.txt")
    _check_hash(path, "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3")
    return path.read_bytes()


def _fetched(function: str, repository: str, remedy: str, **options: Any) -> Path:
    import huggingface_hub
    from huggingface_hub import constants, utils

    if not sys.stderr.isatty():
        utils.disable_progress_bars()
    try:  # any answer will do: without a network, the download would keep trying for half a minute
        utils.get_session().head(constants.ENDPOINT, timeout=10)
    except Exception:
        options["local_files_only"] = True
    try:
        return Path(getattr(huggingface_hub, function)(repository, **options))
    except Exception as error:  # the hub's errors, and its HTTP library's, share no base class
        cause = "the Hub can't be reached" if "local_files_only" in options else first_line(error)[:120]
        raise UserError(f"could not download {repository} ({cause}); try again, or {remedy}") from None


def _hubs_hash(path: Path) -> str:
    """The cache links to each large file by the SHA-256 that the Hub gave for it."""
    name = path.readlink().name if path.is_symlink() else ""
    return name if re.fullmatch("[0-9a-f]{64}", name) else ""


def _check_hash(path: Path, expected: str) -> None:
    if expected and sha256(path) != expected:
        raise UserError(f"{path.name} does not have its published SHA-256; delete {path.resolve()} and try again")


def _count_rows(path: Path) -> int:
    from pyarrow import ArrowException, parquet

    try:
        return parquet.read_metadata(path).num_rows
    except ArrowException:
        raise UserError(f"{path.name} is not a Parquet file; delete {path.resolve()} and try again") from None
