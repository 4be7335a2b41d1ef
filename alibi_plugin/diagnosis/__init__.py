"""Will it work here? The installation, and a training command before it is queued."""
