"""An export has no compiled kernels. Attention and the output layer take their plain torch paths."""

from types import SimpleNamespace

from torch import Tensor

from alibi_plugin.attention.backends.sdpa import sdpa_attention
from alibi_plugin.attention.call import Call

REPLACED = dict.fromkeys(("alibi_plugin.attention.backends", "alibi_plugin.attention.backends.native"), __name__)

output_layer = SimpleNamespace(FEW_TOKENS=0, takes=lambda x, weight: False)


def backend_names() -> tuple[str, ...]:
    return "auto", "sdpa"


def run_backend(call: Call, name: str) -> Tensor:
    return sdpa_attention(call)
