"""Independent, slow and obvious versions of what the package computes."""

import math

import torch


def paper_slopes(heads):
    if math.log2(heads).is_integer():
        return [2 ** (-8 * head / heads) for head in range(1, heads + 1)]
    power = 2 ** math.floor(math.log2(heads))
    return paper_slopes(power) + paper_slopes(2 * power)[0::2][: heads - power]


def formula(q, k, v, slopes=None, window=None, padding=None):
    """ALiBi attention in float64, one row and head at a time. Padded queries give zeros."""
    slopes = paper_slopes(q.size(1)) if slopes is None else slopes
    keys = torch.arange(k.size(2), device=q.device)
    distance = keys[k.size(2) - q.size(2) :, None] - keys[None, :]
    rows = []
    for row in range(len(q)):
        real = torch.ones_like(keys, dtype=torch.bool) if padding is None else ~padding[row]
        seen = (distance >= 0) & (distance < (window or math.inf)) & (real[None, :] | (distance == 0))
        heads = []
        for head, slope in enumerate(slopes):
            scores = q[row, head].double() @ k[row, head].double().T / math.sqrt(q.size(3))
            weights = torch.where(seen, scores - slope * distance.double(), -math.inf).softmax(-1)
            heads.append(weights @ v[row, head].double() * real[-q.size(2) :, None])
        rows.append(torch.stack(heads))
    return torch.stack(rows)


@torch.no_grad()
def naive_losses(model, ids, length, stride):
    """Each token's loss from a full forward pass over its own window, with all the logits."""
    stream = torch.tensor([model.decoder.dictionary.eos(), *map(int, ids)])
    losses = []
    for first in range(0, len(ids), stride):
        stop = min(first + stride, len(ids))
        start = max(0, first - (length - stride))
        log_probs = model.get_normalized_probs(model(stream[None, start:stop]), log_probs=True)[0]
        losses += [-log_probs[target - start, stream[target + 1]].item() for target in range(first, stop)]
    return torch.tensor(losses, dtype=torch.float64)


def perplexity(losses):
    return math.exp(losses.mean())
