"""Which device a process uses, whether its GPUs work, and the ranks that share a job."""

import os
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from alibi_plugin.errors import UserError, first_line

_REMEDY = "install a build of torch for this driver and GPU, such as cu126 (see docs/install.md)"


def gpu_problem() -> str | None:
    """With its remedy. None if they work, or there are none."""
    if not (count := torch.cuda.device_count()):
        return None
    with warnings.catch_warnings(action="ignore"):
        if not torch.cuda.is_available():
            return f"torch {torch.__version__} counts {count} GPUs but can't start CUDA {torch.version.cuda}; {_REMEDY}"
        for index in range(count if torch.version.cuda else 0):
            if not _has_kernels(torch.cuda.get_device_capability(index), torch.cuda.get_arch_list()):
                return (
                    f"torch {torch.__version__} has no kernels for the {torch.cuda.get_device_name(index)}; {_REMEDY}"
                )
    return None


def check_gpus(instead: str) -> None:
    """Otherwise a job that was given GPUs would run on its CPUs without a word."""
    if problem := gpu_problem():
        raise UserError(f"{problem}, or pass {instead}")


def _has_kernels(capability: tuple[int, int], built: list[str]) -> bool:
    """Machine code runs within its generation, and PTX on any later GPU."""
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(built))
    older = [(kind, int(major)) for kind, major, minor in targets if (int(major), int(minor)) <= capability]
    return not targets or any(kind == "compute" or major == capability[0] for kind, major in older)


def use_huge_pages() -> None:
    """Or else each step on a CPU faults in its large tensors page by page. It must precede torch's first tensor."""
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if setting.exists() and "[madvise]" in setting.read_text():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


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
