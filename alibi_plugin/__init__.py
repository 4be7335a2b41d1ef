"""ALiBi for fairseq: train language models on short inputs and use them on long ones.

Importing this package loads neither torch nor fairseq. It registers with fairseq as soon as both are imported,
in either order.
"""

from __future__ import annotations

import importlib
import warnings
from typing import TYPE_CHECKING, Any

import wrapt

from alibi_plugin.errors import UserError
from alibi_plugin.moved import keep_old_paths

if TYPE_CHECKING:
    from os import PathLike

    from alibi_plugin.language_model import LanguageModel

__all__ = ["UserError", "load"]

_FAIRSEQ_VERSION = "0.12.2"


def load(checkpoint: str | PathLike[str], **options: Any) -> LanguageModel:
    """A trained model that scores, evaluates and generates. `LanguageModel` lists the options."""
    from alibi_plugin.language_model import LanguageModel

    return LanguageModel(checkpoint, **options)


def _register(fairseq: object) -> None:
    """Another fairseq is left as it is, since the program may want only our attention beside it."""
    version = getattr(fairseq, "__version__", "of unknown version")
    try:
        if version != _FAIRSEQ_VERSION:
            raise ImportError(f"this is fairseq {version}")
        importlib.import_module("alibi_plugin.compat")
        importlib.import_module("alibi_plugin.models")
    except ImportError as difference:
        warnings.warn(
            f"alibi_plugin needs the official fairseq {_FAIRSEQ_VERSION}, and {difference}; nothing was patched or "
            f"registered, so install fairseq=={_FAIRSEQ_VERSION} to train with it",
            stacklevel=1,
        )


keep_old_paths()
wrapt.register_post_import_hook(_register, "fairseq")
