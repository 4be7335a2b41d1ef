"""Compiles the Triton kernels for a GPU that need not be there, just as a launch would, and prints what each needs.

python tests/support/compile_triton.py CAPABILITY DTYPE:HEAD_SIZE:PROBLEM...
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from attention_problems import COVERING
from triton.backends.compiler import GPUTarget

from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.kernels.triton import launch


def compile_instead(kernel, like, rows, *arguments, **blocks):
    compiled = kernel.warmup(*arguments, grid=(1,), **blocks)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True)
    needs = {name.lower(): int(number) for name, number in re.findall(r"(REG|STACK):(\d+)", usage)}
    tensor_cores = re.search(r"wgmma|mma\.sync", compiled.asm["ptx"])
    needs |= {"shared": compiled.metadata.shared, "products": tensor_cores and tensor_cores[0]}
    print(json.dumps({"case": case, "kernel": compiled.name, **needs}), flush=True)


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    absent = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(absent)
    launch._launch = compile_instead
    for case in sys.argv[2:]:
        dtype, size, number = case.split(":")
        problem = list(COVERING.values())[int(number)]
        call, leaves = replace(problem, dtype=getattr(torch, dtype), size=int(size)).build()
        out = fused_attention(call._replace(dropout=0.1 * (problem.multipliers is not None)), "triton").out
        torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], torch.zeros_like(out))
