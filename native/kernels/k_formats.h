// The K-quants. A block is one group, and each half of a vector comes from one half of its weights.
#pragma once

#include "format.h"

namespace lb::kernels {

// Bit r of each of the 32 bytes belongs to sub-block r. This returns the bits for one vector, moved to bit 4.
LB_INLINE __m256i fifth_bits(const uint8_t * bytes, int vector) {
    return bits_of(_mm256_slli_epi16(fields_of<1>(bytes + 4 * vector), 4), 0x10101010);
}

// In each half of a vector, gives word i of `first` twice and then word i of `second` twice.
LB_INLINE __m256i words_at(__m256i first, __m256i second, int i) {
    const __m256 a = __m256(first), b = __m256(second);
    return __m256i(i == 0 ? _mm256_shuffle_ps(a, b, 0x00) : i == 1 ? _mm256_shuffle_ps(a, b, 0x55) : i == 2 ? _mm256_shuffle_ps(a, b, 0xaa) : _mm256_shuffle_ps(a, b, 0xff));
}

// The 16 bytes alternate between the two scale sets. This moves each byte of one set to the top of its lane.
LB_INLINE __m256i byte_of_set(__m128i bytes, int set) {
    const __m256i first = _mm256_setr_epi32(0, 2, 4, 6, 8, 10, 12, 14);
    // In a shuffle, an index of 0x80 gives a zero byte.
    const __m256i index = _mm256_slli_epi32(first | _mm256_set1_epi32(set), 24) | _mm256_set1_epi32(0x808080);
    return _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), index);
}

// Each 16 weights have a scale in the low nibble of a byte, and a minimum in the high one.
struct q2_k : format<GGML_TYPE_Q2_K, block_q2_K, QK_K> {
    static constexpr int  scale_sets = 2, largest = 3;
    static constexpr bool has_minimums = true;

    LB_INLINE explicit q2_k(const block * from) {
        LB_UNROLL
        for (int i = 0; i < 8; i++) { // each byte has two bits for each of four sub-blocks
            const __m256i bytes = load_halves(from->qs + i / 4 * 16, from->qs + i / 4 * 16 + 32);
            values[i]           = bits_of(_mm256_srlv_epi32(words_at(bytes, bytes, i % 4), twice(0, 2, 4, 6)), 0x03030303);
        }
        const __m256 halves = _mm256_cvtph_ps(_mm_set1_epi32(load_value<int32_t>(from->qs + sizeof(from->qs))));
        LB_UNROLL
        for (int set = 0; set < scale_sets; set++) {
            const __m256i both = _mm256_srli_epi32(byte_of_set(load16(from->scales), set), 24);
            scales[set]   = as_floats(bits_of(both, 15)) * _mm256_moveldup_ps(halves);
            minimums[set] = as_floats(_mm256_srli_epi32(both, 4)) * -_mm256_movehdup_ps(halves);
        }
    }
};

struct q3_k : format<GGML_TYPE_Q3_K, block_q3_K, QK_K> {
    static constexpr int scale_sets = 2, zero = 4, largest = 4;

    LB_INLINE explicit q3_k(const block * from) {
        LB_UNROLL
        for (int set = 0; set < scale_sets; set++) {
            // A byte of qs has two bits for each of four sub-blocks, and a byte of hmask has the third bit for all eight.
            // Tables join them into bytes that have a nibble for each of two sub-blocks.
            const __m256i low  = load_halves(from->qs + 16 * set, from->qs + 16 * set + 32);
            const __m256i high = low_nibbles(_mm256_srlv_epi32(_mm256_broadcastsi128_si256(load16(from->hmask + 16 * set)), _mm256_setr_epi32(0, 0, 0, 0, 4, 4, 4, 4)));
            const __m256i of_low = twice(0x03020100, 0x13121110, 0x23222120, 0x33323130);
            const __m256i first  = _mm256_shuffle_epi8(of_low, low_nibbles(low)) | _mm256_shuffle_epi8(_mm256_set1_epi32(0x44400400), high);
            const __m256i second = _mm256_shuffle_epi8(of_low, high_nibbles(low)) | _mm256_shuffle_epi8(twice(0, 0x04040404, 0x40404040, 0x44444444), high);
            LB_UNROLL
            for (int i = 0; i < 4; i++) {
                values[4 * set + i] = low_nibbles(_mm256_srlv_epi32(words_at(first, second, i), twice(0, 4, 0, 4)));
            }
        }
        // The scales are stored with an offset of 32: eight bytes of low nibbles, then four bytes with the top two bits.
        const __m128i low  = _mm_srlv_epi32(_mm_set1_epi64x(load_value<int64_t>(from->scales)), _mm_setr_epi32(0, 0, 4, 4));
        const __m128i high = _mm_srlv_epi32(_mm_set1_epi32(load_value<int32_t>(from->scales + 8)), _mm_setr_epi32(0, 2, 4, 6));
        const __m128i stored = (low & _mm_set1_epi8(15)) | (_mm_slli_epi16(high, 4) & _mm_set1_epi8(0x30));
        LB_UNROLL
        for (int set = 0; set < scale_sets; set++) {
            const __m256i own = byte_of_set(_mm_sub_epi8(stored, _mm_set1_epi8(32)), set);
            scales[set]       = as_floats(_mm256_srai_epi32(own, 24)) * broadcast_half(from->d);
        }
    }
};

// Q4_K and Q5_K: each sub-block has a 6-bit scale and a 6-bit minimum, and shares its bytes with a neighbour.
template <ggml_type type_, class Block> struct with_minimums : format<type_, Block, QK_K> {
    static constexpr bool has_minimums = true, has_fifth_bit = type_ == GGML_TYPE_Q5_K;
    static constexpr int  largest = has_fifth_bit ? 31 : 15;

    LB_INLINE explicit with_minimums(const Block * from) {
        LB_UNROLL
        for (int i = 0; i < 8; i += 2) {
            const uint8_t * qs    = from->qs + i / 4 * 16;
            const __m256i   first = load_halves(qs, qs + 64), second = load_halves(qs + 32, qs + 96);
            const __m256i   pairs = i % 4 == 0 ? _mm256_unpacklo_epi64(first, second) : _mm256_unpackhi_epi64(first, second);
            this->values[i]     = low_nibbles(_mm256_srlv_epi32(_mm256_shuffle_epi32(pairs, 0xa0), twice(0, 4, 0, 4)));
            this->values[i + 1] = low_nibbles(_mm256_srlv_epi32(_mm256_shuffle_epi32(pairs, 0xf5), twice(0, 4, 0, 4)));
            if constexpr (has_fifth_bit) {
                this->values[i] |= fifth_bits(from->qh, i);
                this->values[i + 1] |= fifth_bits(from->qh, i + 1);
            }
        }
        // The header's words are: two halves; scales 0-3; minimums 0-3; the low nibbles of scales and minimums
        // 4-7, whose top two bits lie above the others' six. They become scales 0-3, minimums 0-3, and the same for 4-7.
        const __m256i header = _mm256_broadcastsi128_si256(load16(from));
        const __m256i low    = _mm256_srlv_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(3, 3, 2, 1)), twice(0, 0, 0, 4));
        const __m256i top    = _mm256_srli_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(2, 1, 2, 1)), 2);
        const __m256i sixes  = (low & twice(0x3f3f3f3f, 0x3f3f3f3f, 0x0f0f0f0f, 0x0f0f0f0f)) | (top & twice(0, 0, 0x30303030, 0x30303030));
        const __m256i of_scales = _mm256_setr_epi32(0, 1, 2, 3, 8, 9, 10, 11) | _mm256_set1_epi32(int(0x80808000));
        const __m256  halves    = _mm256_cvtph_ps(_mm_set1_epi32(load_value<int32_t>(from)));
        this->scales[0]   = as_floats(_mm256_shuffle_epi8(sixes, of_scales)) * _mm256_moveldup_ps(halves);
        this->minimums[0] = as_floats(_mm256_shuffle_epi8(sixes, of_scales | _mm256_set1_epi32(4))) * -_mm256_movehdup_ps(halves);
    }
};

using q4_k = with_minimums<GGML_TYPE_Q4_K, block_q4_K>;
using q5_k = with_minimums<GGML_TYPE_Q5_K, block_q5_K>;

struct q6_k : format<GGML_TYPE_Q6_K, block_q6_K, QK_K> {
    static constexpr int scale_sets = 2, zero = 32, largest = 32;

    LB_INLINE explicit q6_k(const block * from) {
        LB_UNROLL
        for (int set = 0; set < scale_sets; set++) {
            // In each half of the block, two sub-blocks share a byte of ql, and all four share a byte of qh.
            const uint8_t *ql = from->ql + 16 * set, *qh = from->qh + 16 * set;
            const __m256i  even = load_halves(ql, ql + 64), odd = load_halves(ql + 32, ql + 96), top = load_halves(qh, qh + 32);
            __m256i * const sub_blocks = values + 4 * set;
            sub_blocks[0] = low_nibbles(even) | bits_of(_mm256_slli_epi16(top, 4), 0x30303030);
            sub_blocks[1] = low_nibbles(odd) | bits_of(_mm256_slli_epi16(top, 2), 0x30303030);
            sub_blocks[2] = high_nibbles(even) | bits_of(top, 0x30303030);
            sub_blocks[3] = high_nibbles(odd) | bits_of(_mm256_srli_epi16(top, 2), 0x30303030);
            transpose_halves(sub_blocks);
            scales[set] = as_floats(_mm256_srai_epi32(byte_of_set(load16(from->scales), set), 24)) * broadcast_half(from->d);
        }
    }
};

} // namespace lb::kernels
