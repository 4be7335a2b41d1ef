"""The two ways to patch. Each checks the code that it was written for, and none applies until all have passed."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_pending: list[Callable[[], None]] = []


def mend(owner: Any, name: str, expects: str) -> Callable[[Function], Function]:
    """Will replace `owner.name` with the decorated function, which gets the original as its first argument.

    `expects` is the piece of the original's source that the mend exists for.
    """
    _check(getattr(owner, name, None), expects, f"{owner.__name__}.{name}")

    def plan(replacement: Function) -> Function:
        _pending.append(lambda: _replace(owner, name, replacement))
        return replacement

    return plan


def substitute(module: ModuleType, name: str, value: Any, expects: str) -> None:
    """Will give one of fairseq's modules another value for a name that it imported."""
    _check(module, expects, module.__name__)
    _pending.append(lambda: setattr(module, name, value))


def apply_patches() -> None:
    while _pending:
        _pending.pop(0)()


class Overlay:
    """A module with a few attributes replaced, for `substitute`. Other code keeps the real one."""

    def __init__(self, real: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _replace(owner: Any, name: str, replacement: Function) -> None:
    found = inspect.getattr_static(owner, name)
    kind = type(found) if isinstance(found, classmethod | staticmethod) else None
    original = found.__func__ if kind else found

    @functools.wraps(original)
    def mended(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, kind(mended) if kind else mended)


def _check(code: Any, expects: str, label: str) -> None:
    if code is None or expects not in inspect.getsource(code):
        raise ImportError(f"the installed fairseq differs in {label}")
