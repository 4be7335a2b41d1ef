"""The forward pass: an online softmax from the nearest keys backwards.

Triton can't pipeline a loop that may end at any step. So the nearest keys come first, their sum fixes how far back
the rest can matter, and a second loop covers just that.
"""

import triton
import triton.language as tl

from alibi_plugin.kernels.triton import tile
from alibi_plugin.kernels.triton.tile import INFINITY, LOG2_E, SLOPE

LOG2_HALF_EPSILON = tl.constexpr(-25.0)  # one half for the keys that are never scored, one for the backward pass
LOWEST = tl.constexpr(-3.0e38)


@triton.jit
def attend(call, results, lowest_levels, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    head, block = tile.task(call, tl.cdiv(call.queries, QUERIES))
    first_query = block * QUERIES
    i = first_query + tl.arange(0, QUERIES)
    q = tile.load_rows(call, call.q, head, first_query, call.queries, QUERIES)
    out = tl.zeros((QUERIES, call.WIDTH), tl.float32)
    peak, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)

    earliest = tl.min(tile.first_visible(call, head, i)) // KEYS
    near = tl.maximum(earliest, tile.positions(call, first_query) // KEYS - 1)
    for index in range(near, tile.positions(call, first_query + QUERIES - 1) // KEYS + 1):
        out, peak, total, _ = _accumulate(call, head, q, first_query, index * KEYS, out, peak, total, KEYS, True)

    if call.key_norm is not None:
        needed = _first_needed(call, head, q, i, peak + tl.log2(total), lowest_levels, near, KEYS)
        earliest = tl.minimum(near, tl.maximum(earliest, needed))
    used = tl.zeros((QUERIES,), tl.int32) + near
    margin = -tl.log2((tl.maximum(near - earliest, 1) * KEYS).to(tl.float32)) + LOG2_HALF_EPSILON
    for back in range(near - earliest):
        index = near - 1 - back
        out, peak, total, top = _accumulate(call, head, q, first_query, index * KEYS, out, peak, total, KEYS, False)
        used = tl.where(top <= peak + tl.log2(total) + margin, used, index)

    # A query that sees no key gives zeros, and a log-sum that makes all its weights zero in the backward pass.
    out *= tl.where(total == 0, 0.0, call.boost / total)[:, None]
    tile.store_rows(call, results.out, head, first_query, call.queries, out)
    log_sums = tl.where(total == 0, INFINITY, peak + tl.log2(total))
    tl.store(tile.places(results.log_sums, head, i), log_sums, i < call.queries)
    first = earliest if call.key_norm is None else tl.min(used)
    tl.store(tile.places(results.firsts, head, i), first * KEYS, i < call.queries)


@triton.jit
def _accumulate(call, head, q, first_query, first_key, out, peak, total, KEYS: tl.constexpr, DIAGONAL: tl.constexpr):
    k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, call.keys, KEYS)
    scores = tile.scores(call, head, q, k, first_query, first_key, DIAGONAL)
    top = tl.max(scores, 1)
    higher = tl.maximum(peak, top)
    weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = total * shrink + tl.sum(weights, 1)
    if call.seed is not None:
        i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, KEYS)
        weights = tl.where(tile.kept(call, head, i, j), weights, 0.0)
    v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, call.keys, KEYS)
    return out * shrink[:, None] + tile.product(call, weights, v), higher, total, top


@triton.jit
def _first_needed(call, head, q, i, log_sums, lowest_levels, near, KEYS: tl.constexpr):
    """The block before which all keys together weigh under ε/2 of any query's sum. Zero where nothing is proved."""
    rate, position = tile.multipliers(call, head, i) * LOG2_E, tile.positions(call, i)
    real = i < call.queries
    if call.padding is not None:
        real &= tl.load(tile.places(call.padding, head, position)) == 0
    q_norm = tl.sqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)) * 1.001  # for rounding
    best = q_norm * tl.load(tile.places(call.key_norm, tile.of_keys(head), 0)) * tl.abs(call.scale * LOG2_E)
    excess, terms = best - log_sums - LOG2_HALF_EPSILON, (position + 1).to(tl.float32)
    if call.KIND == SLOPE:
        rate *= tl.load(tile.places(call.bias, head, 0))
        reach = (excess + tl.log2(tl.minimum(terms, 1 + 1 / rate * LOG2_E))) / rate
        proved = (rate > 0) & (tile.multipliers(call, head, i) > 0) & (tl.abs(reach) < terms)
        first = tl.where(proved, position - tl.where(proved, reach, 0.0).to(tl.int32), 0)
        return tl.min(tl.where(real, first, call.keys)) // KEYS
    else:
        enough = tl.load(tile.places(call.bias, head, position)) + ((excess + tl.log2(terms)) / rate).to(tl.float64)
        enough = tl.where((rate > 0) & (tl.abs(enough) < INFINITY), enough, INFINITY)
        return _blocks_above(lowest_levels, head, tl.max(tl.where(real, enough, -INFINITY)), near, KEYS)


@triton.jit
def _blocks_above(lowest_levels, head, level, most, KEYS: tl.constexpr):
    """How many of the first blocks have only higher levels, by bisection."""
    least = most * 0
    while least < most:
        middle = (least + most + 1) // 2
        above = tl.load(tile.places(lowest_levels, head, middle * KEYS - 1)) > level
        least, most = tl.where(above, middle, least), tl.where(above, most, middle - 1)
    return least
