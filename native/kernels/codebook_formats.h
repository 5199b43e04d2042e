// IQ2 and IQ3. For every 8 or 4 weights, they store an index into a codebook of magnitudes. The signs are stored
// separately.
//
// The entries are loaded one by one, because gather instructions are slower than that on many CPUs.
// Signs and scales that take many dependent instructions are pinned before the loads, so that the two overlap.
#pragma once

#include "format.h"

namespace lb::kernels {

// Keeps the compiler from loading every index ahead of time, for which it has too few registers.
template <class T> LB_INLINE const T * delay_reads(const T * indices) {
    __asm__ volatile("" : "+r"(indices));
    return indices;
}

// A sub-block has eight consecutive indices, and each selects the magnitudes of four weights.
template <int sub_block = 0, class Index> LB_INLINE void look_up_fours(__m256i (&values)[8], const uint32_t * codebook, const Index * indices) {
    indices = delay_reads(indices);
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        const __m256i four = broadcast_word(codebook + indices[8 * sub_block + i]);
        values[i]          = pinned(sub_block == 0 ? four : _mm256_blend_epi32(values[i], four, 1 << sub_block));
    }
    if constexpr (sub_block < 7) {
        look_up_fours<sub_block + 1>(values, codebook, indices);
    }
}

// A sub-block has four entries, each for eight weights. `entry(sub_block, i)` points to one.
template <class Entry> LB_INLINE void look_up_eights(__m256i (&values)[8], Entry entry) {
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        const auto pair = [&](int sub_block) __attribute__((always_inline)) {
            return _mm_loadh_pi(__m128(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(entry(sub_block, i)))), reinterpret_cast<const __m64 *>(entry(sub_block + 1, i)));
        };
        const __m256 first = _mm256_set_m128(pair(4), pair(0)), second = _mm256_set_m128(pair(6), pair(2));
        values[2 * i]     = pinned(__m256i(_mm256_shuffle_ps(first, second, 0x88)));
        values[2 * i + 1] = pinned(__m256i(_mm256_shuffle_ps(first, second, 0xdd)));
    }
}

// Bit i of a lane of `signs` makes its sub-block's weight i negative.
LB_INLINE void apply_signs(__m256i signs, int zero, __m256i (&values)[8]) {
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        const __m256i own  = bits_of(spread_byte(signs, i / 2), i % 2 ? int(0x80402010) : 0x08040201);
        const __m256i sign = _mm256_add_epi8(own, _mm256_set1_epi8(127)); // any bit makes it negative
        values[i]          = _mm256_add_epi8(_mm256_sign_epi8(values[i], sign), _mm256_set1_epi8(char(zero)));
    }
}

// Each byte holds seven sign bits. The eighth is a parity bit, which makes the number of set bits even.
LB_INLINE __m256i with_parity(__m256i sevens) {
    const __m256i is_odd = twice(0x00808000, int(0x80000080), int(0x80000080), 0x00808000); // by nibble
    return sevens | _mm256_shuffle_epi8(is_odd, low_nibbles(sevens ^ _mm256_srli_epi16(sevens, 4)));
}

// IQ2_XXS and IQ3_XXS pack four fields of seven sign bits into a word, with the sub-block's scale in the top four bits.
LB_INLINE __m256i packed_signs(__m256i words) {
    const __m256i pairs = bits_of(words, 0x3fff) | bits_of(_mm256_slli_epi32(words, 2), 0x3fff0000);
    return pinned(with_parity(bits_of(pairs, 0x007f007f) | bits_of(_mm256_slli_epi32(pairs, 1), 0x7f007f00)));
}

LB_INLINE __m256 packed_scales(__m256i words, float unit, uint16_t half) { return pinned((as_floats(_mm256_srli_epi32(words, 28)) + 0.5f) * (unit * broadcast_half(half))); }

// IQ2_XS and IQ2_S keep a sub-block's two scales in one byte.
LB_INLINE void scales_in_nibbles(const uint8_t * bytes, uint16_t half, __m256 (&scales)[2]) {
    const __m256i both = byte_for_each(bytes);
    const __m256  unit = 0.25f * broadcast_half(half);
    scales[0] = (as_floats(bits_of(both, 15)) + 0.5f) * unit;
    scales[1] = (as_floats(_mm256_srli_epi32(both, 4)) + 0.5f) * unit;
}

// The first or the second 32-bit word of each of eight pairs.
template <int which> LB_INLINE __m256i word_of_pairs(const uint16_t * pairs) {
    return __m256i(_mm256_shuffle_ps(__m256(load_halves(pairs, pairs + 16)), __m256(load_halves(pairs + 8, pairs + 24)), which ? 0xdd : 0x88));
}

struct iq2_xxs : format<GGML_TYPE_IQ2_XXS, block_iq2_xxs, QK_K> {
    static constexpr int zero = 43, largest = 43;

    LB_INLINE explicit iq2_xxs(const block * from) {
        const __m256i signs = packed_signs(word_of_pairs<1>(from->qs));
        scales[0]           = packed_scales(word_of_pairs<1>(from->qs), 0.25f, from->d);
        look_up_eights(values, [=](int sub_block, int i) { return iq2xxs_grid + reinterpret_cast<const uint8_t *>(from->qs)[8 * sub_block + i]; });
        apply_signs(signs, zero, values);
    }
};

// Each 16-bit word holds an index in its low nine bits, and seven sign bits above it.
struct iq2_xs : format<GGML_TYPE_IQ2_XS, block_iq2_xs, QK_K> {
    static constexpr int scale_sets = 2, zero = 43, largest = 43;

    LB_INLINE explicit iq2_xs(const block * from) {
        const auto sevens = [=](int at) { return _mm256_srli_epi16(load_halves(from->qs + at, from->qs + at + 16), 9); };
        const __m256i signs = pinned(with_parity(_mm256_packus_epi16(sevens(0), sevens(8))));
        look_up_eights(values, [=](int sub_block, int i) { return iq2xs_grid + (from->qs[4 * sub_block + i] & 0x1ff); });
        apply_signs(signs, zero, values);
        scales_in_nibbles(from->scales, from->d, scales);
    }
};

struct iq2_s : format<GGML_TYPE_IQ2_S, block_iq2_s, QK_K> {
    static constexpr int scale_sets = 2, zero = 43, largest = 43;

    LB_INLINE explicit iq2_s(const block * from) {
        // Each index has its top two bits in qh. Joining them in vectors is slower, since each load must wait for the store.
        const uint64_t high = load_value<uint64_t>(from->qh);
        look_up_eights(values, [=](int sub_block, int i) {
            const int      place = 8 * sub_block + 2 * i;
            const uint64_t top   = place < 8 ? high << (8 - place) : high >> (place - 8);
            return iq2s_grid + (from->qs[4 * sub_block + i] | (top & 0x300));
        });
        apply_signs(load32(from->qs + 32), zero, values);
        scales_in_nibbles(from->scales, from->d, scales);
    }
};

struct iq3_xxs : format<GGML_TYPE_IQ3_XXS, block_iq3_xxs, QK_K> {
    static constexpr int zero = 62, largest = 62;

    LB_INLINE explicit iq3_xxs(const block * from) {
        const __m256i signs = packed_signs(load32(from->qs + 64));
        scales[0]           = packed_scales(load32(from->qs + 64), 0.5f, from->d);
        look_up_fours(values, iq3xxs_grid, from->qs);
        apply_signs(signs, zero, values);
    }
};

struct iq3_s : format<GGML_TYPE_IQ3_S, block_iq3_s, QK_K> {
    static constexpr int zero = 15, largest = 15;

    LB_INLINE explicit iq3_s(const block * from) {
        // Each index has its ninth bit in qh.
        alignas(32) uint16_t indices[64];
        const uint16x16      own_bit = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
        LB_UNROLL
        for (int first = 0; first < 64; first += 16) {
            const __m256i ninth = __m256i(((load_value<uint16_t>(from->qh + first / 8) & own_bit) == own_bit) & 256);
            _mm256_store_si256(reinterpret_cast<__m256i *>(indices + first), ninth | _mm256_cvtepu8_epi16(load16(from->qs + first)));
        }
        scales[0] = pinned((2 * as_floats(bits_of(fields_of<4>(from->scales), 15)) + 1) * broadcast_half(from->d));
        look_up_fours(values, iq3s_grid, indices);
        apply_signs(load32(from->signs), zero, values);
    }
};

} // namespace lb::kernels
