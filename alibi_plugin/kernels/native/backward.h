// The backward pass, which computes the weights again, for the keys that the forward pass used.
#pragma once

#include "tile.h"

// What one task does for a head: the tiles within these blocks, for the queries' gradients, the keys', or both.
struct Share {
    int first_query_block, end_query_block, first_key_block, end_key_block;
    bool for_queries, for_keys;
};

class Backward {
   public:
    explicit Backward(const Call& call, int key_blocks)
        : call(call),
          tile(call),
          upstream_rows(BLOCK * call.width()),
          upstream_lanes(BLOCK * call.width()),
          scratch(BLOCK * call.width()),
          grad_q(BLOCK * call.width()),
          grad_scores(BLOCK * BLOCK),
          grad_k(int64_t(key_blocks) * BLOCK * call.width()),
          grad_v(int64_t(key_blocks) * BLOCK * call.width()) {}

    void differentiate(const Head& head, const Share& task) {
        share = task, first_key = call.block_start(share.first_key_block);
        if (share.for_keys) grad_k.clear(), grad_v.clear();
        for (int block = share.first_query_block; block < share.end_query_block; ++block)
            differentiate_block(head, block);
        if (!share.for_keys) return;
        int count = std::min<int>(call.keys, call.block_start(share.end_key_block)) - first_key;
        call.write_rows(grad_k, call.scale, call.grad_k, head, first_key, count);
        call.write_rows(grad_v, 1, call.grad_v, head, first_key, count);
    }

   private:
    const Call& call;
    Tile tile;
    Share share;
    int first_key;
    Buffer upstream_rows, upstream_lanes, scratch, grad_q, grad_scores, grad_k, grad_v;
    float log_sum[BLOCK], mean_upstream[BLOCK];  // the latter is upstream · out: the weighted mean of upstream · v

    void differentiate_block(const Head& head, int block) {
        int nearest = std::min(share.end_key_block - 1, call.block_of(call.past() + block * BLOCK));
        int farthest = std::max(share.first_key_block, call.block_of(call.firsts.at<int32_t>(head, block * BLOCK)));
        if (nearest < farthest) return;
        begin(head, block);
        for (int index = nearest; index >= farthest; --index) differentiate_tile(tile.keys_of(index));
        if (share.for_queries) tile.from_lanes(grad_q, call.scale, scratch, call.grad_q);
    }

    void begin(const Head& head, int block) {
        tile.take_queries(head, block);
        tile.to_lanes(call.grad_out, 1, upstream_rows, upstream_lanes);
        grad_q.clear();
        const float* out = call.rows(call.out, head.batch, head.head, tile.query, tile.count, scratch);
        std::fill_n(log_sum, BLOCK, INFINITY), std::fill_n(mean_upstream, BLOCK, 0.f);
        for (int i = 0, width = call.width(); i < tile.count; ++i) {
            Floats products{};
            for (int at = i * width; at < (i + 1) * width; at += LANES)
                products += load(out + at) * load(upstream_rows + at);
            mean_upstream[i] = total(products), log_sum[i] = call.log_sums.at(head, tile.query + i);
            // Each score then gains its weight times that gradient.
            if (call.grad_log_sums) mean_upstream[i] -= LOG2_E * call.grad_log_sums.at(head, tile.query + i);
        }
    }

    void differentiate_tile(const KeyBlock& keys) {
        tile.score(keys);
        tile.keys_times_lanes(keys, tile.v_rows(keys), upstream_lanes, grad_scores);
        call.dropout ? through_softmax<true>(keys) : through_softmax<false>(keys);
        if (share.for_queries) {
            tile.add_to_lanes(keys, tile.k_rows, grad_scores, grad_q);
            if (call.grad_multiplier) add_multiplier_gradient(keys);
            if (call.grad_by_query) add_decay_gradient_by_query(keys);
        }
        if (share.for_keys) {
            int64_t offset = int64_t(keys.first - first_key) * call.width();
            tile.add_to_keys(keys, tile.scores, upstream_rows, grad_v + offset);
            tile.add_to_keys(keys, grad_scores, tile.q_rows, grad_k + offset);
            if (call.grad_bias) call.kind == DECAY ? add_decay_gradient_by_key(keys) : add_table_gradient(keys);
        }
    }

    // Turns the scores into the weights that met v, and the weights' gradients into the scores'.
    template <bool DROPS>
    void through_softmax(const KeyBlock& keys) {
        const Floats boost = splat(1 / (1 - call.dropout));
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats offset = load(log_sum + i), mean = load(mean_upstream + i);
            float *scores = tile.scores + i, *grads = grad_scores + i;
            for (int j = 0, end = tile.computed(keys, i); j < end; ++j) {
                Floats weights = power_of_two(load(scores + j * BLOCK) - offset);
                Floats factor = !DROPS ? splat(1) : tile.kept(j, i) ? boost : Floats{};
                store(scores + j * BLOCK, weights * factor);
                store(grads + j * BLOCK, weights * (load(grads + j * BLOCK) * factor - mean));
            }
        }
    }

    void add_by_query(const View& to, int i, Floats values) const {
        for (int lane = 0; lane < std::min(LANES, tile.count - i); ++lane)
            to.at<double>(tile.head, tile.query + i + lane) += values[lane];
    }

    void add_multiplier_gradient(const KeyBlock& keys) {
        tile.with_bias(keys, [&](int i, auto bias) {
            Floats sum{};
            for (int j = 0, end = tile.computed(keys, i); j < end; ++j) {
                Floats grad = load(grad_scores + j * BLOCK + i);
                sum += grad == 0 ? Floats{} : grad * bias(j);  // a table may hold −∞
            }
            add_by_query(call.grad_multiplier, i, sum);
        });
    }

    // For a query's own level the sum is zero on paper. Its rounding errors cancel those of the keys' levels.
    void add_decay_gradient_by_query(const KeyBlock& keys) {
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats sum{}, distances = tile.distances(keys.first, i);
            for (int j = 0, end = tile.computed(keys, i); j < end; ++j)
                sum += load(grad_scores + j * BLOCK + i) * (call.kind == SLOPE ? float(j) - distances : splat(1));
            add_by_query(call.grad_by_query, i, sum * load(tile.multiplier + i));
        }
    }

    // Calls `use(j, i, gradient of the bias)`.
    template <class Use>
    void with_bias_gradients(const KeyBlock& keys, Use use) {
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats multiplier = load(tile.multiplier + i);
            for (int j = 0, end = tile.computed(keys, i); j < end; ++j)
                use(j, i, multiplier * load(grad_scores + j * BLOCK + i));
        }
    }

    void add_decay_gradient_by_key(const KeyBlock& keys) {
        Floats sums[BLOCK] = {};
        with_bias_gradients(keys, [&](int j, int, Floats grad) { sums[j] += grad; });
        for (int j = 0; j < keys.count; ++j) call.grad_bias.at<double>(tile.head, keys.first + j) -= total(sums[j]);
    }

    void add_table_gradient(const KeyBlock& keys) {
        float part[2 * BLOCK] = {};
        with_bias_gradients(keys, [&](int j, int i, Floats grad) {
            float* entries = part + BLOCK - 1 - j + i;
            store(entries, load(entries) + grad);
        });
        int origin = tile.table_origin(keys);
        for (int entry = std::max(0, -origin); entry < 2 * BLOCK && origin + entry < call.keys; ++entry)
            call.grad_bias.at<double>(tile.head, origin + entry) += part[entry];
    }
};

// A task is a whole head. With too few heads for the threads, tasks take a run of queries or a run of keys instead,
// and each tile is computed twice. Every sum keeps its order either way, and so its bits.
inline bool attend_backward(const Call& call) {
    constexpr int RUN = 8;
    int64_t heads = call.batch * call.heads;
    int query_blocks = call.query_blocks(), key_blocks = call.block_of(call.keys - 1) + 1;
    bool learns_table = call.kind == TABLE && call.grad_bias;  // all tiles add to the same entries
    bool whole = heads >= 2 * (call.threads.count - 1) || key_blocks <= RUN || learns_table;
    std::vector<Share> shares;
    if (whole) shares.push_back({0, query_blocks, 0, key_blocks, true, true});
    for (int first = 0; !whole && first < key_blocks; first += RUN)
        shares.push_back({0, query_blocks, first, std::min(key_blocks, first + RUN), false, true});
    for (int end = query_blocks; !whole && end > 0; end -= RUN)
        shares.push_back({std::max(0, end - RUN), end, 0, key_blocks, true, false});
    return call.threads.run(heads * shares.size(), [&] {
        return [&, pass = Backward(call, whole ? key_blocks : RUN)](int64_t task) mutable {
            pass.differentiate(call.head(task / shares.size()), shares[task % shares.size()]);
        };
    });
}
