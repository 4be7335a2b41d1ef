"""Every name of a checkpoint is written whole or not at all, and its dictionary is put beside it."""

import shutil
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from fairseq import checkpoint_utils
from fairseq.file_io import PathManager
from fairseq.trainer import Trainer

from alibi_plugin.compat.dictionaries import vocabulary_of
from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.output.files import written_aside

LINK_ABOVE = 2**30  # bytes. A larger checkpoint's further names are hard links, since all ranks wait for a copy.


@mend(checkpoint_utils, "torch_persistent_save", expects='filename + ".tmp"')
def _save_whole(original: Function, obj: Any, filename: str, async_write: bool = False) -> None:
    if async_write or "://" in filename:
        original(obj, filename, async_write)
        return
    with written_aside(Path(filename)) as aside, aside.open("wb") as file:
        torch.save(obj, file)


def _copy_whole(source: str, destination: str, overwrite: bool) -> bool:
    """fairseq copies straight over checkpoint_last.pt, so a kill just then would empty it."""
    if "://" in destination:
        return PathManager.copy(source, destination, overwrite=overwrite)
    with written_aside(Path(destination)) as aside:
        if Path(source).stat().st_size > LINK_ABOVE:
            with suppress(OSError):  # some file systems have no links
                aside.hardlink_to(source)
        if not aside.is_file():
            shutil.copyfile(source, aside)
    return True


substitute(checkpoint_utils, "PathManager", Overlay(PathManager, copy=_copy_whole), expects="PathManager.copy(")


@mend(Trainer, "save_checkpoint", expects="self.should_save_checkpoint_on_current_rank")
def _save_vocabulary_too(original: Function, self: Any, filename: str, extra_state: Any) -> Any:
    vocabulary, folder = vocabulary_of(self.task), Path(filename).parent
    if vocabulary and self.is_data_parallel_master and "://" not in filename:
        vocabulary.save(folder)
    return original(self, filename, extra_state)
