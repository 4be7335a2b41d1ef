"""A block of queries and its scores for one block of keys, which all three kernels compute in the same way.

Tiles are queries × keys. `i` holds places among the queries, and `j` among the keys. Scores are in bits.
`call` is launch.py's `Arguments`, and `head` is (batch, head, key head).
"""

import triton
import triton.language as tl

NO_BIAS, SLOPE, DECAY, TABLE = (tl.constexpr(kind) for kind in range(4))
LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))


@triton.jit
def task(call, blocks):
    """This program's head and block. The last heads and blocks have the most work, so they start first."""
    left = tl.num_programs(0) - 1 - tl.program_id(0)
    batch, head = (left // blocks % call.batch).to(tl.int64), (left // blocks // call.batch).to(tl.int64)
    return (batch, head, head // call.group), left % blocks


@triton.jit
def places(view, head, at):
    return view.data + head[0] * view.batch + head[1] * view.head + at * view.row


@triton.jit
def of_keys(head):
    return head[0], head[2], head[2]


@triton.jit
def _rows(call, view, head, first, end, ROWS: tl.constexpr):
    rows, d = tl.arange(0, ROWS)[:, None], tl.arange(0, call.WIDTH)[None, :]
    return places(view, head, tl.cast(first, tl.int64)) + (rows * view.row + d), (first + rows < end) & (d < call.SIZE)


@triton.jit
def load_rows(call, view, head, first, end, ROWS: tl.constexpr):
    """(ROWS, WIDTH), with zeros past the row `end` and the head's size."""
    pointers, inside = _rows(call, view, head, first, end, ROWS)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def store_rows(call, view, head, first, end, values):
    pointers, inside = _rows(call, view, head, first, end, values.shape[0])
    tl.store(pointers, values.to(view.data.dtype.element_ty), inside)


@triton.jit
def product(call, a, b):
    return tl.dot(a.to(b.dtype), b, input_precision=call.PRECISION)


@triton.jit
def positions(call, i):
    """Of queries among the keys. Rows past the end repeat the last query."""
    return tl.minimum(i, call.queries - 1) + (call.keys - call.queries)


@triton.jit
def by_query(call, view, head, i):
    return tl.load(places(view, head, tl.minimum(i, call.queries - 1)))


@triton.jit
def multipliers(call, head, i):
    if call.multiplier is None:
        return tl.full(i.shape, 1.0, tl.float32)
    else:
        return by_query(call, call.multiplier, head, i)


@triton.jit
def first_visible(call, head, i):
    first = tl.maximum(positions(call, i) + 1 - call.window, 0)
    if call.starts is not None:
        first = tl.maximum(first, by_query(call, call.starts, head, i))
    return first


@triton.jit
def _in_two(x):
    """A float64 as the sum of two float32, which are many times faster on most GPUs."""
    high = x.to(tl.float32)
    return high, tl.where(tl.abs(high) < INFINITY, (x - high.to(tl.float64)).to(tl.float32), 0.0)


@triton.jit
def distances(call, i, j):
    return positions(call, i)[:, None] - j[None, :]


@triton.jit
def bias(call, head, first_query, i, j):
    """In nats, without the multiplier."""
    if call.KIND == SLOPE:
        origin = positions(call, first_query)  # so that the tile needs no conversion from integers
        rows, columns = (positions(call, i) - origin).to(tl.float32), (origin - j).to(tl.float32)
        return -tl.load(places(call.bias, head, 0)) * (rows[:, None] + columns[None, :])
    elif call.KIND == DECAY:
        origin = tl.load(places(call.bias, head, positions(call, first_query)))
        own_high, own_low = _in_two(tl.load(places(call.bias, head, positions(call, i))) - origin)
        high, low = _in_two(origin - tl.load(places(call.bias, head, tl.minimum(j, call.keys - 1))))
        return (own_high[:, None] + high[None, :]) + (own_low[:, None] + low[None, :])
    else:
        return tl.load(places(call.bias, head, tl.maximum(distances(call, i, j), 0)))


@triton.jit
def scores(call, head, q, k, first_query, first_key, DIAGONAL: tl.constexpr):
    i, j = first_query + tl.arange(0, q.shape[0]), first_key + tl.arange(0, k.shape[0])
    tile = product(call, q, tl.trans(k)) * (call.scale * LOG2_E)
    if call.KIND != NO_BIAS:
        tile += (multipliers(call, head, i) * LOG2_E)[:, None] * bias(call, head, first_query, i, j)
    if DIAGONAL:
        tile = tl.where(j[None, :] <= positions(call, i)[:, None], tile, -INFINITY)
    if call.NARROWED:
        tile = tl.where(j[None, :] >= first_visible(call, head, i)[:, None], tile, -INFINITY)
    if call.padding is not None:
        tile = tl.where(tl.load(places(call.padding, head, j), j < call.keys, 1)[None, :] == 0, tile, -INFINITY)
    return tile


@triton.jit
def _scrambled(x):
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x7FEB352D
    x = (x ^ x >> 15) * 0x846CA68B
    return x ^ x >> 16


@triton.jit
def kept(call, head, i, j):
    """What dropout keeps: the C++ kernel's hash of the seed, head, query and key."""
    own = _scrambled(tl.load(call.seed.data) + head[0] * call.heads + head[1])
    rows = _scrambled(own + positions(call, i).to(tl.uint32))
    x = (rows[:, None] ^ _scrambled(tl.load(call.seed.data + 1) + j)[None, :]) * 0x7FEB352D
    return (x ^ x >> 15) * 0x846CA68B >= tl.cast(call.drop_below, tl.uint32)
