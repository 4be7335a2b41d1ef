"""Copies some definitions, and all that they use from their own packages, into the text of one Python file."""

import ast
import importlib.util
import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from graphlib import TopologicalSorter
from typing import NamedTuple

from alibi_plugin.errors import UserError


class Name(NamedTuple):
    module: str
    name: str  # empty for the module itself


def flattened(roots: list[Name], replaced: Mapping[str, str]) -> tuple[str, list[str]]:
    """The text, and each root's name in it. What is imported from a `replaced` module comes from the other instead."""
    program = _Program({root.module.partition(".")[0] for root in roots}, replaced)
    found = [program.include(root) for root in roots]
    return program.text(), [program.names[each] for each in found]


class _Module:
    def __init__(self, name: str) -> None:
        spec = None if name == "__main__" else importlib.util.find_spec(name)
        source = spec and spec.loader and spec.loader.get_source(name)  # type: ignore[attr-defined]
        if spec is None or not source:
            raise UserError(f"the source of {name} can't be read; move the position method into a package")
        self.name, self.package, self.lines, self.tree = name, spec.parent, source.split("\n"), ast.parse(source)

    @cached_property
    def imports(self) -> dict[str, Name]:
        return dict(pair for statement in self.tree.body for pair in self.imported_by(statement))

    def imported_by(self, statement: ast.AST) -> Iterator[tuple[str, Name]]:
        if isinstance(statement, ast.ImportFrom):
            origin = importlib.util.resolve_name("." * statement.level + (statement.module or ""), self.package)
            yield from ((each.asname or each.name, Name(origin, each.name)) for each in statement.names)
        elif isinstance(statement, ast.Import):
            for each in statement.names:
                top = each.name.partition(".")[0]
                yield each.asname or top, Name(each.name if each.asname else top, "")

    def defining(self, name: str) -> list[ast.stmt]:
        return [statement for statement in self.tree.body if name in _defined_by(statement)]

    def source(self, statement: ast.stmt) -> str:
        """With its decorators, and the comments right above it."""
        first = min(each.lineno for each in [statement, *getattr(statement, "decorator_list", [])]) - 1
        while first and self.lines[first - 1].startswith("#"):
            first -= 1
        return "\n".join(self.lines[first : statement.end_lineno])


def _defined_by(statement: ast.stmt) -> set[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return {statement.name}
    if not isinstance(statement, ast.Assign | ast.AnnAssign | ast.AugAssign):
        return set()
    targets = statement.targets if isinstance(statement, ast.Assign) else [statement.target]
    return {node.id for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)}


class _Program:
    def __init__(self, packages: set[str], replaced: Mapping[str, str]) -> None:
        self._packages, self._replaced = packages, replaced
        self._modules: dict[str, _Module] = {}
        self._uses: dict[str, dict[ast.stmt, dict[str, Name]]] = {}  # by module, for each statement that is kept
        self.names: dict[Name, str] = {}  # in the one file, where no two may be the same

    def include(self, wanted: Name, known_as: str = "") -> Name:
        """Returns where it is really defined."""
        wanted = wanted._replace(module=self._replaced.get(wanted.module, wanted.module))
        if not self._is_copied(wanted):
            self._name(wanted, known_as)
            return wanted
        module = self._modules[wanted.module] = self._modules.get(wanted.module) or _Module(wanted.module)
        if wanted.name in module.imports:
            return self.include(module.imports[wanted.name], known_as)
        if not (statements := module.defining(wanted.name)):
            shown = ".".join(filter(None, wanted))
            raise UserError(f"{shown} can't be copied into an export; import top-level names with `from … import …`")
        for statement in statements:
            self._keep(module, statement)
        return wanted

    def text(self) -> str:
        outside = sorted((name, local) for name, local in self.names.items() if not self._is_copied(name))
        needs = {
            module: sorted(
                {name.module for uses in kept.values() for name in uses.values()} & self._uses.keys() - {module}
            )
            for module, kept in self._uses.items()
        }
        parts = [self._part(self._modules[name]) for name in TopologicalSorter(needs).static_order()]
        return "\n\n\n".join(["\n".join(_import_line(*each) for each in outside), *parts]) + "\n"

    def _is_copied(self, name: Name) -> bool:
        return name.module.partition(".")[0] in self._packages

    def _name(self, name: Name, preferred: str) -> None:
        while name not in self.names and preferred in self.names.values():
            preferred += "_"
        self.names.setdefault(name, preferred)

    def _keep(self, module: _Module, statement: ast.stmt) -> None:
        kept = self._uses.setdefault(module.name, {})
        if statement in kept:
            return
        uses = kept[statement] = {name: Name(module.name, name) for name in sorted(_defined_by(statement))}
        for local, name in uses.items():
            self._name(name, local)
        for node in ast.walk(statement):
            if any(self._is_copied(name) for _, name in module.imported_by(node)):
                raise UserError(f"{module.name} imports inside a function, which an export can't; move that to the top")
            local = node.id if isinstance(node, ast.Name) else ""
            if local and local not in uses and (local in module.imports or module.defining(local)):
                uses[local] = self.include(Name(module.name, local), local)

    def _part(self, module: _Module) -> str:
        about = f"{module.name}\n{ast.get_docstring(module.tree) or ''}".strip()
        kept = sorted(self._uses[module.name].items(), key=lambda pair: pair[0].lineno)
        sources = [self._renamed(module.source(statement), uses) for statement, uses in kept]
        return "\n\n\n".join(["\n".join(f"# {line}".rstrip() for line in about.splitlines()), *sources])

    def _renamed(self, source: str, uses: dict[str, Name]) -> str:
        new = {local: self.names[name] for local, name in uses.items()}
        return re.sub(r"(?<![\w.])\w+", lambda word: new.get(word[0], word[0]), source)


def _import_line(name: Name, local: str) -> str:
    line = f"from {name.module} import {name.name}" if name.name else f"import {name.module}"
    return line if local == (name.name or name.module) else f"{line} as {local}"
