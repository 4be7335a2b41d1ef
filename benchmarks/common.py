"""What the benchmarks share: timing, the machine's description and matrix-multiply peak, and a model."""

import os
import platform
import statistics
import sys
import time
from argparse import Namespace
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

WORDS = 33_280


def seconds(work: Callable[[], object], device: str = "cpu", calls: int = 1) -> float:
    """For one call. Over several, the host prepares each while a GPU runs the last, as it does in a model."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    wait()
    started = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - started) / calls


def race(
    contenders: dict[str, Callable[[], object]], rounds: int, device: str = "cpu", calls: int = 1
) -> dict[str, float]:
    """Median seconds. The contenders take turns, so that a machine's slow spells hit them alike."""
    times = [{name: seconds(work, device, calls) for name, work in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in contenders}


def peak_flops(device: str = "cpu", dtype: torch.dtype = torch.float32) -> float:
    """The best rate of a square product, by BLAS or by oneDNN, which is twice as fast on some processors."""
    rates = []
    for size in (4096, 8192) if device == "cuda" else (512, 1024, 2048):
        a, b, out = torch.randn(3, size, size, device=device, dtype=dtype)
        products = [partial(torch.mm, a, b, out=out)]
        if device == "cpu" and dtype == torch.float32 and torch.backends.mkldnn.is_available():
            products.append(partial(torch.nn.functional.linear, a.to_mkldnn(), b.to_mkldnn()))
        rates += [2 * size**3 / seconds(product, device) for product in products for _ in range(20)]
    return max(rates)


def machine(device: str = "cpu") -> str:
    if device == "cuda":
        return f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    names = [line.split(":")[1].strip() for line in info.splitlines() if line.startswith("model name")]
    name = names[0] if names else platform.processor()
    return f"{name}, {os.cpu_count()} cores, {torch.get_num_threads()} threads, torch {torch.__version__}"


def benchmark_flags() -> Namespace:
    """4 layers × 256, with 8 heads and tied words."""
    from alibi_plugin.models.flags import AlibiFlags

    sizes = {"decoder_layers": 4, "decoder_ffn_embed_dim": 1024, "decoder_attention_heads": 8}
    widths = {f"decoder_{part}_dim": 256 for part in ("embed", "input", "output")}
    config = AlibiFlags(**sizes, **widths, share_decoder_input_output_embed=True, decoder_normalize_before=True)
    task = {"tokens_per_sample": 512, "add_bos_token": False, "max_target_positions": None, "tpu": False}
    return Namespace(**vars(config) | task)


def benchmark_model() -> torch.nn.Module:
    from fairseq.data import Dictionary

    from alibi_plugin.models.model import AlibiLanguageModel

    dictionary = Dictionary()
    for word in range(WORDS - len(dictionary)):
        dictionary.add_symbol(str(word))
    return AlibiLanguageModel.from_config(benchmark_flags(), dictionary, dictionary).eval()


if __name__ == "__main__":
    print("peak", peak_flops(sys.argv[1], torch.float32 if sys.argv[1] == "cpu" else torch.float16))
