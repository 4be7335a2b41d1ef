"""A checkpoint carries its dictionary and tokenizer, and refuses data that was binarized with another."""

from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.tasks.language_modeling import LanguageModelingTask

from alibi_plugin.checkpoints.reading import check_vocabulary, make_record, read_checkpoint, settings
from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.errors import UserError
from alibi_plugin.text.vocabulary import Vocabulary


def vocabulary_of(task: Any) -> Vocabulary | None:
    return getattr(task, "alibi_vocabulary", None)


@mend(LanguageModelingTask, "setup_task", expects="cls.setup_dictionary(args")
def _remember_vocabulary(original: Function, cls: type, args: Any, **kwargs: Any) -> Any:
    if cls is not LanguageModelingTask or not args.data:
        return original(cls, args, **kwargs)
    vocabulary, *shards = [Vocabulary.from_folder(Path(folder)) for folder in _folders_with_dictionary(args.data)]
    for shard in shards:
        if shard.files != vocabulary.files:
            vocabulary.check_same_as(shard)
    try:
        task = original(cls, args, **kwargs)
    except Exception:
        _ = vocabulary.symbols  # says what is wrong with it, if that is the cause
        raise
    task.alibi_vocabulary = vocabulary
    return task


def _folders_with_dictionary(data: str) -> list[str]:
    """fairseq reads only the first shard's, so the others may go without."""
    first, *others = data.split(":")
    for folder in others:
        if not Path(folder).is_dir():
            raise UserError(f"the shard {folder!r} does not exist; check the list {data}")
    return [first, *(folder for folder in others if Path(folder, "dict.txt").is_file())]


@mend(LanguageModelingTask, "state_dict", expects="self.state")
def _record_vocabulary(original: Function, self: Any) -> dict[str, Any]:
    vocabulary = vocabulary_of(self)
    return original(self) | (make_record(vocabulary) if vocabulary else {})


@mend(checkpoint_utils, "load_model_ensemble_and_task", expects="tasks.setup_task(cfg.task)")
def _compare_dictionaries(
    original: Function, filenames: list[str], arg_overrides: Any = None, task: Any = None, *args: Any, **kwargs: Any
) -> Any:
    def compare(task: Any) -> None:
        if vocabulary := vocabulary_of(task):
            for path in filter(Path.is_file, map(Path, filenames)):
                state = read_checkpoint(path, verify=False)
                check_vocabulary(state, path, vocabulary)
                if (trained_with := bool(settings(state, "task").get("add_bos_token"))) != task.args.add_bos_token:
                    raise UserError(
                        f"{path} was trained {'with' if trained_with else 'without'} --add-bos-token; do the same"
                    )

    compare(task)
    try:
        loaded = original(filenames, arg_overrides, task, *args, **kwargs)
    except OSError as error:
        if not str(error).startswith("Model file not found"):
            raise
        raise UserError(f"{error}; check --path") from None
    if task is None:  # as with from_pretrained, where the checkpoint names the task
        compare(loaded[2])
    return loaded
