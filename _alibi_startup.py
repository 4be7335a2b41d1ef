"""Lets the official fairseq 0.12.2 be imported on Python 3.11 and later.

`fairseq-train` imports fairseq before it reads `--user-dir`, so these patches can't live in the plugin.
`alibi_startup.pth` calls `arm()` as the interpreter starts; nothing more happens until fairseq, hydra or
antlr4 is imported. Set ALIBI_NO_STARTUP_HOOK=1 to switch it off.

Every Python process in the environment loads this file, so it imports only what `site` already has.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

PLUGIN = "alibi_plugin"


def arm() -> None:
    switched_off = os.environ.get("ALIBI_NO_STARTUP_HOOK", "") not in ("", "0")
    if not switched_off and _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    """Finds the few faulty modules as Python would, and gives them a loader that patches them."""

    @staticmethod
    def find_spec(name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if sys.meta_path[0] is not _Finder:  # pytest, for one, puts a finder first that would load hydra itself
            sys.meta_path[:] = [_Finder, *(finder for finder in sys.meta_path if finder is not _Finder)]
        if name not in _BEFORE_IMPORT and name not in _AFTER_IMPORT:
            return None
        for finder in sys.meta_path[1:]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                spec.loader = spec.loader and _PatchingLoader(spec.loader)  # type: ignore[assignment]
                return spec
        return None


class _PatchingLoader:
    def __init__(self, loader: "Any") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        if before := _BEFORE_IMPORT.get(module.__name__):
            before(module)
        self._loader.exec_module(module)
        if after := _AFTER_IMPORT.get(module.__name__):
            after(module)


def _allow_dataclass_defaults(module: "ModuleType") -> None:
    """Python 3.11 refuses unhashable defaults, and these modules use their own dataclasses as defaults.

    The module gets a private `import`, so the real `dataclasses` is never altered.
    """
    import builtins
    import dataclasses
    from types import SimpleNamespace

    def hashable_dataclass(cls: "Any" = None, **options: "Any") -> "Any":
        if cls is None:
            return lambda cls: hashable_dataclass(cls, **options)
        cls = dataclasses.dataclass(cls, **options)
        cls.__hash__ = cls.__hash__ or object.__hash__
        return cls

    stand_in = SimpleNamespace(**{**vars(dataclasses), "dataclass": hashable_dataclass})

    def private_import(name: str, *args: "Any", **kwargs: "Any") -> "Any":
        return stand_in if name == "dataclasses" else builtins.__import__(name, *args, **kwargs)

    vars(module)["__builtins__"] = {**vars(builtins), "__import__": private_import}


def _supply_typing_io(module: "ModuleType") -> None:
    """antlr4 4.8 imports `typing.io`, which Python 3.13 removed."""
    import typing

    stand_in = type(sys)("typing.io")
    vars(stand_in).update(TextIO=typing.TextIO)
    sys.modules.setdefault("typing.io", stand_in)


def _supply_find_module(module: "ModuleType") -> None:
    """hydra 1.0 loads its plugins with `find_module`, which Python 3.12 removed."""
    import importlib
    import pkgutil
    from types import SimpleNamespace

    finder = SimpleNamespace(find_module=lambda name: SimpleNamespace(load_module=importlib.import_module))

    def walk_packages(*args: "Any", **kwargs: "Any") -> "Iterator[tuple[Any, str, bool]]":
        return ((finder, found.name, found.ispkg) for found in pkgutil.walk_packages(*args, **kwargs))

    vars(module)["pkgutil"] = SimpleNamespace(walk_packages=walk_packages)


def _start_quietly(module: "ModuleType") -> None:
    """On a terminal, importing fairseq would show advice for speech models, and fairscale's deprecations."""
    import logging
    import warnings

    if os.isatty(1):
        logging.getLogger("fairseq.tasks.text_to_speech").setLevel(logging.WARNING)
        warnings.filterwarnings("ignore", category=FutureWarning, module="fairscale")


def _read_new_unions(module: "ModuleType") -> None:
    """fairseq knows `Optional[int]` by how it prints, which is `int | None` from Python 3.14 on."""
    interpret = module.interpret_dc_type

    def interpret_any_optional(kind: "Any") -> "Any":
        return kind.__args__[0] if str(kind).endswith(" | None") else interpret(kind)

    vars(module)["interpret_dc_type"] = interpret_any_optional


def _accept_plugin_as_user_dir(module: "ModuleType") -> None:
    """fairseq wants a user dir to be a path from the working folder, and not yet imported."""
    import_user_module = module.import_user_module

    def import_user_module_or_plugin(args: "Any") -> None:
        user_dir = getattr(args, "user_dir", None)
        if user_dir is None:
            return
        folder = os.path.realpath(user_dir)
        if os.path.basename(folder) == PLUGIN and os.path.isfile(os.path.join(folder, "__init__.py")):
            _import_plugin_from(folder)
        elif os.path.normpath(user_dir) == PLUGIN:
            __import__(PLUGIN)
        else:
            import_user_module(args)

    vars(module)["import_user_module"] = import_user_module_or_plugin


def _load_user_dir_early(module: "ModuleType") -> None:
    """`fairseq-hydra-train` would import the user dir only once it has started its processes."""
    add_defaults = module.add_defaults

    def add_defaults_of_user_dir_too(cfg: "Any") -> None:
        from fairseq.utils import import_user_module

        import_user_module(cfg.get("common"))
        add_defaults(cfg)

    vars(module)["add_defaults"] = add_defaults_of_user_dir_too


def _ask_for_user_dir(module: "ModuleType") -> None:
    """Without the plugin, fairseq fails on our checkpoints with `KeyError: "'_name'"`."""
    build_model = module.build_model

    def build_known_model(cfg: "Any", *args: "Any", **kwargs: "Any") -> "Any":
        name = getattr(cfg, "_name", None) or ""
        if name.startswith("transformer_lm_alibi") and name not in module.ARCH_MODEL_REGISTRY:
            raise SystemExit(f"error: the architecture {name} comes from a plugin; add --user-dir {PLUGIN}")
        return build_model(cfg, *args, **kwargs)

    vars(module)["build_model"] = build_known_model


def _import_plugin_from(folder: str) -> None:
    import importlib.util

    found = importlib.util.find_spec(PLUGIN)
    default = os.path.dirname(os.path.realpath(found.origin)) if found and found.origin else None
    if default != folder and PLUGIN in sys.modules:
        raise SystemExit(
            f"error: {PLUGIN} was already imported from {default}, so {folder} can't be used; name that one"
        )
    if default != folder:
        sys.path.insert(0, os.path.dirname(folder))
    __import__(PLUGIN)


_BEFORE_IMPORT = {
    "antlr4": _supply_typing_io,
    "fairseq.dataclass.configs": _allow_dataclass_defaults,
    "fairseq.distributed": _start_quietly,
    "fairseq.models.transformer.transformer_config": _allow_dataclass_defaults,
    "hydra.conf": _allow_dataclass_defaults,
}
_AFTER_IMPORT = {
    "fairseq.dataclass.initialize": _load_user_dir_early,
    "fairseq.dataclass.utils": _read_new_unions,
    "fairseq.models": _ask_for_user_dir,
    "fairseq.utils": _accept_plugin_as_user_dir,
    "hydra.core.plugins": _supply_find_module,
}
