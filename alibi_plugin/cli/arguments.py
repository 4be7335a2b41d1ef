"""Arguments that several subcommands share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterable
from dataclasses import MISSING, fields
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.protocol import ROPE_SCALINGS, Protocol
from alibi_plugin.options import DEFAULT_COLUMN, DEFAULT_SPLIT, ModelOptions, flag, pair
from alibi_plugin.text.vocabulary import FILE_NAMES

if TYPE_CHECKING:
    from alibi_plugin.evaluation.texts import Source
    from alibi_plugin.language_model import LanguageModel

Settings = TypeVar("Settings")

_METAVARS: dict[object, str] = {int: "N", Path: "F"}


def add_options(parser: ArgumentParser, kind: type) -> None:
    """A flag for each field of the dataclass that is declared with `option`."""
    for each in (each for each in fields(kind) if each.metadata):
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
    flags = (each.name for each in fields(kind) if each.metadata)  # type: ignore[arg-type]
    return kind(**{name: getattr(args, name) for name in flags} | others)


def add_user_dir(parser: ArgumentParser) -> None:
    parser.add_argument("--user-dir", metavar="DIR", help="a package that registers your own position method")


def import_user_dir(args: Namespace) -> None:
    if args.user_dir is None:
        return
    from fairseq import utils

    try:
        utils.import_user_module(args)
    except FileNotFoundError:
        raise UserError(f"--user-dir {args.user_dir} does not exist; check the path") from None


def add_models(parser: ArgumentParser) -> None:
    kinds = "checkpoints, or Hugging Face models by name or folder; each is compared with the first"
    parser.add_argument("--path", type=Path, nargs="+", required=True, metavar="CKPT", help=kinds)


def add_position(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--position",
        metavar="METHOD",
        help="what a checkpoint with a stock architecture really is: alibi for the ALiBi authors' models",
    )
    add_user_dir(parser)


def add_model_options(parser: ArgumentParser) -> None:
    add_position(parser)
    parser.add_argument("--device", help="cpu, cuda or cuda:N (default: a GPU, if there is one)")
    add_options(parser, ModelOptions)


def model_options(args: Namespace) -> ModelOptions:
    return settings(ModelOptions, args)


def language_model(args: Namespace) -> "LanguageModel":
    import_user_dir(args)

    from alibi_plugin.language_model import LanguageModel

    return LanguageModel(
        args.path, position=args.position, data=args.data, device=args.device, **vars(model_options(args))
    )


def add_encoding(parser: ArgumentParser) -> None:
    parser.add_argument("--encoding", help="of text that is neither UTF-8 nor UTF-16, such as cp1252")


def add_text_options(parser: ArgumentParser) -> None:
    add_encoding(parser)
    parser.add_argument("--text-column", default=DEFAULT_COLUMN, metavar="NAME", help="in JSON, CSV and Parquet")


def add_source(parser: ArgumentParser) -> None:
    parser.add_argument("data", nargs="?", metavar="DATA", help="a prepared corpus; not needed with --text")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--split", default=DEFAULT_SPLIT, help="of DATA")
    add("--text", type=Path, metavar="F", help="ordinary text instead, in any form that `prepare` reads")
    add_text_options(parser)


def check_source(args: Namespace) -> None:
    if args.data is None and args.text is None:
        raise UserError("there is no text to read; give a prepared corpus before --path, or --text FILE")


def source(args: Namespace) -> "Source":
    from alibi_plugin.evaluation.texts import Source

    check_source(args)
    return Source(args.data, args.split, args.text, args.encoding, args.text_column)


def add_scoring_options(parser: ArgumentParser, other_text_is_for: str) -> None:
    add = parser.add_argument
    add("--interpolate-slopes", action="store_true", help="multiply ALiBi's slopes by training length ÷ length")
    add("--rope-scaling", choices=ROPE_SCALINGS, help="stretch rotary models by length ÷ training length")
    add("--cache", action="store_true", help="also copy tokens from the window, with a cache that needs no training")
    add("--cache-settings", type=pair, metavar="15,0.2", help="its sharpness and share (default: chosen on other text)")
    add("--other-text", type=Path, metavar="F", help=f"for {other_text_is_for} (default: DATA's valid split)")
    add("--max-tokens", type=int, metavar="N", help="input tokens in a batch (default: what fits the device)")
    add("--trust-remote-code", action="store_true", help="run the code that a Hugging Face model comes with")
    add_model_options(parser)


def protocol(args: Namespace, **own: Any) -> Protocol:
    shared = {name: getattr(args, name) for name in ("interpolate_slopes", "rope_scaling", "cache", "cache_settings")}
    return Protocol(batch_tokens=args.max_tokens, **shared, **own)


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


def fill_defaults(args: Namespace, defaults: dict[str, Any]) -> None:
    vars(args).update({name: value for name, value in defaults.items() if getattr(args, name) is None})


def refuse_idle_options(args: Namespace, needs: dict[str, tuple[str, bool]]) -> None:
    """`needs` has, for some options, the flag that each depends on and whether that is in force."""
    for name, (needed, in_force) in needs.items():
        if getattr(args, name) is not None and not in_force:
            raise UserError(f"{flag(name)} does nothing without {needed}; add that, or drop it")
