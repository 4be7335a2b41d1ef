"""Causal attention with a position bias. Needs no fairseq.

Shapes, here and in the whole package:
    B batch    H heads    G key heads    T queries (time)    S keys    D head size    C model width    V vocabulary
The T queries are the last T of the S keys' positions.
"""

from alibi_plugin.attention.backends import Backend, register_backend
from alibi_plugin.attention.bias import Bias, DecayBias, DistanceBias, alibi_bias, alibi_slopes, linear_bias
from alibi_plugin.attention.call import Call
from alibi_plugin.attention.functional import alibi_attention, attend

__all__ = [
    "Backend",
    "Bias",
    "Call",
    "DecayBias",
    "DistanceBias",
    "alibi_attention",
    "alibi_bias",
    "alibi_slopes",
    "attend",
    "linear_bias",
    "register_backend",
]
