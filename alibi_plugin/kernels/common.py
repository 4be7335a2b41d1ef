"""What the kernels share with their callers, such as whether a tensor's values may be read."""

import time
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])
T = TypeVar("T")

_PAUSES = (0.1, 0.5, 2, 5)  # seconds


def tracks_tangents() -> bool:
    """Whether a forward-mode derivative is being taken."""
    return torch.autograd.forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()


def has_values(x: Tensor) -> bool:
    if torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active():
        return False
    if torch.jit.is_tracing() or tracks_tangents():
        return False
    return type(x) in (Tensor, torch.nn.Parameter) and not x.is_meta


def is_free_to_read(x: Tensor) -> bool:
    """On a GPU, reading would make the host wait."""
    return has_values(x) and x.is_cpu


def constant_when_compiled(function: Function) -> Function:
    """`torch.compiler.assume_constant_result`, without the seconds that it takes to import the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


@constant_when_compiled
def gpu_generation(device: torch.device) -> int:
    """NVIDIA's major compute capability: 7 for a V100, 8 for an A100, 9 for an H100. Other devices count as 8."""
    return torch.cuda.get_device_capability(device)[0] if device.type == "cuda" and not torch.version.hip else 8


@torch.no_grad()
def largest_key_norm(k: Tensor, v: Tensor) -> Tensor:
    """(B, G): the largest ‖k‖. Not finite if any key or value isn't, so that such a head skips nothing."""
    dtype = torch.promote_types(k.dtype, torch.float32)
    norm = torch.linalg.vector_norm(k, dim=-1, dtype=dtype).amax(-1)
    return norm + 0 * v.sum((-2, -1), dtype=dtype)


def retried(compile_and_run: Callable[[], T]) -> T:
    """A compiler's cache on a shared file system fails now and then, while other ranks write the same files."""
    for pause in _PAUSES:
        try:
            return compile_and_run()
        except OSError:
            time.sleep(pause)
    return compile_and_run()


def define_operator(name: str, schema: str, run: Callable[..., object], shapes: Callable[..., object]) -> None:
    """Not `torch.library.custom_op`, whose first call imports the compiler, which takes seconds."""
    torch.library.define(f"alibi::{name}", schema)
    torch.library.impl(f"alibi::{name}", "default", run)
    torch.library.register_fake(f"alibi::{name}", shapes)
