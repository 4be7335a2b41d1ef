"""GPUs that torch counts but can't use, with stand-ins on a CPU."""

import pytest
import torch
import torch.distributed as dist
from helpers import (
    alibi_lm,
    fairseq_train,
    refusal,
    run_fairseq_train,
    train_words,
)

from alibi_plugin import UserError, devices
from alibi_plugin.devices import joined_ranks


def pretend(monkeypatch, **answers):
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    monkeypatch.setattr(torch.version, "cuda", "13.0")


@pytest.mark.slow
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
