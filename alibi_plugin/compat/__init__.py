"""One small mend for each fault of fairseq 0.12.2. Importing this applies them; docs/fairseq.md lists them."""

from alibi_plugin.compat import (
    allowlist,
    datasets,
    dictionaries,
    distributed,
    eval_lm,
    generating,
    messages,
    parsing,
    precision,
    pruning,
    resuming,
    saving,
    signals,
    subwords,
    terminal,
    training,
)
from alibi_plugin.compat.patching import apply_patches

reading = allowlist  # its first name

__all__ = [
    "allowlist",
    "datasets",
    "dictionaries",
    "distributed",
    "eval_lm",
    "generating",
    "messages",
    "parsing",
    "precision",
    "pruning",
    "reading",
    "resuming",
    "saving",
    "signals",
    "subwords",
    "terminal",
    "training",
]

apply_patches()
