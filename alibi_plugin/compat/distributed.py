"""Several processes: saving and resuming with them, and running them on CPUs."""

import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairseq import optim
from fairseq.distributed import utils
from fairseq.models import distributed_fairseq_model
from torch.nn.parallel import DistributedDataParallel

from alibi_plugin.compat.patching import Function, Overlay, patch, replaced, substitute


@patch(utils, "_broadcast_object_slow", expects="torch.load(buffer")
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


# The others wait in a collective while rank 0 saves, which can take longer than NCCL's 10 minutes.
_PATIENCE = timedelta(hours=1)
_patient = {name: partial(getattr(dist, name), timeout=_PATIENCE) for name in ("init_process_group", "new_group")}
substitute(utils, "dist", Overlay(dist, **_patient), expects="dist.init_process_group(")


@patch(optim, "shard_", expects="FairseqOSS(")
def _gather_shards_through_the_host(original: Function, optimizer: Any, group: Any) -> None:
    """ZeRO's save pickles CUDA tensors, and each rank that unpickles one opens its GPU.

    fairscale's other way to send them copies a byte at a time, so that is replaced too.
    """
    original(optimizer, group)
    oss: Any = importlib.import_module("fairscale.optim.oss")

    def broadcast(state: Any, src_rank: int, group: Any, dist_device: torch.device) -> Any:
        on_host = oss.recursive_copy_to_device(state, non_blocking=False, device=torch.device("cpu"))
        return utils._broadcast_object_slow(on_host, src_rank, group, dist_device)

    optimizer.optimizer.force_broadcast_object, oss._broadcast_object = True, broadcast


@contextmanager
def processes_on_cpus(cfg: Any) -> Iterator[None]:
    """Around `call_main`, which starts one process for each GPU, and has them talk through NCCL."""
    settings, has_gpus = cfg.distributed_training, torch.cuda.is_available()
    if settings.distributed_backend == "nccl" and not cfg.common.tpu and (cfg.common.cpu or not has_gpus):
        settings.distributed_backend = "gloo"
    processes = max(1, settings.distributed_world_size // int(os.environ.get("SLURM_NNODES", 1)))
    counting = Overlay(torch, cuda=Overlay(torch.cuda, device_count=lambda: processes))
    with replaced(vars(utils), torch=torch if has_gpus else counting):
        yield
