// F32, F16 and BF16. Here a sub-block is every eighth weight of a group, which is one lane of a row's own vectors.
// So a batch of few tokens can multiply floats without transposing them.
#pragma once

#include "format.h"

namespace lb::kernels::LB_VARIANT {

// Quantizes 128 floats to 16-bit integers, and returns each lane's scale. `load(i)` returns the floats that start at 8 × i.
// These integers multiply about twice as fast as floats, and keep more bits than F16 does.
template <class Load> LB_INLINE __m256 round_to_words(Load load, __m256 ranges, __m256i * words) {
    constexpr float largest = 11585; // the 16 products of a lane then fit 31 bits
    const __m256    factor  = factor_for(ranges, largest);
    // Adding this leaves the rounded number in the low bits.
    const auto rounded = [&](int i) __attribute__((always_inline)) { return __m256i(_mm256_fmadd_ps(load(i), factor, _mm256_set1_ps(0x1.8p23f))); };
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        words[i] = _mm256_blend_epi16(rounded(2 * i), _mm256_slli_epi32(rounded(2 * i + 1), 16), 0xaa);
    }
    return ranges * (1 / largest);
}

template <ggml_type type> LB_INLINE __m256 widened(__m128i eight) {
    return type == GGML_TYPE_F16 ? _mm256_cvtph_ps(eight) : __m256(_mm256_slli_epi32(_mm256_cvtepu16_epi32(eight), 16));
}

// Transposes a 256-bit vector of each row, and gives lane i of all of them to sub-block i.
template <class OfRow, class Give> LB_INLINE void deal_lanes(OfRow of_row, Give give) {
    row_bits dealt[lanes];
    by_eight_rows<lanes>(dealt, [&](int first_row, __m256i (&square)[lanes]) __attribute__((always_inline)) {
        LB_UNROLL
        for (int row = 0; row < lanes; row++) {
            square[row] = __m256i(of_row(first_row + row));
        }
        transpose(square);
    });
    LB_UNROLL
    for (int index = 0; index < lanes; index++) {
        give(index, dealt[index]);
    }
}

// Quantizing the weights costs more than multiplying one token, so only encoders use this format.
template <ggml_type type_> struct as_words : format<type_, uint16_t, 1, int16_t> {
    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        __m256i words[row_lanes][8];
        __m256  scales[row_lanes];
        for (int row = 0; row < row_lanes; row++) {
            const uint16_t * from = rows.at<uint16_t>(row, 0);
            __m256i          most = _mm256_setzero_si256(); // as integers, magnitudes keep their order and NaN is the largest
            LB_UNROLL
            for (int i = 0; i < 8; i++) {
                most = _mm256_max_epu16(most, load32(from + 16 * i) & _mm256_set1_epi16(0x7fff));
            }
            const __m256 ranges = widened<type_>(_mm_max_epu16(_mm256_castsi256_si128(most), _mm256_extracti128_si256(most, 1)));
            scales[row]         = round_to_words([=](int i) __attribute__((always_inline)) { return widened<type_>(load16(from + lanes * i)); }, ranges, words[row]);
        }
        as_words out[lanes];
        deal_lanes([&](int row) { return scales[row]; }, [&](int index, row_bits vector) { out[index].scales[0] = row_floats(vector); });
        for (int i = 0; i < 8; i++) {
            deal_lanes([&](int row) { return words[row][i]; }, [&](int index, row_bits vector) { out[index].values[i] = vector; });
        }
        for (int index = 0; index < lanes; index++) {
            use(index, out[index]);
        }
    }
};

// These are multiplied as floats, with no scales.
template <ggml_type type_, class Stored> struct unrounded : format<type_, Stored, 1, float> {
    static LB_INLINE __m256 vector(const char * group, int i) {
        const Stored * from = reinterpret_cast<const Stored *>(group) + lanes * i;
        return type_ == GGML_TYPE_F32 ? __m256(load32(from)) : widened<type_>(load16(from));
    }

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        unrounded out[lanes];
        for (int i = 0; i < unrounded::vectors; i++) {
            deal_lanes([&](int row) { return vector(rows.starts[row], i); }, [&](int index, row_bits floats) { out[index].values[i] = floats; });
        }
        for (int index = 0; index < lanes; index++) {
            use(index, out[index]);
        }
    }
};

using f32  = unrounded<GGML_TYPE_F32, float>;
using f16  = unrounded<GGML_TYPE_F16, uint16_t>;
using bf16 = unrounded<GGML_TYPE_BF16, uint16_t>;

} // namespace lb::kernels::LB_VARIANT
