"""`--optimizer muon`. The oracle is torch's two optimizers, on weights that are sorted by their names."""

import re
from copy import deepcopy

import pytest
import torch
from helpers import ADAPTIVE, UPSTREAM_WIDTHS, assert_same_weights, fairseq_train, random_tokens, small_model, weights
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.training import muon

MUON = "--optimizer muon --weight-decay 0.1 --lr-scheduler wsd --warmup-updates 2"


@pytest.mark.parametrize("position", ["fox", "t5", "learned"])
def test_it_steps_as_torchs_muon_and_adamw_do(position):
    ours = small_model(position=position, qk_norm=True, attention_sink=True, gated_ffn=True)
    theirs, start, groups = deepcopy(ours), deepcopy(ours), {"matrix": [], "embedding": [], "other": []}
    for name, weight in theirs.named_parameters():
        is_embedding = re.search(r"(embed_tokens|output_projection)\.weight", name)
        is_matrix = re.search(r"(_proj|fc\d|fc_gated)\.weight", name)
        groups["matrix" if is_matrix else "embedding" if is_embedding else "other"].append(weight)
    muon.mark_groups(ours)
    optimizers = [
        muon.FairseqMuon(muon.MuonConfig(weight_decay=2, lr=[0.01]), [*ours.parameters()]),
        torch.optim.Muon(groups["matrix"], 0.01, weight_decay=2, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups["embedding"], 0.01, (0.9, 0.95), weight_decay=2),
        torch.optim.AdamW(groups["other"], 0.01, (0.9, 0.95), weight_decay=0),
    ]
    for _ in range(3):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad.clone()
        for optimizer in optimizers:
            optimizer.step()
    for mine, other, first in zip(ours.parameters(), theirs.parameters(), start.parameters(), strict=True):
        in_bfloat16 = any(other is each for each in groups["matrix"])
        assert (mine - other).norm() < (0.04 if in_bfloat16 else 1e-4) * (other - first).norm()


def test_on_a_cpu_it_multiplies_in_float32():
    model, tokens = small_model(), random_tokens(2, 9)
    muon.mark_groups(model)
    model.decoder.loss(tokens, tokens).backward()
    with torch.profiler.profile(record_shapes=True) as profile:
        muon.FairseqMuon(muon.MuonConfig(lr=[0.01]), [*model.parameters()]).step()
    assert {each.input_dtypes[0] for each in profile.events() if each.name == "aten::addmm"} == {"float"}


@pytest.mark.parametrize(
    "flags", ["", "--bf16", "--fp16 --fp16-init-scale 1", "--amp", ADAPTIVE, f"--arch transformer_lm {UPSTREAM_WIDTHS}"]
)
def test_a_longer_run_branches_exactly_from_before_the_decay(corpus, tmp_path, flags):
    whole = fairseq_train(corpus, tmp_path / "whole", MUON, flags, "--max-update 10")
    short = fairseq_train(corpus, tmp_path / "short", MUON, flags, "--max-update 5 --save-interval-updates 3")
    (before_decay,) = short.parent.glob("checkpoint_*_3.pt")
    branch = fairseq_train(corpus, tmp_path / "branch", MUON, flags, "--max-update 10 --restore-file", before_decay)
    assert_same_weights(whole, branch)
    state = read_checkpoint(whole)["last_optimizer_state"]
    assert len(state["param_groups"][0]["params"]) == sum("momentum_buffer" in x for x in state["state"].values()) == 12


def test_a_resumed_run_takes_a_new_decay_but_not_for_its_norms(corpus, tmp_path):
    fairseq_train(corpus, tmp_path, "--optimizer muon --max-update 2")
    before = weights(tmp_path / "checkpoint_last.pt")
    after = weights(fairseq_train(corpus, tmp_path, "--optimizer muon --max-update 3 --lr 1e-7 --weight-decay 5e6"))
    for name, kept in (("layers.0.fc1.weight", 0.5), ("embed_tokens.weight", 0.5), ("layer_norm.weight", 1)):
        assert_close(after[f"decoder.{name}"], kept * before[f"decoder.{name}"])


@pytest.mark.parametrize("flags", ["--zero-sharding os", "--ddp-backend fully_sharded", "--memory-efficient-bf16"])
def test_what_would_hide_its_matrices_is_refused(corpus, tmp_path, flags):
    with pytest.raises(UserError, match="--optimizer muon"):
        fairseq_train(corpus, tmp_path, MUON, flags)


@pytest.mark.parametrize(("share", "is_warned"), [(0.4, True), (0, False)])
def test_going_on_from_within_the_decay_is_warned_of(corpus, tmp_path, caplog, share, is_warned):
    for updates in (5, 10):
        fairseq_train(corpus, tmp_path, MUON, f"--max-update {updates} --decay-share {share}")
    assert ("after update 6, not 3, so the rate jumps at update 5" in caplog.text) == is_warned
    assert ("jumps" in caplog.text) == is_warned


def test_a_bad_share_is_named_without_other_advice(corpus, tmp_path):
    with pytest.raises(UserError, match=r"^--decay-share must be from 0 to 1, not 40.0$"):
        fairseq_train(corpus, tmp_path, MUON, "--decay-share 40")
