"""Arguments that several subcommands share."""

import importlib
import os
import pkgutil
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import TextOptions
from alibi_plugin.options import ModelOptions, flag
from alibi_plugin.text.vocabulary import FILE_NAMES

if TYPE_CHECKING:
    from alibi_plugin.evaluation.texts import Source
    from alibi_plugin.language_model import LanguageModel

Settings = TypeVar("Settings")

_PACKAGE = Path(__file__).parents[1]
_METAVARS: dict[object, str] = {int: "N", Path: "FILE"}


def add_options(parser: Any, kind: type, only: Collection[str] = (), without: Collection[str] = ()) -> None:
    """A flag for each field of the dataclass that is declared with `option`. `parser` may be a group."""
    for each in fields(kind):
        if not each.metadata or each.name in without or (only and each.name not in only):
            continue
        given = dict(each.metadata)
        spellings = given.pop("spellings") or [flag(each.name)]
        if spellings[0].startswith("-"):
            given |= {"dest": each.name} | ({"required": True} if each.default is MISSING else {})
        if each.default is not MISSING:
            given["default"] = each.default
        value_type = get_args(each.type)[0] if isinstance(each.type, UnionType) else each.type
        if value_type is bool:
            implied: dict[str, Any] = {"action": "store_true"}
        else:
            implied = {"type": value_type, "metavar": None if "choices" in given else _METAVARS.get(value_type)}
        parser.add_argument(*spellings, **implied | given)


def settings(kind: type[Settings], args: Namespace, **others: Any) -> Settings:
    """The dataclass `kind`, from the flags that `add_options` added for it."""
    flags = (each.name for each in fields(kind) if each.metadata and each.name in args)  # type: ignore[arg-type]
    return kind(**{name: getattr(args, name) for name in flags} | others)


def add_user_dir(parser: ArgumentParser) -> None:
    parser.add_argument("--user-dir", metavar="DIR", help="a package that registers your own position method")


def import_user_dir(args: Namespace) -> None:
    """As fairseq does, so that it finds the package imported if it is later given the same folder."""
    if args.user_dir is None or Path(args.user_dir) == Path(_PACKAGE.name):
        return
    folder = Path(os.path.abspath(args.user_dir))  # noqa: PTH100  # a link keeps its own name
    if not folder.is_dir():
        raise UserError(f"--user-dir {args.user_dir} does not exist as a folder; check the path")
    if folder.samefile(_PACKAGE):
        return
    if folder.name not in sys.modules:
        sys.path.insert(0, str(folder.parent))
    package = importlib.import_module(folder.name)
    if not any(map(folder.samefile, getattr(package, "__path__", ()))):
        raise UserError(f"a module named {folder.name} is already imported from elsewhere; rename --user-dir")
    for part in ("tasks", "models"):
        for module in pkgutil.iter_modules([str(folder / part)]):
            if not module.name.startswith("_"):
                importlib.import_module(f"{folder.name}.{part}.{module.name}")


def add_position(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--position",
        metavar="METHOD",
        help="the true method of a checkpoint that does not record it: alibi for the ALiBi authors' models",
    )
    add_user_dir(parser)


def add_model_options(parser: ArgumentParser) -> None:
    add_position(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    add_options(parser, ModelOptions)


def language_model(args: Namespace) -> "LanguageModel":
    import_user_dir(args)

    from alibi_plugin.language_model import LanguageModel

    return LanguageModel.open(args.path, args.position, args.data, args.device, settings(ModelOptions, args))


def add_text_options(parser: ArgumentParser) -> None:
    add_options(parser, TextOptions, only=("encoding", "text_column"))


def add_source(parser: ArgumentParser) -> None:
    add_options(parser, TextOptions, only=("data",))
    add_options(parser.add_mutually_exclusive_group(), TextOptions, only=("split", "text"))
    add_text_options(parser)


def source(args: Namespace) -> "Source":
    from alibi_plugin.evaluation.texts import Source

    if args.data is None and args.text is None:
        raise UserError("there is no text to read; give a prepared corpus before --path, or --text FILE")
    return settings(Source, args)


def check_files(
    outputs: list[tuple[str, Path | None]], checkpoints: Iterable[Path] = (), inputs: Iterable[Path] = ()
) -> None:
    """`outputs` has each flag with its file."""
    from alibi_plugin.files import check_outputs

    beside = [path.parent / name for path in checkpoints for name in FILE_NAMES]
    check_outputs(outputs, [*checkpoints, *beside, *inputs])
    for option, path in outputs:
        if path is not None and option != "--out" and path.suffix == ".pt" and path.exists():
            raise UserError(f"{option} {path} would overwrite a checkpoint; choose a new name")
        if path is not None and option.endswith("plot"):
            from alibi_plugin.reporting.charts import check_plot_path

            check_plot_path(path, option)
