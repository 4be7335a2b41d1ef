"""ALiBi for fairseq: train language models on short inputs and use them on long ones.

Importing this package loads neither torch nor fairseq. It registers with fairseq as soon as both are imported,
in either order.
"""

from __future__ import annotations

import importlib
import traceback
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

import wrapt

from alibi_plugin.errors import UserError
from alibi_plugin.options import DEFAULT_BACKEND, DEFAULT_DTYPE, ModelOptions

if TYPE_CHECKING:
    from os import PathLike

    import torch

    from alibi_plugin.language_model import LanguageModel

__all__ = ["UserError", "load"]

_FAIRSEQ_VERSIONS = ("0.12.2", "0.12.3")  # the second is conda-forge's


def load(
    checkpoint: str | PathLike[str],
    *,
    position: str | None = None,
    data: str | PathLike[str] | None = None,
    device: str | torch.device | None = None,
    dtype: str = DEFAULT_DTYPE,
    attention_backend: str = DEFAULT_BACKEND,
    attention_window: int | str | None = None,
) -> LanguageModel:
    """A trained model that scores, evaluates and generates.

    Args:
        checkpoint: a file from `fairseq-train`, with one of our architectures or upstream `transformer_lm`'s.
        position: what a checkpoint with an upstream architecture really is; "alibi" for the ALiBi authors'.
        data: a prepared corpus. Only a checkpoint that has no dictionary in it or beside it needs this.
        device: by default a GPU, if there is one.
        dtype: float32, bfloat16, float16 or float64.
        attention_backend: as in training, but "auto" unless given.
        attention_window: replaces the window that the model was trained with.
    """
    from alibi_plugin.language_model import LanguageModel

    options = ModelOptions(dtype, attention_backend, attention_window)
    return LanguageModel.open(Path(checkpoint), position, data, None if device is None else str(device), options)


def _register(fairseq: object) -> None:
    """Another fairseq is left as it is, since the program may want only our attention beside it."""
    version = getattr(fairseq, "__version__", "of unknown version")
    try:
        if version not in _FAIRSEQ_VERSIONS:
            raise ImportError(f"this is fairseq {version}")
        importlib.import_module("alibi_plugin.training")
    except ImportError as difference:
        problem, remedy = f"alibi_plugin needs the official fairseq, and {difference}", "install fairseq==0.12.2"
        if _is_user_dir():  # fairseq would go on to register our models by itself, without the patches
            raise SystemExit(f"error: {problem}; {remedy}") from None
        warnings.warn(f"{problem}; nothing was patched or registered, so {remedy} to train with it", stacklevel=1)


def _is_user_dir() -> bool:
    """Whether fairseq is importing this package because --user-dir names it."""
    frames = (frame for frame, _ in traceback.walk_stack(None) if "import_user_module" in frame.f_code.co_name)
    folders = (getattr(frame.f_locals.get("args"), "user_dir", "") for frame in frames)
    return any(Path(folder).resolve().name == __name__ for folder in folders)


wrapt.register_post_import_hook(_register, "fairseq")
