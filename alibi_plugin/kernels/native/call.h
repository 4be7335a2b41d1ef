// One call of attention, as launch.py fills it in, and access to its tensors.
#pragma once

#include <cmath>

#include "simd.h"
#include "threads.h"

enum Kind : int64_t { NO_BIAS, SLOPE, DECAY, TABLE };
enum Dtype : int64_t { FLOAT32, BFLOAT16, FLOAT16 };

struct Head {
    int64_t batch, head, key_head, index;  // the index counts over B × H
};

// A tensor of shape (B, heads, time) or (B, heads, time, D), with its strides. The last axis of four is contiguous.
struct View {
    void* data;
    int64_t batch, head, row;

    explicit operator bool() const { return data; }

    template <class Element>
    Element& at(int64_t b, int64_t h, int64_t t) const {
        return static_cast<Element*>(data)[b * batch + h * head + t * row];
    }

    template <class Element = float>
    Element& at(const Head& of, int64_t t) const {
        return at<Element>(of.batch, of.head, t);
    }
};

inline float from_bits(uint32_t bits) { return load<float>(&bits); }

inline float from_float16(uint16_t half) {
    uint32_t sign = (half & 0x8000u) << 16, rest = half & 0x7fffu;
    if (rest < 0x400) return (sign ? -0x1p-24f : 0x1p-24f) * rest;
    return from_bits(sign | ((rest << 13) + (rest < 0x7c00 ? 0x38000000 : 0x70000000)));
}

struct Call {
    Threads threads;
    int64_t batch, heads, key_heads, queries, keys, size, window;
    Kind kind;
    Dtype dtype;  // of q, k, v and grad_out, and of out in the backward pass. All results are float32 or wider.
    double scale, dropout;
    View q, k, v, bias, multiplier, starts, padding, key_norm, seed;  // fused.py describes them
    View out, log_sums, firsts;
    View grad_out, grad_log_sums;
    View grad_q, grad_k, grad_v, grad_bias, grad_by_query, grad_multiplier;

    int past() const { return keys - queries; }
    int width() const { return whole_vectors(size); }
    int query_blocks() const { return (queries + BLOCK - 1) / BLOCK; }

    // Blocks of keys line up with those of queries, so the first may be short.
    int shift() const { return (BLOCK - past() % BLOCK) % BLOCK; }
    int block_of(int key) const { return (key + shift()) / BLOCK; }
    int block_start(int block) const { return std::max(0, block * BLOCK - shift()); }

    // The last heads come first: ALiBi's reach furthest, and the longest tasks should not be left until the end.
    Head head(int64_t task) const {
        int64_t b = task % batch, h = heads - 1 - task / batch;
        return {b, h, h / (heads / key_heads), b * heads + h};
    }

    int first_visible(const Head& head, int query) const {
        int64_t in_window = std::max<int64_t>(0, past() + query + 1 - window);
        return starts ? std::max<int64_t>(in_window, starts.at<int32_t>(head, query)) : in_window;
    }

    // `count` rows as floats, `width()` apart: where they lie if they are so already, and otherwise in `scratch`.
    const float* rows(const View& x, int64_t b, int64_t h, int first, int count, float* scratch) const {
        if (dtype == FLOAT32 && x.row == size && size == width()) return &x.at<float>(b, h, first);
        return copy_rows(x, b, h, first, count, scratch);
    }

    float* copy_rows(const View& x, int64_t b, int64_t h, int first, int count, float* scratch) const {
        for (int row = 0; row < count; ++row) {
            float* to = scratch + row * width();
            if (dtype == FLOAT32) copy_row(&x.at<float>(b, h, first + row), 1, to);
            else widen_row(&x.at<uint16_t>(b, h, first + row), to);
        }
        return scratch;
    }

    void write_rows(const float* from, float factor, const View& x, const Head& head, int first, int count) const {
        for (int row = 0; row < count; ++row) copy_row(from + row * width(), factor, &x.at(head, first + row));
    }

   private:
    void copy_row(const float* from, float factor, float* to) const {
        int d = 0, end = size;
        for (; d + LANES <= end; d += LANES) store(to + d, factor * load(from + d));
        for (; d < end; ++d) to[d] = factor * from[d];
    }

    void widen_row(const uint16_t* from, float* to) const {
        if (dtype == BFLOAT16) std::transform(from, from + size, to, [](uint32_t x) { return from_bits(x << 16); });
        else std::transform(from, from + size, to, from_float16);
    }
};
