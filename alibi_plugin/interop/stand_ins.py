"""What an export has in place of our compiled kernels. The copied network imports it, so modeling.py can't hold it."""

from torch import Tensor, nn

from alibi_plugin.attention.backends.sdpa import sdpa_attention
from alibi_plugin.attention.call import Call

_MODULES = ("attention.backends", "kernels", "kernels.products", "network.dropout")
REPLACED = {f"alibi_plugin.{module}": __name__ for module in _MODULES}

ROUND_TOKENS = 1
output_layer = None  # an export computes its loss from the logits


class Dropout(nn.Dropout):
    """Trainers switch dropout off by looking for torch's class."""

    @property
    def active_rate(self) -> float:
        return self.p if self.training else 0.0


def backend_names() -> tuple[str, ...]:
    return "auto", "sdpa"


def run_backend(call: Call, name: str) -> Tensor:
    return sdpa_attention(call)


def project(layer: nn.Module, x: Tensor) -> Tensor:
    return layer(x)
