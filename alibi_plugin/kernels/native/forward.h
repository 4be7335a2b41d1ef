// The forward pass: an online softmax from the nearest keys backwards, which ends where the rest can't matter.
#pragma once

#include <cfloat>
#include <mutex>

#include "tile.h"

constexpr float EPSILON = 0x1p-24f;  // half for the keys that are never scored, and half for scored ones left out
constexpr float ROUNDED_UP = 1.0001f;

// For each block of a head's keys: the largest norm and the lowest level in it or before it.
// A NaN or infinity in a key, value or level makes the norm NaN from there on, so that nothing is skipped.
class Extremes {
   public:
    std::vector<float> norm;  // empty for a head that has no use for them
    std::vector<double> level;

    void find_once(const Call& call, const Head& head) {
        std::call_once(found, [&] {
            if (can_skip(call, head)) find(call, head);
        });
    }

    float norm_up_to(int block) const { return norm[std::min<size_t>(block, norm.size() - 1)]; }

   private:
    std::once_flag found;

    static bool can_skip(const Call& call, const Head& head) {
        if (call.window <= BLOCK || call.kind != SLOPE) return call.window > BLOCK && call.kind == DECAY;
        return call.bias.at(head, 0) * call.window > (call.multiplier ? 0 : -std::log(EPSILON));
    }

    void find(const Call& call, const Head& head) {
        int blocks = call.block_of(call.keys - 1) + 1, earliest = call.first_visible(head, 0);
        float largest = call.key_norm ? call.key_norm.at<float>(head.batch, head.key_head, 0) : 0, spoilt = 0 * largest;
        if (call.key_norm && call.kind == SLOPE) return norm.assign(1, largest + spoilt);  // it holds for all blocks
        norm.resize(blocks), level.resize(blocks);
        Buffer scratch(BLOCK * call.width());
        double lowest = INFINITY;
        for (int block = call.block_of(earliest); block < blocks; ++block) {
            int first = std::max(earliest, call.block_start(block));
            int count = std::min<int>(call.keys, call.block_start(block + 1)) - first;
            if (!call.key_norm) {
                auto rows = [&](const View& x) {
                    return call.rows(x, head.batch, head.key_head, first, count, scratch);
                };
                float own = largest_norm(rows(call.k), count, call.width());
                largest = std::max(largest, own);
                spoilt += 0 * own + zero_if_finite(rows(call.v), count * call.width());
            }
            for (int key = first; call.kind == DECAY && key < first + count; ++key) {
                lowest = std::min(lowest, call.bias.at<double>(head, key));
                if (!std::isfinite(call.bias.at<double>(head, key))) spoilt = NAN;
            }
            norm[block] = largest + spoilt, level[block] = lowest;
        }
    }

    static float largest_norm(const float* rows, int count, int width) {
        float largest = 0, spoilt = 0;
        for (const float* row = rows; row < rows + count * width; row += width) {
            Floats squares{};
            for (int d = 0; d < width; d += LANES) squares += load(row + d) * load(row + d);
            float sum = total(squares);
            largest = std::max(largest, sum), spoilt += sum - sum;
        }
        return std::sqrt(largest) + spoilt;
    }

    static float zero_if_finite(const float* values, int count) {
        Bits seen{};
        for (int at = 0; at < count; at += LANES) seen |= (Bits)(load(values + at) - load(values + at));
        return all(seen << 1 == 0) ? 0 : NAN;
    }
};

class Forward {
   public:
    explicit Forward(const Call& call) : call(call), tile(call), out(BLOCK * call.width()) {}

    void attend(const Head& head, int block, const Extremes& extremes) {
        tile.take_queries(head, block);
        KeyBlock keys = tile.own_keys();
        bool may_skip = !extremes.norm.empty() && std::isfinite(extremes.norm_up_to(keys.index));
        begin(may_skip);
        int first_used = keys.first;
        for (; keys.count; keys = tile.keys_of(keys.index - 1)) {
            bool optional = may_skip && !keys.diagonal;
            if (optional && rest_is_negligible(keys, extremes)) break;
            tile.score(keys);
            find_tops(keys);
            if (optional && leave_out(keys)) continue;
            accumulate(keys);
            first_used = keys.first;
        }
        finish(first_used);
    }

   private:
    const Call& call;
    Tile tile;
    Buffer out;  // D × queries. It, `sum` and `left_out` count in units of 2^peak.
    float peak[BLOCK], sum[BLOCK], left_out[BLOCK], top[BLOCK], q_norm[BLOCK];

    void begin(bool may_skip) {
        out.clear();
        std::fill_n(peak, BLOCK, -FLT_MAX), std::fill_n(sum, BLOCK, 0.f), std::fill_n(left_out, BLOCK, 0.f);
        for (int i = 0; may_skip && i < tile.lanes; i += LANES) {
            Floats squares{};
            for (int d = 0; d < call.size; ++d)
                squares += load(tile.q_lanes + d * BLOCK + i) * load(tile.q_lanes + d * BLOCK + i);
            for (int lane = 0; lane < LANES; ++lane) q_norm[i + lane] = std::sqrt(squares[lane]) * ROUNDED_UP;
        }
    }

    // 2^(score − peak), or at least 1 if that is more. A NaN stays one.
    Floats weight(Floats score, int i) const { return power_of_two(smaller(Floats{}, score - load(peak + i))); }

    // Whether `keys` and all before them weigh under ε/2 of the sum so far, whatever their directions.
    bool rest_is_negligible(const KeyBlock& keys, const Extremes& extremes) const {
        int nearest = keys.first + keys.count - 1;
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats multiplier = load(tile.multiplier + i), terms = splat(nearest + 1 - tile.earliest), bias;
            if (call.kind == SLOPE) {
                bias = -tile.slope() * tile.distances(nearest, i);
                terms = smaller(terms, 1 + 1 / (multiplier * tile.slope()));  // at least the geometric series' sum
            } else {
                bias = tile.levels_above(extremes.level[keys.index], i);
            }
            Floats best = load(q_norm + i) * extremes.norm_up_to(keys.index) + multiplier * LOG2_E * bias;
            Ints negligible =
                multiplier > 0 && best < load(peak + i) && terms * weight(best, i) <= EPSILON / 2 * load(sum + i);
            if (!all(negligible | ~load<Ints>(tile.real + i))) return false;
        }
        return true;
    }

    void find_tops(const KeyBlock& keys) {
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats best = splat(-INFINITY);
            for (int j = 0, end = tile.computed(keys, i); j < end; ++j)
                best = larger(load(tile.scores + j * BLOCK + i), best);
            store(top + i, best);
        }
    }

    // A block may take a quarter of what is left of ε/2, so that those behind it can be left out too.
    bool leave_out(const KeyBlock& keys) {
        float after[BLOCK];
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats most = float(keys.count) * weight(load(top + i), i), before = load(left_out + i);
            Ints negligible = load(top + i) < load(peak + i) && 4 * most <= EPSILON / 2 * load(sum + i) - before;
            if (!all(negligible | ~load<Ints>(tile.real + i))) return false;
            store(after + i, before + most);
        }
        std::copy_n(after, tile.lanes, left_out);
        return true;
    }

    void accumulate(const KeyBlock& keys) {
        for (int i = 0; i < tile.lanes; i += LANES) {
            Floats highest = raise_peak(i), added{};
            float* column = tile.scores + i;
            int end = tile.computed(keys, i);
            for (int j = 0; j < end; ++j) {
                Floats weights = power_of_two(load(column + j * BLOCK) - highest);
                added += weights;
                store(column + j * BLOCK, weights);
            }
            store(sum + i, load(sum + i) + added);
            if (call.dropout)
                for (int j = 0; j < end; ++j)
                    store(column + j * BLOCK, tile.kept(j, i) ? load(column + j * BLOCK) : Floats{});
        }
        tile.add_to_lanes(keys, tile.v_rows(keys), tile.scores, out);
    }

    Floats raise_peak(int i) {
        Floats before = load(peak + i), after = larger(load(top + i), before);
        if (all(after == before)) return before;
        Floats shrink = power_of_two(before - after);
        store(peak + i, after);
        store(sum + i, load(sum + i) * shrink), store(left_out + i, load(left_out + i) * shrink);
        scale_out(i, shrink);
        return after;
    }

    void scale_out(int i, Floats factor) {
        for (float *at = out + i, *end = at + call.size * BLOCK; at < end; at += BLOCK) store(at, load(at) * factor);
    }

    // A query that sees no key gives zeros, and a log-sum that makes all its weights zero in the backward pass.
    void finish(int first_used) {
        for (int i = 0; i < tile.lanes; i += LANES) scale_out(i, load(sum + i) == 0 ? Floats{} : 1 / load(sum + i));
        tile.from_lanes(out, 1 / (1 - call.dropout), tile.q_rows, call.out);
        for (int i = 0; i < tile.count; ++i) {
            call.log_sums.at(tile.head, tile.query + i) = sum[i] == 0 ? INFINITY : peak[i] + std::log2(sum[i]);
            call.firsts.at<int32_t>(tile.head, tile.query + i) = first_used;
        }
    }
};

// A task is a run of one head's query blocks. Blocks don't depend on each other, so the split changes no bit.
inline bool attend_forward(const Call& call) {
    int64_t heads = call.batch * call.heads, blocks = call.query_blocks();
    int64_t run = std::clamp<int64_t>(heads * blocks / (16 * call.threads.count), 1, 16);
    std::vector<Extremes> extremes(heads);
    return call.threads.run(heads * ((blocks + run - 1) / run), [&] {
        return [&, pass = Forward(call)](int64_t task) mutable {
            Head head = call.head(task % heads);
            extremes[head.index].find_once(call, head);
            int64_t end = blocks - task / heads * run;  // later queries have more keys, so they come first
            for (int block = std::max<int64_t>(0, end - run); block < end; ++block)
                pass.attend(head, block, extremes[head.index]);
        };
    });
}
