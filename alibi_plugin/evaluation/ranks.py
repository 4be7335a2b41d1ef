"""Sharing the scoring among the processes that `torchrun` starts."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from alibi_plugin.devices import check_gpus
from alibi_plugin.errors import UserError, first_line


@dataclass(frozen=True)
class Ranks:
    device: torch.device
    rank: int = 0
    size: int = 1

    def total(self, part: Tensor) -> Tensor:
        """The sum over all ranks, on the CPU."""
        if self.size > 1:
            dist.all_reduce(part)
        return part.cpu()

    def least(self, value: int) -> int:
        agreed = torch.tensor(value, device=self.device)
        if self.size > 1:
            dist.all_reduce(agreed, dist.ReduceOp.MIN)
        return int(agreed)


def choose_device(name: str | None) -> torch.device:
    """By default this process's GPU, if there is one."""
    if name is None or name.startswith("cuda"):
        check_gpus("--device cpu")
    if name in (None, "cuda") and torch.cuda.is_available():
        name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
    try:
        return torch.empty(1, device=name or "cpu").device
    except (AssertionError, ImportError, RuntimeError) as error:
        raise UserError(f"can't use --device {name} ({first_line(error)[:80]}); use cpu or an existing GPU") from None


@contextmanager
def joined_ranks(device: torch.device) -> Iterator[Ranks]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "RANK" not in os.environ:
        yield Ranks(device)
        return
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    yield Ranks(device, dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()  # not after a failure, when NCCL would wait for the others and hide the message
