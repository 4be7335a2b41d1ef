"""What is installed, and whether it works. Each check imports for itself, so that a broken library is a finding."""

import importlib
import os
import platform
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from alibi_plugin.errors import UserError, first_line, has_fairseq

_REINSTALL = "install the package again, as docs/install.md shows"
_OPTIONAL = {
    "matplotlib": "plots",
    "pyarrow": "Parquet",
    "fairscale": "--zero-sharding",
    "transformers": "Hugging Face models",
    "gguf": "GGUF export",
    "lm_eval": "the harness",
}
_SECONDS = 2
_LONGEST = 4096
_TOLERANCES = {"cpu": 1e-4, "cuda": 1e-2}


class Finding(NamedTuple):
    topic: str
    text: str
    is_problem: bool = False  # then the text ends in the remedy


def findings() -> Iterator[Finding]:
    checks: dict[str, Callable[[], str]] = {"system": _system, "versions": _versions, "start-up hook": _hook}
    checks |= {"fairseq": _fairseq, "GPUs": _gpus, "CPU kernels": _kernels, "back end": _backend}
    for topic, check in (checks | {"attention": _attention, "optional": _optional}).items():
        try:
            yield Finding(topic, check())
        except UserError as problem:
            yield Finding(topic, str(problem), True)
        except Exception as failure:  # a broken installation raises anything
            yield Finding(topic, f"{type(failure).__name__}: {first_line(failure)[:200]}; {_REINSTALL}", True)


def _version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _system() -> str:
    if os.name != "posix":
        raise UserError("Windows is not supported; use WSL")
    return f"Python {platform.python_version()}, {platform.system()} {platform.machine()}"


def _versions() -> str:
    versions = {name: _version(name) for name in ("alibi-plugin", "torch", "numpy", "fairseq", "triton")}
    if missing := [name for name in ("alibi-plugin", "torch", "numpy") if versions[name] is None]:
        raise UserError(f"{missing[0]} is not installed; {_REINSTALL}")
    if tuple(map(int, str(versions["torch"]).split(".")[:2])) < (2, 9):
        raise UserError(f"torch {versions['torch']} is too old; install 2.9 or later")
    return ", ".join(f"{name} {version}" for name, version in versions.items() if version)


def _hook() -> str:
    if any(getattr(finder, "__module__", "") == "_alibi_startup" for finder in sys.meta_path):
        return "armed"
    if not has_fairseq():
        return "not armed, and only fairseq needs it"
    if os.environ.get("ALIBI_NO_STARTUP_HOOK", "") not in ("", "0"):
        raise UserError("ALIBI_NO_STARTUP_HOOK switches it off, so fairseq can't be imported; unset that")
    raise UserError("Python did not read alibi_startup.pth; install the package into the environment, not a --target")


def _fairseq() -> str:
    if not has_fairseq():
        return "not installed; it is optional, and needed only to train"
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        models = importlib.import_module("fairseq.models")
    if "transformer_lm_alibi" not in models.ARCH_MODEL_REGISTRY:
        raise UserError(next((str(each.message) for each in caught if "alibi_plugin" in str(each.message)), _REINSTALL))
    for extension in ("data_utils_fast", "token_block_utils_fast"):
        importlib.import_module(f"fairseq.data.{extension}")
    return "imports, with its compiled parts, our patches and our architectures"


def _gpus() -> str:
    import torch

    from alibi_plugin.devices import gpu_problem

    if problem := gpu_problem():
        raise UserError(problem)
    if torch.cuda.is_available():
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        return ", ".join(f"{each.name} ({each.total_memory / 1e9:.0f} GB)" for each in gpus)
    if not torch.version.cuda and Path("/dev/nvidia0").exists():
        raise UserError(f"this machine has a GPU, and torch {torch.__version__} has no CUDA; install a CUDA build")
    return "none, so everything runs on the CPU"


def _kernels() -> str:
    from alibi_plugin.kernels.native import library

    if not library.BUILDS:
        raise UserError(library.NOT_BUILT)
    return f"built, and using {next(iter(library.BUILDS))}"


def _inputs(length: int) -> list[Any]:
    """q, k and v as in training: in half precision on a GPU that works, and otherwise in float32 on the CPU."""
    import torch

    from alibi_plugin.devices import gpu_problem

    on_gpu = not gpu_problem() and torch.cuda.is_available()
    drawn = torch.randn(3, 1, 8, length, 64, generator=torch.Generator().manual_seed(length))
    return [each.requires_grad_() for each in (drawn.to("cuda", torch.float16) if on_gpu else drawn).unbind()]


def _backend() -> str:
    from alibi_plugin.attention import Call, alibi_slopes, linear_bias
    from alibi_plugin.attention.backends import explain_choice

    q, k, v = _inputs(512)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        chosen, reasons = explain_choice(Call(q, k, v, linear_bias(alibi_slopes(8), 512, q.device, q.dtype)))
    text = "; ".join([f"auto picks {chosen} on {q.device.type}, the fastest that can train there", *reasons])
    if failures := [str(each.message) for each in caught if "back end failed" in str(each.message)]:
        raise UserError(f"{failures[0]}; Triton needs a C compiler and Python's headers, so check those")
    if q.is_cuda and not _version("triton") and chosen != "triton":
        raise UserError(f"{text}; install the triton that goes with this torch")
    return text


def _attention() -> str:
    """At doubling lengths while the time lasts. The first may have to compile."""
    length = 129
    worst, started = _attention_error(length), time.perf_counter()
    while time.perf_counter() - started < _SECONDS / 4 and 2 * length <= _LONGEST:
        length = 2 * length - 1
        worst = max(worst, _attention_error(length))
    return f"outputs and gradients up to {length:,} tokens are within {worst:.0e} of the formula in float64"


def _attention_error(length: int) -> float:
    import torch

    from alibi_plugin.attention import alibi_attention

    def outcomes(inputs: list[Any], backend: str) -> list[Any]:
        out = alibi_attention(*inputs, backend=backend)
        return [out.detach(), *torch.autograd.grad(out, inputs, inputs[0].detach())]

    inputs = _inputs(length)
    exact = outcomes([each.detach().double().requires_grad_() for each in inputs], "reference")
    pairs = zip(outcomes(inputs, "auto"), exact, strict=True)
    error = float(torch.stack([(got - wanted).abs().max() / wanted.abs().max() for got, wanted in pairs]).max())
    if not error <= _TOLERANCES[inputs[0].device.type]:
        raise UserError(f"it is off by {error:.0e} at {length} tokens; pass --attention-backend sdpa, and report this")
    return error


def _optional() -> str:
    missing = [f"{name} (for {use})" for name, use in _OPTIONAL.items() if not _version(name)]
    return f"not installed: {', '.join(missing)}" if missing else "all installed"
