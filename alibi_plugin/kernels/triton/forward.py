"""The forward pass: an online softmax from the nearest keys backwards.

Triton can't pipeline a loop that may end at any step. So the nearest keys come first, their sum fixes how far back
the rest can matter, and a second loop covers just that.

A step of generation has too few queries to fill a GPU. Several programs then each find that reach, take one part of the
second loop, and leave it to `merge_parts`.
"""

import triton
import triton.language as tl

from alibi_plugin.kernels.triton import tile
from alibi_plugin.kernels.triton.arguments import decoded, key_count, query_count
from alibi_plugin.kernels.triton.tile import INFINITY, LOG2_E, SLOPE

LOG2_HALF_EPSILON = tl.constexpr(-25.0)  # one half for the keys that are never scored, one for the backward pass
LOWEST = tl.constexpr(-3.0e38)
REACH_ABOVE = tl.constexpr(512)  # keys; up to here, measuring them would take longer than reading them all


@triton.jit
def attend(call, results, key_norm, lowest_levels, parts, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """`key_norm` and `lowest_levels` are read only above REACH_ABOVE. `parts` is given for one block of queries."""
    if parts is None:
        head, block = tile.task(call, tl.cdiv(query_count(call), QUERIES))
        first_query = block * QUERIES
    else:
        head, part = tile.task(call, decoded(parts.number))
        first_query = part * 0
    i = first_query + tl.arange(0, QUERIES)
    q = tile.load_rows(call, call.q, head, first_query, query_count(call), QUERIES)
    out = tl.zeros((QUERIES, call.WIDTH), tl.float32)
    peak, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)

    earliest = tile.first_visible(call, head, first_query) // KEYS
    near = tl.maximum(earliest, tile.positions(call, first_query) // KEYS - 1)
    for index in range(near, tile.positions(call, first_query + QUERIES - 1) // KEYS + 1):
        out, peak, total, _ = _accumulate(call, head, q, first_query, index * KEYS, out, peak, total, KEYS, True)
    if key_norm is not None:  # noqa: SIM102  # decided when compiling, unlike the next
        if decoded(call.window) > REACH_ABOVE:
            needed = _first_needed(call, head, q, i, peak + tl.log2(total), key_norm, lowest_levels, near, KEYS)
            earliest = tl.minimum(near, tl.maximum(earliest, needed))

    latest, steps = near - 1, near - earliest
    if parts is not None:
        share = tl.cdiv(steps, decoded(parts.number))
        latest, steps = latest - part * share, tl.minimum(share, steps - part * share)
        out, total = tl.where(part == 0, out, 0.0), tl.where(part == 0, total, 0.0)
    used = tl.zeros((QUERIES,), tl.int32) + near
    negligible = 2.0**LOG2_HALF_EPSILON / (tl.maximum(steps, 1) * KEYS)  # of a query's sum, for each key
    for back in range(steps):
        index = latest - back
        out, peak, total, top = _accumulate(call, head, q, first_query, index * KEYS, out, peak, total, KEYS, False)
        used = tl.where(tl.exp2(top - peak) <= total * negligible, used, index)
    if key_norm is not None and parts is None:
        earliest = tl.where(decoded(call.window) > REACH_ABOVE, tl.min(used), earliest)

    out *= call.boost
    if parts is None:  # noqa: SIM114  # decided when compiling, unlike the next
        _store(call, results, head, first_query, out, peak, total)
    elif decoded(parts.number) == 1:
        _store(call, results, head, first_query, out, peak, total)
    else:
        tile.store_rows(call, parts.out, head, part * QUERIES, None, out)
        tl.store(tile.places(parts.peaks, head, part * QUERIES + i), peak)
        tl.store(tile.places(parts.totals, head, part * QUERIES + i), total)
    tl.store(tile.places(results.firsts, head, i), earliest * KEYS, i < query_count(call))


@triton.jit
def merge_parts(call, results, parts, QUERIES: tl.constexpr):
    head, _ = tile.task(call, 1)
    out = tl.zeros((QUERIES, call.WIDTH), tl.float32)
    peak, total = tl.full((QUERIES,), LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    for part in range(decoded(parts.number)):
        rows = part * QUERIES + tl.arange(0, QUERIES)
        own_peak = tl.load(tile.places(parts.peaks, head, rows))
        higher = tl.maximum(peak, own_peak)
        shrink, weight = tl.exp2(peak - higher), tl.exp2(own_peak - higher)
        own_out = tile.load_rows(call, parts.out, head, part * QUERIES, None, QUERIES)
        out = out * shrink[:, None] + own_out * weight[:, None]
        peak, total = higher, total * shrink + tl.load(tile.places(parts.totals, head, rows)) * weight
    _store(call, results, head, 0, out, peak, total)


@triton.jit
def measure_keys(call, key_norm, KEYS: tl.constexpr):
    """`largest_key_norm` in one pass. `key_norm` starts as zeros."""
    head, block = tile.task(call, tl.cdiv(key_count(call), KEYS))
    head = head[0], head[1], head[1]  # this kernel is launched for each key head
    k = tile.load_rows(call, call.k, head, block * KEYS, key_count(call), KEYS).to(tl.float32)
    v = tile.load_rows(call, call.v, head, block * KEYS, key_count(call), KEYS).to(tl.float32)
    squares = tl.sum(k * k + 0 * v, 1)
    largest = tl.max(tl.where(squares < INFINITY, squares, INFINITY))
    tl.atomic_max(tile.places(key_norm, head, 0), tl.sqrt(largest), sem="relaxed")


@triton.jit
def _accumulate(call, head, q, first_query, first_key, out, peak, total, KEYS: tl.constexpr, DIAGONAL: tl.constexpr):
    end = key_count(call) if DIAGONAL else None
    k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, end, KEYS)
    scores = tile.scores(call, head, q, k, first_query, first_key, DIAGONAL, False)
    top = tl.max(scores, 1)
    higher = tl.maximum(peak, top)
    weights, shrink = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
    total = total * shrink + tl.sum(weights, 1)
    if call.seed is not None:
        i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, KEYS)
        weights = tl.where(tile.kept(call, head, i, j, False), weights, 0.0)
    v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, end, KEYS)
    return tile.product(call, weights, v, out * shrink[:, None]), higher, total, top


@triton.jit
def _store(call, results, head, first_query, out, peak, total):
    """A query that sees no key gives zeros, and a log-sum that makes all its weights zero in the backward pass."""
    i = first_query + tl.arange(0, out.shape[0])
    tile.store_rows(
        call, results.out, head, first_query, query_count(call), out * tl.where(total == 0, 0.0, 1 / total)[:, None]
    )
    log_sums = tl.where(total == 0, INFINITY, peak + tl.log2(total))
    tl.store(tile.places(results.log_sums, head, i), log_sums, i < query_count(call))


@triton.jit
def _first_needed(call, head, q, i, log_sums, key_norm, lowest_levels, near, KEYS: tl.constexpr):
    """The block before which all keys together weigh under ε/2 of any query's sum. Zero where nothing is proved."""
    rate, position = tile.multipliers(call, head, i) * LOG2_E, tile.positions(call, i)
    real = i < query_count(call)
    if call.padding is not None:
        real &= tl.load(tile.places(call.padding, head, position)) == 0
    q_norm = tl.sqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)) * 1.001  # for rounding
    best = q_norm * tl.load(tile.places(key_norm, tile.of_keys(head), 0)) * tl.abs(call.scale * LOG2_E)
    excess, terms = best - log_sums - LOG2_HALF_EPSILON, (position + 1).to(tl.float32)
    if call.KIND == SLOPE:
        rate *= tl.load(tile.places(call.bias, head, 0))
        reach = (excess + tl.log2(tl.minimum(terms, 1 + 1 / rate * LOG2_E))) / rate
        proved = (rate > 0) & (tile.multipliers(call, head, i) > 0) & (tl.abs(reach) < terms)
        first = tl.where(proved, position - tl.where(proved, reach, 0.0).to(tl.int32), 0)
        return tl.min(tl.where(real, first, key_count(call))) // KEYS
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
