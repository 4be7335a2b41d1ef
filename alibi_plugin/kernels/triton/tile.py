"""A block of queries and its scores for one block of keys, which all the kernels compute in the same way.

Tiles are queries × keys, or keys × queries if TURNED. `i` holds places among the queries, and `j` among the keys.
Scores are in bits. `call` holds the `Arguments`, and `head` is (batch, head, key head).
"""

import triton
import triton.language as tl

from alibi_plugin.kernels.triton.arguments import decoded, key_count, query_count

NO_BIAS, SLOPE, DECAY, TABLE = (tl.constexpr(kind) for kind in range(4))
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def task(call, blocks):
    """This program's head and block. The last heads and blocks have the most work, so they start first."""
    left, batch_size = tl.num_programs(0) - 1 - tl.program_id(0), decoded(call.batch)
    batch, head = (left // blocks % batch_size).to(tl.int64), (left // blocks // batch_size).to(tl.int64)
    return (batch, head, head // call.group), left % blocks


@triton.jit
def places(line, head, at):
    return line.data + head[0] * decoded(line.batch) + head[1] * decoded(line.head) + at


@triton.jit
def of_keys(head):
    return head[0], head[2], head[2]


@triton.jit
def _rows(call, view, head, first, end, ROWS: tl.constexpr):
    rows, d = tl.arange(0, ROWS)[:, None], tl.arange(0, call.WIDTH)[None, :]
    start = view.data + head[0] * view.batch + head[1] * view.head + tl.cast(first, tl.int64) * view.row
    inside = d < call.SIZE
    if end is not None:
        inside = inside & (rows < end - first)
    return start + (rows * view.row + d), inside


@triton.jit
def load_rows(call, view, head, first, end, ROWS: tl.constexpr):
    """(ROWS, WIDTH), with zeros past the head's size and the row `end`, which is None if all the rows exist."""
    pointers, inside = _rows(call, view, head, first, end, ROWS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(call, view, head, first, end, values):
    pointers, inside = _rows(call, view, head, first, end, values.shape[0])
    tl.store(pointers, values.to(view.data.dtype.element_ty), inside)


@triton.jit
def product(call, a, b, plus=None):
    return tl.dot(a.to(b.dtype), b, plus, input_precision=call.PRECISION)


@triton.jit
def pairs(call, of_queries, of_keys, TURNED: tl.constexpr):
    """The tile of dot products. Tensor cores need at least 64 rows on an H100, and then no tile is transposed."""
    if TURNED:
        return product(call, of_keys, tl.trans(of_queries))
    else:
        return product(call, of_queries, tl.trans(of_keys))


@triton.jit
def for_queries(x, TURNED: tl.constexpr):
    """Spreads a number for each query over a tile."""
    if TURNED:
        return x[None, :]
    else:
        return x[:, None]


@triton.jit
def for_keys(x, TURNED: tl.constexpr):
    return for_queries(x, not TURNED)


@triton.jit
def positions(call, i):
    """Of queries among the keys. Rows past the end repeat the last query."""
    return tl.minimum(i, query_count(call) - 1) + (key_count(call) - query_count(call))


@triton.jit
def by_query(call, line, head, i):
    return tl.load(places(line, head, tl.minimum(i, query_count(call) - 1)))


@triton.jit
def multipliers(call, head, i):
    if call.multiplier is None:
        return tl.full(i.shape, 1.0, tl.float32)
    else:
        return by_query(call, call.multiplier, head, i)


@triton.jit
def first_visible(call, head, i):
    """It never falls from one query to the next."""
    first = tl.maximum(positions(call, i) + 1 - decoded(call.window), 0)
    if call.starts is not None:
        first = tl.maximum(first, by_query(call, call.starts, head, i))
    return first


@triton.jit
def _in_two(x):
    """A float64 as the sum of two float32, which are many times faster on most GPUs."""
    high = x.to(tl.float32)
    return high, tl.where(tl.abs(high) < INFINITY, (x - high.to(tl.float64)).to(tl.float32), 0.0)


@triton.jit
def distances(call, first_query, i, j, TURNED: tl.constexpr):
    """In float32. They are counted through the first query, so that no whole tile is converted from integers."""
    origin = positions(call, first_query)
    after, before = (positions(call, i) - origin).to(tl.float32), (origin - j).to(tl.float32)
    return for_queries(after, TURNED) + for_keys(before, TURNED)


@triton.jit
def bias(call, head, first_query, i, j, factors, TURNED: tl.constexpr):
    """In nats, times a factor for each query."""
    if call.KIND == SLOPE:
        rates = factors * -tl.load(places(call.bias, head, 0))
        return for_queries(rates, TURNED) * distances(call, first_query, i, j, TURNED)
    elif call.KIND == DECAY:
        origin = tl.load(places(call.bias, head, positions(call, first_query)))
        own_high, own_low = _in_two(tl.load(places(call.bias, head, positions(call, i))) - origin)
        high, low = _in_two(origin - tl.load(places(call.bias, head, tl.minimum(j, key_count(call) - 1))))
        highs = for_queries(own_high, TURNED) + for_keys(high, TURNED)
        return for_queries(factors, TURNED) * (highs + (for_queries(own_low, TURNED) + for_keys(low, TURNED)))
    else:
        distance = for_queries(positions(call, i), TURNED) - for_keys(j, TURNED)
        return for_queries(factors, TURNED) * tl.load(places(call.bias, head, tl.maximum(distance, 0)))


@triton.jit
def scores(call, head, q, k, first_query, first_key, DIAGONAL: tl.constexpr, TURNED: tl.constexpr):
    """Without DIAGONAL, all the keys must precede all the queries."""
    i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, k.shape[0])
    tile = pairs(call, q, k, TURNED) * (call.scale * LOG2_E)
    if call.KIND != NO_BIAS:
        tile += bias(call, head, first_query, i, j, multipliers(call, head, i) * LOG2_E, TURNED)
    if DIAGONAL:
        tile = tl.where(for_keys(j, TURNED) <= for_queries(positions(call, i), TURNED), tile, -INFINITY)
    if call.NARROWED:
        tile = tl.where(for_keys(j, TURNED) >= for_queries(first_visible(call, head, i), TURNED), tile, -INFINITY)
    if call.padding is not None:
        padded = tl.load(places(call.padding, head, j), j < key_count(call), 1)
        tile = tl.where(for_keys(padded, TURNED) == 0, tile, -INFINITY)
    return tile


@triton.jit
def _scrambled(x):
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def kept(call, head, i, j, TURNED: tl.constexpr):
    """What dropout keeps: the C++ kernel's hash of the seed, head, query and key."""
    own = _scrambled(tl.load(call.seed.data) + head[0] * call.heads + head[1])
    queries, keys = _scrambled(own + positions(call, i).to(tl.uint32)), _scrambled(tl.load(call.seed.data + 1) + j)
    x = (for_queries(queries, TURNED) ^ for_keys(keys, TURNED)) * 0x7FEB352D
    return (x ^ x >> 15) * 0x846CA68B >= decoded(call.drop_below).to(tl.uint32)
