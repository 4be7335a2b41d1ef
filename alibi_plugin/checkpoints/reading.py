"""Reading a checkpoint safely, and what the plugin records in one."""

import argparse
import pickle
import pkgutil
import re
import zipfile
from dataclasses import fields
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.checkpoints.record import RESETS, RunRecord, named_origin
from alibi_plugin.errors import UserError
from alibi_plugin.positions import POSITIONS
from alibi_plugin.positions.base import parse_options, with_options
from alibi_plugin.text.containers import LFS_POINTER
from alibi_plugin.text.hf_tokenizer import PretrainedTokenizer, whole_text_vocabulary
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES, TOKENIZER_MODEL, Vocabulary

FORMAT_VERSION = 1
OWN_IDS_FORMAT_VERSION = 2  # only for converted models, whose ids release 0.1 would take for fairseq's
RECORD = "alibi_plugin"  # our key in the checkpoint's "task_state", which stock fairseq carries and ignores

State = dict[str, Any]

# What fairseq 0.10 to 0.12 puts in a checkpoint besides tensors and plain values, and where that is now.
_METERS = ("AverageMeter", "StopwatchMeter", "TimeMeter")
_ALLOWED = {f"fairseq.meters.{meter}": f"fairseq.logging.meters.{meter}" for meter in _METERS} | {
    name: name
    for name in (
        *(f"fairseq.logging.meters.{meter}" for meter in _METERS),
        *("omegaconf.dictconfig.DictConfig", "omegaconf.listconfig.ListConfig", "omegaconf.nodes.AnyNode"),
        *("omegaconf.base.ContainerMetadata", "omegaconf.base.Metadata"),
        *(
            "argparse.Namespace",
            "typing.Any",
            "collections.defaultdict",
            "builtins.dict",
            "builtins.list",
            "builtins.int",
        ),
    )
}


def read_checkpoint(path: Path, verify: bool = True, mmap: bool = True) -> State:
    """Loads tensors, plain values and a few listed classes. `verify` also checks every byte's checksum."""
    if not path.is_file():
        hint = "name a .pt file in it" if path.is_dir() else "check the path"
        if (path / "config.json").is_file():
            hint = "only `eval` and `context` take a Hugging Face model, so `convert` it if it is BLOOM or MPT"
        elif (path / "adapter_config.json").is_file():
            hint = "merge this adapter into its model, and give the merged folder to `eval`"
        raise UserError(f"the checkpoint {path} is not a file; {hint}")
    try:
        state = _load(path, verify, mmap)
    except (ImportError, MemoryError, PermissionError):
        raise
    except Exception as error:  # a damaged file can raise nearly any type
        if "allocate memory" in str(error):
            raise
        raise UserError(_why_unreadable(path, error)) from None
    if not isinstance(state, dict) or "model" not in state or not (state.get("cfg") or state.get("args")):
        raise UserError(f"{path} is not a fairseq checkpoint; give a file written by fairseq-train")
    if (version := _record(state).get("format_version", 0)) > OWN_IDS_FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which comes from a later release; upgrade it")
    _restore_own_ids(state)
    _restore_changed_defaults(state)
    return state


def settings(state: State, section: str) -> dict[str, Any]:
    """One section of the training config, such as "model". Old checkpoints have one flat set of arguments."""
    if state.get("args") is not None:
        flat = vars(state["args"])
        return flat | {"_name": flat.get("arch" if section == "model" else section)}
    values = state["cfg"].get(section) or {}
    return dict(vars(values) if isinstance(values, argparse.Namespace) else values)


def tokens_a_step(state: State, exact: bool = False) -> int:
    """In one batch of every rank. If it is `exact`: in a whole update, with batches rounded as fairseq rounds them."""
    limits, length = settings(state, "dataset"), settings(state, "task").get("tokens_per_sample") or 1
    samples = min(filter(None, [(limits.get("max_tokens") or 0) // length, limits.get("batch_size")]), default=1)
    if exact:
        multiple = limits.get("required_batch_size_multiple", 1)
        samples -= samples % multiple if samples > multiple else 0
        samples *= settings(state, "optimization").get("update_freq", [1])[0]
    return samples * length * settings(state, "distributed_training").get("distributed_world_size", 1)


def is_from_authors_fork(state: State) -> bool:
    """Their code names a stock architecture, but its model config has a key that stock fairseq's lacks."""
    if state.get("args") is not None or isinstance(state["cfg"]["model"], argparse.Namespace):
        return False
    model = settings(state, "model")
    return "max_tokens" in model and str(model.get("_name")).startswith("transformer_lm")


def may_hide_its_position(state: State) -> bool:
    """The authors' checkpoints do, and in fairseq's older formats theirs can't be told from others."""
    is_older = state.get("args") is not None or isinstance(state["cfg"]["model"], argparse.Namespace)
    return is_older or is_from_authors_fork(state)


def check_not_from_fork(state: State, path: Path) -> None:
    if is_from_authors_fork(state):
        raise UserError(
            f"{path} comes from the ALiBi authors' code, and fairseq would take it for a sinusoidal model; "
            f"first run: alibi-lm convert --path {path} --position alibi --out NEW.pt"
        )


def stock_position(model: dict[str, Any]) -> str:
    """The position method that stock `transformer_lm` builds from these settings."""
    if model.get("no_token_positional_embeddings"):
        return "none"
    return "learned" if model.get("decoder_learned_pos") else "sinusoidal"


def make_record(vocabulary: Vocabulary, run: RunRecord | None = None) -> dict[str, Any]:
    version = OWN_IDS_FORMAT_VERSION if vocabulary.pretrained else FORMAT_VERSION
    return {RECORD: {"format_version": version, "files": vocabulary.files} | ({"run": vars(run)} if run else {})}


def run_record(state: State) -> RunRecord:
    """For a checkpoint that has none, as much of one as its settings tell."""
    if saved := _record(state).get("run"):
        return RunRecord(**{each.name: saved[each.name] for each in fields(RunRecord) if each.name in saved})
    flags, length = settings(state, "checkpoint"), settings(state, "task").get("tokens_per_sample")
    finetuned, restored = flags.get("finetune_from_model"), flags.get("continue_once") or flags.get("restore_file")
    return RunRecord(
        lengths=[length] if length else [],
        finetuned_from=named_origin(Path(finetuned)) if finetuned else None,
        restored_from=named_origin(Path(restored)) if restored and restored != "checkpoint_last.pt" else None,
        resets=[name for name in RESETS if flags.get(name)],
        tokens=updates_of(state) * tokens_a_step(state, exact=True),
    )


def updates_of(state: State) -> int:
    return (state.get("optimizer_history") or [{}])[-1].get("num_updates") or 0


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


def _restore_changed_defaults(state: State) -> None:
    """The model's settings hold only the position options that were typed, and a method's author may edit the rest."""
    trained = _record(state).get("run", {}).get("position_options")
    if trained and (model := state["cfg"]["model"]).get("position") in POSITIONS:
        today = parse_options(POSITIONS[model["position"]].Options, model.get("position_options"))
        changed = {name: value for name, value in trained.items() if getattr(today, name, value) != value}
        model["position_options"] = with_options(model.get("position_options"), changed)


def _load(path: Path, verify: bool, mmap: bool) -> Any:
    zipped = zipfile.is_zipfile(path)
    if zipped and verify:
        with zipfile.ZipFile(path) as archive:  # torch writes these checksums but never reads them
            if any(member.CRC for member in archive.infolist()) and archive.testzip():
                raise zipfile.BadZipFile
    with path.open("rb") as file:
        # Only what it names is imported, so that our own checkpoints open without fairseq.
        named = torch.serialization.get_unsafe_globals_in_checkpoint(file) if zipped else _ALLOWED
        allowed: list[Any] = [(pkgutil.resolve_name(_ALLOWED[name]), name) for name in named if name in _ALLOWED]
        file.seek(0)
        mmap = mmap and zipped and _is_utf8(path)  # torch can't map a file with any other name
        with torch.serialization.safe_globals(allowed):
            return torch.load(path if mmap else file, map_location="cpu", weights_only=True, mmap=mmap)


def _is_utf8(path: Path) -> bool:
    return not re.search("[\udc80-\udcff]", str(path))


def _why_unreadable(path: Path, error: Exception) -> str:
    if isinstance(error, pickle.UnpicklingError) and (found := re.search(r"GLOBAL (\S+)", str(error))):
        return f"{path} holds a {found[1]}, and loading that could run code; save it again without that object"
    with path.open("rb") as file:
        if (start := file.read(64)).startswith(b"GGUF"):
            return f"{path} is a GGUF file, for llama.cpp; give the checkpoint that it came from"
        if path.suffix == ".safetensors":
            return f"{path} holds a Hugging Face model's weights; `convert` its folder to get a checkpoint"
        if start.startswith(LFS_POINTER):
            return f"{path} is a Git LFS pointer, not the checkpoint itself; run `git lfs pull` in its repository"
    intact = _newest_intact(path)
    remedy = (
        f"the newest intact checkpoint beside it is {intact}, for --path or --restore-file"
        if intact
        else "restore it from a copy"
    )
    return f"{path} is damaged or not a checkpoint; {remedy}"


def _newest_intact(damaged: Path) -> Path | None:
    others = [path for path in damaged.parent.glob("checkpoint*.pt") if path != damaged and path.is_file()]
    for path in sorted(others, key=lambda path: path.stat().st_mtime, reverse=True):
        try:
            _load(path, verify=True, mmap=True)
        except Exception:
            continue
        return path
    return None
