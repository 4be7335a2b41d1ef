"""One file a format. Each has `obstacle`, `write` and `answer`, as `export.py` calls them.

It names its `TOOL`, says whether that `NORMALISES_TEXT` as we do, and lists the activations that are `APPROXIMATED`.
"""
