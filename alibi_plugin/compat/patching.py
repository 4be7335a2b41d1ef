"""The two ways to patch. Both stop the program if the code under the patch is not what it was written for."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import fairseq

SUPPORTED_VERSION = "0.12.2"

Function = Callable[..., Any]


def mend(owner: Any, name: str, expects: str) -> Callable[[Function], Function]:
    """Replaces `owner.name` with the decorated function, which gets the original as its first argument.

    `expects` is the piece of the original's source that the mend exists for.
    """

    def replace(replacement: Function) -> Function:
        found = inspect.getattr_static(owner, name, None)
        kind = type(found) if isinstance(found, classmethod | staticmethod) else None
        original = found.__func__ if isinstance(found, classmethod | staticmethod) else found
        _check(original, expects, f"{owner.__name__}.{name}")

        @functools.wraps(original)
        def mended(*args: Any, **kwargs: Any) -> Any:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, kind(mended) if kind else mended)
        return replacement

    return replace


def substitute(module: ModuleType, name: str, value: Any, expects: str) -> None:
    """Gives one of fairseq's modules another value for a name that it imported."""
    _check(module, expects, module.__name__)
    setattr(module, name, value)


class Overlay:
    """A module with a few attributes replaced, for `substitute`. Other code keeps the real one."""

    def __init__(self, real: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _check(code: Any, expects: str, label: str) -> None:
    if fairseq.__version__ != SUPPORTED_VERSION or code is None or expects not in inspect.getsource(code):
        raise ImportError(
            f"alibi_plugin mends {label} of the official fairseq {SUPPORTED_VERSION}, and the installed "
            f"fairseq {fairseq.__version__} differs there; install fairseq=={SUPPORTED_VERSION}"
        )
