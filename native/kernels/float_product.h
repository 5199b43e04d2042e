// Products of small matrices of floats, for attention.
#pragma once

#include "simd.h"

namespace lb::kernels {

// A matrix of floats, by its first element and the distance between its rows.
struct matrix {
    float * data;
    size_t  stride;

    float * operator[](size_t row) const { return data + row * stride; }

    matrix from(size_t row, size_t column = 0) const { return {data + row * stride + column, stride}; }
};

// c += a × b for a few rows and vectors of c, which stay in registers. b[k] points to row k of b.
template <int rows, int vectors, int size, class B> LB_INLINE void add_tile(matrix a, const B & b, size_t column, size_t depth, matrix c) {
    using floats = vector_of<float, size>;
    floats sums[rows][vectors];
    LB_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        sums[i / vectors][i % vectors] = load_value<floats>(c[i / vectors] + column + i % vectors * size);
    }
    for (size_t k = 0; k < depth; k++) {
        floats from_b[vectors];
        LB_UNROLL
        for (int v = 0; v < vectors; v++) {
            if constexpr (size == lanes) { // b may hold halves
                from_b[v] = load_floats(b[k] + column + v * size);
            } else {
                from_b[v] = load_value<floats>(b[k] + column + v * size);
            }
        }
        LB_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            sums[i / vectors][i % vectors] += a[i / vectors][k] * from_b[i % vectors];
        }
    }
    LB_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        const floats sum = sums[i / vectors][i % vectors];
        std::memcpy(c[i / vectors] + column + i % vectors * size, &sum, sizeof(sum));
    }
}

// c += a × b, where c has `n_rows` by `width` elements, in vectors of `size`. The width is a multiple of `lanes`.
template <int size = lanes, class B> LB_INLINE void add_product(matrix a, const B b, int n_rows, int depth, int width, matrix c) {
    for (int row = 0; row < n_rows; row += 6) {
        with_constant<6>(n_rows - row, [&](auto rows) {
            constexpr int vectors = size > lanes ? 4 : rows == 1 ? 8 : rows <= 3 ? 4 : 2; // enough sums to keep the multipliers busy
            int           column  = 0;
            for (; column + vectors * size <= width; column += vectors * size) {
                add_tile<rows, vectors, size>(a.from(row), b, column, depth, c.from(row));
            }
            for (; size > lanes && column + 2 * size <= width; column += 2 * size) {
                add_tile<rows, 2, size>(a.from(row), b, column, depth, c.from(row));
            }
            for (; column < width; column += lanes) {
                add_tile<rows, 1, lanes>(a.from(row), b, column, depth, c.from(row));
            }
        });
    }
}

// The same in each instruction set, and in the one that hook.cpp has chosen.
using float_product = void(matrix a, matrix b, int n_rows, int depth, int width, matrix c);
float_product avx2_float_product, avx512_float_product, chosen_float_product;

} // namespace lb::kernels
