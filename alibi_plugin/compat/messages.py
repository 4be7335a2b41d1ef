"""In fairseq's commands, a user's mistake gets its one line and no traceback."""

import sys
from pathlib import Path
from types import TracebackType

from alibi_plugin.errors import UserError

_other_errors = sys.excepthook


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, UserError):
        print(f"error: {error}", file=sys.stderr)
    else:
        _other_errors(kind, error, traceback)


def _in_fairseq_command() -> bool:
    program = Path(sys.argv[0] if sys.argv else "")
    return program.name.startswith("fairseq-") or program.parent.name == "fairseq_cli"


if _in_fairseq_command():
    sys.excepthook = _report
