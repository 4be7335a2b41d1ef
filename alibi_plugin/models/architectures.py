"""The named architectures.

Each is registered as a model with its own config defaults. fairseq applies a defaults *function* only on the
command line, so under `fairseq-hydra-train` such an architecture would silently get the base sizes.
"""

from dataclasses import field, make_dataclass
from typing import Any

from fairseq.models import register_model

from alibi_plugin.models.config import AlibiConfig
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.network.config import ARCHITECTURE as BASE_NAME


def _sizes(layers: int, width: int, heads: int, feed_forward: int) -> dict[str, Any]:
    return {
        "decoder_layers": layers,
        "decoder_embed_dim": width,
        "decoder_attention_heads": heads,
        "decoder_ffn_embed_dim": feed_forward,
    }


_TIED = {"share_decoder_input_output_embed": True}
_ADAPTIVE = {
    "adaptive_input": True,
    "adaptive_input_cutoff": "20000,60000",
    "adaptive_softmax_cutoff": "20000,60000",
    "adaptive_softmax_dropout": 0.2,
    "tie_adaptive_weights": True,
    "tie_adaptive_proj": True,
}
_WIKI103_DROPOUT = {"dropout": 0.3, "attention_dropout": 0.1, "activation_dropout": 0.1}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    BASE_NAME: {},
    f"{BASE_NAME}_tiny": _sizes(2, 128, 8, 512),
    f"{BASE_NAME}_wiki103": _sizes(16, 1024, 8, 4096) | _ADAPTIVE | _WIKI103_DROPOUT | {"no_decoder_final_norm": True},
    f"{BASE_NAME}_bookcorpus": _sizes(16, 1024, 8, 4096) | _TIED,
    f"{BASE_NAME}_125m": _sizes(12, 768, 12, 2048) | _TIED,
    f"{BASE_NAME}_1_3b": _sizes(25, 2048, 16, 8192) | _TIED,
}


def _register(name: str, defaults: dict[str, Any]) -> None:
    inherited = AlibiConfig.__dataclass_fields__
    overrides = [(key, inherited[key].type, field(default=value)) for key, value in defaults.items()]
    config = make_dataclass(f"{name}_config", overrides, bases=(AlibiConfig,))
    # fairseq keeps the config on the class, so each name needs a class of its own.
    model = type(AlibiLanguageModel.__name__, (AlibiLanguageModel,), {}) if defaults else AlibiLanguageModel
    register_model(name, dataclass=config)(model)


for _name, _defaults in ARCHITECTURES.items():
    _register(_name, _defaults)
