"""How much memory and disk a run needs, and whether this machine has them."""

import math
import os
import resource
import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig, Transformer

_MOMENTS = {
    "adam": 2,
    "adamax": 2,
    "adadelta": 2,
    "lamb": 2,
    "muon": 2,
    "adafactor": 0,
    "sgd": 0,
}  # the others keep one
_RUNTIME_BYTES = 1.5e9  # CUDA, NCCL and the loss's buffers
_LAYER_BYTES = 20_000  # of Python objects
_LARGEST_NODE_BYTES = 2**42
_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")  # a container's


class Footprint:
    """Of the weights, their gradients, and the optimizer's state."""

    def __init__(self, cfg: Any, parameters: int) -> None:
        common = cfg.common
        self.cfg = cfg
        self.parameters = parameters
        self.precision = next((name for name in ("fp16", "bf16", "amp") if common[name]), "fp32")
        # In bytes for each parameter.
        self.half = 2 if common.fp16 or common.bf16 else 0
        self.master = 4 if self.half and not (common.memory_efficient_fp16 or common.memory_efficient_bf16) else 0
        self.moments = 4 * (_MOMENTS.get(cfg.optimizer._name, 1) or int(bool(getattr(cfg.optimizer, "momentum", 0))))
        self.average = 4 + self.half if cfg.ema.store_ema else 0

    def state_bytes(self, processes: int) -> float:
        """For each process."""
        distributed = self.cfg.distributed_training
        if distributed.ddp_backend == "fully_sharded":
            return self.parameters * (self.half + 8 + self.moments) / processes
        moments = self.moments / processes if distributed.zero_sharding == "os" else self.moments
        weights_and_gradients = 2 * ((self.half or 4) + self.master)
        return self.parameters * (weights_and_gradients + moments + self.average)

    def device_bytes(self, network: NetworkConfig, batch_tokens: int, processes: int) -> float:
        hidden = (4 if network.gated_ffn else 2) * network.decoder_ffn_embed_dim
        layer = (11 if network.qk_norm else 9) * network.width + hidden
        recomputed = network.checkpoint_activations or network.offload_activations
        values = network.decoder_layers * (network.width if recomputed else layer) + 2 * layer
        activations = batch_tokens * values * (4 if self.precision == "fp32" else 2)
        return activations + self.state_bytes(processes) + _RUNTIME_BYTES

    @property
    def checkpoint_bytes(self) -> float:
        """fairseq saves weights of half precision in 4 bytes too."""
        optimizer = 0 if self.cfg.checkpoint.no_save_optimizer_state else self.moments + self.master
        average = self.average + self.half if self.average else 0
        return self.parameters * (4 + optimizer + average)


def parameters_of(model: torch.nn.Module) -> int:
    return sum(each.numel() for each in model.parameters())


def check_memory(cfg: Any, network: NetworkConfig | None, gpus_are_elsewhere: bool) -> None:
    """Before the model is built. It counts only what the run surely needs, so no model that fits is refused."""
    if network is None or not (parameters := _count_parameters(network)):
        return
    processes = cfg.distributed_training.distributed_world_size
    on_gpu = gpus_are_elsewhere or (torch.cuda.is_available() and not cfg.common.cpu)
    state = Footprint(cfg, parameters).state_bytes(processes)
    sharded = cfg.distributed_training.ddp_backend == "fully_sharded"
    host = (4 * parameters / (processes if sharded else 1) if on_gpu else state) + _LAYER_BYTES * network.decoder_layers
    needs = [("this machine", host, _LARGEST_NODE_BYTES if gpus_are_elsewhere else _host_bytes())]
    if on_gpu and not gpus_are_elsewhere and not cfg.distributed_training.cpu_offload:
        needs.append(("this GPU", state, torch.cuda.mem_get_info()[1]))
    for place, needed, present in needs:
        if needed > present:
            raise UserError(
                f"a model of {parameters:,} parameters needs at least {needed / 1e9:,.1f} GB of memory, and {place} "
                f"has {present / 1e9:,.1f}; lower --decoder-layers, --decoder-embed-dim or --decoder-ffn-embed-dim"
            )


def _count_parameters(network: NetworkConfig) -> int | None:
    """From one layer, or one pattern of them, without weights. None for a position method that can't be built so."""
    if max(network.width, network.decoder_ffn_embed_dim) >= 2**30:  # beyond what torch can describe
        return network.decoder_layers * network.width * (2 * network.width + 2 * network.decoder_ffn_embed_dim)
    try:
        with torch.device("meta"):
            model = Transformer(replace(network, decoder_layers=network.period))
    except (NotImplementedError, RuntimeError):
        return None
    return (
        parameters_of(model) + (network.decoder_layers - network.period) * parameters_of(model.layers) // network.period
    )


def _host_bytes() -> int:
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    texts = (path.read_text().strip() for path in map(Path, _LIMIT_FILES) if os.access(path, os.R_OK))
    return min(each for each in (*limits, *map(int, filter(str.isdigit, texts))) if each > 0)


def free_disk_bytes(folder: Path) -> int:
    nearest = next(each for each in (folder.absolute(), *folder.absolute().parents) if each.exists())
    return shutil.disk_usage(nearest).free


def names_of_a_save(cfg: Any) -> int:
    """At most: the last, the numbered, the best and the numbered best one, each a file of its own."""
    flags = cfg.checkpoint
    numbered = flags.save_interval_updates > 0 or not flags.no_epoch_checkpoints
    best = not cfg.dataset.disable_validation
    written = [not flags.no_last_checkpoints, numbered, best, best and flags.keep_best_checkpoints > 0]
    return 0 if flags.no_save else sum(written)


def check_disk(cfg: Any, model: torch.nn.Module) -> None:
    folder = Path(cfg.checkpoint.save_dir)
    needed = names_of_a_save(cfg) * Footprint(cfg, parameters_of(model)).checkpoint_bytes
    if needed > (free := free_disk_bytes(folder)):
        raise UserError(f"a save needs {needed / 1e9:.2f} GB, and {folder} has {free / 1e9:.2f} GB free; make room")


def files_kept(cfg: Any, updates: int | None, updates_an_epoch: float) -> int:
    """At most, with those that are being written. For a run with no end, those of its first epoch."""
    flags, updates_in_all = cfg.checkpoint, updates or updates_an_epoch

    def kept(written: float, limit: int) -> int:
        return math.floor(min(written, limit) if limit > 0 else written)

    every = flags.save_interval_updates
    by_updates = kept(updates_in_all / every, flags.keep_interval_updates) if every > 0 else 0
    epochs = 0 if flags.no_epoch_checkpoints else updates_in_all / updates_an_epoch / flags.save_interval
    best_and_last = 2 + max(0, flags.keep_best_checkpoints)
    files = by_updates + kept(epochs, flags.keep_last_epochs) + best_and_last + names_of_a_save(cfg)
    return 0 if flags.no_save else files
