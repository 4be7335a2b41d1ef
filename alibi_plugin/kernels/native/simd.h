// Vectors of floats, as wide as the compiler's flags allow, and the one matrix product that all kernels use.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <utility>
#include <vector>

// A product holds up to 4 × MOST_VECTORS sums in registers.
#if defined(__AVX512F__)
constexpr int LANES = 16, MOST_VECTORS = 4;
#elif defined(__AVX2__)
constexpr int LANES = 8, MOST_VECTORS = 3;
#else
constexpr int LANES = 4, MOST_VECTORS = 2;
#endif

using Floats = float __attribute__((vector_size(4 * LANES)));
using Ints = int32_t __attribute__((vector_size(4 * LANES)));  // comparisons give these: −1 for true
using Bits = uint32_t __attribute__((vector_size(4 * LANES)));

constexpr int BLOCK = 64;  // the side of a tile of scores or logits
constexpr float LOG2_E = 1.4426950408889634f;

template <class Vector = Floats>
inline Vector load(const void* from) {
    Vector x;
    std::memcpy(&x, from, sizeof x);
    return x;
}

inline void store(float* to, Floats x) { std::memcpy(to, &x, sizeof x); }
inline Floats splat(float x) { return x - Floats{}; }
inline Floats larger(Floats a, Floats b) { return a > b ? a : b; }
inline Floats smaller(Floats a, Floats b) { return a < b ? a : b; }
inline int whole_vectors(int floats) { return (floats + LANES - 1) / LANES * LANES; }

inline bool all(Ints truths) {
    int32_t joined = -1;
    for (int lane = 0; lane < LANES; ++lane) joined &= truths[lane];
    return joined;
}

// 2^x to 1e-7, for x up to 127. Under 2^−64 it is zero, which keeps slow denormal numbers out of later products.
inline Floats power_of_two(Floats x) {
    constexpr float ROUNDER = 0x1.8p23f + 127;  // adding it leaves round(x)'s biased exponent in the lowest bits
    Floats rounded = x + ROUNDER, f = x - (rounded - ROUNDER);
    Floats series = 0.0555073374f + f * (0.00967151281f + f * 0.00132647272f);
    series = 1 + f * (0.693146978f + f * (0.240222421f + f * series));
    return x < -64 ? Floats{} : series * (Floats)((Bits)rounded << 23);
}

// a[FROM], b[FROM], a[FROM + 1], b[FROM + 1]…
template <int FROM, int... LANE>
inline Floats zip(Floats a, Floats b, std::integer_sequence<int, LANE...>) {
#ifdef __clang__
    return __builtin_shufflevector(a, b, (FROM + LANE / 2 + LANE % 2 * LANES)...);
#else
    return __builtin_shuffle(a, b, Ints{(FROM + LANE / 2 + LANE % 2 * LANES)...});
#endif
}

inline Floats zip_low(Floats a, Floats b) { return zip<0>(a, b, std::make_integer_sequence<int, LANES>()); }
inline Floats zip_high(Floats a, Floats b) { return zip<LANES / 2>(a, b, std::make_integer_sequence<int, LANES>()); }

inline float total(Floats x) {
    for (int left = LANES; left > 1; left /= 2) x = zip_low(x, x) + zip_high(x, x);
    return x[0];
}

// Zeroed floats at a vector's alignment.
class Buffer {
   public:
    explicit Buffer(int64_t floats = 0) : vectors((floats + LANES - 1) / LANES) {}
    operator float*() { return reinterpret_cast<float*>(vectors.data()); }
    void clear() { std::fill(vectors.begin(), vectors.end(), Floats{}); }

   private:
    std::vector<Floats> vectors;
};

// to[column][row] = factor · from[row][column]. Both have whole vectors, and no gaps beyond the given steps.
inline void transpose(const float* from, int from_step, int rows, int columns, float factor, float* to, int to_step) {
    for (int row = 0; row < rows; row += LANES)
        for (int column = 0; column < columns; column += LANES) {
            Floats square[LANES], next[LANES];
            for (int i = 0; i < LANES; ++i) square[i] = factor * load(from + (row + i) * from_step + column);
#pragma GCC unroll 4
            for (int left = LANES; left > 1; left /= 2) {
#pragma GCC unroll 8
                for (int i = 0; i < LANES / 2; ++i) {
                    next[2 * i] = zip_low(square[i], square[i + LANES / 2]);
                    next[2 * i + 1] = zip_high(square[i], square[i + LANES / 2]);
                }
#pragma GCC unroll 16
                for (int i = 0; i < LANES; ++i) square[i] = next[i];
            }
            for (int i = 0; i < LANES; ++i) store(to + (column + i) * to_step + row, square[i]);
        }
}

// c = a·b, or c += a·b. Elements of a are broadcast, so it may have any steps. Rows of b and c are whole vectors.
struct Product {
    const float* a;
    int64_t a_row, a_depth;
    const float* b;
    int64_t b_step;
    float* c;
    int64_t c_step;
    int rows, depth, columns;
    bool adds;

    void run() const {
        for (int column = 0; column < columns; column += MOST_VECTORS * LANES) {
            int vectors = std::min(MOST_VECTORS, (columns - column) / LANES);
            if (vectors == MOST_VECTORS) panel<4, MOST_VECTORS>(column);
            else if (vectors == 3) panel<4, 3>(column);
            else if (vectors == 2) panel<LANES == 16 ? 8 : 4, 2>(column);
            else panel<8, 1>(column);
        }
    }

   private:
    template <int ROWS, int VECTORS>
    __attribute__((noinline)) void panel(int column) const {
        int row = 0;
        for (; row + ROWS <= rows; row += ROWS) in_registers<ROWS, VECTORS>(row, column);
        for (; row < rows; ++row) in_registers<1, VECTORS>(row, column);
    }

    template <int ROWS, int VECTORS>
    inline void in_registers(int row, int column) const {
        const float *left = a + row * a_row, *right = b + column;
        Floats sums[ROWS][VECTORS] = {};
        for (int step = 0; step < depth; ++step, left += a_depth, right += b_step)
#pragma GCC unroll 8
            for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
                for (int j = 0; j < VECTORS; ++j) sums[i][j] += left[i * a_row] * load(right + j * LANES);
        float* const corner = c + row * c_step + column;
        const int64_t step = c_step;
        const bool adding = adds;
#pragma GCC unroll 8
        for (int i = 0; i < ROWS; ++i)
#pragma GCC unroll 4
            for (int j = 0; j < VECTORS; ++j) {
                float* to = corner + i * step + j * LANES;
                store(to, adding ? sums[i][j] + load(to) : sums[i][j]);
            }
    }
};
