"""What the plugin adds to fairseq's trainer. Importing this applies every patch, and registers the task and models.

`run` is the way in, and `start` decides how a run starts.
"""

import importlib

import fairseq
from fairseq.models import ARCH_CONFIG_REGISTRY

from alibi_plugin.compat import datasets, eval_lm, loading, numerics, parsing
from alibi_plugin.compat.patching import apply_patches
from alibi_plugin.devices import use_huge_pages
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.training import run, same_run, task

# Each patch has passed its check by now, so a fairseq that differs gets none of this.
apply_patches()
use_huge_pages()
task.register()
importlib.import_module("alibi_plugin.models.model")
importlib.import_module("alibi_plugin.training.schedule")
ARCH_CONFIG_REGISTRY[ARCHITECTURE] = same_run.inherit_settings
