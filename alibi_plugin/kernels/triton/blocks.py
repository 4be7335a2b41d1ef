"""How each kernel cuts up its work on each generation of GPU.

The sizes come from reading the compiled code, and not from timing. Where registers and shared memory allow:

- Each warp has rows of its own. For that, a block needs 64 rows for every 4 warps on an H100, and on other GPUs at
  least as many rows as the head is wide. Otherwise every step passes the softmax through shared memory.
- There are three stages, so that one whole tile is being loaded while another is in use.
"""

import functools
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from alibi_plugin.kernels.common import gpu_generation
from alibi_plugin.kernels.operators import Inputs

FEW_QUERIES = 16  # up to here, as in generation, the queries are one block
SPLIT_ABOVE = 2048  # keys; one program reads fewer before the host could launch a second kernel

_LEAST_PART = 512  # keys
_PROGRAMS_A_MULTIPROCESSOR = 4
_TILE_BYTES = 2**14  # of the keys for few queries


class Blocks(NamedTuple):
    rows: int  # that a program owns: queries, or keys in the kernel for the keys' gradients
    columns: int  # that each step of its loop takes
    num_warps: int
    num_stages: int


class Plan(NamedTuple):
    forward: Blocks
    grad_queries: Blocks
    grad_keys: Blocks


# By bytes a number and the head's padded size. These fit the 99 KB of shared memory that an RTX has.
_AMPERE = {
    (2, 64): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 128): ((128, 32, 8, 3), (128, 32, 8, 3), (128, 16, 8, 3)),
    (2, 256): ((32, 32, 8, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    (4, 64): ((64, 16, 4, 3), (64, 16, 4, 2), (64, 16, 4, 2)),
    (4, 128): ((32, 32, 4, 2), (32, 32, 8, 2), (32, 32, 8, 2)),
    (4, 256): ((16, 16, 8, 1), (16, 16, 8, 1), (16, 16, 8, 1)),
}
_HOPPER = _AMPERE | {
    (2, 64): ((64, 64, 4, 3), (64, 64, 4, 3), (64, 64, 4, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 32, 8, 3)),
    (2, 256): ((128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 8, 2)),
    (4, 64): ((128, 32, 8, 3), (64, 32, 4, 2), (64, 32, 4, 2)),
    (4, 128): ((64, 16, 4, 3), (64, 16, 4, 2), (64, 16, 4, 2)),
}
_BLACKWELL = _AMPERE | {
    (2, 64): ((128, 64, 4, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
    (2, 128): ((128, 64, 8, 3), (128, 64, 8, 3), (128, 64, 8, 3)),
}
_PLANS = {9: _HOPPER, 10: _BLACKWELL}


def plan_for(inputs: Inputs) -> Plan:
    q, table = inputs.q, _PLANS.get(gpu_generation(inputs.q.device), _AMPERE)
    plan = Plan(*map(Blocks._make, table[q.element_size(), max(64, padded_size(q))]))
    if q.size(2) <= FEW_QUERIES:
        keys = min(64, _TILE_BYTES // (padded_size(q) * q.element_size()))
        plan = plan._replace(forward=Blocks(FEW_QUERIES, keys, 4, plan.forward.num_stages))
    if inputs.kind in ("decay", "table") or inputs.multiplier is not None:  # which need room of their own
        plan = Plan(*(each._replace(columns=max(16, each.columns // 2)) for each in plan))
    if inputs.kind == "table" or torch.version.hip:  # each stage holds a tile of the table; AMD's GPUs have 64 KB
        plan = Plan(*(each._replace(num_stages=min(2, each.num_stages)) for each in plan))
    return plan


def count_parts(inputs: Inputs) -> int:
    """How many programs share each head's keys when there are few queries."""
    if inputs.window <= SPLIT_ABOVE:
        return 1
    wanted = _PROGRAMS_A_MULTIPROCESSOR * multiprocessors(inputs.q.device) // inputs.q.shape[:2].numel()
    return max(1, min(wanted, inputs.window // _LEAST_PART))


def padded_size(x: Tensor) -> int:
    return max(16, triton.next_power_of_2(x.size(3)))


@functools.cache
def multiprocessors(device: torch.device) -> int:
    """Triton's interpreter runs on a CPU, and is taken for a small GPU."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8
