"""Several processes: resuming with them, and running them on CPUs."""

import os
from typing import Any

import torch
import torch.distributed as dist
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model
from torch.nn.parallel import DistributedDataParallel

from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.errors import UserError


@mend(utils, "_broadcast_object_slow", expects="torch.load(buffer")
def _broadcast_any_object(_: Function, obj: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
    """`torch.load` refuses the config that rank 0 sends, after reading it through the allowlist."""
    box = [obj]
    dist.broadcast_object_list(box, src_rank, group, dist_device)
    return box[0]


def _data_parallel(module: torch.nn.Module, **options: Any) -> DistributedDataParallel:
    if not next(module.parameters()).is_cuda:
        options |= {"device_ids": None, "output_device": None}
    return DistributedDataParallel(module, **options)


substitute(distributed_fairseq_model, "DistributedDataParallel", _data_parallel, expects="[args.device_id]")


@mend(utils, "call_main", expects="torch.cuda.device_count()")
def _start_on_cpus_too(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    """fairseq starts one process for each GPU, and talks through NCCL."""
    settings = cfg.distributed_training
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        return original(cfg, main, **kwargs)
    if settings.ddp_backend == "fully_sharded":
        raise UserError("--ddp-backend fully_sharded needs GPUs; on CPUs use legacy_ddp with --zero-sharding os")
    if settings.distributed_backend == "nccl":
        settings.distributed_backend = "gloo"
    if torch.cuda.is_available():
        return original(cfg, main, **kwargs)
    processes = max(1, settings.distributed_world_size // int(os.environ.get("SLURM_NNODES", 1)))
    utils.torch = Overlay(torch, cuda=Overlay(torch.cuda, device_count=lambda: processes))
    try:
        return original(cfg, main, **kwargs)
    finally:
        utils.torch = torch
