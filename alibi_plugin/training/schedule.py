"""`--lr-scheduler wsd`: warm-up, a stable rate, and a linear decay (Hu et al., arXiv 2404.06395)."""

import logging
from dataclasses import dataclass, field
from typing import Any, List  # noqa: UP035  # fairseq reads the type by its spelling

from fairseq.dataclass import FairseqDataclass
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)


@dataclass
class WsdConfig(FairseqDataclass):
    warmup_updates: int = field(default=0, metadata={"help": "updates over which the rate rises from 0"})
    decay_share: float = field(default=0.4, metadata={"help": "share of --max-update over which the rate falls to 0"})
    lr: List[float] = II("optimization.lr")  # noqa: UP006, RUF009
    max_update: int = II("optimization.max_update")


@register_lr_scheduler("wsd", dataclass=WsdConfig)
class WsdSchedule(FairseqLRScheduler):
    """Before the decay, the rate does not depend on --max-update, so a longer run can branch from there."""

    def __init__(self, cfg: WsdConfig, optimizer: Any) -> None:
        super().__init__(cfg, optimizer)
        if not 0 <= cfg.decay_share <= 1:
            raise UserError(f"--decay-share must be from 0 to 1, not {cfg.decay_share}")
        if len(cfg.lr) > 1 or (cfg.decay_share and cfg.max_update < 1):
            raise UserError("--lr-scheduler wsd needs one --lr, and a --max-update at which its decay ends")
        self.step_update(0)

    def step_update(self, num_updates: int) -> float:
        """Sets the rate of the next update. Neither the first update nor the last has a rate of 0."""
        cfg = self.cfg
        rising = (num_updates + 1) / max(1, cfg.warmup_updates)
        falling = (cfg.max_update - num_updates) / (cfg.decay_share * cfg.max_update) if cfg.decay_share else 1
        self.optimizer.set_lr(rate := cfg.lr[0] * max(0, min(1, rising, falling)))
        return rate


def warn_of_moved_decay(saved: dict[str, Any], typed: dict[str, Any], updates: int) -> None:
    """Takes the schedule's settings in a checkpoint at `updates`, and in the command that goes on from it."""
    if saved.get("_name") == typed.get("_name") == "wsd":
        old, new = (round(each["max_update"] * (1 - each["decay_share"])) for each in (saved, typed))
        if old != new and updates > min(old, new):
            logger.warning(
                "the decay now begins after update %d, not %d, so the rate jumps at update %d; for the weights of an "
                "unbroken run, restore a checkpoint of update %d or earlier",
                *(new, old, updates, min(old, new)),
            )
