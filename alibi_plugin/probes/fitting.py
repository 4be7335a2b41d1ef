"""The one training loop of the probes, and running its jobs side by side."""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, wait
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.network import SelfAttention
from alibi_plugin.progress import Advance, progress
from alibi_plugin.workers import CONTEXT, worker_pool

Outcome = TypeVar("Outcome")


@dataclass(frozen=True)
class Schedule:
    steps: int
    lr: float
    weight_decay: float
    warmup: int | None = None  # with a warm-up, a cosine decay follows it; otherwise the rate is constant
    clip: float | None = None

    def __post_init__(self) -> None:
        if not (0 < self.lr < math.inf and 0 <= self.weight_decay < math.inf):
            raise UserError("the learning rate must be above 0, and the weight decay at least 0")

    def rate(self, step: int) -> float:
        if self.warmup is None:
            return self.lr
        return self.lr * min(1, (step + 1) / self.warmup) * (1 + math.cos(math.pi * step / self.steps)) / 2


def redraw_projections(attention: SelfAttention, bias: bool) -> None:
    """Gives q, k and v torch's initial weights, drawn as one matrix."""
    width = attention.q_proj.in_features
    drawn = nn.Linear(width, 3 * width, bias)
    for index, projection in enumerate((attention.q_proj, attention.k_proj, attention.v_proj)):
        projection.weight = nn.Parameter(drawn.weight.chunk(3)[index].clone())
        projection.register_parameter("bias", nn.Parameter(drawn.bias.chunk(3)[index].clone()) if bias else None)


def fit(model: nn.Module, losses: Iterator[Tensor], schedule: Schedule, advance: Advance) -> None:
    """AdamW. `losses` gives the loss of a fresh batch each time."""
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=schedule.weight_decay, fused=True)
    for step, loss in zip(range(schedule.steps), losses, strict=False):
        if not loss.isfinite():
            raise UserError(f"training diverged at step {step + 1}; lower --lr")
        optimizer.param_groups[0]["lr"] = schedule.rate(step)
        optimizer.zero_grad()
        loss.backward()
        if schedule.clip:
            nn.utils.clip_grad_norm_(model.parameters(), schedule.clip, foreach=True)
        optimizer.step()
        advance(1)


def run_jobs(work: Callable[..., Outcome], jobs: Sequence[tuple[Any, ...]], steps: int, workers: int) -> list[Outcome]:
    """`work(*job, advance)` for each job. Models this small use cores better as processes than as threads."""
    with progress("training", steps * len(jobs)) as advance:
        if min(workers, len(jobs)) <= 1:
            return [work(*job, advance) for job in jobs]
        counter, shown = CONTEXT.Value("q", 0), 0
        with worker_pool(min(workers, len(jobs)), _start_worker, counter) as pool:
            futures = [pool.submit(_work_in_worker, work, job) for job in jobs]
            try:
                for future in futures:
                    while wait([future], timeout=0.2).not_done:
                        advance((done := counter.value) - shown)
                        shown = done
                    future.result()  # so that a failure ends the other jobs
            finally:
                counter.value = _STOP
        return [torch.load(io.BytesIO(future.result()), weights_only=True) for future in futures]


_STOP = -1
_counter: Any = None


def _start_worker(counter: Any) -> None:
    global _counter
    _counter = counter
    torch.set_num_threads(1)


def _work_in_worker(work: Callable[..., object], job: tuple[Any, ...]) -> bytes:
    """As bytes, since tensors would travel through shared memory, of which containers have little."""
    torch.save(work(*job, _count), saved := io.BytesIO())
    return saved.getvalue()


def _count(steps: int) -> None:
    with _counter.get_lock():
        if _counter.value == _STOP:
            raise CancelledError
        _counter.value += steps
