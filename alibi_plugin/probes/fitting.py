"""The one training loop of the probes, and running it for several models and seeds side by side."""

import io
import math
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from functools import partial
from multiprocessing.connection import Connection, Pipe

import torch
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.network import SelfAttention
from alibi_plugin.probes.settings import ProbeSettings
from alibi_plugin.progress import Advance, progress
from alibi_plugin.workers import worker_pool

_to_parent: Connection  # in a worker, which writes a byte to it for each training step


def redraw_projections(attention: SelfAttention, bias: bool) -> None:
    """Gives q, k and v torch's initial weights, drawn as one matrix."""
    width = attention.q_proj.in_features
    drawn = nn.Linear(width, 3 * width, bias)
    for index, projection in enumerate((attention.q_proj, attention.k_proj, attention.v_proj)):
        projection.weight = nn.Parameter(drawn.weight.chunk(3)[index].clone())
        projection.register_parameter("bias", nn.Parameter(drawn.bias.chunk(3)[index].clone()) if bias else None)


def fit(
    model: nn.Module,
    losses: Iterator[Tensor],
    settings: ProbeSettings,
    advance: Advance,
    weight_decay: float,
    warmup: int = 0,
) -> None:
    """AdamW, on the loss of a fresh batch each step. A `warmup` brings a cosine schedule and clipping with it."""
    optimizer = torch.optim.AdamW(model.parameters(), settings.lr, weight_decay=weight_decay, fused=True)
    for step, loss in zip(range(settings.steps), losses, strict=False):
        if not loss.isfinite():
            raise UserError(f"training diverged at step {step + 1}; lower --lr")
        optimizer.zero_grad()
        loss.backward()
        if warmup:
            cosine = (1 + math.cos(math.pi * step / settings.steps)) / 2
            optimizer.param_groups[0]["lr"] = settings.lr * min(1, (step + 1) / warmup) * cosine
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        advance(1)


def run_seeds(work: Callable, settings: ProbeSettings, models: Sequence[str], workers: int) -> dict[str, list]:
    """For each model, what `work(settings, model, seed, advance)` returns with each seed."""
    jobs = [partial(work, settings, model, seed) for model in models for seed in settings.seeds]
    workers = min(workers, len(jobs))
    with progress("training", settings.steps * len(jobs)) as advance:
        outcomes = iter([job(advance) for job in jobs] if workers == 1 else _side_by_side(jobs, workers, advance))
    return {model: [next(outcomes) for _ in settings.seeds] for model in models}


def _side_by_side(jobs: Sequence[Callable], workers: int, advance: Advance) -> list:
    """Models this small use cores better as processes than as threads."""
    steps, to_parent = Pipe(duplex=False)
    # Ctrl-C or a failure closes the pipe, and that ends every other job at its next step.
    with to_parent, worker_pool(workers, _start_worker, to_parent) as pool, steps:
        futures = [pool.submit(_run_in_worker, job) for job in jobs]
        pool.submit(int)  # the pool notices the death of its last worker only from the next submission on
        running = set(futures)
        while running:
            finished, running = wait(running, timeout=0.2, return_when=FIRST_EXCEPTION)
            for future in finished:
                future.result()  # raises a job's failure
            if steps.poll():
                advance(len(os.read(steps.fileno(), 2**16)))
    return [torch.load(io.BytesIO(future.result()), weights_only=True) for future in futures]


def _start_worker(to_parent: Connection) -> None:
    global _to_parent
    _to_parent = to_parent
    torch.set_num_threads(1)


def _run_in_worker(job: Callable[[Advance], object]) -> bytes:
    """As bytes, since tensors would travel through shared memory, of which containers have little."""
    torch.save(job(lambda steps: os.write(_to_parent.fileno(), bytes(steps))), saved := io.BytesIO())
    return saved.getvalue()
