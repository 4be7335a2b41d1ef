// The output layer, which is most of a small model's arithmetic: its cross-entropy, with gradients.
//
// As in attention, a tile is words × tokens with the tokens along the lanes, and is reduced while it is in the cache.
#pragma once

#include <cfloat>
#include <cmath>

#include "simd.h"
#include "threads.h"

// As output_layer.py fills it in. All tensors are contiguous, and `width` is whole vectors.
struct OutputLayer {
    Threads threads;
    int64_t tokens, words, width;
    const float *x, *weight;
    float* out;  // each token's loss
    const int64_t* target;
    float *kept, *grad_x, *grad_weight;  // only for gradients. `kept` has room for all tiles; the last is added to,
                                         // unless the weights are frozen and it is null.
    const float* copy_log_prob;  // if given, its exponential is added to the target's probability
};

class CrossEntropy {
   public:
    explicit CrossEntropy(const OutputLayer& layer)
        : layer(layer),
          width(layer.width),
          x_step(width | 16),  // rows a power of two apart would share a few sets of the first cache
          panels(parts(layer.tokens, BLOCK)),
          slabs(parts(layer.words, SLAB)),
          x_lanes(panels * width * BLOCK),
          x_rows(panels * BLOCK * x_step),
          peaks(slabs * panels * BLOCK),
          sums(slabs * panels * BLOCK),
          picked(layer.tokens, NAN),
          shares(layer.tokens, 1.f),
          normaliser(panels * BLOCK) {}

    // No sum is shared between tasks, so any number of threads gives the same bits.
    bool run() {
        int64_t group = std::max<int64_t>(1, CACHED_FLOATS / (width * BLOCK)), groups = parts(panels, group);
        int64_t slices = parts(width, SLICE);
        bool done = each(panels, 0, [&](int64_t panel, float*) { copy_inputs(panel); });
        done = done && each(slabs * groups, BLOCK * BLOCK, [&](int64_t task, float* tile) {
                   int64_t first = task % groups * group;
                   reduce_slab(task / groups, first, std::min(panels, first + group), tile);
               });
        done = done && each(panels, 0, [&](int64_t panel, float*) { join_slabs(panel); });
        if (!layer.kept) return done;
        done = done && each(parts(layer.words, BLOCK), 0, [&](int64_t block, float*) { to_weights(block * BLOCK); });
        return done && each(panels * slices, 2 * SLICE * BLOCK, [&](int64_t task, float* scratch) {
                   to_inputs(task / slices, task % slices * SLICE, scratch);
               });
    }

   private:
    static constexpr int SLAB = 8 * BLOCK;         // words in one task
    static constexpr int SLICE = 256;              // features in one task
    static constexpr int DEPTH = 128;              // features in one product, so that they stay in the first cache
    static constexpr int CACHED_FLOATS = 1 << 16;  // of x in one task, for the second cache
    const OutputLayer& layer;
    const int64_t width, x_step, panels, slabs;  // a panel is a block of tokens
    Buffer x_lanes, x_rows, peaks, sums;        // the last two are slabs × tokens, and `sums` counts in units of e^peak
    std::vector<float> picked;           // the targets' logits
    std::vector<float> shares;           // what copying leaves of each token's gradients
    Buffer normaliser;

    static int64_t parts(int64_t count, int64_t size) { return (count + size - 1) / size; }
    static Floats exponential(Floats x) { return power_of_two(x * LOG2_E); }
    int tokens_in(int64_t panel) const { return std::min<int64_t>(BLOCK, layer.tokens - panel * BLOCK); }
    int lanes_in(int64_t panel) const { return whole_vectors(tokens_in(panel)); }
    int words_from(int64_t word) const { return std::min<int64_t>(BLOCK, layer.words - word); }
    float* kept(int64_t panel, int64_t word) const { return layer.kept + (panel * layer.words + word) * BLOCK; }

    template <class Work>
    bool each(int64_t tasks, int64_t scratch, Work work) {
        return layer.threads.run(tasks, [&] { return [&, own = Buffer(scratch)](int64_t at) mutable { work(at, own); }; });
    }

    // Calls `use(token, its target's place in the tile)` for the targets that are in it.
    template <class Use>
    void with_targets(int64_t panel, int64_t word, Use use) const {
        for (int i = 0, count = tokens_in(panel); i < count; ++i)
            if (uint64_t j = layer.target[panel * BLOCK + i] - word; j < uint64_t(words_from(word)))
                use(panel * BLOCK + i, j * BLOCK + i);
    }

    void copy_inputs(int64_t panel) {
        float* rows = x_rows + panel * BLOCK * x_step;
        for (int i = 0; i < tokens_in(panel); ++i)
            std::copy_n(layer.x + (panel * BLOCK + i) * width, width, rows + i * x_step);
        transpose(rows, x_step, BLOCK, width, 1, x_lanes + panel * width * BLOCK, BLOCK);
    }

    void reduce_slab(int64_t slab, int64_t first_panel, int64_t end_panel, float* scratch) {
        std::fill(peaks + (slab * panels + first_panel) * BLOCK, peaks + (slab * panels + end_panel) * BLOCK, -FLT_MAX);
        for (int64_t word = slab * SLAB; word < std::min(layer.words, (slab + 1) * SLAB); word += BLOCK)
            for (int64_t panel = first_panel; panel < end_panel; ++panel) {
                int words = words_from(word), lanes = lanes_in(panel);
                float* tile = layer.kept ? kept(panel, word) : scratch;
                for (int c = 0; c < width; c += DEPTH) {
                    const float *a = layer.weight + word * width + c, *b = x_lanes + (panel * width + c) * BLOCK;
                    int depth = std::min<int>(DEPTH, width - c);
                    Product{a, width, 1, b, BLOCK, tile, BLOCK, words, depth, lanes, c > 0}.run();
                }
                with_targets(panel, word, [&](int64_t token, int at) { picked[token] = tile[at]; });
                for (int i = 0; i < lanes; i += LANES)
                    add_to_sums(tile + i, words, (slab * panels + panel) * BLOCK + i);
            }
    }

    void add_to_sums(const float* column, int words, int64_t at) {
        Floats before = load(peaks + at), peak = before, sum{};
        for (int j = 0; j < words; ++j) peak = larger(load(column + j * BLOCK), peak);
        for (int j = 0; j < words; ++j) sum += exponential(load(column + j * BLOCK) - peak);
        store(peaks + at, peak), store(sums + at, sum + load(sums + at) * exponential(before - peak));
    }

    void join_slabs(int64_t panel) {
        for (int64_t at = panel * BLOCK, step = panels * BLOCK; at < panel * BLOCK + tokens_in(panel); at += LANES) {
            Floats peak = splat(-FLT_MAX), sum{};
            for (int64_t slab = 0; slab < slabs; ++slab) peak = larger(load(peaks + slab * step + at), peak);
            for (int64_t slab = 0; slab < slabs; ++slab)
                sum += load(sums + slab * step + at) * exponential(load(peaks + slab * step + at) - peak);
            for (int lane = 0; lane < LANES; ++lane) {
                float log_sum = std::log(sum[lane]);
                normaliser[at + lane] = peak[lane] + log_sum;
                if (at + lane >= layer.tokens) continue;
                layer.out[at + lane] = peak[lane] - picked[at + lane] + log_sum;
                if (layer.copy_log_prob) share_with_copying(at + lane);
            }
        }
    }

    void share_with_copying(int64_t token) {
        float lead = layer.copy_log_prob[token] + layer.out[token];
        float log_share = -std::max(lead, 0.f) - std::log1p(std::exp(-std::abs(lead)));
        normaliser[token] -= log_share, shares[token] = std::exp(log_share);
    }

    // Turns a block of words' logits into their gradients, probability − one-hot target, and passes those on.
    void to_weights(int64_t word) {
        for (int64_t panel = 0; panel < panels; ++panel) {
            int words = words_from(word);
            float* tile = kept(panel, word);
            for (int j = 0; j < words; ++j)
                for (int i = 0, lanes = lanes_in(panel); i < lanes; i += LANES) {
                    float* logits = tile + j * BLOCK + i;
                    store(logits, exponential(load(logits) - load(normaliser + panel * BLOCK + i)));
                }
            with_targets(panel, word, [&](int64_t token, int at) { tile[at] -= shares[token]; });
            if (!layer.grad_weight) continue;
            float *x = x_rows + panel * BLOCK * x_step, *sum = layer.grad_weight + word * width;
            Product{tile, BLOCK, 1, x, x_step, sum, width, words, tokens_in(panel), int(width), true}.run();
        }
    }

    void to_inputs(int64_t panel, int first, float* turned) {
        int count = std::min<int>(SLICE, width - first), lanes = lanes_in(panel);
        for (int64_t word = 0; word < layer.words; word += BLOCK) {
            const float *a = layer.weight + word * width + first, *b = kept(panel, word);
            Product{a, 1, width, b, BLOCK, turned, BLOCK, count, words_from(word), lanes, word > 0}.run();
        }
        float* rows = turned + SLICE * BLOCK;
        transpose(turned, BLOCK, count, lanes, 1, rows, count);
        for (int i = 0; i < tokens_in(panel); ++i)
            std::copy_n(rows + i * count, count, layer.grad_x + (panel * BLOCK + i) * width + first);
    }
};
