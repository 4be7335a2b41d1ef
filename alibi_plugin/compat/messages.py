"""In fairseq's commands, a user's mistake gets its one line and no traceback."""

import sys
from pathlib import Path
from traceback import walk_tb
from types import TracebackType

from alibi_plugin.compat.patching import substitute
from alibi_plugin.errors import UserError

_other_errors = sys.excepthook


def _report(kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    folders = (Path(frame.f_code.co_filename).parent.name for frame, _ in walk_tb(traceback))
    if isinstance(error, UserError) and "fairseq_cli" in folders:
        print(f"error: {error}", file=sys.stderr)
    else:
        _other_errors(kind, error, traceback)


substitute(sys, "excepthook", _report)
