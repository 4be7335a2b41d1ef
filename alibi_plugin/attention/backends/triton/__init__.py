"""The GPU kernel, in Triton. Triton itself is imported only when the kernel first runs."""

import importlib.util
import os

import torch
from torch import Tensor

from alibi_plugin.attention.backends.fused import fused_attention, fused_obstacle
from alibi_plugin.attention.call import Call

LARGEST_HEAD = 256  # a larger one's blocks don't fit a GPU's shared memory

_INSTALLED = importlib.util.find_spec("triton") is not None
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def triton_attention(call: Call) -> Tensor:
    return fused_attention(call, "triton").out


def triton_obstacle(call: Call) -> str | None:
    if not _INSTALLED:
        return "Triton is not installed"
    if not (call.q.is_cuda or _INTERPRETED):
        return "it runs on a GPU alone"
    if call.q.size(3) > LARGEST_HEAD:
        return f"it takes head sizes up to {LARGEST_HEAD}"
    if call.kind == "table" and call.learns_bias and torch.are_deterministic_algorithms_enabled():
        return "it adds up a table's gradient in no fixed order"
    return fused_obstacle(call)


def triton_pays(call: Call) -> bool:
    return call.q.is_cuda and not call.is_plain  # that is what FlashAttention was tuned for
