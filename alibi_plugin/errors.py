"""The one exception for mistakes that a user can correct, and the checks that any layer makes."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any


class UserError(ValueError):
    """Its message is one line with cause and remedy, which the commands print without a traceback."""


def first_line(error: BaseException) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


def import_extra(module: str, extra: str) -> Any:
    """A library that only one of the package's extras installs."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f"install the extra `{extra}`: pip install 'alibi-plugin[{extra}]'"
        raise UserError(f"this needs {module}, which can't be imported ({first_line(error)[:80]}); {remedy}") from None


@contextmanager
def out_of_memory_advice(setting: str) -> Iterator[None]:
    """Turns running out of memory, on any device, into the name of the setting to lower."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        signs = ("out of memory", "can't allocate memory", "bad_alloc")
        if isinstance(error, MemoryError) or any(sign in str(error) for sign in signs):
            raise UserError(f"out of memory; lower {setting}") from error
        raise


def has_fairseq() -> bool:
    try:
        return find_spec("fairseq") is not None
    except ImportError:
        return False


def check_fairseq(what: str) -> None:
    if not has_fairseq():
        raise UserError(f"{what} needs fairseq, which is not installed; add it as docs/install.md shows")
