"""One file a format. Each has `obstacle`, `write` and `answer`, as `export.py` calls them."""
