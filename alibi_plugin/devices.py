"""Whether the GPUs that torch counts can be used."""

import re
import warnings

import torch

from alibi_plugin.errors import UserError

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
