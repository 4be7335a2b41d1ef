"""The inference commands refuse a checkpoint whose dictionary is not that of the data."""

from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from omegaconf import ValidationError

from alibi_plugin.checkpoints.reading import check_vocabulary, read_checkpoint, settings
from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.errors import UserError
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary


def vocabulary_of(task: Any) -> Vocabulary | None:
    return getattr(task, "alibi_vocabulary", None)


def ensemble_members(filenames: list[str]) -> list[str]:
    """`fairseq-eval-lm` documents the list a.pt:b.pt, and passes it on as one name."""
    whole = [name for name in filenames if "://" in str(name) or Path(name).exists()]
    return [member for name in filenames for member in ([name] if name in whole else str(name).split(":"))]


def checkpoint_files(filenames: list[str], suffix: str) -> list[Path]:
    """Those that exist, under the names that fairseq will open."""
    paths = (Path(str(name).replace(".pt", f"{suffix}.pt")) for name in filenames)
    return [path for path in paths if path.is_file()]


@patch(checkpoint_utils, "load_model_ensemble_and_task", expects="tasks.setup_task(cfg.task)")
def _load_what_fits(
    original: Function,
    filenames: list[str],
    arg_overrides: Any = None,
    task: Any = None,
    strict: bool = True,
    suffix: str = "",
    *args: Any,
    **kwargs: Any,
) -> Any:
    filenames = ensemble_members(filenames)
    files = checkpoint_files(filenames, suffix)
    _compare_with_task(files, task)
    if task is None and files and "data" not in (arg_overrides or {}):
        arg_overrides = (arg_overrides or {}) | _folder_of_dictionary(files[0])
    try:
        loaded = original(filenames, arg_overrides, task, strict, suffix, *args, **kwargs)
    except OSError as error:
        if not str(error).startswith(("Model file not found", "[Errno 21]")):
            raise
        raise UserError(f"{error}; check --path") from None
    except (RuntimeError, ValidationError) as error:
        if not arg_overrides or task is None or not (isinstance(error, ValidationError) or "state_dict" in str(error)):
            raise
        cause = " ".join(str(error).split())[:200]
        raise UserError(f"--model-overrides does not fit the checkpoint ({cause}); correct or remove it") from None
    if task is None:  # as with from_pretrained, where the checkpoint names the task
        _compare_with_task(files, loaded[2])
    return loaded


def _folder_of_dictionary(path: Path) -> dict[str, str]:
    """A checkpoint knows its corpus only by a short name, but training puts the dictionary beside it."""
    corpus = str(settings(read_checkpoint(path, verify=False), "task").get("data")).split(":")[0]
    is_only_beside = (path.parent / DICTIONARY).is_file() and not Path(corpus, DICTIONARY).is_file()
    return {"data": str(path.parent)} if is_only_beside else {}


def _compare_with_task(files: list[Path], task: Any) -> None:
    if not (vocabulary := vocabulary_of(task)):
        return
    for path in files:
        state = read_checkpoint(path, verify=False)
        check_vocabulary(state, path, vocabulary)
        trained, words = settings(state, "task"), len(task.source_dictionary)
        if (with_bos := bool(trained.get("add_bos_token"))) != task.args.add_bos_token:
            raise UserError(f"{path} was trained {'with' if with_bos else 'without'} --add-bos-token; do the same")
        size = trained.get("output_dictionary_size", -1)
        if (size if 0 <= size < words else words) != len(task.target_dictionary):
            how = f"with --output-dictionary-size {size}" if size >= 0 else "without --output-dictionary-size"
            raise UserError(f"{path} was trained {how}; do the same")
