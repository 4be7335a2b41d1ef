"""Import paths of earlier releases, which go on working."""

import pkgutil
import sys
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import wrapt

# Old module → the modules (or classes) that now hold its names, in the order in which they are searched.
MOVED = {
    "attention.backends": "attention.functional",
    "attention.flex": "attention.backends.flex",
    "attention.reference": "attention.backends.reference",
    "attention.trial": "attention.backends.trial",
    "charts": "output.charts",
    "checkpoint_file": "checkpoints.reading",
    "cli.arguments": "workers",
    "data.binarizing": "text.codec",
    "data.choosing": "data.options",
    "data.containers": "text.containers",
    "data.corpus": "text.codec",
    "data.decoding": "text.encoding",
    "data.documents": "text.documents",
    "data.hub": "output.files",
    "data.spool": "data.holdout",
    "data.tokenizers": "text.tokenizers",
    "data.tokenizing": "text.codec data.spool",
    "data.unwrapping": "text.unwrapping",
    "evaluation.command": "evaluation.jobs data.corpus",
    "evaluation.report": "reporting.plots reporting.tables reporting.aggregate",
    "evaluation.token_file": "reporting.details",
    "experiments.commands": "experiments.processes",
    "experiments.training": "experiments.budget",
    "files": "output.files",
    "generation": "network.sampling options",
    "limits": "errors",
    "models.layer": "network.layer",
    "models.loading": "checkpoints.checkpoint",
    "models.output": "network.transformer:Transformer",
    "models.softmax": "network.loss",
    "models.state": "network.state",
    "probes.bayes": "probes.bayes.experiment",
    "probes.inspection": "probes.inspection.measuring",
    "probes.inspection_page": "probes.inspection.page",
    "probes.learners": "probes.bayes.learners",
    "probes.position_bias": "probes.position_bias.experiment",
    "probes.retrieval": "probes.position_bias.task",
    "probes.retrieval_network": "probes.position_bias.network",
    "probes.training": "probes.fitting",
    "probes.tunnels": "probes.bayes.tunnels",
    "progress": "output.progress",
    "tables": "output.tables",
    "vocabulary": "text.vocabulary",
}
_PREFIX = f"{__package__}."


def keep_old_paths() -> None:
    sys.meta_path.append(_EmptyModules())  # last, so that it is asked only for modules that are gone
    for old in MOVED:
        wrapt.register_post_import_hook(_forward_missing_names, _PREFIX + old)


class _EmptyModules:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        is_old = name.startswith(_PREFIX) and name.removeprefix(_PREFIX) in MOVED
        return ModuleSpec(name, self) if is_old else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        pass


def _forward_missing_names(module: ModuleType) -> None:
    vars(module)["__getattr__"] = partial(_from_new_home, module.__name__)


def _from_new_home(old: str, name: str) -> Any:
    homes = [] if name.startswith("__") else MOVED[old.removeprefix(_PREFIX)].split()
    for home in homes:
        if name in (members := vars(pkgutil.resolve_name(_PREFIX + home))):
            return members[name]
    raise AttributeError(f"module {old!r} has no attribute {name!r}")
