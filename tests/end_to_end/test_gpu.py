"""`make test-gpu` runs these, and then the benchmarks on the GPU."""

import warnings
from dataclasses import replace

import pytest
import torch
from attention_problems import COVERING
from helpers import BEATS_GUESSING, METHODS, evaluate, random_tokens, run, run_fairseq_train, small_model, train_words
from oracles import assert_loss_matches_float64, assert_matches_formula, formula, random_qkv
from torch.testing import assert_close

from alibi_plugin.attention import alibi_attention, alibi_slopes, attend
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.network import Decoding, generate

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]

TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-3, torch.bfloat16: 4e-2}
HALF = [torch.float16, torch.bfloat16]


def on_gpu(inputs, dtype):
    return [x.detach().to("cuda", dtype).requires_grad_() for x in inputs]


@pytest.fixture(autouse=True)
def fresh_compiler_and_no_fallback():
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "the .* attention back end failed")
        yield
    torch.cuda.empty_cache()  # other workers share the GPU


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("problem", COVERING.values(), ids=COVERING)
def test_the_triton_kernel_matches_the_formula(problem, dtype):
    replace(problem, dtype=dtype, device="cuda").check("triton", 1e-4 if dtype == torch.float32 else TOLERANCES[dtype])


@pytest.mark.parametrize("backend", ["sdpa", "flex", "auto"])
@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(
    ("heads", "time", "window", "padded"), [(6, 777, None, False), (8, 2500, 300, True), (8, 9001, None, False)]
)
def test_output_and_gradients_match_the_formula(backend, dtype, heads, time, window, padded):
    padding = (torch.arange(time, device="cuda") < 100)[None] if padded else None
    inputs = on_gpu(random_qkv(1, heads, time, 64), dtype)
    assert_matches_formula(inputs, backend, window=window, padding=padding, tolerance=TOLERANCES[dtype])


@pytest.mark.parametrize(("backend", "time"), [("sdpa", 3072), ("flex", 3072), ("auto", 3072), ("triton", 16_384)])
@pytest.mark.parametrize("dtype", HALF)
def test_the_host_never_waits(backend, time, dtype):
    inputs = on_gpu(random_qkv(2, 8, time, 64), dtype)
    expected = alibi_attention(*inputs, backend=backend)
    expected.sum().backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = alibi_attention(*inputs, backend=backend)
        out.sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(out, expected)


def test_dropout_at_65536_tokens_is_unbiased_and_needs_no_full_matrix():
    q, k, v = on_gpu(random_qkv(1, 8, 65_536, 64), torch.bfloat16)
    torch.cuda.reset_peak_memory_stats()
    out = alibi_attention(q, k, torch.ones_like(v), dropout=0.1)
    out.float().sum().backward()
    assert out.float().mean().item() == pytest.approx(1, abs=0.01)
    assert out[0, 0].float().std() > 0.05
    assert torch.cuda.max_memory_allocated() < 6 * 2**30


@pytest.mark.parametrize("dtype", HALF)
def test_one_query_against_a_long_cache(dtype):
    inputs = on_gpu(random_qkv(2, 8, 20_001, 64, queries=1), dtype)
    assert_close(alibi_attention(*inputs).double(), formula(*inputs), atol=TOLERANCES[dtype], rtol=0)


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_the_recipes_head_size_of_128_gives_the_cpus_result(monkeypatch, dropout):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([[[5, 7]]], device=device))  # dropout's seed
    on_device, outcomes = on_gpu(random_qkv(2, 8, 1024, 128), torch.float16), []
    for inputs in (on_device, [x.detach().float().cpu().requires_grad_() for x in on_device]):
        out = alibi_attention(*inputs, dropout=dropout)
        outcomes.append([x.float().cpu() for x in (out, *torch.autograd.grad(out, inputs, inputs[2].detach()))])
    for got, wanted in zip(*outcomes, strict=True):
        assert_close(got, wanted, atol=5e-3 * wanted.abs().max().item(), rtol=0)


def test_grouped_heads_without_a_bias_need_no_full_matrix_in_float32():
    q, (k, v) = torch.randn(1, 12, 16_384, 64, device="cuda"), torch.randn(2, 1, 3, 16_384, 64, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    assert attend(q, k, v, None).isfinite().all()
    assert torch.cuda.max_memory_allocated() < 2**30


@pytest.mark.parametrize("copies", [False, True])
@pytest.mark.parametrize("dtype", TOLERANCES)
def test_the_fused_loss_matches_float64(dtype, copies):
    assert_loss_matches_float64(dtype, "cuda", 256, copies)


@pytest.mark.parametrize("position", METHODS)
def test_models_give_the_cpus_loss_gradients_and_text(position):
    tokens, outcomes = random_tokens(2, 301), []
    for device in ("cpu", "cuda"):
        model = small_model(position=position, decoder_embed_dim=64).to(device)
        loss = model(tokens[:, :-1].to(device), target=tokens[:, 1:].to(device)) / 600
        text = generate(model.decoder, [[5], [6, 7, 8]], Decoding(20, beam=2))
        outcomes.append((loss, torch.autograd.grad(loss, list(model.parameters())), text))
    assert_close(*outcomes, atol=1e-3, rtol=1e-3, check_device=False)


SHAPE = "--decoder-embed-dim 64 --tokens-per-sample 256 --distributed-world-size 1"


def gpu_words(corpus, folder, *flags):
    return [word for word in train_words(corpus, folder, SHAPE, *flags) if word != "--cpu"]


def assert_it_has_learnt(corpus, folder):
    scoring = (corpus, "--path", folder / "checkpoint_last.pt", "--lengths 512")
    (cpu,), (gpu,) = (evaluate(folder, *scoring, device) for device in ("--device cpu", "--dtype bfloat16"))
    assert cpu["perplexity"] < BEATS_GUESSING
    assert gpu["perplexity"] == pytest.approx(cpu["perplexity"], rel=0.01)
    return cpu["perplexity"]


@pytest.mark.parametrize("flags", ["--fp16", "--bf16", "--amp", "--bf16 --pointer --checkpoint-activations"])
def test_training_resuming_and_scoring(corpus, tmp_path, flags):
    for folder, updates in (("whole", 40), ("parts", 17), ("parts", 40)):
        run_fairseq_train(gpu_words(corpus, tmp_path / folder, flags, "--max-update", updates))
    history = read_checkpoint(tmp_path / "parts" / "checkpoint_last.pt")["optimizer_history"]
    assert [each["num_updates"] for each in history] == [17, 40]
    whole, parts = (assert_it_has_learnt(corpus, tmp_path / folder) for folder in ("whole", "parts"))
    assert parts == pytest.approx(whole, rel=0.02)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("flags", ["--ddp-backend fully_sharded", "--ddp-backend legacy_ddp --zero-sharding os"])
def test_sharded_training_resumes(corpus, tmp_path, flags):
    for updates in (17, 40):
        words = gpu_words(corpus, tmp_path, flags, "--fp16 --fp16-no-flatten-grads --max-update", updates)
        assert "back end failed" not in run("torchrun", "--standalone --nproc-per-node 2 -m fairseq_cli.train", *words)
    assert_it_has_learnt(corpus, tmp_path)


@pytest.mark.parametrize("backend", ["sdpa", "auto"])
@pytest.mark.parametrize("dtype", HALF)
def test_slopes_learn_while_all_else_is_frozen(backend, dtype):
    inputs, slopes = [x.detach() for x in on_gpu(random_qkv(2, 8, 1500, 64), dtype)], alibi_slopes(8).cuda()
    got, wanted = (
        torch.autograd.grad(
            alibi_attention(*given, slopes.requires_grad_(), backend=name).double().square().sum(), slopes
        )[0]
        for name, given in ((backend, inputs), ("reference", [x.double() for x in inputs]))
    )
    assert_close(got, wanted, atol=0.05 * float(wanted.abs().max()), rtol=0)
