"""What the user sees: tables, charts, progress, and files that are written whole."""
