"""Loads the builds of the C++ kernels that this processor can run."""

import ctypes
import functools
import warnings
import zlib
from contextlib import suppress
from pathlib import Path

import torch

NOT_BUILT = "the C++ kernels are not built, or older than their source; install a C++ compiler, and then this package"

_FOLDER = Path(__file__).parent
_LANES = 16  # floats in the widest vector
_RUNNABLE = {"AVX512": ("avx512", "avx2", "portable"), "AVX2": ("avx2", "portable")}


class Threads(ctypes.Structure):
    _fields_ = (("parallel", ctypes.c_void_p), ("count", ctypes.c_int64))


def _current_builds() -> dict[str, ctypes.CDLL]:
    sources = sorted([*_FOLDER.glob("*.cpp"), *_FOLDER.glob("*.h")])
    checksum = zlib.crc32(b"".join(map(Path.read_bytes, sources)))  # as in setup.py
    builds = {}
    for name in _RUNNABLE.get(torch.backends.cpu.get_cpu_capability(), ("portable",)):
        with suppress(OSError):
            build = ctypes.CDLL(str(_FOLDER / f"_{name}.abi3.so"))
            if build.source_checksum() % 2**32 == checksum:
                builds[name] = build
    return builds


BUILDS = _current_builds()  # the first is the fastest, and is used
_PARALLEL = ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", 0), ctypes.c_void_p)


def is_built() -> bool:
    if not BUILDS and not torch.compiler.is_compiling():
        _warn_once()
    return len(BUILDS) > 0  # torch 2.11's compiler can't take a dict's truth


@functools.cache
def _warn_once() -> None:
    warnings.warn(f"running several times slower than it could, because {NOT_BUILT}", stacklevel=1)


def has_fast_products(weight: torch.Tensor) -> bool:
    """Whether the kernels take these (outputs, inputs) weights. The portable build is slower than torch's products."""
    return weight.size(1) % _LANES == 0 and weight.is_contiguous() and next(iter(BUILDS), "portable") != "portable"


def threads(multiplications: int) -> Threads:
    """torch's threads, unless waking them would take longer than the work."""
    return Threads(_PARALLEL, torch.get_num_threads() if multiplications > 2**19 else 1)


def run(function: str, call: ctypes.Structure) -> None:
    if not BUILDS:  # as when a program that was exported elsewhere calls the operator
        raise RuntimeError(NOT_BUILT)
    if not getattr(next(iter(BUILDS.values())), function)(ctypes.byref(call)):
        raise MemoryError(f"out of memory in {function}")
