"""Each token's loss, in sliding windows or in one stream."""

from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from alibi_plugin.devices import Ranks
from alibi_plugin.evaluation.windows import Windows, plan_windows
from alibi_plugin.network import DecodingState, Prediction, Transformer
from alibi_plugin.progress import Advance

# Small batches stay in a CPU's cache, and in memory that the allocator reuses.
_CPU_BUDGET_BYTES = 48 * 2**20
_MAX_CUDA_TOKENS = 2**17


def batch_tokens_for(decoder: Transformer) -> int:
    """How many input tokens fit the device's budget for activations."""
    weight = next(decoder.parameters())
    config = decoder.config
    per_token = (8 * config.decoder_embed_dim + config.decoder_ffn_embed_dim) * weight.element_size()
    if not weight.is_cuda:
        return max(2048, _CPU_BUDGET_BYTES // per_token)
    free, _ = torch.cuda.mem_get_info(weight.device)
    return max(256, min(_MAX_CUDA_TOKENS, free // 4 // per_token))


@torch.inference_mode()
def window_losses(
    decoder: Transformer, ids: np.ndarray, length: int, stride: int, batch_tokens: int, ranks: Ranks, advance: Advance
) -> np.ndarray:
    """(tokens,) nats. Ranks take the batches in turn."""
    losses = _zeros(decoder, len(ids))
    batches = islice(plan_windows(len(ids), length, stride, batch_tokens), ranks.rank, None, ranks.size)
    for targets, prediction, target in window_predictions(decoder, ids, batches):
        losses[targets] = prediction.nll(target).flatten()
        advance(target.numel() * ranks.size)
    return ranks.total(losses).numpy()


def window_predictions(
    decoder: Transformer, ids: np.ndarray, batches: Iterable[Windows]
) -> Iterator[tuple[slice, Prediction, Tensor]]:
    """For each batch: its targets' places in the text, the prediction, and those (B, scored) targets."""
    for windows in batches:
        inputs = _inputs(decoder, ids, windows.inputs).unfold(0, windows.width, windows.scored)  # (B, T)
        target = _on_device(decoder, ids[windows.targets]).view(windows.count, -1)
        yield windows.targets, decoder.predict(inputs, last=windows.scored), target


@torch.inference_mode()
def row_losses(
    decoder: Transformer, rows: np.ndarray, scored: int, batch_tokens: int, ranks: Ranks, advance: Advance
) -> np.ndarray:
    """(N, scored) nats of the last tokens of (N, T + 1) separate texts."""
    losses = _zeros(decoder, len(rows) * scored).view(-1, scored)
    for part in _parts(0, len(rows), max(1, batch_tokens // (rows.shape[1] - 1)))[ranks.rank :: ranks.size]:
        tokens = _on_device(decoder, rows[part])
        losses[part] = decoder.predict(tokens[:, :-1], last=scored).nll(tokens[:, -scored:])
        advance(len(tokens) * ranks.size)
    return ranks.total(losses).numpy()


@torch.inference_mode()
def stream_losses(
    decoder: Transformer, ids: np.ndarray, length: int, batch_tokens: int, ranks: Ranks, advance: Advance
) -> np.ndarray:
    """(tokens,) nats from one pass, in which each layer sees the last `length` tokens."""
    losses = _zeros(decoder, len(ids))
    first, stop = (len(ids) * rank // ranks.size for rank in (ranks.rank, ranks.rank + 1))
    state = DecodingState(decoder.num_layers, 1, window=length)
    # A rank must first read all that its tokens depend on. Each layer, and a pointer, look `length` further back.
    earliest = max(0, first - (decoder.num_layers + 1) * length)
    for part in _parts(0, earliest, batch_tokens):
        state.skip(_inputs(decoder, ids, part)[None], decoder.config.eos_id)
    for part in _parts(earliest, first, batch_tokens):
        decoder.predict(_inputs(decoder, ids, part)[None], state, last=1)
    for part in _parts(first, stop, batch_tokens):
        prediction = decoder.predict(_inputs(decoder, ids, part)[None], state)
        losses[part] = prediction.nll(_on_device(decoder, ids[part])[None])[0]
        advance((part.stop - part.start) * ranks.size)
    return ranks.total(losses).numpy()


def _parts(start: int, stop: int, size: int) -> list[slice]:
    return [slice(first, min(stop, first + size)) for first in range(start, stop, size)]


def _inputs(decoder: Transformer, ids: np.ndarray, part: slice) -> Tensor:
    """Input i is token i − 1, and input 0 is </s>."""
    earlier = ids[max(0, part.start - 1) : part.stop - 1]
    return _on_device(decoder, earlier if part.start else np.insert(earlier, 0, decoder.config.eos_id))


def _on_device(decoder: Transformer, ids: np.ndarray) -> Tensor:
    return torch.from_numpy(np.array(ids, np.int64)).to(decoder.device)


def _zeros(decoder: Transformer, tokens: int) -> Tensor:
    return torch.zeros(tokens, device=decoder.device, dtype=torch.promote_types(decoder.dtype, torch.float32))
