"""The backward pass: one kernel for the queries' gradients, and then one for the keys' and values'."""

import triton
import triton.language as tl

from alibi_plugin.kernels.triton import tile
from alibi_plugin.kernels.triton.tile import DECAY, INFINITY, SLOPE, TABLE


@triton.jit
def differentiate_queries(call, results, grad_out, grads, means, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Also leaves upstream · out in `means`: the weighted mean of upstream · v."""
    head, block = tile.task(call, tl.cdiv(call.queries, QUERIES))
    first_query = block * QUERIES
    i = first_query + tl.arange(0, QUERIES)
    inside = i < call.queries
    q = tile.load_rows(call, call.q, head, first_query, call.queries, QUERIES)
    upstream = tile.load_rows(call, grad_out, head, first_query, call.queries, QUERIES)
    log_sums = tl.load(tile.places(results.log_sums, head, i), inside, INFINITY)
    earliest = tl.min(tile.by_query(call, results.firsts, head, i)) // KEYS * KEYS
    if grads.grad_bias is None and grads.grad_by_query is None and grads.grad_multiplier is None:
        out = tile.load_rows(call, results.out, head, first_query, call.queries, QUERIES)
        mean = tl.sum(out.to(tl.float32) * upstream.to(tl.float32), 1)
    else:  # a bias's gradient sums terms that nearly cancel, and would suffer from the rounded output
        mean = _exact_mean(call, head, q, upstream, log_sums, first_query, earliest, KEYS)
    tl.store(tile.places(means, head, i), mean, inside)

    grad_q = tl.zeros((QUERIES, call.WIDTH), tl.float32)
    grad_own, grad_multiplier = tl.zeros((QUERIES,), tl.float64), tl.zeros((QUERIES,), tl.float64)
    for first_key in range(earliest, tile.positions(call, first_query + QUERIES - 1) + 1, KEYS):
        j = first_key + tl.arange(0, KEYS)
        k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, call.keys, KEYS)
        v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, call.keys, KEYS)
        _, grad = _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key)
        grad_q += tile.product(call, grad, k)
        if grads.grad_multiplier is not None:  # a table may hold −∞
            grad_multiplier += tl.sum(tl.where(grad == 0, 0.0, grad * tile.bias(call, head, first_query, i, j)), 1)
        if grads.grad_by_query is not None:
            grad_own += tl.sum(grad * -tile.distances(call, i, j) if call.KIND == SLOPE else grad, 1)
        if call.KIND == TABLE and grads.grad_bias is not None:
            _add_to_table(call, head, grads.grad_bias, grad * tile.multipliers(call, head, i)[:, None], i, first_key)

    tile.store_rows(call, grads.grad_q, head, first_query, call.queries, grad_q * call.scale)
    if grads.grad_multiplier is not None:
        tl.store(tile.places(grads.grad_multiplier, head, i), grad_multiplier, inside)
    if grads.grad_by_query is not None:
        tl.store(tile.places(grads.grad_by_query, head, i), grad_own * tile.multipliers(call, head, i), inside)


@triton.jit
def differentiate_keys(call, results, grad_out, grads, means, ends, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """`ends` has, for each block of keys, the query from which on none uses it."""
    head, block = tile.task(call, tl.cdiv(call.keys, KEYS))
    first_key = block * KEYS
    k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, call.keys, KEYS)
    v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, call.keys, KEYS)

    grad_k, grad_v = tl.zeros((KEYS, call.WIDTH), tl.float32), tl.zeros((KEYS, call.WIDTH), tl.float32)
    grad_levels = tl.zeros((KEYS,), tl.float64)
    earliest = tl.maximum(first_key - (call.keys - call.queries), 0) // QUERIES * QUERIES
    for first_query in range(earliest, tl.load(tile.places(ends, head, block)), QUERIES):
        i = first_query + tl.arange(0, QUERIES)
        q = tile.load_rows(call, call.q, head, first_query, call.queries, QUERIES)
        upstream = tile.load_rows(call, grad_out, head, first_query, call.queries, QUERIES)
        log_sums = tl.load(tile.places(results.log_sums, head, i), i < call.queries, INFINITY)
        mean = tl.load(tile.places(means, head, i), i < call.queries, 0.0)
        weights, grad = _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key)
        grad_v += tile.product(call, tl.trans(weights.to(q.dtype)), upstream)
        grad_k += tile.product(call, tl.trans(grad.to(q.dtype)), q)
        if call.KIND == DECAY and grads.grad_bias is not None:
            grad_levels -= tl.sum(grad * tile.multipliers(call, head, i)[:, None], 0)

    tile.store_rows(call, grads.grad_k, head, first_key, call.keys, grad_k * call.scale)
    tile.store_rows(call, grads.grad_v, head, first_key, call.keys, grad_v)
    if call.KIND == DECAY and grads.grad_bias is not None:
        j = first_key + tl.arange(0, KEYS)
        tl.store(tile.places(grads.grad_bias, head, j), grad_levels, j < call.keys)


@triton.jit
def _exact_mean(call, head, q, upstream, log_sums, first_query, earliest, KEYS: tl.constexpr):
    mean, zeros = tl.zeros_like(log_sums), tl.zeros_like(log_sums)
    for first_key in range(earliest, tile.positions(call, first_query + q.shape[0] - 1) + 1, KEYS):
        k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, call.keys, KEYS)
        v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, call.keys, KEYS)
        mean += tl.sum(_through_softmax(call, head, q, k, v, upstream, log_sums, zeros, first_query, first_key)[1], 1)
    return mean


@triton.jit
def _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key):
    """The weights that met v, and the gradients of the scores."""
    weights = tl.exp2(tile.scores(call, head, q, k, first_query, first_key, True) - log_sums[:, None])
    grad_weights = tile.product(call, upstream, tl.trans(v))
    if call.seed is None:
        return weights, weights * (grad_weights - mean[:, None])
    else:
        i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, k.shape[0])
        factor = tl.where(tile.kept(call, head, i, j), call.boost, 0.0)
        return weights * factor, weights * (grad_weights * factor - mean[:, None])


@triton.jit
def _add_to_table(call, head, table, grad, i, first_key):
    """Turns each row so that a column holds a few whole diagonals, which needs far fewer atomic additions."""
    KEYS: tl.constexpr = grad.shape[1]
    columns = tl.arange(0, KEYS)
    source = tl.arange(0, grad.shape[0])[:, None] - columns[None, :]
    turned = tl.gather(grad, source & (KEYS - 1), 1)
    distance = tile.positions(call, tl.min(i)) - first_key + columns
    for wrap in tl.static_range(-1, (grad.shape[0] + KEYS - 1) // KEYS):
        sums = tl.sum(tl.where((source & -KEYS) == wrap * KEYS, turned, 0.0), 0)
        entry = distance + wrap * KEYS
        tl.atomic_add(tile.places(table, head, entry), sums.to(tl.float64), (entry >= 0) & (entry < call.keys))
