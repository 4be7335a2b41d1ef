"""Causal attention with a bias by distance. Needs torch alone.

Shapes, here and in the whole package:
    B batch    H heads    T queries (time)    S keys    D head size    C model width    V vocabulary
The T queries are the last T of the S keys' positions.
"""

from alibi_plugin.attention.backends import BACKENDS, alibi_attention, attend
from alibi_plugin.attention.bias import DistanceBias, alibi_bias, alibi_slopes, linear_bias
from alibi_plugin.attention.cache import KeyValueCache
from alibi_plugin.attention.reach import head_reach
from alibi_plugin.attention.reference import attention_weights

__all__ = [
    "BACKENDS",
    "DistanceBias",
    "KeyValueCache",
    "alibi_attention",
    "alibi_bias",
    "alibi_slopes",
    "attend",
    "attention_weights",
    "head_reach",
    "linear_bias",
]
