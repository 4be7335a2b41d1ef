"""`--optimizer muon`: Muon (Jordan et al., 2024) for the layers' matrices, and AdamW for all other weights.

Muon's steps are scaled to the size of AdamW's (Liu et al., arXiv 2502.16982), so one rate and one decay serve both.
"""

import ast
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, List  # noqa: UP035  # fairseq reads the type by its spelling

import torch
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from omegaconf import II
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from alibi_plugin.errors import UserError

_GROUPS = MATRICES, EMBEDDINGS, UNDECAYED = "matrices", "embeddings", "undecayed"


@dataclass
class MuonConfig(FairseqDataclass):
    momentum: float = field(default=0.95, metadata={"help": "Muon's, for the layers' matrices"})
    adam_betas: Any = field(default=(0.9, 0.95), metadata={"help": "AdamW's, for the other weights"})
    adam_eps: float = field(default=1e-8, metadata={"help": "AdamW's"})
    weight_decay: float = field(default=0.0, metadata={"help": "of the matrices and embeddings alone"})
    lr: List[float] = II("optimization.lr")  # noqa: UP006, RUF009


def check_whole_matrices(cfg: Any) -> None:
    distributed, common = cfg.distributed_training, cfg.common
    if distributed.ddp_backend == "fully_sharded" or distributed.zero_sharding != "none":
        raise UserError(
            "--optimizer muon can't be sharded; use --optimizer adam, or drop --zero-sharding and fully_sharded"
        )
    if common.memory_efficient_fp16 or common.memory_efficient_bf16:
        raise UserError(
            "--optimizer muon needs weights in float32; use --bf16 or --fp16, not the memory-efficient kind"
        )


def mark_groups(model: nn.Module) -> None:
    """fairseq hands an optimizer no names, but keeps a weight's `param_group` on its copy in float32."""
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | nn.Embedding) and "position" not in name:
            module.weight.param_group = MATRICES if ".layers." in name else EMBEDDINGS  # type: ignore[attr-defined]


@register_optimizer("muon", dataclass=MuonConfig)
class FairseqMuon(FairseqOptimizer):
    def __init__(self, cfg: MuonConfig, params: list[Tensor]) -> None:
        super().__init__(cfg)
        groups = {name: [x for x in params if getattr(x, "param_group", UNDECAYED) == name] for name in _GROUPS}
        self._optimizer = MuonAndAdamW(groups, **self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, Any]:
        cfg = self.cfg
        betas = tuple(ast.literal_eval(str(cfg.adam_betas)))
        return dict(lr=cfg.lr[0], weight_decay=cfg.weight_decay, momentum=cfg.momentum, betas=betas, eps=cfg.adam_eps)  # noqa: C408


class MuonAndAdamW(torch.optim.Optimizer):
    """torch's two optimizers behind one list of groups and one state, as fairseq expects."""

    def __init__(self, groups: dict[str, list[Tensor]], momentum: float, betas: Any, eps: float, **shared: Any) -> None:
        matrices, embeddings, undecayed = (dict[str, Any](params=groups[name]) for name in _GROUPS)
        self.muon = torch.optim.Muon([matrices], momentum=momentum, adjust_lr_fn="match_rms_adamw", **shared)
        self.adamw = torch.optim.AdamW(
            [embeddings, undecayed | {"weight_decay": 0.0}], betas=betas, eps=eps, fused=True, **shared
        )
        super().__init__([*self.muon.param_groups, *self.adamw.param_groups], {})

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        # Loading a checkpoint replaces the groups and the state.
        self.muon.param_groups, self.adamw.param_groups = self.param_groups[:1], self.param_groups[1:]
        self.muon.state = self.adamw.state = self.state
        with _InFloat32() if all(x.is_cpu for x in self.param_groups[0]["params"]) else nullcontext():
            self.muon.step()
        self.adamw.step()


class _InFloat32(TorchFunctionMode):
    """torch's Muon orthogonalises in bfloat16, which most processors can only emulate, many times more slowly."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if function is Tensor.bfloat16 else function(*args, **kwargs or {})
