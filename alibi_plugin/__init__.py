"""ALiBi for fairseq: train language models on short inputs and use them on long ones.

Importing this package loads neither torch nor fairseq. It registers with fairseq as soon as both are imported,
in either order.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

import wrapt

from alibi_plugin.errors import UserError

if TYPE_CHECKING:
    from os import PathLike

    from alibi_plugin.language_model import LanguageModel

__all__ = ["UserError", "load"]


def load(checkpoint: str | PathLike[str], **options: Any) -> LanguageModel:
    """A trained model that scores, evaluates and generates. `LanguageModel` lists the options."""
    from alibi_plugin.language_model import LanguageModel

    return LanguageModel(checkpoint, **options)


def _register(_fairseq: object) -> None:
    importlib.import_module("alibi_plugin.models")
    importlib.import_module("alibi_plugin.compat")


wrapt.register_post_import_hook(_register, "fairseq")
