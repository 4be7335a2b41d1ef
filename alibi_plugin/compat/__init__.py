"""One small mend for each fault of fairseq 0.12.2. Importing this applies them; docs/fairseq.md lists them."""

from alibi_plugin.compat import (
    datasets,
    dictionaries,
    distributed,
    eval_lm,
    generating,
    messages,
    precision,
    reading,
    resuming,
    saving,
    training,
)

__all__ = [
    "datasets",
    "dictionaries",
    "distributed",
    "eval_lm",
    "generating",
    "messages",
    "precision",
    "reading",
    "resuming",
    "saving",
    "training",
]
