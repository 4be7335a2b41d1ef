"""What may be done with a tensor that torch could be tracing or transforming, or that lives on a GPU."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., object])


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
