"""Any of our models for `transformers`, with a copy of this package's own network beside the weights."""

import ast
import importlib.util
import inspect
import re
import sys
from collections import defaultdict
from dataclasses import asdict
from functools import cache
from pathlib import Path
from types import ModuleType
from unittest import mock

from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError
from alibi_plugin.interop.baselines import quiet_transformers
from alibi_plugin.interop.export import Format, ToolOutput, transformers_tool
from alibi_plugin.interop.formats.common import run_in_transformers, write_folder
from alibi_plugin.interop.stand_ins import REPLACED
from alibi_plugin.network import Transformer
from alibi_plugin.options import VERSION
from alibi_plugin.positions import position_class

_MODELING = "alibi_plugin.interop.modeling"
_MODELING_FILE = "modeling_alibi"
_CHECKED_PACKAGE = "_alibi_export"  # the folder's name as a package, while it is checked
_CLASSES = {"AutoModelForCausalLM": "AlibiForCausalLM", "AutoModel": "AlibiModel", "AutoConfig": "AlibiConfig"}
_NOTES = ["Its code runs on torch and transformers, without alibi-plugin. Memory grows linearly with the length."]
_REGISTRATION = """

from alibi_plugin.positions import POSITIONS
from {method.__module__} import {method.__name__} as _Method

POSITIONS[{position!r}] = _Method
"""


def _write(checkpoint: Checkpoint, network: Transformer, folder: Path) -> None:
    config = network.config
    settings = {
        "model_type": "alibi_lm",
        "architectures": [_CLASSES["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{_MODELING_FILE}.{name}" for auto, name in _CLASSES.items()},
        "num_hidden_layers": config.decoder_layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "hidden_size": config.width,
        "intermediate_size": config.decoder_ffn_embed_dim,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": config.share_decoder_input_output_embed or config.tie_adaptive_weights,
        "network": asdict(config) | {"tie_adaptive_proj": False, "freeze_embeddings": False},
    }
    if limit := network.embed_positions.max_length:
        settings["max_position_embeddings"] = limit
    files = _code(config.methods)
    write_folder(folder, checkpoint, _weights(network), settings, _NOTES)
    for name, text in files.items():
        (folder / f"{name}.py").write_bytes(text.encode())


def _weights(network: Transformer) -> dict[str, Tensor]:
    repeated = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    weights = {name: each for name, each in network.state_dict().items() if name not in repeated}
    # Tied projections get copies, or merging LoRA into an input's would change the output's too.
    projections = filter(re.compile(r"adaptive_softmax\.tail\.\d+\.0\.weight").fullmatch, repeated)
    weights |= {name: network.get_parameter(name).T for name in projections}
    names = {"output_projection.weight": "lm_head.weight"}
    return {names.get(name, f"model.decoder.{name}"): each for name, each in weights.items()}


def _code(positions: list[str]) -> dict[str, str]:
    """The text of each Python file, by its name."""
    methods = {position: position_class(position) for position in positions}
    text = f"# From alibi-plugin {VERSION} (MIT licence).\n{_source(_MODELING)}"
    for position, method in methods.items():
        if method.__qualname__ != method.__name__:
            raise UserError(
                f"an export can't import {method.__qualname__}; define that class at the top level of its file"
            )
        text += _REGISTRATION.format(method=method, position=position)
    copies = _ModuleCopies({"alibi_plugin", *(each.__module__.partition(".")[0] for each in methods.values())})
    text = copies.with_local_imports(_MODELING, text)
    text += "\nif False:  # early releases of transformers 5 fetch only the files that this one names\n"
    text += "".join(f"    from .{name} import __doc__\n" for name in sorted(copies.files))
    return copies.files | {_MODELING_FILE: text}


class _ModuleCopies:
    """What a module imports from some packages, as the files of one folder. `transformers` loads no subfolders."""

    def __init__(self, packages: set[str]) -> None:
        self.files: dict[str, str] = {}
        self._packages = packages
        self._tree = cache(lambda module: ast.parse(_source(module)))

    def with_local_imports(self, module: str, text: str) -> str:
        """Also adds the files that those imports name."""
        nodes = list(ast.walk(ast.parse(text)))
        used = {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
        imports = [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)]
        lines = text.split("\n")
        for node in sorted(imports, key=lambda each: -each.lineno):
            if self._is_copied(module, node):
                statements = self._local_statements(module, node, used)
                if node.col_offset and not statements:
                    statements = ["pass"]
                lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + each for each in statements]
        return "\n".join(lines)

    def _is_copied(self, module: str, node: ast.Import | ast.ImportFrom) -> bool:
        origins = [each.name for each in node.names] if isinstance(node, ast.Import) else [_origin(module, node)]
        return any(origin.partition(".")[0] in self._packages for origin in origins)

    def _local_statements(self, module: str, node: ast.Import | ast.ImportFrom, used: set[str]) -> list[str]:
        """Only for the `used` names, so that a package's other contents stay behind."""
        by_file = defaultdict(list)
        for alias in (each for each in node.names if _bound(each) in used):
            if isinstance(node, ast.Import) or alias.name == "*":
                raise UserError(f"an export can't copy `{ast.unparse(node)}` in {module}; import each name with `from`")
            home, name = self._definition(_origin(module, node), alias.name)
            file = home.replace(".", "_")
            if file not in self.files:
                self.files[file] = ""  # for imports that lead back here
                self.files[file] = self.with_local_imports(home, _source(home))
            by_file[file].append(name if name == _bound(alias) else f"{name} as {_bound(alias)}")
        return [f"from .{file} import {', '.join(names)}" for file, names in by_file.items()]

    def _definition(self, module: str, name: str) -> tuple[str, str]:
        """The module that defines a name, and what it is called there."""
        module = REPLACED.get(module, module)
        for node in self._tree(module).body:
            if isinstance(node, ast.ImportFrom) and self._is_copied(module, node):
                for alias in node.names:
                    if _bound(alias) == name and _origin(module, node) != module:
                        return self._definition(_origin(module, node), alias.name)
        if inspect.ismodule(getattr(importlib.import_module(module), name, None)):
            raise UserError(f"an export can't copy {module}.{name}; import its top-level names with `from`")
        return module, name


def _source(module: str) -> str:
    spec = None if module == "__main__" else importlib.util.find_spec(module)
    source = spec.loader.get_source(module) if spec else None  # type: ignore[union-attr]
    if source is None:
        raise UserError(f"the source of {module} can't be read; move the position method into a package")
    if Path.home().name and f"{Path.home()}/" in source:
        raise UserError(f"an export would publish {module}, which has a path in your home folder; remove that path")
    return source


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _origin(module: str, node: ast.ImportFrom) -> str:
    spec = importlib.util.find_spec(module)
    return importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent if spec else None)


def _run(folder: Path, text: str) -> ToolOutput:
    """The folder is imported directly, since the Auto classes would keep a copy of its code in the user's cache."""
    package = sys.modules[_CHECKED_PACKAGE] = ModuleType(_CHECKED_PACKAGE)
    package.__path__ = [str(folder)]
    try:
        with mock.patch.object(sys, "dont_write_bytecode", True), quiet_transformers():
            modeling = importlib.import_module(f"{_CHECKED_PACKAGE}.{_MODELING_FILE}")
            return run_in_transformers(modeling.AlibiForCausalLM.from_pretrained(folder), folder, text)
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == _CHECKED_PACKAGE]:
            del sys.modules[name]


CUSTOM_CODE = Format(holds=None, write=_write, tool=transformers_tool(_run))
