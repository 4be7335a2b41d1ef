"""Several processes: saving and resuming with them, and running them on CPUs."""

import importlib
import os
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairseq import optim
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model
from torch.nn.parallel import DistributedDataParallel

from alibi_plugin.compat.patching import Function, Overlay, mend, substitute
from alibi_plugin.devices import check_gpus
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


ZERO_ALONE = "--zero-sharding needs several processes; with one, remove it"
# The others wait in a collective while rank 0 saves, which can take longer than NCCL's 10 minutes.
_PATIENCE = timedelta(hours=1)
_patient = {name: partial(getattr(dist, name), timeout=_PATIENCE) for name in ("init_process_group", "new_group")}
substitute(utils, "dist", Overlay(dist, **_patient), expects="dist.init_process_group(")


@mend(optim, "shard_", expects="FairseqOSS(")
def _gather_shards_through_the_host(original: Function, optimizer: Any, group: Any) -> None:
    """ZeRO's save pickles CUDA tensors, and each rank that unpickles one opens its GPU.

    fairscale's other way to send them copies a byte at a time, so that is replaced too.
    """
    if not dist.is_initialized():
        raise UserError(ZERO_ALONE)
    original(optimizer, group)
    oss: Any = importlib.import_module("fairscale.optim.oss")

    def broadcast(state: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        on_host = oss.recursive_copy_to_device(state, non_blocking=False, device=torch.device("cpu"))
        return utils._broadcast_object_slow(on_host, src_rank, group, dist_device)

    optimizer.optimizer.force_broadcast_object, oss._broadcast_object = True, broadcast


def check_processes(cfg: Any, gpus_are_elsewhere: bool = False) -> None:
    """What fairseq would find only once its processes have started."""
    common, settings = cfg.common, cfg.distributed_training
    if not (common.cpu or common.tpu):
        check_gpus("--cpu")
    alone = int(os.environ.get("WORLD_SIZE", settings.distributed_world_size)) == 1
    zero = settings.zero_sharding != "none"
    if settings.ddp_backend == "fully_sharded":
        if common.cpu or not (torch.cuda.is_available() or gpus_are_elsewhere):
            raise UserError("--ddp-backend fully_sharded needs GPUs; on CPUs use legacy_ddp with --zero-sharding os")
        if alone:
            raise UserError("--ddp-backend fully_sharded needs several processes; with one, remove it")
        if common.bf16 or zero:
            raise UserError(
                "--ddp-backend fully_sharded can't go with --bf16 or ZeRO; use fp16 and --zero-sharding none"
            )
    flattens = common.fp16 and not (common.fp16_no_flatten_grads or common.memory_efficient_fp16)
    if zero and flattens and not common.cpu and (torch.cuda.is_available() or gpus_are_elsewhere):
        raise UserError("--zero-sharding can't shard fp16's flattened gradients; add --fp16-no-flatten-grads")


@mend(utils, "call_main", expects="torch.cuda.device_count()")
def _start_on_cpus_too(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    """fairseq starts one process for each GPU, and talks through NCCL."""
    settings = cfg.distributed_training
    check_processes(cfg)
    if cfg.common.tpu or (torch.cuda.is_available() and not cfg.common.cpu):
        return original(cfg, main, **kwargs)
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
