// The arithmetic of attention.cpp: scores, softmax and weighted sums, over one tile of cells.
#pragma once

#include <algorithm>
#include <cmath>

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "float_matmul.h"
#include "vec.h"

namespace lb::kernels {

constexpr int tile_cells = 64; // cells whose scores are held at once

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

// Writes 16 keys as columns of `keys_t`. Transposing them as F16 needs half as many shuffles.
template <class Keys> LB_INLINE void transpose_sixteen_keys(const Keys keys, int first, int size, half_matrix keys_t) {
    for (int k = 0; k < size; k += lanes) {
        __m256i pairs[lanes]; // of neighbouring keys' halves: of the first four of these eight dimensions, then of the others
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            const auto    both = [&](int key) { return _mm256_set_m128i(load16(keys[first + key + 8] + k), load16(keys[first + key] + k)); };
            const __m256i even = both(2 * i), odd = both(2 * i + 1);
            pairs[i]     = _mm256_unpacklo_epi16(even, odd);
            pairs[i + 4] = _mm256_unpackhi_epi16(even, odd);
        }
        transpose_halves(pairs);
        transpose_halves(pairs + 4);
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            _mm256_storeu_si256(reinterpret_cast<__m256i *>(keys_t[k + i] + first), pairs[i]);
        }
    }
}

// Writes 8 keys as columns of `keys_t`.
template <class Keys> LB_INLINE void transpose_eight_keys(const Keys keys, int first, int size, matrix keys_t) {
    for (int k = 0; k < size; k += lanes) {
        __m256 square[lanes];
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            square[i] = load_floats(keys[first + i] + k);
        }
        transpose(square);
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            _mm256_storeu_ps(keys_t[k + i] + first, square[i]);
        }
    }
}

// exp(x), flushed to 0 near the subnormal floats, which are slow to multiply. NaN stays NaN.
LB_INLINE __m256 exponential(__m256 x) {
    const __m256 least = _mm256_set1_ps(-60);
    return _mm256_and_ps(ggml_v_expf(_mm256_max_ps(least, x)), _mm256_cmp_ps(x, least, _CMP_NLT_UQ));
}

// cap × tanh(x / cap)
LB_INLINE __m256 soft_cap(__m256 x, float cap) {
    const __m256 power = ggml_v_expf(_mm256_min_ps(_mm256_set1_ps(30), x * (2 / cap)));
    return cap * (power - 1) / (power + 1);
}

// One query's online softmax. Its weights are relative to the highest score so far, and its values are not yet divided by
// the total weight.
struct online_softmax {
    float highest = -INFINITY;
    float total   = 0;

    // If `score` is a new maximum, rescales what has been accumulated.
    void raise(float score, float * values, int size) {
        if (score > highest) {
            const float factor = total == 0 ? 0 : expf(highest - score);
            ggml_vec_scale_f32(size, values, factor);
            total *= factor;
            highest = score;
        }
    }

    // Adds the sums of a later partition.
    __attribute__((noinline)) void merge(float * values, const online_softmax & other, const float * its_values, int size) {
        if (other.total != 0) {
            raise(other.highest, values, size);
            const float factor = other.highest == highest ? 1 : expf(other.highest - highest);
            ggml_vec_mad_f32(size, values, its_values, factor);
            total += other.total * factor;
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
