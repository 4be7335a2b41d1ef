"""What a checkpoint records beside its weights: its settings, its vocabulary and its run."""

import re
from argparse import Namespace
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.errors import UserError
from alibi_plugin.names import path_sha256, short_name
from alibi_plugin.positions import POSITIONS, position_class
from alibi_plugin.positions.base import parse_options, with_options
from alibi_plugin.text.hf_tokenizer import PretrainedTokenizer, whole_text_vocabulary
from alibi_plugin.text.vocabulary import DICTIONARY, FILE_NAMES, TOKENIZER_MODEL, Vocabulary

FORMAT_VERSION = 1
OWN_IDS_FORMAT_VERSION = 2  # only for converted models, whose ids release 0.1 would take for fairseq's
RECORD = "alibi_plugin"  # our key in the checkpoint's "task_state", which upstream fairseq carries and ignores
RESETS = ("reset_optimizer", "reset_lr_scheduler", "reset_meters", "reset_dataloader")

State = dict[str, Any]
Origin = dict[str, str]  # a checkpoint's short "name", hashes of its "typed" and its "real" path, and its "sha256"


@dataclass
class RunRecord:
    """It is saved as plain values. docs/files.md describes them."""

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


def bring_up_to_date(state: State, path: Path) -> None:
    """Makes a checkpoint that was just read look as if this release had trained it."""
    if (version := _record(state).get("format_version", 0)) > OWN_IDS_FORMAT_VERSION:
        raise UserError(f"{path} has format {version}, which comes from a later release; upgrade it")
    _restore_own_ids(state)
    if _record(state) and "optimizer_history" not in state:  # converted, and never trained
        _add_what_fairseq_looks_up(state)
    _restore_changed_defaults(state)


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
