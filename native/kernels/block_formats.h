// The types with one scale for every 32 weights and no vector codebook: Q4_0 and its relatives, and IQ4.
#pragma once

#include "format.h"

namespace lb::kernels {

// Unpacks eight sub-blocks of 16 bytes, one into each lane. The low nibbles hold a sub-block's first 16 weights.
LB_INLINE void nibbles_by_lane(const uint8_t * first, size_t stride, __m256i * out) {
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        out[i] = load_halves(first + i * stride, first + (i + 4) * stride);
    }
    transpose_halves(out);
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        out[i + 4] = high_nibbles(out[i]);
        out[i]     = low_nibbles(out[i]);
    }
}

// Replaces each nibble with its entry in `levels`, plus `zero`.
LB_INLINE void look_up(const int8_t * levels, int zero, __m256i (&bytes)[8]) {
    const __m256i table = _mm256_add_epi8(_mm256_broadcastsi128_si256(load16(levels)), _mm256_set1_epi8(char(zero)));
    LB_UNROLL
    for (__m256i & vector : bytes) {
        vector = _mm256_shuffle_epi8(table, vector);
    }
}

// Bit i of a lane of `bits` is the fifth bit of its sub-block's weight i.
LB_INLINE void add_fifth_bits(__m256i bits, __m256i (&bytes)[8]) {
    const auto fifth = [](__m256i from) { return _mm256_min_epu8(from & _mm256_set1_epi32(int(0x80402010)), _mm256_set1_epi8(16)); };
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        const __m256i spread = spread_byte(bits, i);
        bytes[2 * i] |= fifth(_mm256_slli_epi16(spread, 4));
        bytes[2 * i + 1] |= fifth(spread);
    }
}

struct q4_0 : format<GGML_TYPE_Q4_0, block_q4_0, QK4_0> {
    static constexpr int zero = 8, largest = 8;

    LB_INLINE explicit q4_0(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), values);
        scales[0] = halves_in(word_of_each(from));
    }
};

struct q5_0 : format<GGML_TYPE_Q5_0, block_q5_0, QK5_0> {
    static constexpr int zero = 16, largest = 16;

    LB_INLINE explicit q5_0(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), values);
        add_fifth_bits(word_of_each(from, offsetof(block, qh)), values);
        scales[0] = halves_in(word_of_each(from));
    }
};

// Its values are centred on zero, so that more of their products fit in a 16-bit accumulator.
struct q5_1 : format<GGML_TYPE_Q5_1, block_q5_1, QK5_1> {
    static constexpr int  zero = 16, largest = 16;
    static constexpr bool has_minimums = true;

    LB_INLINE explicit q5_1(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), values);
        add_fifth_bits(word_of_each(from, offsetof(block, qh)), values);
        const __m256i header = word_of_each(from);
        scales[0]   = halves_in(header);
        minimums[0] = _mm256_fmadd_ps(scales[0], _mm256_set1_ps(zero), halves_in<true>(header));
    }
};

struct mxfp4 : format<GGML_TYPE_MXFP4, block_mxfp4, QK_MXFP4> {
    static constexpr int zero = 12, largest = 12;

    LB_INLINE explicit mxfp4(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), values);
        look_up(kvalues_mxfp4, zero, values);
        // The first byte e stands for 2 to the power e - 128. The two subnormal scales are taken as 0.
        const __m256i exponents = _mm256_subs_epu8(word_of_each(from) & _mm256_set1_epi32(255), _mm256_set1_epi32(1));
        scales[0] = __m256(_mm256_slli_epi32(exponents, 23));
    }
};

struct iq4_nl : format<GGML_TYPE_IQ4_NL, block_iq4_nl, QK4_NL> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    LB_INLINE explicit iq4_nl(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), values);
        look_up(kvalues_iq4nl, zero, values);
        scales[0] = halves_in(word_of_each(from));
    }
};

struct iq4_xs : format<GGML_TYPE_IQ4_XS, block_iq4_xs, QK_K> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    LB_INLINE explicit iq4_xs(const block * from) {
        nibbles_by_lane(from->qs, 16, values);
        look_up(kvalues_iq4nl, zero, values);
        // A sub-block's scale is stored with an offset of 32. Its low four bits are in scales_l, and its top two in
        // scales_h.
        const __m256i high = _mm256_srli_epi32(fields_of<2>(from), 12);
        scales[0] = (as_floats(bits_of(fields_of<4>(from->scales_l), 0x0f) | bits_of(high, 0x30)) - 32) * broadcast_half(from->d);
    }
};

struct q8_0 : format<GGML_TYPE_Q8_0, block_q8_0, QK8_0> {
    static constexpr int zero = 128, largest = 128;

    LB_INLINE explicit q8_0(const block * from) {
        LB_UNROLL
        for (int i = 0; i < 8; i++) {
            values[i] = load_halves(from[i % 4].qs + i / 4 * 16, from[i % 4 + 4].qs + i / 4 * 16) ^ _mm256_set1_epi8(char(zero));
        }
        transpose_halves(values);
        transpose_halves(values + 4);
        scales[0] = halves_in(word_of_each(from));
    }
};

struct coarse_q8_0 : q8_0 {
    using q8_0::q8_0;
    static constexpr bool is_coarse = true;
};

} // namespace lb::kernels
