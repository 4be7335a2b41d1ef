import gc
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

# Tests run side by side, and models this small gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("support") / "startup")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

import helpers
import pytest
import quick_configs

torch.set_num_threads(1)
with suppress(ImportError):  # the GPU tests do without it, as an offline install must
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
gc.freeze()
gc.set_threshold(50_000)
quick_configs.install()
quick_configs.reuse_defaults()
# A run that ends within an epoch leaves its loader to the garbage collector, which waits this long for each worker.
torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5


def pytest_collection_modifyitems(items):
    """Most tests in these folders train, or load another large library."""
    for item in items:
        if item.path.parent.name in ("compat", "end_to_end", "experiments", "interop", "training"):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for seed, (split, lines) in enumerate({"train": 400, "valid": 25, "test": 10}.items()):
        (folder / f"{split}.txt").write_text(helpers.chain_text(lines, seed))
    return folder


@pytest.fixture(scope="session")
def corpus(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus") / "data"
    helpers.alibi_lm("prepare", texts, "--tokenizer none --destdir", folder)
    return folder


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A checkpoint for the given flags, trained once."""
    made = {}

    def train(flags="", **arch):
        key = (flags, *arch.values())
        if key not in made:
            made[key] = helpers.fairseq_train(corpus, tmp_path_factory.mktemp("run"), "--max-update 30", flags, **arch)
        return made[key]

    return train


@pytest.fixture(scope="module")
def quick_interpreter():
    """Leaves out idle work of Triton's interpreter: checks that it ignores, and patching itself at each inner call."""
    with pytest.MonkeyPatch.context() as patch:
        if helpers.INTERPRETS:
            from triton.runtime import interpreter

            def call(function, *args, real=interpreter.InterpretedFunction.__call__, **kwargs):
                ours = function.fn.__module__.startswith("alibi_plugin")
                return function.rewrite()(*args, **kwargs) if ours else real(function, *args, **kwargs)

            builder = interpreter.interpreter_builder
            patch.setattr(builder, "options", replace(builder.options, sanitize_overflow=False))
            patch.setattr(interpreter.InterpretedFunction, "__call__", call)
        yield


@pytest.fixture(scope="module")
def larger_blocks(quick_interpreter):
    """Triton's interpreter takes as long for any block. Short inputs keep the real sizes, and all keep their shapes."""
    with pytest.MonkeyPatch.context() as patch:
        if helpers.INTERPRETS:
            from alibi_plugin.kernels.triton import blocks, launch

            def plan(inputs, real=launch.plan_for):
                longest = 128 if inputs.k.size(2) > 300 else 64 if inputs.k.size(2) > 70 else 0
                sizes = [(each, max(1, longest // max(each[:2]))) for each in real(inputs)]
                grown = [each._replace(rows=each.rows * by, columns=each.columns * by) for each, by in sizes]
                if inputs.q.size(2) <= blocks.FEW_QUERIES:
                    grown[0] = grown[0]._replace(rows=blocks.FEW_QUERIES)
                return blocks.Plan(*grown)

            patch.setattr(launch, "plan_for", plan)
        yield
