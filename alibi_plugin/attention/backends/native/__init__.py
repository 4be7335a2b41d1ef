"""The CPU kernel, in C++."""

from torch import Tensor

from alibi_plugin.attention.backends.fused import fused_attention, fused_obstacle
from alibi_plugin.attention.backends.native import library
from alibi_plugin.attention.call import Call


def native_attention(call: Call) -> Tensor:
    return fused_attention(call, "native").out


def native_obstacle(call: Call) -> str | None:
    if not call.q.is_cpu:
        return "it runs on a CPU alone"
    return fused_obstacle(call) if library.BUILDS else library.NOT_BUILT


def native_pays(call: Call) -> bool:
    return call.q.is_cpu and library.is_built()
