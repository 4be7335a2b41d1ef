"""Copies a module, and those that it imports, as files of one folder. `transformers` loads no subfolders."""

import ast
import importlib.util
import inspect
from collections import defaultdict
from functools import cache
from pathlib import Path

from alibi_plugin.errors import UserError
from alibi_plugin.interop.stand_ins import REPLACED

Import = ast.Import | ast.ImportFrom


def flattened(module: str, text: str, packages: set[str]) -> tuple[str, dict[str, str]]:
    """The module's `text` with relative imports, and by name the files that it needs of these `packages`."""
    copying = _Copier(packages)
    return copying.rewritten(module, text), copying.files


def source_of(module: str) -> str:
    spec = None if module == "__main__" else importlib.util.find_spec(module)
    source = spec.loader.get_source(module) if spec else None  # type: ignore[union-attr]
    if source is None:
        raise UserError(f"the source of {module} can't be read; move the position method into a package")
    if Path.home().name and f"{Path.home()}/" in source:
        raise UserError(f"an export would publish {module}, which has a path in your home folder; remove that path")
    return source


class _Copier:
    def __init__(self, packages: set[str]) -> None:
        self._packages = packages
        self._tree = cache(lambda module: ast.parse(source_of(module)))
        self.files: dict[str, str] = {}

    def rewritten(self, module: str, text: str) -> str:
        nodes, lines = list(ast.walk(ast.parse(text))), text.split("\n")
        used = {node.id for node in nodes if isinstance(node, ast.Name)} | {"*"}
        imports = [node for node in nodes if isinstance(node, Import) and self._is_copied(module, node)]
        for node in sorted(imports, key=lambda each: -each.lineno):
            # Without the unused names, a package's other contents stay behind.
            names = [each for each in node.names if _bound(each) in used]
            statements = self._relative(module, node, names) or ["pass"] * bool(node.col_offset)
            lines[node.lineno - 1 : node.end_lineno] = [" " * node.col_offset + each for each in statements]
        return "\n".join(lines)

    def _is_copied(self, module: str, node: Import) -> bool:
        origins = [each.name for each in node.names] if isinstance(node, ast.Import) else [_origin(module, node)]
        return any(origin.partition(".")[0] in self._packages for origin in origins)

    def _relative(self, module: str, node: Import, names: list[ast.alias]) -> list[str]:
        by_file = defaultdict(list)
        for alias in names:
            if isinstance(node, ast.Import) or alias.name == "*":
                raise UserError(f"an export can't copy `{ast.unparse(node)}` in {module}; import each name with `from`")
            home, name = self._home(_origin(module, node), alias.name)
            by_file[self._copy(home)].append(name if name == _bound(alias) else f"{name} as {_bound(alias)}")
        return [f"from .{file} import {', '.join(imported)}" for file, imported in by_file.items()]

    def _home(self, module: str, name: str) -> tuple[str, str]:
        """Where a name is defined, and what it is called there."""
        module = REPLACED.get(module, module)
        for node in self._tree(module).body:
            if isinstance(node, ast.ImportFrom) and self._is_copied(module, node):
                for alias in node.names:
                    if _bound(alias) == name and _origin(module, node) != module:
                        return self._home(_origin(module, node), alias.name)
        if inspect.ismodule(getattr(importlib.import_module(module), name, None)):
            raise UserError(f"an export can't copy {module}.{name}; import its top-level names with `from`")
        return module, name

    def _copy(self, module: str) -> str:
        file = module.replace(".", "_")
        if file not in self.files:
            self.files[file] = ""  # for imports that lead back here
            self.files[file] = self.rewritten(module, source_of(module))
        return file


def _bound(alias: ast.alias) -> str:
    return alias.asname or alias.name.partition(".")[0]


def _origin(module: str, node: ast.ImportFrom) -> str:
    spec = importlib.util.find_spec(module)
    return importlib.util.resolve_name("." * node.level + (node.module or ""), spec.parent if spec else None)
