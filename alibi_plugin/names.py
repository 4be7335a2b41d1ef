"""How a file that may be published names other files: without this machine's folders or the user's name."""

import hashlib
import os
import re
from argparse import Namespace
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import Any

from alibi_plugin.files import printable


def short_name(path: str | os.PathLike[str], most: int = 2) -> str:
    """From the working folder, if the file is inside it. Otherwise the `most` last parts of its path."""
    whole = Path(os.path.abspath(path))  # noqa: PTH100  # a link keeps its own name
    is_inside = whole.is_relative_to(Path.cwd()) and (not Path(path).is_absolute() or Path.cwd() != Path(whole.root))
    parts = whole.relative_to(Path.cwd()).parts if is_inside else whole.parts[1:][-most:]
    users = {Path.home().name, os.environ.get("USER", ""), os.environ.get("LOGNAME", "")} - {""}
    users |= {name for above, name in pairwise(whole.parent.parts) if above in ("home", "Users")}
    personal = [index for index, part in enumerate(parts) if any(_has_word(part, user) for user in users)]
    first = max((index + 1 for index in personal if index + 1 < len(parts) or parts[index] in users), default=0)
    return printable(Path(*parts[first:]))


def _has_word(text: str, word: str) -> bool:
    return re.search(rf"(?<![^\W\d_]){re.escape(word)}(?![^\W\d_])", text, re.IGNORECASE) is not None


def short_names(paths: Iterable[Path]) -> dict[Path, str]:
    """Long enough to tell the files apart, or else numbered."""
    distinct = list(dict.fromkeys(paths))
    for most in range(2, 6):
        if len(set(names := [short_name(path, most) for path in distinct])) == len(distinct):
            return dict(zip(distinct, names, strict=True))
    return {path: f"{short_name(path)} ({number})" for number, path in enumerate(distinct, start=1)}


def short_data_name(data: str | os.PathLike[str]) -> str:
    """Of a corpus, or of shards with colons between them."""
    return short_name(data) if Path(data).exists() else ":".join(map(short_name, str(data).split(":")))


def path_sha256(path: str | os.PathLike[str]) -> str:
    """Recognises a path, and does not tell it."""
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:16]


def without_local_paths(settings: Any, name: str = "") -> Any:
    """fairseq's config, as plain values."""
    if isinstance(settings, Namespace):
        return Namespace(**without_local_paths(vars(settings)))
    if isinstance(settings, dict):
        return {key: without_local_paths(value, str(key)) for key, value in settings.items()}
    if name == "distributed_init_method":  # it names a host or a file
        return None
    is_path = isinstance(settings, str) and "/" in settings and name not in ("plasma_path", "position_options")
    return short_data_name(settings) if is_path else settings
