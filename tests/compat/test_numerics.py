"""Half precision and ZeRO, as far as a CPU can show them."""

import sys
from argparse import Namespace
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from fairseq import optim
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.distributed import utils as distributed_utils
from fairseq.optim.sgd import SGD
from helpers import (
    dictionary,
    random_tokens,
    small_model,
)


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
