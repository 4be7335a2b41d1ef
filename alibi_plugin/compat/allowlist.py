"""Checkpoints load through the allowlist, damage is named, and the authors' models aren't taken for stock ones."""

from pathlib import Path
from typing import IO, Any

import torch
from fairseq import checkpoint_utils

from alibi_plugin.checkpoints.reading import State, check_not_from_fork, read_checkpoint
from alibi_plugin.compat.patching import Overlay, substitute


def _load(file: IO[bytes], **_: Any) -> State:
    state = read_checkpoint(Path(file.name), mmap=False)
    check_not_from_fork(state, Path(file.name))
    return state


substitute(checkpoint_utils, "torch", Overlay(torch, load=_load), expects="torch.load(f, map_location=")
