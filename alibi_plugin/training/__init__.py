"""What the plugin adds to fairseq's trainer. Importing this applies every patch, and registers the task and models.

`launch` is the way in: it lists the steps of a run in their order.
"""

import importlib

import fairseq
from fairseq.models import ARCH_CONFIG_REGISTRY

from alibi_plugin.compat import (
    allowlist,
    arithmetic,
    datasets,
    eval_lm,
    messages,
    parsing,
    precision,
    pruning,
    subwords,
)
from alibi_plugin.compat.patching import apply_patches
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.training import finetuning, launch, task

# Each patch has passed its check by now, so a fairseq that differs gets none of this.
apply_patches()
task.register()
importlib.import_module("alibi_plugin.models")
ARCH_CONFIG_REGISTRY[ARCHITECTURE] = finetuning.inherit_settings
