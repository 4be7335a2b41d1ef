"""omegaconf 2.0 copies a whole config with each value in it, which is most of the time of a small run.

This copies only the node and what is below it. Commands in other processes use omegaconf unchanged.
"""

import copy

from omegaconf import AnyNode, BooleanNode, DictConfig, EnumNode, FloatNode, IntegerNode, StringNode


def _with_attributes(original, **changed):
    copied = object.__new__(type(original))
    vars(copied).update(vars(original), **changed)
    return copied


def _copy_node(node, memo=None):
    metadata = _with_attributes(node._metadata, flags=dict(node._metadata.flags))
    if not isinstance(node, DictConfig):
        return _with_attributes(node, _metadata=metadata, _val=copy.deepcopy(node._val))
    copied = _with_attributes(node, _metadata=metadata)
    if isinstance(children := vars(node)["_content"], dict):
        vars(copied)["_content"] = {key: child.__deepcopy__({id(node): copied}) for key, child in children.items()}
        for child in vars(copied)["_content"].values():
            child._set_parent(copied)
    return copied


def install():
    for kind in (AnyNode, BooleanNode, DictConfig, EnumNode, FloatNode, IntegerNode, StringNode):
        kind.__deepcopy__ = _copy_node
