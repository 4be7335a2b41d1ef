"""A pattern of position methods that repeats over the layers, as in `--position alibi/alibi/none`."""

from dataclasses import field, fields, make_dataclass, replace
from typing import ClassVar

from alibi_plugin.errors import UserError
from alibi_plugin.positions.base import LayerPosition, Position, with_options


class Pattern(Position):
    """Each layer gets a method of its own, and each method gets the options that it knows."""

    methods: ClassVar[tuple[type[Position], ...]]

    def for_layer(self, index: int) -> LayerPosition | Position:
        kind = self.methods[index % len(self.methods)]
        options = {each.name: getattr(self.options, each.name) for each in fields(kind.Options)} if kind.Options else {}
        settings = replace(self.settings, options=with_options(None, options))
        method = kind(settings if kind.has_slopes else replace(settings, slopes=None, trainable_slopes=False))
        return method.for_layer(index) or method


def pattern_of(*methods: type[Position]) -> type[Position]:
    options: dict[str, object] = {}
    for method in methods:
        if method.absolute or method.embed is not Position.embed:
            raise UserError(f"{method.__name__} positions are absolute, so they can't be part of a pattern over layers")
        for each in fields(method.Options) if method.Options else ():
            if options.setdefault(each.name, each.default) != each.default:
                raise UserError(f"two methods of this pattern have the option {each.name}; rename it in one of them")
    merged = [(name, type(default), field(default=default)) for name, default in options.items()]
    facts = {"methods": methods, "has_slopes": any(each.has_slopes for each in methods)}
    return type("Pattern", (Pattern,), facts | {"Options": make_dataclass("Options", merged) if merged else None})
