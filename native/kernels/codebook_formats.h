// IQ2 and IQ3. They store an index into a codebook for the magnitudes of each 8 or 4 weights, and the signs apart.
//
// The entries are loaded one by one, because gather instructions are slower than that on many CPUs.
#pragma once

#include "format.h"

namespace lb::kernels {

// Keeps the compiler from loading every index ahead of time, for which it has too few registers.
template <class T> LB_INLINE const T * not_yet_read(const T * indices) {
    __asm__ volatile("" : "+r"(indices));
    return indices;
}

// A run has eight indices in a row, each for the magnitudes of four weights.
template <int run = 0, class Index> LB_INLINE void look_up_fours(__m256i (&values)[8], const uint32_t * codebook, const Index * indices) {
    indices = not_yet_read(indices);
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        const __m256i four = broadcast_word(codebook + indices[8 * run + i]);
        values[i]          = pinned(run == 0 ? four : _mm256_blend_epi32(values[i], four, 1 << run));
    }
    if constexpr (run < 7) {
        look_up_fours<run + 1>(values, codebook, indices);
    }
}

// A run has four indices, each for eight weights, in its `spacing` elements. Runs 0, 1, 4 and 5 are first collected
// in the even vectors, and the others in the odd.
template <int spacing, int mask, int run = 0, class Index> LB_INLINE void look_up_eights(__m256i (&values)[8], const uint64_t * codebook, const Index * indices) {
    indices = not_yet_read(indices);
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        constexpr int place = run % 2 + run / 4 * 2;
        const __m256i eight = _mm256_set1_epi64x(int64_t(codebook[indices[spacing * run + i] & mask]));
        __m256i &     to    = values[2 * i + run / 2 % 2];
        to                  = pinned(place == 0 ? eight : _mm256_blend_epi32(to, eight, 3 << 2 * place));
        if constexpr (run == 7) {
            const __m256 first = __m256(values[2 * i]), second = __m256(values[2 * i + 1]);
            values[2 * i]     = __m256i(_mm256_shuffle_ps(first, second, 0x88));
            values[2 * i + 1] = __m256i(_mm256_shuffle_ps(first, second, 0xdd));
        }
    }
    if constexpr (run < 7) {
        look_up_eights<spacing, mask, run + 1>(values, codebook, indices);
    }
}

// Bit i of a lane of `signs` makes its run's weight i negative.
LB_INLINE void apply_signs(__m256i signs, int zero, __m256i (&values)[8]) {
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        const __m256i own  = bits_of(spread_byte(signs, i / 2), i % 2 ? int(0x80402010) : 0x08040201);
        const __m256i sign = _mm256_add_epi8(own, _mm256_set1_epi8(127)); // any bit makes it negative
        values[i]          = _mm256_add_epi8(_mm256_sign_epi8(values[i], sign), _mm256_set1_epi8(char(zero)));
    }
}

// Each byte has seven signs. The eighth is the one that makes their number even.
LB_INLINE __m256i with_parity(__m256i sevens) {
    const __m256i is_odd = twice(0x00808000, int(0x80000080), int(0x80000080), 0x00808000); // by nibble
    return sevens | _mm256_shuffle_epi8(is_odd, low_nibbles(sevens ^ _mm256_srli_epi16(sevens, 4)));
}

// IQ2_XXS and IQ3_XXS keep four times seven signs in a word, and the run's scale in its top four bits.
template <class Format> LB_INLINE void apply_packed(__m256i words, float unit, uint16_t half, Format & to) {
    const __m256i pairs = bits_of(words, 0x3fff) | bits_of(_mm256_slli_epi32(words, 2), 0x3fff0000);
    apply_signs(with_parity(bits_of(pairs, 0x007f007f) | bits_of(_mm256_slli_epi32(pairs, 1), 0x7f007f00)), Format::zero, to.values);
    to.scales[0] = (as_floats(_mm256_srli_epi32(words, 28)) + 0.5f) * (unit * broadcast_half(half));
}

// IQ2_XS and IQ2_S keep a run's two scales in one byte.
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

// Indices whose low bytes are in `low`, and whose `bits` top bits lie side by side in `high`.
template <int bits> struct wide_indices {
    static constexpr int count = 64 / bits;
    alignas(32) uint16_t values[count];

    LB_INLINE wide_indices(const uint8_t * low, const uint8_t * high) {
        constexpr int per_byte = 8 / bits;
        const __m256i all      = _mm256_set1_epi64x(load_value<int64_t>(high));
        LB_UNROLL
        for (int first = 0; first < count; first += 16) {
            uint16x16 byte, factor; // which byte of `high` each needs, and what moves its bits to bit 8
            LB_UNROLL
            for (int i = 0; i < 16; i++) {
                byte[i]   = uint16_t(0x8000 + (first + i) / per_byte);
                factor[i] = uint16_t(256 >> i % per_byte * bits);
            }
            const uint16x16 top = uint16x16(_mm256_shuffle_epi8(all, __m256i(byte))) * factor & uint16_t(((1 << bits) - 1) << 8);
            _mm256_store_si256(reinterpret_cast<__m256i *>(values + first), __m256i(top) | _mm256_cvtepu8_epi16(load16(low + first)));
        }
    }
};

struct iq2_xxs : format<GGML_TYPE_IQ2_XXS, block_iq2_xxs, QK_K> {
    static constexpr int zero = 43, largest = 43;

    LB_INLINE explicit iq2_xxs(const block * from) {
        look_up_eights<8, 0xff>(values, iq2xxs_grid, reinterpret_cast<const uint8_t *>(from->qs));
        apply_packed(word_of_pairs<1>(from->qs), 0.25f, from->d, *this);
    }
};

// Each 16-bit word has an index of nine bits below seven signs.
struct iq2_xs : format<GGML_TYPE_IQ2_XS, block_iq2_xs, QK_K> {
    static constexpr int sets = 2, zero = 43, largest = 43;

    LB_INLINE explicit iq2_xs(const block * from) {
        look_up_eights<4, 0x1ff>(values, iq2xs_grid, from->qs);
        const auto sevens = [=](int at) { return _mm256_srli_epi16(load_halves(from->qs + at, from->qs + at + 16), 9); };
        apply_signs(with_parity(_mm256_packus_epi16(sevens(0), sevens(8))), zero, values);
        scales_in_nibbles(from->scales, from->d, scales);
    }
};

struct iq2_s : format<GGML_TYPE_IQ2_S, block_iq2_s, QK_K> {
    static constexpr int sets = 2, zero = 43, largest = 43;

    LB_INLINE explicit iq2_s(const block * from) {
        const wide_indices<2> indices(from->qs, from->qh);
        look_up_eights<4, 0xffff>(values, iq2s_grid, indices.values);
        apply_signs(load32(from->qs + 32), zero, values);
        scales_in_nibbles(from->scales, from->d, scales);
    }
};

struct iq3_xxs : format<GGML_TYPE_IQ3_XXS, block_iq3_xxs, QK_K> {
    static constexpr int zero = 62, largest = 62;

    LB_INLINE explicit iq3_xxs(const block * from) {
        look_up_fours(values, iq3xxs_grid, from->qs);
        apply_packed(load32(from->qs + 64), 0.5f, from->d, *this);
    }
};

struct iq3_s : format<GGML_TYPE_IQ3_S, block_iq3_s, QK_K> {
    static constexpr int zero = 15, largest = 15;

    LB_INLINE explicit iq3_s(const block * from) {
        const wide_indices<1> indices(from->qs, from->qh);
        look_up_fours(values, iq3s_grid, indices.values);
        apply_signs(load32(from->signs), zero, values);
        scales[0] = (2 * as_floats(bits_of(fields_of<4>(from->scales), 15)) + 1) * broadcast_half(from->d);
    }
};

} // namespace lb::kernels
