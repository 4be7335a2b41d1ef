"""Making fairseq's config takes most of the time of a small run. These shortcuts give the same config sooner.

test_startup.py holds them to that, and runs the commands without them.
"""

import copy
from functools import cache

from omegaconf import (
    AnyNode,
    BooleanNode,
    DictConfig,
    EnumNode,
    FloatNode,
    IntegerNode,
    StringNode,
    _utils,
    base,
    basecontainer,
    dictconfig,
    listconfig,
)

_VALUES = (AnyNode, BooleanNode, EnumNode, FloatNode, IntegerNode, StringNode)


def _with_attributes(original, **changed):
    copied = object.__new__(type(original))
    vars(copied).update(vars(original), **changed)
    return copied


def _copy_node(node, memo=None):
    """omegaconf 2.0 copies the whole config around it too."""
    metadata = _with_attributes(node._metadata, flags=dict(node._metadata.flags))
    if not isinstance(node, DictConfig):
        return _with_attributes(node, _metadata=metadata, _val=copy.deepcopy(node._val))
    copied = _with_attributes(node, _metadata=metadata)
    if isinstance(children := vars(node)["_content"], dict):
        vars(copied)["_content"] = {key: child.__deepcopy__({id(node): copied}) for key, child in children.items()}
        for child in vars(copied)["_content"].values():
            child._set_parent(copied)
    return copied


def _value_kind(value, return_match_list=False, real=_utils.get_value_kind):
    plain = value._val if type(value) in _VALUES else value
    if isinstance(plain, base.Node) or (isinstance(plain, str) and ("$" in plain or "?" in plain)):
        return real(value, return_match_list)
    return (_utils.ValueKind.VALUE, None) if return_match_list else _utils.ValueKind.VALUE


def install():
    for kind in (*_VALUES, DictConfig):
        kind.__deepcopy__ = _copy_node
    for module in (_utils, base, basecontainer, dictconfig, listconfig):
        module.get_value_kind = _value_kind


def reuse_defaults():
    """For a process that makes many configs: hydra puts each choice of task, model and so on together only once."""
    from fairseq.dataclass import utils
    from hydra._internal.config_loader_impl import ConfigLoaderImpl
    from hydra.core.override_parser.overrides_parser import OverridesParser

    real, parse = utils.compose, cache(OverridesParser.create().parse_override)
    defaults = cache(lambda name, choices, strict: real(name, list(choices), strict))

    def compose(name, overrides, strict):
        choices = tuple(each for each in overrides if "." not in each.partition("=")[0])
        values = [parse(each) for each in overrides if each not in choices]
        if any(each.is_sweep_override() for each in values):
            return real(name, overrides, strict)  # which refuses them
        config = copy.deepcopy(defaults(name, choices, strict))
        ConfigLoaderImpl._apply_overrides_to_config(values, config)
        return config

    utils.compose = compose
