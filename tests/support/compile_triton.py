"""Compiles the Triton kernels for a GPU that need not be there, just as a launch would, and describes their code.

python tests/support/compile_triton.py CAPABILITY DTYPE:HEAD_SIZE:FEATURES...    as in 90 bfloat16:64:slope+dropout
python tests/support/compile_triton.py 90 count                                  which kernels many shapes would compile
"""

import json
import os
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter
from types import SimpleNamespace

os.environ.pop("TRITON_INTERPRET", None)

import torch
import triton
from attention_problems import Problem
from triton.backends.compiler import GPUTarget

from alibi_plugin.attention.backends import Backend, register_backend, trial
from alibi_plugin.attention.backends.fused import fused_attention
from alibi_plugin.evaluation.continuations import Request, answers
from alibi_plugin.kernels.triton import blocks, launch
from alibi_plugin.network import Decoding, NetworkConfig, Transformer, generate

FEATURES = {
    "learned": {"learned": True},
    "multiplier": {"multipliers": (1, 2)},
    "padding": {"padded": 0.1},
    "documents": {"documents": 0.01},
    "generating": {"queries": 1, "keys": 3000},
    "dropout": {},
}


def main_loop(sass):
    """The count of each instruction in the last loop that multiplies on tensor cores."""
    instructions, labels, found = [], {}, Counter()
    for label, name, rest in re.findall(r"^(\.L\w+):|/\*\w+\*/\s+(?:@\S+ )?([A-Z0-9]+)(.*);", sass, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(name)
        if name == "BRA" and (start := labels.get(re.search(r"\.L\w+|$", rest)[0])) is not None:
            loop = Counter(instructions[start:])
            found = loop if any(each.endswith("MMA") for each in loop) else found
    return found


def describe(kernel, like, programs, *arguments, **options):
    compiled = kernel.warmup(*arguments, grid=(1,), **options)
    if "num_warps" not in options:  # a small helper, with no products
        return
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "-c", binary.name]
        loop = main_loop(subprocess.run(disassemble, capture_output=True, text=True, check=True).stdout)
    description = {
        "case": case,
        "kernel": compiled.name,
        "shared": compiled.metadata.shared,
        "tensor memory": getattr(compiled.metadata, "tmem_size", 0) or 0,
        "products": sorted(name for name in loop if name.endswith("MMA")),
        "instructions a score": loop.total() * 32 * options["num_warps"] // (options["QUERIES"] * options["KEYS"]),
        "barriers": loop["BAR"],
        "spills": loop["LDL"] + loop["STL"],
        "waiting loads": loop["LDG"],
        "warps across": max(
            map(int, re.findall(r"mma<.*?warpsPerCTA = \[\d+, (\d+)", compiled.asm["ttgir"])), default=1
        ),
    }
    print(json.dumps(description), flush=True)


def compile_case(dtype, size, features):
    kind, *others = features.split("+")
    settings = {"keys": 700, "learned": False} | {name: x for each in others for name, x in FEATURES[each].items()}
    call, leaves = Problem(batch=2, size=int(size), dtype=getattr(torch, dtype), kind=kind, **settings).build()
    out = fused_attention(call._replace(dropout=0.1 * ("dropout" in others)), "triton").out
    if "generating" not in others:
        torch.autograd.grad(out, [leaf for leaf in leaves if leaf.requires_grad], torch.zeros_like(out))


def count_kernels():
    """Prints the kernels that each activity adds. Nothing is compiled."""
    keys, draw = {}, random.Random(0)
    triton.knobs.runtime.jit_cache_hook = lambda key, fn, **_: keys.setdefault((fn.name, key), activity) and True
    launch._launch = lambda kernel, like, programs, *given, **options: kernel.warmup(*given, grid=(1,), **options)
    register_backend("counted", Backend(run := lambda call: 0 * fused_attention(call, "triton").out.nan_to_num()))
    sizes = {"decoder_layers": 2, "decoder_embed_dim": 128, "decoder_ffn_embed_dim": 16, "decoder_attention_heads": 8}
    network = Transformer(NetworkConfig(50, attention_backend="counted", attention_dropout=0.1, **sizes))

    activity, calls = "first check", []
    network.predict(torch.full((1, 20), 5), observer=calls.append)
    keys.clear()
    call, leaves = trial._small_call(trial.Setting.of("triton", calls[0]))
    torch.autograd.grad(run(call).sum(), leaves)
    activity = "training"
    for shape in ((1, 17), (16, 512), (3, 513), (2, 1024), (32, 64)):
        network.loss(torch.full(shape, 5), torch.full(shape, 5)).backward()
    activity = "scoring and generating"
    answers(network.eval(), [Request([5] * draw.randrange(30, 900), draw.randrange(1, 30)) for _ in range(100)])
    for rows in (1, 5, 16, 1, 2):
        generate(network, [[5] * draw.randrange(20, 3000 // rows) for _ in range(rows)], Decoding(20))
    print(json.dumps([(activity, name) for (name, _), activity in keys.items()]))


if __name__ == "__main__":
    target = GPUTarget("cuda", int(sys.argv[1]), 32)
    absent = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(absent)
    blocks.gpu_generation, launch._launch = lambda device: target.arch // 10, describe
    for case in sys.argv[2:]:
        count_kernels() if case == "count" else compile_case(*case.split(":"))
