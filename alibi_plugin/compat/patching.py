"""The ways to patch. Each checks the code that it was written for, and none applies until all have passed."""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Function = Callable[..., Any]

_pending: list[Callable[[], None]] = []


def expect(owner: Any, name: str, text: str) -> None:
    """`text` is the piece of the source of `owner.name` that some code of ours relies on."""
    _check(getattr(owner, name, None), text, f"{owner.__name__}.{name}")


def patch(owner: Any, name: str, expects: str) -> Callable[[Function], Function]:
    """Will replace `owner.name` with the decorated function, which gets the original as its first argument."""
    expect(owner, name, expects)

    def plan(replacement: Function) -> Function:
        _pending.append(lambda: _replace(owner, name, replacement))
        return replacement

    return plan


def substitute(module: Any, name: str, value: Any, expects: str | None = None) -> None:
    """Will give a module another value for one of its names."""
    if expects is not None:
        _check(module, expects, module.__name__)
    _pending.append(lambda: setattr(module, name, value))


def apply_patches() -> None:
    while _pending:
        _pending.pop(0)()


@contextmanager
def replaced(names: dict[str, Any], **values: Any) -> Iterator[None]:
    """Gives some of a module's `names` other values for a while, so that other jobs in the process are spared."""
    originals = {name: names[name] for name in values}
    names.update(values)
    try:
        yield
    finally:
        names.update(originals)


class Overlay:
    """An object with a few attributes replaced. Other code keeps the real one."""

    def __init__(self, real: Any, **replaced: Any) -> None:
        vars(self).update(replaced, _real=real)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


def _replace(owner: Any, name: str, replacement: Function) -> None:
    found = inspect.getattr_static(owner, name)
    kind = type(found) if isinstance(found, classmethod | staticmethod) else None
    original = found.__func__ if kind else found

    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        return replacement(original, *args, **kwargs)

    setattr(owner, name, kind(patched) if kind else patched)


def _check(code: Any, expects: str, label: str) -> None:
    if code is None or expects not in inspect.getsource(code):
        raise ImportError(f"the installed fairseq differs in {label}")
