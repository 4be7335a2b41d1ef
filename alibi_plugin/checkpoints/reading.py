"""Reading a checkpoint safely, and what it records: its settings, its vocabulary and its run."""

import io
import os
import pickle
import pkgutil
import re
import zipfile
from argparse import Namespace
from contextlib import suppress
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.files import printable
from alibi_plugin.names import path_sha256, short_name
from alibi_plugin.positions import POSITIONS, position_class
from alibi_plugin.positions.base import parse_options, with_options
from alibi_plugin.text.containers import LFS_POINTER
from alibi_plugin.text.hf_tokenizer import PretrainedTokenizer, whole_text_vocabulary
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES, TOKENIZER_MODEL, Vocabulary

FORMAT_VERSION = 1
OWN_IDS_FORMAT_VERSION = 2  # only for converted models, whose ids release 0.1 would take for fairseq's
RECORD = "alibi_plugin"  # our key in the checkpoint's "task_state", which upstream fairseq carries and ignores
RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")

State = dict[str, Any]
Origin = dict[str, str]  # a checkpoint's short "name", hashes of its "typed" and its "real" path, and its "sha256"

# What fairseq 0.10 to 0.12 puts in a checkpoint besides tensors and plain values.
_ALLOWED = """
    argparse.Namespace typing.Any collections.defaultdict builtins.dict builtins.list builtins.int
    fairseq.meters.AverageMeter fairseq.meters.StopwatchMeter fairseq.meters.TimeMeter
    fairseq.logging.meters.AverageMeter fairseq.logging.meters.StopwatchMeter fairseq.logging.meters.TimeMeter
    omegaconf.dictconfig.DictConfig omegaconf.listconfig.ListConfig omegaconf.nodes.AnyNode
    omegaconf.base.ContainerMetadata omegaconf.base.Metadata
""".split()  # noqa: SIM905
_LONGEST_SKIP = 4096  # bytes between two members of an archive that zipfile may leave unread


@dataclass
class RunRecord:
    """It is saved as plain values. docs/runs.md describes them."""

    position_options: dict[str, Any] = field(default_factory=dict)  # all of them, typed or not
    lengths: list[int] = field(default_factory=list)  # that these weights were trained at, in order

    train_text: str | None = None  # a SHA-256; None in a checkpoint that no run of this release wrote
    valid_text: dict[str, str] = field(default_factory=dict)  # the same, by split
    hashes: dict[str, list[Any]] = field(default_factory=dict)  # by file, so that no start reads them all again

    finetuned_from: Origin | None = None
    restored_from: Origin | None = None
    resets: list[str] = field(default_factory=list)  # of RESETS: those that the latest command had
    finished: str | None = None  # the flag that ended the run
    converted: dict[str, Any] = field(default_factory=dict)  # by `convert`: what results say of the run behind it
    tuned_before: bool = False  # these weights come from an export or a retrofit of a checkpoint that fairseq trained

    measure: list[Any] | None = None  # what the best loss was measured on
    patience: dict[str, Any] = field(default_factory=dict)  # its best loss, and the validations since

    tokens: int = 0
    unlogged: tuple[float, int] = (0.0, 0)  # the nats and tokens of the updates since the last training row
    rows: list[str] = field(default_factory=list)  # of metrics.jsonl


def read_checkpoint(path: Path, verify: bool = True, mmap: bool = True, digest: Any = None) -> State:
    """Loads tensors, plain values and a few listed classes.

    `verify` also checks every byte's checksum. A hashlib `digest` gets all of the file's bytes in the same pass.
    """
    if not path.is_file():
        hint = "name a .pt file in it" if path.is_dir() else "check the path"
        if (path / "config.json").is_file():
            hint = "only `eval` and `context` take a Hugging Face model, so `convert` it first"
        elif (path / "adapter_config.json").is_file():
            hint = "merge this adapter into its model, and give the merged folder to `eval`"
        raise UserError(f"the checkpoint {path} is not a file; {hint}")
    try:
        state = _load(path, verify, mmap, digest)
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise nearly any type
        if "allocate memory" in str(error):  # for which torch has no type of its own
            raise
        raise _why_unreadable(path, error) from None
    if not isinstance(state, dict) or "model" not in state or not saved_cfg(state):
        raise UserError(f"{path} is not a fairseq checkpoint; give a file written by fairseq-train")
    if (version := _record(state).get("format_version", 0)) > OWN_IDS_FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which comes from a later release; upgrade it")
    _restore_own_ids(state)
    if _record(state) and "optimizer_history" not in state:  # converted, and never trained
        _add_what_fairseq_looks_up(state)
    _restore_changed_defaults(state)
    return state


def saved_cfg(state: State) -> Any:
    """fairseq's config of the run. Old checkpoints have one flat Namespace instead of sections."""
    return state.get("args") or state.get("cfg")


def settings(cfg: Any, section: str) -> dict[str, Any]:
    """One section, such as "model", of a checkpoint's config or a command's."""
    if isinstance(cfg, Namespace):
        return vars(cfg) | {"_name": getattr(cfg, "arch" if section == "model" else section, None)}
    values = cfg.get(section) or {}
    return dict(vars(values) if isinstance(values, Namespace) else values)


def tokens_a_step(cfg: Any, exact: bool = False) -> int:
    """In one batch of every rank. If it is `exact`: in a whole update, with batches rounded as fairseq rounds them."""
    limits, length = settings(cfg, "dataset"), settings(cfg, "task").get("tokens_per_sample") or 1
    samples = min(filter(None, [(limits.get("max_tokens") or 0) // length, limits.get("batch_size")]), default=1)
    if exact:
        multiple = limits.get("required_batch_size_multiple", 1)
        samples -= samples % multiple if samples > multiple else 0
        samples *= settings(cfg, "optimization").get("update_freq", [1])[0]
    return samples * length * settings(cfg, "distributed_training").get("distributed_world_size", 1)


def is_from_authors_fork(cfg: Any) -> bool:
    """Their code names an upstream architecture, but its model config has a key that upstream fairseq's lacks."""
    model = settings(cfg, "model")
    return not has_older_format(cfg) and "max_tokens" in model and str(model.get("_name")).startswith("transformer_lm")


def may_hide_its_position(state: State) -> bool:
    """The authors' checkpoints do, and in fairseq's older formats theirs can't be told from others."""
    return has_older_format(saved_cfg(state)) or is_from_authors_fork(saved_cfg(state))


def has_older_format(cfg: Any) -> bool:
    return isinstance(cfg, Namespace) or isinstance(cfg["model"], Namespace)


def check_not_from_fork(state: State, path: Path) -> None:
    if is_from_authors_fork(saved_cfg(state)):
        raise UserError(
            f"{path} comes from the ALiBi authors' code, and fairseq would take it for a sinusoidal model; "
            f"first run: alibi-lm convert --path {path} --position alibi --out NEW.pt"
        )


def make_record(vocabulary: Vocabulary, run: RunRecord | None = None) -> dict[str, Any]:
    version = OWN_IDS_FORMAT_VERSION if vocabulary.pretrained else FORMAT_VERSION
    record = {"format_version": version, "files": vocabulary.files}
    return {RECORD: record | {"run": vars(run)} if run else record}


def run_record(state: State) -> RunRecord:
    """For a checkpoint that has none, as much of one as its settings tell."""
    if saved := _record(state).get("run"):
        return RunRecord(**{each.name: saved[each.name] for each in fields(RunRecord) if each.name in saved})
    cfg = saved_cfg(state)
    flags = settings(cfg, "checkpoint")
    length = settings(cfg, "task").get("tokens_per_sample")
    finetuned = flags.get("finetune_from_model")
    restored = flags.get("continue_once") or flags.get("restore_file")
    return RunRecord(
        lengths=[length] if length else [],
        finetuned_from=named_origin(Path(finetuned)) if finetuned else None,
        restored_from=named_origin(Path(restored)) if restored and restored != "checkpoint_last.pt" else None,
        resets=[name for name in RESETS if flags.get(name)],
        tokens=updates_of(state) * tokens_a_step(cfg, exact=True),
    )


def named_origin(path: Path) -> Origin:
    return {"name": short_name(path), "typed": path_sha256(path)}


def updates_of(state: State) -> int:
    return (state.get("optimizer_history") or [{}])[-1].get("num_updates") or 0


def was_trained(state: State) -> bool:
    """Whether fairseq has trained these weights, so that a user's own text may be known to them."""
    return updates_of(state) > 0 or run_record(state).tuned_before


def trained_vocabulary(state: State, path: Path) -> Vocabulary | None:
    """The one recorded in the checkpoint, or else the one that lies beside it."""
    if files := _record(state).get("files"):
        return Vocabulary({name: files[name] for name in FILE_NAMES if name in files}, str(path))
    return Vocabulary.from_folder(path.parent) if (path.parent / DICTIONARY).is_file() else None


def check_vocabulary(state: State, path: Path, vocabulary: Vocabulary) -> None:
    if trained := trained_vocabulary(state, path):
        trained.check_same_as(vocabulary)
    embedding = re.compile(r"decoder\.embed_tokens\.(embeddings\.\d+\.0\.)?weight")
    words = sum(len(weight) for name, weight in state["model"].items() if embedding.fullmatch(name))
    if words and words != len(vocabulary.symbols):
        raise UserError(
            f"the dictionary {vocabulary.origin} has {len(vocabulary.symbols):,} words, and {path} was "
            f"trained with {words:,}; use the dict.txt of the model's training data"
        )


def _record(state: State) -> dict[str, Any]:
    return (state.get("task_state") or {}).get(RECORD, {})


def _restore_own_ids(state: State) -> None:
    """Release 0.1 renumbered a converted model's tokens, to put four of them where fairseq has its special symbols."""
    files = _record(state).get("files", {})
    if not (old := Vocabulary(files, "").pretrained) or "specials" not in old:
        return
    order = torch.tensor([*old["specials"], *(each for each in range(old["size"]) if each not in old["specials"])])
    for name in state["model"].keys() & {"decoder.embed_tokens.weight", "decoder.output_projection.weight"}:
        state["model"][name] = state["model"][name][order.argsort()]
    _, _, start, unknown = old["specials"]
    tokenizer = PretrainedTokenizer(files[TOKENIZER_MODEL], start, unknown, old["end"], old["splits_specials"])
    files.update(whole_text_vocabulary(tokenizer, old["size"], "").files)


def _add_what_fairseq_looks_up(state: State) -> None:
    history = {"criterion_name": "", "optimizer_name": "", "lr_scheduler_state": {}, "num_updates": 0}
    state |= {"optimizer_history": [history], "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}}}
    state["cfg"].setdefault("common", {"tpu": False})


def _restore_changed_defaults(state: State) -> None:
    """The model's settings hold only the position options that were typed, and a method's author may edit the rest."""
    trained = _record(state).get("run", {}).get("position_options")
    if trained and {*(model := state["cfg"]["model"]).get("position", "").split("/")} <= POSITIONS.keys():
        today = parse_options(position_class(model["position"]).Options, model.get("position_options"))
        changed = {name: value for name, value in trained.items() if getattr(today, name, value) != value}
        model["position_options"] = with_options(model.get("position_options"), changed)


class _HashedFile(io.BufferedReader):
    """Gives a digest each byte once and in order, as a reader goes through the file."""

    def __init__(self, path: Path, digest: Any) -> None:
        super().__init__(io.FileIO(path))
        self.digest = digest
        self.hashed = 0

    def read(self, size: int | None = -1) -> bytes:
        skipped = self.tell() - self.hashed
        content = super().read(size)
        if self.digest and 0 <= skipped <= _LONGEST_SKIP:
            self.digest.update(os.pread(self.fileno(), skipped, self.hashed))
            self.digest.update(content)
            self.hashed += skipped + len(content)
        return content

    def hash_the_rest(self) -> None:
        self.seek(self.hashed)
        while self.digest and self.read(2**20):
            pass


def _load(path: Path, verify: bool, mmap: bool, digest: Any = None) -> Any:
    with _HashedFile(path, digest) as file:
        zipped = zipfile.is_zipfile(file)
        if zipped and verify:
            with zipfile.ZipFile(file) as archive:  # torch writes these checksums but never reads them
                if any(member.CRC for member in archive.infolist()) and archive.testzip():
                    raise zipfile.BadZipFile
        file.hash_the_rest()
        file.seek(0)
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else _ALLOWED
        with torch.serialization.safe_globals(_allowed_classes(named)):
            if mmap and zipped and printable(path) == str(path):  # torch maps a file only by a name in UTF-8
                state = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
                if os.path.samestat(path.stat(), os.fstat(file.fileno())):  # or else a run has just replaced it
                    return state
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)


def _allowed_classes(names: list[str]) -> list[Any]:
    """Our own checkpoints need none that can't be imported, so they open without fairseq."""
    classes = []
    for name in set(names).intersection(_ALLOWED):
        with suppress(ImportError):
            classes.append((pkgutil.resolve_name(name.replace("fairseq.meters", "fairseq.logging.meters")), name))
    return classes


def _why_unreadable(path: Path, error: Exception) -> UserError:
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        if found[1] in _ALLOWED:
            check_fairseq(f"{path} holds a {found[1]}, so it")
        return UserError(f"{path} holds a {found[1]}, and loading that could run code; save it again without it")
    with path.open("rb") as file:
        start = file.read(64)
    if start.startswith(b"GGUF"):
        return UserError(f"{path} is a GGUF file, for llama.cpp; give the checkpoint that it came from")
    if path.suffix == ".safetensors":
        return UserError(f"{path} holds a Hugging Face model's weights; `convert` its folder to get a checkpoint")
    if start.startswith(LFS_POINTER):
        return UserError(
            f"{path} is a Git LFS pointer, not the checkpoint itself; run `git lfs pull` in its repository"
        )
    return UserError(f"{path} is damaged or not a checkpoint; {_remedy_for_damage(path)}")


def _remedy_for_damage(damaged: Path) -> str:
    others = [path for path in damaged.parent.glob("checkpoint*.pt") if path != damaged and path.is_file()]
    for path in sorted(others, key=lambda path: path.stat().st_mtime, reverse=True):
        with suppress(Exception):
            _load(path, verify=True, mmap=True)
            return f"the newest intact checkpoint beside it is {path}, for --path or --restore-file"
    return "restore it from a copy"
