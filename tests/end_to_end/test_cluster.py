"""What goes wrong only on a GPU or a cluster, as far as a CPU can show it."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
import termios
from argparse import Namespace
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from fairseq import optim
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.distributed import utils as distributed_utils
from fairseq.optim.sgd import SGD
from fairseq.trainer import Trainer
from helpers import (
    BIN,
    ROOT,
    alibi_lm,
    assert_same_weights,
    dictionary,
    fairseq_train,
    random_tokens,
    refusal,
    run,
    run_fairseq_train,
    small_model,
    train_words,
)
from oracles import formula, random_qkv

from alibi_plugin import UserError, devices
from alibi_plugin.attention import Call, alibi_attention, alibi_slopes, linear_bias
from alibi_plugin.attention.backends import flex
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.devices import joined_ranks


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_adaptive_loss_sums_a_whole_batch_in_half_precision(dtype):
    model, tokens = small_model(3000, adaptive_softmax_cutoff="1000,2000"), random_tokens(36, 257, words=3000)
    sample = {"net_input": {"src_tokens": tokens[:, :-1]}, "target": tokens[:, 1:].contiguous()}
    criterion = AdaptiveLoss(SimpleNamespace(target_dictionary=dictionary(3000)), False)
    wanted, size, log = criterion(model, sample)
    got = criterion(model.to(dtype), sample)
    assert log["loss"] > torch.finfo(torch.float16).max
    assert float(got[2]["loss"]) == pytest.approx(wanted.item(), rel=1e-3)
    assert got[1] == got[2]["ntokens"] == size == 9216


def test_amp_takes_a_step_of_the_full_size():
    weight, settings = torch.nn.Parameter(torch.zeros(3)), Namespace(lr=[0.5], momentum=0, weight_decay=0)
    common = Namespace(fp16_init_scale=128, amp_scale_window=None, min_loss_scale=1e-4)
    optimizer = optim.AMPOptimizer(Namespace(optimizer=settings, common=common), [weight], SGD(settings, [weight]))
    optimizer._grad_scaler = torch.amp.GradScaler("cpu", init_scale=128)
    optimizer.backward(weight.sum())
    optimizer.clip_grad_norm(0)
    optimizer.step()
    assert weight.tolist() == [-0.5] * 3


def test_zero_sends_its_shards_from_the_host_and_ranks_wait_long_enough(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    distributed_utils.dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    try:
        group = distributed_utils.dist.new_group()
        assert group._get_backend(torch.device("cpu")).options._timeout.total_seconds() == 3600
        optimizer = SGD(Namespace(lr=[0.5], momentum=0.9, weight_decay=0), [torch.nn.Parameter(torch.zeros(3))])
        optim.shard_(optimizer, group)
        sent = []
        monkeypatch.setattr(distributed_utils, "_broadcast_object_slow", lambda state, *_: sent.append(state))
        optimizer.optimizer.consolidate_state_dict(recipient_rank=-1)
        assert [set(each) for each in sent] == [{"state", "param_groups"}]
    finally:
        dist.destroy_process_group()


@pytest.fixture
def kernel_calls(monkeypatch):
    calls, real = [], F.scaled_dot_product_attention

    def watched(*args, **options):
        calls.append((torch.backends.cuda.cudnn_sdp_enabled(), torch.backends.cuda.mem_efficient_sdp_enabled()))
        return real(*args, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", watched)
    return calls


def test_sdpa_never_takes_cudnn_and_builds_one_mask(kernel_calls, monkeypatch):
    blocks, real = [], Call.block
    monkeypatch.setattr(Call, "block", lambda *args: blocks.append(args) or real(*args))
    inputs = [x.requires_grad_() for x in random_qkv(1, 4, 300, 16)]
    out = alibi_attention(*inputs, backend="sdpa", window=150)
    out.sum().backward()
    assert kernel_calls == [(False, True)] * 6  # three blocks, each computed again
    assert len(blocks) == 1
    torch.testing.assert_close(out.double(), formula(*inputs, window=150), atol=1e-5, rtol=0)
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_slopes_that_learn_alone_avoid_the_efficient_kernel(kernel_calls):
    inputs, slopes = [x.detach() for x in random_qkv(1, 4, 200, 16)], alibi_slopes(4).requires_grad_()
    got, wanted = (
        torch.autograd.grad(alibi_attention(*inputs, slopes, backend=name).square().sum(), slopes)
        for name in ("sdpa", "reference")
    )
    torch.testing.assert_close(got, wanted, rtol=1e-3, atol=1e-3)
    assert set(kernel_calls) == {(False, False)}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_padding_needs_no_huge_score(dtype):
    q, k, v = (x.detach().to(dtype) for x in random_qkv(2, 4, 40, 16))
    padding = torch.arange(40) < torch.tensor([[40], [7]])
    call = Call(q, k, v, linear_bias(alibi_slopes(4), 40, q.device, dtype), padding=padding)
    mask = call.block(slice(0, 40), slice(0, 40))[1].to(dtype)
    assert mask[mask.isfinite()].min() > -100
    assert mask.isfinite().any(-1).all()


def test_flex_is_compiled_once_for_all_lengths_and_may_be_compiled_often(monkeypatch):
    graphs, limits, real = [], [], torch.compile

    def counting(graph, inputs):
        graphs.append(graph)
        limits.append(torch._dynamo.config.recompile_limit)
        return graph.forward

    monkeypatch.setattr(torch, "compile", lambda function, **options: real(function, **{"backend": counting} | options))
    monkeypatch.setattr(flex, "_compiled", flex.functools.cache(flex._compiled.__wrapped__))
    torch.compiler.reset()
    with torch.no_grad():
        for length in (300, 400, 500):
            alibi_attention(*(x.detach().float() for x in random_qkv(2, 4, length, 16)), backend="flex")
    torch.compiler.reset()
    assert len(graphs) == 1 and limits[0] > 8


def pretend(monkeypatch, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


def test_gpus_that_are_counted_but_unusable_stop_everything(corpus, trained, tmp_path, capsys, monkeypatch):
    checkpoint = trained()
    pretend(monkeypatch, device_count=8, is_available=False)
    words = [word for word in train_words(corpus, tmp_path, "--distributed-world-size 1") if word != "--cpu"]
    assert "counts 8 GPUs" in refusal(capsys, "doctor --train", *words)
    assert "--device cpu" in refusal(capsys, "eval", corpus, "--path", checkpoint)
    with pytest.raises(UserError, match=r"cu126.*--cpu"):
        run_fairseq_train(words)
    alibi_lm("eval", corpus, "--path", checkpoint, "--lengths 16 --device cpu")
    assert fairseq_train(corpus, tmp_path, "--distributed-world-size 1").exists()


@pytest.mark.parametrize(
    ("capability", "built", "works"),
    [
        ((7, 0), "sm_75 sm_80 compute_120", False),
        ((8, 9), "sm_80 sm_90a", True),
        ((10, 0), "sm_90", False),
        ((12, 1), "compute_90", True),
    ],
)
def test_a_gpu_needs_kernels_of_its_generation(capability, built, works, monkeypatch):
    pretend(monkeypatch, device_count=1, is_available=True, get_device_name="V100")
    pretend(monkeypatch, get_device_capability=capability, get_arch_list=built.split())
    assert (devices.gpu_problem() is None) == works


def test_full_sharding_is_refused_for_one_process(corpus, tmp_path, capsys, monkeypatch):
    pretend(monkeypatch, device_count=1, is_available=True, get_device_capability=(9, 0), get_arch_list=["sm_90"])
    words = [word for word in train_words(corpus, tmp_path, "--ddp-backend fully_sharded") if word != "--cpu"]
    assert "several processes" in refusal(capsys, "doctor --train", *words, "--distributed-world-size 1")


def test_fairseqs_parser_reads_optional_types_as_python_3_14_spells_them():
    from fairseq.dataclass.utils import interpret_dc_type

    assert [interpret_dc_type(each) for each in (int | None, list[str] | None, float)] == [int, list[str], float]


def test_a_failing_rank_does_not_wait_for_the_others(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    calls = []
    for name in ("init_process_group", "destroy_process_group", "get_rank", "get_world_size"):
        monkeypatch.setattr(dist, name, lambda *_, name=name: calls.append(name))
    with pytest.raises(UserError), joined_ranks(torch.device("cpu")):
        raise UserError("failed")
    assert "destroy_process_group" not in calls
    with joined_ranks(torch.device("cpu")):
        pass
    assert calls[-1] == "destroy_process_group"


def test_resuming_with_another_loss_names_the_flag(corpus, tmp_path):
    fairseq_train(corpus, tmp_path)
    with pytest.raises(UserError, match="pass --criterion cross_entropy"):
        fairseq_train(corpus, tmp_path, "--criterion fused_cross_entropy --max-update 5")


def test_a_signal_at_any_update_saves_that_update(corpus, tmp_path, monkeypatch):
    """An epoch has 9 updates here, so the stops come before, at and after its end."""
    flags, real = (
        "--max-tokens 512 --update-freq 2 --max-update 14 --lr-scheduler reduce_lr_on_plateau",
        Trainer.train_step,
    )
    whole, stops = fairseq_train(corpus, tmp_path / "whole", flags), []

    def signalled(self, *args, **options):
        os.kill(os.getpid(), (signal.SIGTERM, signal.SIGUSR1)[len(stops) % 2])
        return real(self, *args, **options)

    monkeypatch.setattr(Trainer, "train_step", signalled)
    for updates in range(1, 14):
        with pytest.raises(SystemExit) as stop:
            fairseq_train(corpus, tmp_path, flags)
        stops.append(stop.value.code)
        assert read_checkpoint(tmp_path / "checkpoint_last.pt")["optimizer_history"][-1]["num_updates"] == updates
    assert set(stops) == {128 + signal.SIGTERM, 128 + signal.SIGUSR1}
    assert_same_weights(whole, fairseq_train(corpus, tmp_path, flags))
    assert read_checkpoint(whole)["extra_state"]["train_iterator"]["epoch"] > 1
    assert signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL


def test_random_kills_and_signals_end_in_the_unbroken_weights():
    printed = run("python", ROOT / "benchmarks" / "interruptions.py", "--count 8")
    assert printed.count("SIGKILL") == printed.count("bit-identical") == 2


def test_a_terminal_shows_one_line_for_the_whole_run(corpus, tmp_path):
    words = train_words(
        corpus, tmp_path, "--max-tokens 2048 --max-update 12 --valid-lengths 64 --log-file", tmp_path / "log"
    )
    del words[words.index("--log-format") : words.index("--log-format") + 2]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process, shown = subprocess.Popen([BIN / "fairseq-train", *words], stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0, shown
    assert shown.count(b"\n") == 3, shown
    first, bar, last = shown.decode().strip().split("\r\n")
    assert first.startswith("Training") and last == f"The checkpoints are in {tmp_path}."
    assert re.search(
        r"100%.*update 12 of 12, loss \d\.\d\d, valid \d\.\d\d, at 64 \d\.\d\d, 00:00 left", bar.split("\r")[-1]
    )
    assert "num_updates 12" in (tmp_path / "log").read_text()


def test_the_gpu_report_lists_every_failure_and_keeps_its_time(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    from gpu_report import Step, report

    (tmp_path / "test_x.py").write_text("def test_a(): assert 0\ndef test_b(): assert 1\ndef test_c(): assert not 1\n")
    tests = [
        "-m",
        "pytest",
        str(tmp_path),
        "--rootdir",
        str(tmp_path),
        "-c",
        os.devnull,
        f"--junitxml={tmp_path}/x.xml",
    ]
    steps = [
        Step("slow", ["-c", "import time; time.sleep(999)"], 1),
        Step("tests", tests, 50),
        Step("last", ["-c", "print(7)"], 9),
    ]
    failures = report(steps, tmp_path / "x.xml", 330, tmp_path / "report.json")
    assert [each.split(":")[0] for each in failures] == ["slow", "tests", "test_a", "test_c"]
    saved = json.loads((tmp_path / "report.json").read_text())
    assert saved["complete"] and saved["results"][2]["output"] == "7\n"
