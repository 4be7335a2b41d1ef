// A block of queries and its scores for one block of keys, which both passes compute in the same way.
//
// A tile is keys × queries, with the queries along the vector lanes, so a softmax needs no sum across lanes.
// j counts a tile's keys and i its queries. Scores are in bits: exp2 is cheaper than exp.
#pragma once

#include <tuple>

#include "call.h"

struct KeyBlock {
    int index, first, count;
    bool diagonal;  // these keys are the queries' own
};

// Dropout is a hash of the seed, head, query and key, so no mask is stored. The Triton kernel has the same one.
inline uint32_t scrambled(uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352du;
    x = (x ^ x >> 15) * 0x846ca68bu;
    return x ^ x >> 16;
}

class Tile {
   public:
    const Call& call;
    Head head;
    int query, position, count, lanes;  // the first query's place among queries and among keys; the block's size
    int earliest;                       // the first key that any of them sees
    float multiplier[BLOCK];
    int32_t real[BLOCK];  // true for queries that exist and are not padding
    Buffer q_rows, q_lanes, scores;
    const float* k_rows;

    explicit Tile(const Call& call)
        : call(call),
          q_rows(BLOCK * call.width()),
          q_lanes(BLOCK * call.width()),
          scores(BLOCK * BLOCK),
          k_scratch(BLOCK * call.width()),
          v_scratch(BLOCK * call.width()),
          column(call.width()) {}

    void take_queries(const Head& of, int block) {
        head = of, query = block * BLOCK, position = call.past() + query;
        count = std::min<int>(BLOCK, call.queries - query), lanes = whole_vectors(count);
        to_lanes(call.q, call.scale * LOG2_E, q_rows, q_lanes);
        for (int i = 0; i < lanes; ++i) describe_query(i, std::min(i, count - 1));
        earliest = *std::min_element(start, start + count), latest_start = *std::max_element(start, start + count);
    }

    // Copies this block's rows of x, and turns them to D × queries.
    void to_lanes(const View& x, float factor, float* rows, float* turned) const {
        call.copy_rows(x, head.batch, head.head, query, count, rows);
        std::fill(rows + count * call.width(), rows + lanes * call.width(), 0.f);
        transpose(rows, call.width(), lanes, call.width(), factor, turned, BLOCK);
    }

    void from_lanes(const float* turned, float factor, float* rows, const View& x) const {
        transpose(turned, BLOCK, call.width(), lanes, 1, rows, call.width());
        call.write_rows(rows, factor, x, head, query, count);
    }

    KeyBlock own_keys() const { return {call.block_of(position), position, count, true}; }

    // Empty where the queries see no further.
    KeyBlock keys_of(int block) const {
        if (block == call.block_of(position)) return own_keys();
        int first = std::max(earliest, call.block_start(block));
        return {block, first, std::max(0, call.block_start(block + 1) - first), false};
    }

    void score(const KeyBlock& keys) {
        k_rows = call.rows(call.k, head.batch, head.key_head, keys.first, keys.count, k_scratch);
        keys_times_lanes(keys, k_rows, q_lanes, scores);
        if (call.kind != NO_BIAS) add_bias(keys);
        if (keys.diagonal || keys.first < latest_start || call.padding) hide(keys);
        for (int j = 0; call.dropout && j < keys.count; ++j) key_noise[j] = scrambled(seed(1) + keys.first + j);
    }

    const float* v_rows(const KeyBlock& keys) {
        return call.rows(call.v, head.batch, head.key_head, keys.first, keys.count, v_scratch);
    }

    // How many of the keys are computed for the queries from i on: the diagonal's upper strips are left out.
    int computed(const KeyBlock& keys, int i) const {
        return keys.diagonal ? std::min(keys.count, (i / STRIP + 1) * STRIP) : keys.count;
    }

    Ints kept(int j, int i) const {
        Bits x = (load<Bits>(query_noise + i) ^ key_noise[j]) * 0x7feb352du;
        return (x ^ x >> 15) * 0x846ca68bu >= drop_below;
    }

    // Calls `use(i, bias)` for each vector of queries, where `bias(j)` is their bias for key j, in nats.
    template <class Use>
    void with_bias(const KeyBlock& keys, Use use) {
        if (call.kind == SLOPE) with_slope(keys, use);
        else if (call.kind == DECAY) with_decay(keys, use);
        else with_table(keys, use);
    }

    Floats distances(int key, int i) const {
        Floats lane;
        for (int each = 0; each < LANES; ++each) lane[each] = each;
        return lane + float(position + i - key);
    }

    float slope() const { return call.bias.at(head, 0); }
    double level(int key) const { return call.bias.at<double>(head, key); }

    // The queries' levels less `other`. Each is held as two floats, so that the difference loses nothing.
    Floats levels_above(double other, int i) const {
        auto [high, low] = in_two(level(position) - other);
        return (load(level_high + i) + high) + (load(level_low + i) + low);
    }

    // The distance of entry 0 in a tile's part of a table, of which key j and query i use entry BLOCK − 1 − j + i.
    int table_origin(const KeyBlock& keys) const { return position - keys.first - (BLOCK - 1); }

    // tile = rows · turned: keys × queries, summed over D.
    void keys_times_lanes(const KeyBlock& keys, const float* rows, const float* turned, float* tile) const {
        int width = call.width(), size = call.size;
        if (call.queries == 1) return keys_times_column(keys, rows, turned, tile);
        in_strips(keys, [&](int j, int n, int i) {
            float* to = tile + j * BLOCK + i;
            Product{rows + j * width, width, 1, turned + i, BLOCK, to, BLOCK, n, size, lanes - i, false}.run();
        });
    }

    // turned += rowsᵀ · tile: D × queries, summed over keys.
    void add_to_lanes(const KeyBlock& keys, const float* rows, const float* tile, float* turned) const {
        int width = call.width(), size = call.size;
        if (call.queries == 1) return add_to_column(keys, rows, tile, turned);
        in_strips(keys, [&](int j, int n, int i) {
            const float* from = tile + j * BLOCK + i;
            Product{rows + j * width, 1, width, from, BLOCK, turned + i, BLOCK, size, n, lanes - i, true}.run();
        });
    }

    // sums += tile · rows: keys × D, summed over queries.
    void add_to_keys(const KeyBlock& keys, const float* tile, const float* rows, float* sums) const {
        int width = call.width();
        in_strips(keys, [&](int j, int n, int i) {
            const float* from = tile + j * BLOCK + i;
            Product{from, BLOCK, 1, rows + i * width, width, sums + j * width, width, n, count - i, width, true}.run();
        });
    }

   private:
    static constexpr int STRIP = 16;
    Buffer k_scratch, v_scratch;
    mutable Buffer column;  // one query's D values
    int32_t start[BLOCK], latest_start;
    float level_high[BLOCK], level_low[BLOCK];
    uint32_t query_noise[BLOCK], key_noise[BLOCK];
    const uint32_t drop_below = call.dropout * 0x1p32;

    uint32_t seed(int half) const { return call.seed.at<int64_t>(0, 0, half); }
    bool is_padding(int key) const { return call.padding && call.padding.at<bool>(head, key); }

    static std::pair<float, float> in_two(double x) {
        float high = x;
        return {high, std::isfinite(high) ? x - high : 0};
    }

    // Lanes past the block's end repeat its last query.
    void describe_query(int lane, int i) {
        real[lane] = lane == i && !is_padding(position + i) ? -1 : 0;
        start[lane] = call.first_visible(head, query + i);
        multiplier[lane] = call.multiplier ? call.multiplier.at(head, query + i) : 1;
        if (call.kind == DECAY)
            std::tie(level_high[lane], level_low[lane]) = in_two(level(position + i) - level(position));
        if (call.dropout) query_noise[lane] = scrambled(scrambled(seed(0) + head.index) + position + i);
    }

    // A step of generation has one query, which would leave all other lanes idle. So these two put D along the lanes,
    // and read the rows in the order of the memory.
    void keys_times_column(const KeyBlock& keys, const float* rows, const float* turned, float* tile) const {
        int width = call.width();
        for (int d = 0; d < width; ++d) column[d] = turned[d * BLOCK];
        for (int j = 0; j < keys.count; ++j) {
            Floats sum{};
            for (int d = 0; d < width; d += LANES) sum += load(rows + j * width + d) * load(column + d);
            store(tile + j * BLOCK, Floats{total(sum)});
        }
    }

    void add_to_column(const KeyBlock& keys, const float* rows, const float* tile, float* turned) const {
        int width = call.width();
        column.clear();
        for (int j = 0; j < keys.count; ++j) {
            Floats weight = splat(tile[j * BLOCK]);
            for (int d = 0; d < width; d += LANES) store(column + d, load(column + d) + weight * load(rows + j * width + d));
        }
        for (int d = 0; d < call.size; ++d) turned[d * BLOCK] += column[d];
    }

    // Calls `use(first key, keys, first query)` for each rectangle that is computed.
    template <class Use>
    void in_strips(const KeyBlock& keys, Use use) const {
        if (!keys.diagonal) return use(0, keys.count, 0);
        for (int j = 0; j < keys.count; j += STRIP) use(j, std::min(STRIP, keys.count - j), j);
    }

    void add_bias(const KeyBlock& keys) {
        with_bias(keys, [&](int i, auto bias) {
            Floats factor = load(multiplier + i) * LOG2_E;
            float* column = scores + i;
            for (int j = 0, end = computed(keys, i); j < end; ++j)
                store(column + j * BLOCK, load(column + j * BLOCK) + factor * bias(j));
        });
    }

    void hide(const KeyBlock& keys) {
        for (int i = 0; i < lanes; i += LANES) {
            Ints first = load<Ints>(start + i) - keys.first;
            Ints last = __builtin_convertvector(distances(position, i), Ints) + (position - keys.first);
            float* column = scores + i;
            for (int j = 0, end = computed(keys, i); j < end; ++j)
                store(column + j * BLOCK, first > j || last < j ? splat(-INFINITY) : load(column + j * BLOCK));
        }
        for (int j = 0; call.padding && j < keys.count; ++j)
            if (is_padding(keys.first + j)) std::fill_n(scores + j * BLOCK, lanes, -INFINITY);
    }

    template <class Use>
    void with_slope(const KeyBlock& keys, Use use) const {
        for (int i = 0; i < lanes; i += LANES)
            use(i, [rate = -slope(), first = distances(keys.first, i)](int j) { return rate * (first - float(j)); });
    }

    template <class Use>
    void with_decay(const KeyBlock& keys, Use use) const {
        float high[BLOCK], low[BLOCK];
        for (int j = 0; j < keys.count; ++j)
            std::tie(high[j], low[j]) = in_two(level(position) - level(keys.first + j));
        for (int i = 0; i < lanes; i += LANES) {
            Floats own_high = load(level_high + i), own_low = load(level_low + i);
            use(i, [&](int j) { return (own_high + high[j]) + (own_low + low[j]); });
        }
    }

    template <class Use>
    void with_table(const KeyBlock& keys, Use use) const {
        float part[2 * BLOCK];
        for (int entry = 0, origin = table_origin(keys); entry < BLOCK + lanes; ++entry)
            part[entry] = call.bias.at(head, std::clamp<int>(origin + entry, 0, call.keys - 1));
        for (int i = 0; i < lanes; i += LANES) use(i, [&](int j) { return load(part + BLOCK - 1 - j + i); });
    }
};
