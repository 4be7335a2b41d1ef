"""The backward pass: one kernel for the queries' gradients, and then one for the keys' and values'."""

import triton
import triton.language as tl

from alibi_plugin.kernels.triton import tile
from alibi_plugin.kernels.triton.arguments import key_count, query_count
from alibi_plugin.kernels.triton.tile import DECAY, INFINITY, LOG2_E, SLOPE, TABLE

STRETCH = tl.constexpr(128)  # keys that share an entry of `ends`; no block of keys is larger


@triton.jit
def differentiate_queries(call, results, given, grads, means, ends, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Also leaves two things for the next kernel.

    `means` gets upstream · out, the weighted mean of upstream · v. `ends`, which starts as zeros, gets for each stretch
    of keys the query from which on none uses it.
    """
    head, block = tile.task(call, tl.cdiv(query_count(call), QUERIES))
    first_query = block * QUERIES
    i = first_query + tl.arange(0, QUERIES)
    inside = i < query_count(call)
    q = tile.load_rows(call, call.q, head, first_query, query_count(call), QUERIES)
    upstream = tile.load_rows(call, given.grad_out, head, first_query, query_count(call), QUERIES)
    log_sums = tl.load(tile.places(results.log_sums, head, i), inside, INFINITY)
    earliest = tl.min(tile.by_query(call, results.firsts, head, i)) // KEYS * KEYS
    latest = tile.positions(call, first_query + QUERIES - 1)
    _note_use(ends, head, earliest, latest, tl.minimum(first_query + QUERIES, query_count(call)))
    if grads.grad_bias is None and grads.grad_by_query is None and grads.grad_multiplier is None:
        out = tile.load_rows(call, results.out, head, first_query, query_count(call), QUERIES)
        mean = tl.sum(out.to(tl.float32) * upstream.to(tl.float32), 1)
    else:  # a bias's gradient sums terms that nearly cancel, and would suffer from the rounded output
        mean = _exact_mean(call, head, q, upstream, log_sums, first_query, earliest, KEYS)
    if given.grad_log_sums is not None:  # each score then gains its weight times that gradient
        mean -= LOG2_E * tile.by_query(call, given.grad_log_sums, head, i)
    tl.store(tile.places(means, head, i), mean, inside)

    grad_q = tl.zeros((QUERIES, call.WIDTH), tl.float32)
    grad_own, grad_multiplier = tl.zeros((QUERIES,), tl.float64), tl.zeros((QUERIES,), tl.float64)
    for first_key in range(earliest, latest + 1, KEYS):
        j = first_key + tl.arange(0, KEYS)
        k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, key_count(call), KEYS)
        v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, key_count(call), KEYS)
        _, grad = _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key, False)
        grad_q = tile.product(call, grad, k, grad_q)
        if grads.grad_multiplier is not None:  # a table may hold −∞
            bias = tile.bias(call, head, first_query, i, j, tl.full((QUERIES,), 1.0, tl.float32), False)
            grad_multiplier += tl.sum(tl.where(grad == 0, 0.0, grad * bias), 1)
        if grads.grad_by_query is not None:
            grad_own += tl.sum(
                grad * -tile.distances(call, first_query, i, j, False) if call.KIND == SLOPE else grad, 1
            )
        if call.KIND == TABLE and grads.grad_bias is not None:
            _add_to_table(call, head, grads.grad_bias, grad * tile.multipliers(call, head, i)[:, None], i, first_key)

    tile.store_rows(call, grads.grad_q, head, first_query, query_count(call), grad_q * call.scale)
    if grads.grad_multiplier is not None:
        tl.store(tile.places(grads.grad_multiplier, head, i), grad_multiplier, inside)
    if grads.grad_by_query is not None:
        tl.store(tile.places(grads.grad_by_query, head, i), grad_own * tile.multipliers(call, head, i), inside)


@triton.jit
def differentiate_keys(call, results, given, grads, means, ends, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Its tiles are turned, so that each warp holds some keys' gradients from start to end."""
    head, block = tile.task(call, tl.cdiv(key_count(call), KEYS))
    first_key = block * KEYS
    k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, key_count(call), KEYS)
    v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, key_count(call), KEYS)

    grad_k, grad_v = tl.zeros((KEYS, call.WIDTH), tl.float32), tl.zeros((KEYS, call.WIDTH), tl.float32)
    grad_levels = tl.zeros((KEYS,), tl.float64)
    earliest = tl.maximum(first_key - (key_count(call) - query_count(call)), 0) // QUERIES * QUERIES
    for first_query in range(earliest, tl.load(tile.places(ends, head, first_key // STRETCH)), QUERIES):
        i = first_query + tl.arange(0, QUERIES)
        q = tile.load_rows(call, call.q, head, first_query, query_count(call), QUERIES)
        upstream = tile.load_rows(call, given.grad_out, head, first_query, query_count(call), QUERIES)
        log_sums = tl.load(tile.places(results.log_sums, head, i), i < query_count(call), INFINITY)
        mean = tl.load(tile.places(means, head, i), i < query_count(call), 0.0)
        weights, grad = _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key, True)
        grad_v = tile.product(call, weights, upstream, grad_v)
        grad_k = tile.product(call, grad, q, grad_k)
        if call.KIND == DECAY and grads.grad_bias is not None:
            grad_levels -= tl.sum(grad * tile.multipliers(call, head, i)[None, :], 1)

    tile.store_rows(call, grads.grad_k, head, first_key, key_count(call), grad_k * call.scale)
    tile.store_rows(call, grads.grad_v, head, first_key, key_count(call), grad_v)
    if call.KIND == DECAY and grads.grad_bias is not None:
        j = first_key + tl.arange(0, KEYS)
        tl.store(tile.places(grads.grad_bias, head, j), grad_levels, j < key_count(call))


@triton.jit
def _note_use(ends, head, first_key, last_key, end):
    """A maximum is the same in any order, so runs repeat exactly."""
    for first in range(first_key // STRETCH, last_key // STRETCH + 1, 32):
        stretches = first + tl.arange(0, 32)
        tl.atomic_max(tile.places(ends, head, stretches), end, stretches <= last_key // STRETCH, sem="relaxed")


@triton.jit
def _exact_mean(call, head, q, upstream, log_sums, first_query, earliest, KEYS: tl.constexpr):
    mean, zeros = tl.zeros_like(log_sums), tl.zeros_like(log_sums)
    for first_key in range(earliest, tile.positions(call, first_query + q.shape[0] - 1) + 1, KEYS):
        k = tile.load_rows(call, call.k, tile.of_keys(head), first_key, key_count(call), KEYS)
        v = tile.load_rows(call, call.v, tile.of_keys(head), first_key, key_count(call), KEYS)
        _, grad = _through_softmax(call, head, q, k, v, upstream, log_sums, zeros, first_query, first_key, False)
        mean += tl.sum(grad, 1)
    return mean


@triton.jit
def _through_softmax(call, head, q, k, v, upstream, log_sums, mean, first_query, first_key, TURNED: tl.constexpr):
    """The weights that met v, and the gradients of the scores."""
    scores = tile.scores(call, head, q, k, first_query, first_key, True, TURNED)
    weights, mean = tl.exp2(scores - tile.for_queries(log_sums, TURNED)), tile.for_queries(mean, TURNED)
    grad_weights = tile.pairs(call, upstream, v, TURNED)
    if call.seed is None:
        return weights, weights * (grad_weights - mean)
    else:
        i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, k.shape[0])
        factor = tl.where(tile.kept(call, head, i, j, TURNED), call.boost, 0.0)
        return weights * factor, weights * (grad_weights * factor - mean)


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
        exists = (entry >= 0) & (entry < key_count(call))
        tl.atomic_add(tile.places(table, head, entry), sums.to(tl.float64), exists, sem="relaxed")
