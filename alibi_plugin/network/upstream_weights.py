"""Upstream `transformer_lm`'s saved weights, of any age, under this network's names."""

import re
from collections.abc import Mapping

from torch import Tensor

# Buffers that fairseq saves for its own bookkeeping.
_NOT_WEIGHTS = re.compile(r"(adaptive_softmax\.)?version|.*\._float_tensor")
_OLD_NAMES = {
    r"\.layer_norms\.0\.": ".self_attn_layer_norm.",
    r"\.layer_norms\.2\.": ".final_layer_norm.",
    r"^embed_out$": "output_projection.weight",
}


def network_weights(saved: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """From the decoder's part of a state dict, for the network whose own state dict is `expected`."""
    weights: dict[str, Tensor] = {}
    for name, value in saved.items():
        for old, new in _OLD_NAMES.items():
            name = re.sub(old, new, name)
        if fused := re.fullmatch(r"(.*)in_proj_(weight|bias)", name):
            weights |= {f"{fused[1]}{role}_proj.{fused[2]}": x for role, x in zip("qkv", value.chunk(3), strict=True)}
        elif name in expected or not (_NOT_WEIGHTS.fullmatch(name) or name == "embed_positions.weights"):
            weights[name] = value
    output, embedding = expected.get("output_projection.weight"), expected.get("embed_tokens.weight")
    if output is not None and embedding is not None and output.data_ptr() == embedding.data_ptr():
        weights.setdefault("output_projection.weight", weights.get("embed_tokens.weight", embedding))
    return weights


def predates_final_norm(saved: Mapping[str, Tensor]) -> bool:
    """Decoders before version 3 had none, whatever their settings say."""
    return "layer_norm.weight" not in saved and float(saved.get("version", 1)) < 3
