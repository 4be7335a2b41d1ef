// A linear layer for the few tokens of a step of generation, whose time goes into reading each weight once.
#pragma once

#include "simd.h"
#include "threads.h"

// As products.py fills it in. All tensors are contiguous, and `inputs` is whole vectors.
struct FewProducts {
    Threads threads;
    int64_t tokens, outputs, inputs;
    const float *x, *weight, *bias;
    float* out;

    bool run() const {
        return threads.run((outputs + RUN - 1) / RUN, [&] {
            return [&](int64_t task) {
                int64_t first = task * RUN, end = std::min(outputs, first + RUN), step = (end - first) / STREAMS;
                for (int64_t row = first; row < first + step; ++row) multiply<STREAMS>(row, step);
                for (int64_t row = first + STREAMS * step; row < end; ++row) multiply<1>(row, 0);
            };
        });
    }

   private:
    static constexpr int64_t RUN = 64;  // rows of weights in one task
    static constexpr int STREAMS = 4;   // a core gets more from memory when it reads several places at once
    static constexpr int AHEAD = 256;   // floats

    template <int ROWS>
    void multiply(int64_t row, int64_t step) const {
        const float* weights = weight + row * inputs;
        for (int64_t token = 0; token < tokens; ++token) {
            Floats sums[ROWS] = {};
            for (int64_t c = 0; c < inputs; c += LANES)
#pragma GCC unroll 8
                for (int i = 0; i < ROWS; ++i) {
                    __builtin_prefetch(weights + i * step * inputs + c + AHEAD);
                    sums[i] += load(weights + i * step * inputs + c) * load(x + token * inputs + c);
                }
            for (int i = 0; i < ROWS; ++i)
                out[token * outputs + row + i * step] = total(sums[i]) + (bias ? bias[row + i * step] : 0);
        }
    }
};
