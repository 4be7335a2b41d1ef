"""The language model as plain torch modules, under `transformer_lm`'s parameter names. Needs no fairseq."""

from alibi_plugin.network.config import NetworkConfig
from alibi_plugin.network.layer import Layer, SelfAttention, SharedInputs
from alibi_plugin.network.prediction import Prediction
from alibi_plugin.network.sampling import generate
from alibi_plugin.network.state import DecodingState
from alibi_plugin.network.transformer import Transformer
from alibi_plugin.options import Decoding

__all__ = [
    "Decoding",
    "DecodingState",
    "Layer",
    "NetworkConfig",
    "Prediction",
    "SelfAttention",
    "SharedInputs",
    "Transformer",
    "generate",
]
