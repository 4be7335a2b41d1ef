"""What an export has in place of our compiled kernels. The copied network imports it, so modeling.py can't hold it."""

from types import SimpleNamespace

from torch import Tensor, nn

from alibi_plugin.attention.backends.sdpa import sdpa_attention
from alibi_plugin.attention.call import Call

REPLACED = {f"alibi_plugin.{module}": __name__ for module in ("attention.backends", "kernels", "network.dropout")}

output_layer = SimpleNamespace(few_logits=lambda x, weight: None)


class Dropout(nn.Dropout):
    """Trainers switch dropout off by looking for torch's class."""

    @property
    def active_rate(self) -> float:
        return self.p if self.training else 0.0


def backend_names() -> tuple[str, ...]:
    return "auto", "sdpa"


def run_backend(call: Call, name: str) -> Tensor:
    return sdpa_attention(call)
