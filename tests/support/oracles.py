"""Independent, slow and obvious versions of what the package computes."""

import math

import torch
from torch.testing import assert_close

from alibi_plugin.attention import alibi_attention
from alibi_plugin.network.loss import summed_linear_nll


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


def random_qkv(batch, heads, time, size, seed=0, queries=None):
    q, k, v = torch.randn(3, batch, heads, time, size, generator=torch.Generator().manual_seed(seed))
    return [x.clone().requires_grad_() for x in (q[:, :, time - (queries or time) :], k, v)]


def assert_matches_formula(inputs, backend="auto", slopes=None, window=None, padding=None, tolerance=2e-5):
    actual = alibi_attention(*inputs, slopes, window=window, key_padding_mask=padding, backend=backend)
    expected = formula(*inputs, slopes, window, padding)
    assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)
    upstream = torch.randn(actual.shape, generator=torch.Generator().manual_seed(1))
    leaves = [*inputs, *([slopes] if getattr(slopes, "requires_grad", False) else [])]
    pairs = zip(*(torch.autograd.grad(out, leaves, upstream.to(out)) for out in (actual, expected)), strict=True)
    for got, wanted in pairs:
        assert_close(got, wanted, atol=tolerance * max(1, wanted.abs().max().item()), rtol=0)
    with torch.no_grad():  # which cuts other tiles
        actual = alibi_attention(*inputs, slopes, window=window, key_padding_mask=padding, backend=backend)
    assert_close(actual.double(), expected, atol=tolerance, rtol=tolerance)


@torch.no_grad()
def next_log_probs(model, ids):
    log_probs = model.get_normalized_probs(model(torch.tensor([[2, *ids]])), log_probs=True)[0, -1]
    log_probs[:2] = -torch.inf  # <s> and <pad>
    return log_probs


def naive_beam(model, prompt, steps, size):
    beams = [(0.0, [])]
    for _ in range(steps):
        grown = [
            (score + value, [*ids, token])
            for score, ids in beams
            for token, value in enumerate(next_log_probs(model, prompt + ids).tolist())
        ]
        beams = sorted(grown, reverse=True)[:size]
    return beams[0][1]


def _votes(keys, sharpness, length, query):
    distance = torch.arange(query, 0, -1, dtype=keys.dtype)
    return sharpness * (keys[:query] @ keys[query] - 1) - (distance / length).log().clamp(min=0)


def pointer_mixture(network, features, ordinary, tokens):
    """(T, V) probabilities, a position at a time."""
    pointer, rows = network.pointer, []
    keys = features @ pointer.projection.weight.T
    keys, sharpness = keys / keys.norm(dim=1, keepdim=True), 15 * pointer.log_sharpness.exp()
    for query, row in enumerate(ordinary):
        sentinel = pointer.sentinel.weight @ features[query] + pointer.sentinel.bias
        shares = torch.cat([sentinel, _votes(keys, sharpness, network.config.tokens_per_sample, query)]).softmax(0)
        rows.append((shares[0] * row).index_add(0, tokens[1 : query + 1], shares[1:]))
    return torch.stack(rows)


def cache_mixture(features, ordinary, tokens, sharpness, share, length):
    keys, rows = features / features.norm(dim=1, keepdim=True), [ordinary[0]]
    for query in range(1, len(tokens)):
        votes = _votes(keys, sharpness, length, query).softmax(0)
        rows.append(((1 - share) * ordinary[query]).index_add(0, tokens[1 : query + 1], share * votes))
    return torch.stack(rows)


def assert_loss_matches_float64(dtype, device, scale, copies):
    """The fused loss, with and without gradients. `copies` adds a probability to each target's."""
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 16, generator=generator) * size for rows, size in ((300, 1), (3001, 0.5)))
    leaves = [each.to(device, dtype).requires_grad_() for each in (x, weight)]
    target, copied = (
        torch.randint(3001, (300,), generator=generator).to(device),
        torch.linspace(-16, -4, 300).to(device),
    )
    nll = torch.nn.functional.cross_entropy(leaves[0].double() @ leaves[1].double().T, target, reduction="none")
    wanted = -torch.logaddexp(-nll, copied.double()).sum() if copies else nll.sum()
    given = *leaves, target, copied if copies else None
    for loss in (torch.no_grad(summed_linear_nll)(*given), summed_linear_nll(*given)):
        assert_close(loss.double(), wanted, atol=0, rtol=1e-3)
    gradients = (torch.autograd.grad(each * scale, leaves) for each in (loss, wanted))
    assert_close(*gradients, atol=0.04 * scale, rtol=0.02)
