"""Each token's loss, in sliding windows, in separate rows or in one stream."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from alibi_plugin.devices import Ranks
from alibi_plugin.evaluation.windows import Windows, plan_windows
from alibi_plugin.network import DecodingState, Transformer
from alibi_plugin.progress import Advance

# Small batches stay in a CPU's cache, and in memory that the allocator reuses.
_CPU_BUDGET_BYTES = 48 * 2**20
_MAX_CUDA_TOKENS = 2**17


def tokens_that_fit(activations_per_token: int, device: torch.device, dtype: torch.dtype) -> int:
    per_token = activations_per_token * dtype.itemsize
    if device.type != "cuda":
        return max(2048, _CPU_BUDGET_BYTES // per_token)
    free, _ = torch.cuda.mem_get_info(device)
    return max(256, min(_MAX_CUDA_TOKENS, free // 4 // per_token))


def batch_tokens_for(network: Transformer) -> int:
    activations = 8 * network.config.width + network.config.decoder_ffn_embed_dim
    return tokens_that_fit(activations, network.device, network.dtype)


def network_nll(network: Transformer, inputs: Tensor, target: Tensor) -> Tensor:
    return network.predict(network.as_window(inputs), last=target.size(1)).nll(target)


@dataclass(frozen=True)
class Scorer:
    """Cuts text into batches for any model. Ranks take the batches in turn, and each gets all the losses."""

    nll: Callable[[Tensor, Tensor], Tensor]  # (B, T) inputs, and the targets of the last N → (B, N) nats
    start_id: int  # what a text follows
    dtype: torch.dtype  # the model's
    batch_tokens: int
    ranks: Ranks

    @torch.inference_mode()
    def in_windows(self, ids: np.ndarray, length: int, stride: int, advance: Advance) -> np.ndarray:
        """(tokens,) nats."""
        losses = zero_losses(len(ids), self.ranks.device, self.dtype)
        batches = plan_windows(len(ids), length, stride, self.batch_tokens)
        for windows in islice(batches, self.ranks.rank, None, self.ranks.size):
            inputs, target = window_batch(ids, windows, self.start_id, self.ranks.device)
            losses[windows.targets] = self.nll(inputs, target).flatten()
            advance(target.numel() * self.ranks.size)
        return self.ranks.total(losses).numpy()

    @torch.inference_mode()
    def in_rows(self, rows: np.ndarray, scored: int, advance: Advance, measures: int = 1) -> np.ndarray:
        """(N, scored) nats of the last tokens of (N, T + 1) separate texts, or several `measures` side by side."""
        losses = zero_losses(len(rows) * scored * measures, self.ranks.device, self.dtype).view(len(rows), -1)
        batches = _parts(0, len(rows), max(1, self.batch_tokens // (rows.shape[1] - 1)))
        for part in batches[self.ranks.rank :: self.ranks.size]:
            tokens = _on(self.ranks.device, rows[part])
            losses[part] = self.nll(tokens[:, :-1], tokens[:, -scored:])
            advance(len(tokens) * self.ranks.size)
        return self.ranks.total(losses).numpy()


def window_losses(
    network: Transformer, ids: np.ndarray, length: int, stride: int, batch_tokens: int, ranks: Ranks, advance: Advance
) -> np.ndarray:
    """For a network that has no checkpoint, as in training."""
    scorer = Scorer(partial(network_nll, network), network.config.eos_id, network.dtype, batch_tokens, ranks)
    return scorer.in_windows(ids, length, stride, advance)


@torch.inference_mode()
def stream_losses(
    network: Transformer, ids: np.ndarray, length: int, batch_tokens: int, ranks: Ranks, advance: Advance
) -> np.ndarray:
    """(tokens,) nats from one pass, in which each layer sees the last `length` tokens."""
    losses = zero_losses(len(ids), network.device, network.dtype)
    first, stop = (len(ids) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    state = DecodingState(network.num_layers, 1, window=length)
    inputs = partial(_inputs, ids, network.config.eos_id, network.device)
    # A rank must first read all that its tokens depend on. Each layer, and a pointer, look `length` further back.
    earliest = max(0, first - (network.num_layers + 1) * length)
    for part in _parts(0, earliest, batch_tokens):
        state.skip(inputs(part)[None], network.config.eos_id)
    for part in _parts(earliest, first, batch_tokens):
        network.predict(inputs(part)[None], state, last=1)
    for part in _parts(first, stop, batch_tokens):
        losses[part] = network.predict(inputs(part)[None], state).nll(_on(network.device, ids[None, part]))[0]
        advance((part.stop - part.start) * ranks.size)
    return ranks.total(losses).numpy()


def window_batch(ids: np.ndarray, windows: Windows, start_id: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """(B, T) inputs and (B, scored) targets."""
    inputs = _inputs(ids, start_id, device, windows.inputs).unfold(0, windows.width, windows.scored)
    return inputs, _on(device, ids[windows.targets]).view(windows.count, -1)


def zero_losses(tokens: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    return torch.zeros(tokens, device=device, dtype=torch.promote_types(dtype, torch.float32))


def _parts(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(stop, first + size)) for first in range(start, stop, size)]


def _inputs(ids: np.ndarray, start_id: int, device: torch.device, part: slice) -> Tensor:
    """Input i is token i − 1, and input 0 is `start_id`."""
    earlier = ids[max(0, part.start - 1) : part.stop - 1]
    return _on(device, earlier if part.start else np.insert(earlier, 0, start_id))


def _on(device: torch.device, ids: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(ids, np.int64)).to(device)
