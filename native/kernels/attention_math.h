// The arithmetic of attention.cpp: scores, softmax and weighted sums, over one window of cells.
#pragma once

#include <algorithm>
#include <cmath>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "float_product.h"
#include "vec.h"

namespace lb::kernels {

constexpr int window = 64; // cells whose scores are held at once

// Converts one head of one cell.
inline void to_floats(ggml_type type, const void * from, float * to, int size) {
    const auto store_scaled = [](float * at, __m128i bytes, __m256 scale) {
        _mm256_storeu_ps(at, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes)) * scale);
        _mm256_storeu_ps(at + lanes, _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_srli_si128(bytes, 8))) * scale);
    };
    if (type == GGML_TYPE_F16) {
        for (int i = 0; i < size; i += lanes) {
            _mm256_storeu_ps(to + i, load_floats(static_cast<const uint16_t *>(from) + i));
        }
    } else if (type == GGML_TYPE_Q8_0) {
        const auto * block = static_cast<const block_q8_0 *>(from);
        for (int i = 0; i < size; i += QK8_0, block++) {
            const __m256 scale = broadcast_half(block->d);
            store_scaled(to + i, load16(block->qs), scale);
            store_scaled(to + i + 16, load16(block->qs + 16), scale);
        }
    } else {
        const auto * block = static_cast<const block_q4_0 *>(from);
        const auto   value = [](__m128i nibbles) { return _mm_sub_epi8(nibbles & _mm_set1_epi8(15), _mm_set1_epi8(8)); };
        for (int i = 0; i < size; i += QK4_0, block++) {
            const __m256 scale = broadcast_half(block->d);
            store_scaled(to + i, value(load16(block->qs)), scale);
            store_scaled(to + i + 16, value(_mm_srli_epi16(load16(block->qs), 4)), scale);
        }
    }
}

// The scores of up to 4 queries for 8 keys, as dot products. That spares turning the keys.
template <class Keys> LB_INLINE void score_eight(matrix queries, int n_rows, const Keys keys, int first, int size, matrix scores) {
    with_constant<4>(n_rows, [&](auto rows) {
        constexpr int together = rows == 1 ? 8 : rows == 2 ? 4 : 2; // keys
        constexpr int n_sums   = rows * together;
        __m256        all[rows][lanes];
        for (int key = 0; key < lanes; key += together) {
            __m256 sums[rows][together];
            decltype(keys[0]) from[together];
            LB_UNROLL
            for (int i = 0; i < n_sums; i++) {
                sums[i / together][i % together] = _mm256_setzero_ps();
                from[i % together]               = keys[first + key + i % together];
            }
            for (size_t k = 0; k < size_t(size); k += lanes) {
                LB_UNROLL
                for (int i = 0; i < n_sums; i++) {
                    __m256 & sum = sums[i / together][i % together];
                    sum = _mm256_fmadd_ps(load_floats(queries[i / together] + k), load_floats(from[i % together] + k), sum);
                }
            }
            LB_UNROLL
            for (int i = 0; i < n_sums; i++) {
                all[i / together][key + i % together] = sums[i / together][i % together];
            }
        }
        for (int row = 0; row < rows; row++) {
            _mm256_storeu_ps(scores[row] + first, sum_each(all[row]));
        }
    });
}

// Writes 8 keys as columns of `turned`.
template <class Keys> LB_INLINE void turn_eight(const Keys keys, int first, int size, matrix turned) {
    for (int k = 0; k < size; k += lanes) {
        __m256 square[lanes];
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            square[i] = load_floats(keys[first + i] + k);
        }
        transpose(square);
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            _mm256_storeu_ps(turned[k + i] + first, square[i]);
        }
    }
}

// It is 0 where the result would be near the subnormal floats, which are slow to multiply. NaN stays NaN.
LB_INLINE __m256 exponential(__m256 x) {
    const __m256 least = _mm256_set1_ps(-60);
    return _mm256_and_ps(ggml_v_expf(_mm256_max_ps(least, x)), _mm256_cmp_ps(x, least, _CMP_NLT_UQ));
}

// cap × tanh(x / cap)
LB_INLINE __m256 soft_cap(__m256 x, float cap) {
    const __m256 power = ggml_v_expf(_mm256_min_ps(_mm256_set1_ps(30), x * (2 / cap)));
    return cap * (power - 1) / (power + 1);
}

// One query's softmax so far. Its weights are relative to the highest score, and its values not yet divided by their total.
struct softmax {
    float highest = -INFINITY;
    float total   = 0;

    // Makes room for a score, by scaling down what has been summed.
    void raise(float score, float * values, int size) {
        if (score > highest) {
            const float factor = expf(highest - score);
            ggml_vec_scale_f32(size, values, factor);
            total *= factor;
            highest = score;
        }
    }

    // Turns scores into weights.
    LB_INLINE void weigh(float * scores, const float * mask, int count, float cap, float * values, int size) {
        const auto larger = [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); };
        __m256     most   = _mm256_set1_ps(-INFINITY);
        for (int i = 0; i < count; i += lanes) {
            const __m256 raw   = load_floats(scores + i);
            const __m256 score = (cap == 0 ? raw : soft_cap(raw, cap)) + load_floats(mask + i);
            _mm256_storeu_ps(scores + i, score);
            most = larger(score, most);
        }
        raise(_mm256_cvtss_f32(across(most, larger)), values, size);
        const __m256 reference = _mm256_set1_ps(highest == -INFINITY ? 0 : highest); // all may be masked so far
        __m256       sum       = _mm256_setzero_ps();
        for (int i = 0; i < count; i += lanes) {
            const __m256 weight = exponential(load_floats(scores + i) - reference);
            _mm256_storeu_ps(scores + i, weight);
            sum += weight;
        }
        total += _mm256_cvtss_f32(across(sum, [](__m256 a, __m256 b) { return a + b; }));
    }
};

} // namespace lb::kernels
