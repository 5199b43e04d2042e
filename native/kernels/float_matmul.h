// Small float matmuls, for attention.
#pragma once

#include "simd.h"

namespace lb::kernels {

// A view of a matrix: its first element, and its row stride in elements.
template <class T> struct matrix_of {
    T *    data;
    size_t stride;

    T * operator[](size_t row) const { return data + row * stride; }

    matrix_of from(size_t row, size_t column = 0) const { return {data + row * stride + column, stride}; }
};

using matrix      = matrix_of<float>;
using half_matrix = matrix_of<uint16_t>;

template <int size, class T> LB_INLINE vector_of<float, size> load_as_floats(const T * from) {
    if constexpr (sizeof(T) == sizeof(float)) {
        return load_value<vector_of<float, size>>(from);
    } else if constexpr (size == lanes) {
        return load_floats(from);
    } else {
        return _mm512_cvtph_ps(load32(from));
    }
}

// c += a × b for a few rows and vectors of c, which stay in registers. b[k] points to row k of b.
// Each element is summed in the order of k, whatever the shape of its tile.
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
            from_b[v] = load_as_floats<size>(b[k] + column + v * size);
        }
        LB_UNROLL
        for (int i = 0; i < rows * vectors; i++) {
            floats & sum = sums[i / vectors][i % vectors];
            sum          = fmadd(a[i / vectors][k] - floats{}, from_b[i % vectors], sum);
        }
    }
    LB_UNROLL
    for (int i = 0; i < rows * vectors; i++) {
        const floats sum = sums[i / vectors][i % vectors];
        std::memcpy(c[i / vectors] + column + i % vectors * size, &sum, sizeof(sum));
    }
}

// c += a × b, where c has `n_rows` by `width` elements, in vectors of `size`. The width is a multiple of `lanes`.
template <int size = lanes, class B> LB_INLINE void add_matmul(matrix a, const B b, int n_rows, int depth, int width, matrix c) {
    for (int row = 0; row < n_rows; row += 6) {
        with_constant<6>(n_rows - row, [&](auto rows) {
            constexpr int vectors = size > lanes ? 4 : rows == 1 ? 8 : rows <= 3 ? 4 : 2; // enough accumulators to keep the FMA units busy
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

// `add_matmul`, compiled for one instruction set. `chosen_matmuls` returns the version that hook.cpp has chosen.
struct float_matmuls {
    void (*with_floats)(matrix a, matrix b, int n_rows, int depth, int width, matrix c);
    void (*with_halves)(matrix a, half_matrix b, int n_rows, int depth, int width, matrix c);
};

template <int size> constexpr float_matmuls matmuls_of_size = {
    [](auto... arguments) { add_matmul<size>(arguments...); },
    [](auto... arguments) { add_matmul<size>(arguments...); },
};

extern const float_matmuls avx2_float_matmuls, avx512_float_matmuls;
const float_matmuls &      chosen_matmuls();

} // namespace lb::kernels
