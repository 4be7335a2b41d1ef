"""A position method with its options and the model's switches, under one name: `fox+from-alibi=true+key-shift`."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from alibi_plugin.errors import UserError
from alibi_plugin.network.config import DECLARATIONS, NetworkConfig
from alibi_plugin.options import flag
from alibi_plugin.positions import position_class
from alibi_plugin.positions.base import parse_options

SWITCHES = [name for name, declared in DECLARATIONS.items() if declared.in_name]


@dataclass(frozen=True)
class Variant:
    position: str
    options: str | None = None
    switches: tuple[str, ...] = ()

    @classmethod
    def parse(cls, name: str, also: Iterable[str] = ()) -> "Variant":
        """`also` names the parts that the caller takes itself, for the message."""
        position, *parts = (part.strip() for part in name.split("+"))
        options = ",".join(part for part in parts if "=" in part) or None
        parse_options(position_class(position).Options, options)
        given = {part.replace("-", "_") for part in parts if "=" not in part}
        if unknown := given - set(SWITCHES):
            known = ", ".join([*(flag(each)[2:] for each in SWITCHES), *also])
            raise UserError(f"{name!r} adds {min(unknown)!r}; add the method's key=value options, or any of {known}")
        return cls(position, options, tuple(each for each in SWITCHES if each in given))

    @classmethod
    def of(cls, config: NetworkConfig) -> "Variant":
        return cls(config.position, config.position_options, tuple(each for each in SWITCHES if getattr(config, each)))

    def __str__(self) -> str:
        options = [each.strip() for each in (self.options or "").split(",") if each.strip()]
        return "+".join([self.position, *options, *(flag(each)[2:] for each in self.switches)])

    @property
    def settings(self) -> dict[str, Any]:
        """For `NetworkConfig`."""
        return {"position": self.position, "position_options": self.options} | dict.fromkeys(self.switches, True)

    @property
    def flags(self) -> list[str]:
        """For `fairseq-train`, after --position."""
        return [*(["--position-options", self.options] if self.options else []), *map(flag, self.switches)]
