"""The named corpora, fetched with `huggingface_hub` and checked before use."""

import hashlib
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from alibi_plugin.errors import UserError, first_line

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class NamedCorpus:
    repository: str
    revision: str
    tokenizer: str
    files: dict[str, list[str]]  # by split; a name with * stands for all the files that match it
    rows: dict[str, int]
    hashes: dict[str, str] = field(default_factory=dict)  # SHA-256 by file name, where it is published
    notice: str = ""


def _wikitext(config: str, train_files: int, train_rows: int, hashes: tuple[str, ...] = ()) -> NamedCorpus:
    def names(split: str, count: int) -> list[str]:
        return [f"{config}/{split}-{index:05}-of-{count:05}.parquet" for index in range(count)]

    files = {"train": names("train", train_files), "valid": names("validation", 1), "test": names("test", 1)}
    return NamedCorpus(
        repository="Salesforce/wikitext",
        revision="b08601e04326c79dfdd32d625aee71d232d685c3",
        tokenizer="sentencepiece" if "raw" in config else "none",
        files=files,
        rows={"train": train_rows, "valid": 3760, "test": 4358},
        hashes=dict(zip((name for split in files.values() for name in split), hashes, strict=False)),
    )


_WIKITEXT_103_HASHES = (
    "c2ecca8c3250e79518e45d125f3a9a757d8014f6b2d8435c602be87c1f79ec3b",
    "720f2503551f33c25bb822aad74d699fee4d5331a7373d0c262f1bfb01354fcf",
    "a586125adab06f115018c43507ac267ea70850ce6218cbb96e08bb3b4db0899b",
    "abdfc9f83b1103b502924072460d4c92f277c9b49c313cef3e48cfcf7428e125",
)

CORPORA = {
    "wikitext-103": _wikitext("wikitext-103-v1", 2, 1_801_350, _WIKITEXT_103_HASHES),
    "wikitext-103-raw": _wikitext("wikitext-103-raw-v1", 2, 1_801_350),
    "wikitext-2": _wikitext("wikitext-2-v1", 1, 36_718),
    "wikitext-2-raw": _wikitext("wikitext-2-raw-v1", 1, 36_718),
    "bookcorpus": NamedCorpus(
        repository="lucadiliello/bookcorpusopen",
        revision="main",
        tokenizer="wordpiece",
        files={"train": ["data/train-*.parquet"]},
        rows={"train": 17_868},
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
    splits = {}
    for split, names in corpus.files.items():
        with _download_advice(f"{name} from {corpus.repository}", remedy):
            splits[split] = [path for pattern in names for path in _download(corpus, pattern)]
        _check_rows(splits[split], corpus.rows[split], f"the {split} split of {name}")
    return splits


def fetch_bert_vocabulary() -> bytes:
    with _download_advice("BERT's vocabulary", "pass a local vocab.txt as --tokenizer-model"):
        path = _download_file("google-bert/bert-base-uncased", "vocab.txt")
    _check_hash(path, "07eced375cec144d27c900241f3e339478dec958f92fddbc551f295c992038a3")
    return path.read_bytes()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _download(corpus: NamedCorpus, name: str) -> list[Path]:
    from huggingface_hub import snapshot_download

    if "*" in name:
        folder = snapshot_download(
            corpus.repository, repo_type="dataset", revision=corpus.revision, allow_patterns=name
        )
        return sorted(Path(folder).glob(name))
    path = _download_file(corpus.repository, name, repo_type="dataset", revision=corpus.revision)
    if name in corpus.hashes:
        _check_hash(path, corpus.hashes[name])
    return [path]


def _download_file(repository: str, name: str, **where: Any) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, try_to_load_from_cache

    if isinstance(cached := try_to_load_from_cache(repository, name, **where), str):
        return Path(cached)
    # Asked once first: without a network, the download itself would keep trying for half a minute.
    get_hf_file_metadata(hf_hub_url(repository, name, **where))
    return Path(hf_hub_download(repository, name, **where))


@contextmanager
def _download_advice(what: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # the hub's errors, and its HTTP library's, share no base class
        raise UserError(f"could not download {what} ({first_line(error)[:120]}); try again, or {remedy}") from None


def _check_hash(path: Path, expected: str) -> None:
    if sha256(path) != expected:
        raise UserError(f"{path.name} does not have its published SHA-256; delete {path.resolve()} and try again")


def _check_rows(paths: list[Path], expected: int, what: str) -> None:
    import pyarrow
    from pyarrow import parquet

    rows = 0
    for path in paths:
        try:
            rows += parquet.read_metadata(path).num_rows
        except pyarrow.ArrowException:
            raise UserError(f"{path.name} is not a Parquet file; delete {path.resolve()} and try again") from None
    if rows != expected:
        raise UserError(f"{what} has {rows:,} rows instead of {expected:,}; try again, or pass local files")
