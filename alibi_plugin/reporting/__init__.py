"""From rows of results to tables, plots and files, for `eval`, `context`, `compare`, `demo` and `report`."""
