"""A method's own settings, from text such as "base=500000,learned=true"."""

import math
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from alibi_plugin.errors import UserError

_READERS: dict[type, tuple[str, Callable[[str], Any]]] = {
    bool: ("true or false", lambda text: ["false", "true"].index(text.lower()) == 1),
    int: ("a whole number", int),
    float: ("a finite number", float),
    str: ("text", str),
}


def parse_options(kind: Any, text: str | None) -> Any:
    """An instance of the dataclass `kind`. Each value is read as the type of its default."""
    defaults = {} if kind is None else {each.name: each.default for each in fields(kind)}
    given: dict[str, Any] = {}
    for pair in filter(str.strip, (text or "").split(",")):
        key, equals, value = map(str.strip, pair.partition("="))
        key = key.replace("-", "_")
        if not equals or key in given:
            raise UserError(f"position options are key=value,… with each key once, not {text!r}")
        if key not in defaults:
            known = f"choose from {', '.join(defaults)}" if defaults else "it has none"
            raise UserError(f"this position method has no option {key!r}; {known}")
        given[key] = _read(key, value, type(defaults[key]))
    return None if kind is None else kind(**given)


def with_options(text: str | None, more: dict[str, Any]) -> str | None:
    """Adds options that the text does not set."""
    given = {pair.partition("=")[0].strip().replace("-", "_") for pair in (text or "").split(",")}
    added = [f"{key}={value}" for key, value in more.items() if key not in given]
    return ",".join(filter(None, [text, *added])) or None


def _read(key: str, text: str, kind: type) -> Any:
    if kind not in _READERS:
        raise UserError(f"the position option {key} needs a default that is a bool, int, float or str")
    wanted, read = _READERS[kind]
    try:
        value = read(text)
    except ValueError:
        value = math.nan
    if isinstance(value, float) and not math.isfinite(value):
        raise UserError(f"the position option {key} must be {wanted}, not {text!r}")
    return value
