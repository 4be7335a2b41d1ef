"""Checkpoints load through the allowlist, damage is named, and the authors' models aren't taken for stock ones."""

from pathlib import Path
from typing import IO, Any

import torch
from fairseq import checkpoint_utils

from alibi_plugin.checkpoints.reading import State, is_from_authors_fork, read_checkpoint
from alibi_plugin.compat.patching import Overlay, substitute
from alibi_plugin.errors import UserError


def _load(file: IO[bytes], **_: Any) -> State:
    state = read_checkpoint(Path(file.name), mmap=False)
    if is_from_authors_fork(state):
        raise UserError(
            f"{file.name} comes from the ALiBi authors' code, and fairseq would take it for a sinusoidal model; "
            f"first run: alibi-lm convert --path {file.name} --position alibi --out NEW.pt"
        )
    return state


substitute(checkpoint_utils, "torch", Overlay(torch, load=_load), expects="torch.load(f, map_location=")
