"""Position methods, one a file, behind the interface in `base.py`. Needs no fairseq."""

from alibi_plugin.errors import UserError
from alibi_plugin.positions.alibi import Alibi
from alibi_plugin.positions.bam import Bam
from alibi_plugin.positions.base import LayerPosition, Position, PositionSettings, TokenPositions
from alibi_plugin.positions.fox import Fox
from alibi_plugin.positions.kerple import Kerple
from alibi_plugin.positions.learned import Learned
from alibi_plugin.positions.nape import Nape
from alibi_plugin.positions.pattern import pattern_of
from alibi_plugin.positions.rotary import Rotary
from alibi_plugin.positions.sinusoidal import Sinusoidal
from alibi_plugin.positions.t5 import T5

__all__ = [
    "POSITIONS",
    "LayerPosition",
    "Position",
    "PositionSettings",
    "TokenPositions",
    "position_class",
    "register_position",
]

POSITIONS: dict[str, type[Position]] = {
    "alibi": Alibi,
    "sinusoidal": Sinusoidal,
    "learned": Learned,
    "rotary": Rotary,
    "t5": T5,
    "kerple": Kerple,
    "none": Position,
    "fox": Fox,
    "bam": Bam,
    "nape": Nape,
}


def register_position(name: str, method: type[Position]) -> None:
    """Makes `--position NAME` available."""
    earlier = POSITIONS.get(name, method)
    if (earlier.__module__, earlier.__qualname__) != (method.__module__, method.__qualname__):
        raise UserError(f"the position method {name!r} already exists; choose another name")
    POSITIONS[name] = method  # a notebook's cell may define the same class again


def position_class(name: str) -> type[Position]:
    if "/" in name:
        return pattern_of(*map(position_class, name.split("/")))
    if name not in POSITIONS:
        raise UserError(
            f"unknown position method {name!r}; choose from {', '.join(POSITIONS)}, or a pattern such as alibi/none; "
            "for your own, import its package or pass the --user-dir that registers it"
        )
    return POSITIONS[name]
