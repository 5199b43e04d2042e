// IQ2 and IQ3. For every 8 or 4 weights, they store an index into a codebook of magnitudes. The signs are stored
// separately.
//
// The entries are loaded one by one, because gather instructions are slower than that on many CPUs.
// Signs and scales that take many dependent instructions are pinned before the loads, so that the two overlap.
#pragma once

#include "format.h"

namespace lb::kernels::LB_VARIANT {

// Keeps the compiler from loading every index ahead of time, for which it has too few registers.
template <class T> LB_INLINE const T * delay_reads(const T * indices) {
    __asm__ volatile("" : "+r"(indices));
    return indices;
}

template <int row = 0, class Indices> LB_INLINE void blend_in_rows(__m256i * values, const uint32_t * codebook, int first_row, Indices indices_of) {
    const auto *  indices = delay_reads(indices_of(first_row + row));
    constexpr int bits = 8 * sizeof(*indices), in_word = 32 / bits;
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        const uint32_t word = load_value<uint32_t>(indices + i / in_word * in_word); // loads are the limit, so one serves several indices
        const __m256i  four = broadcast_word(codebook + (word >> i % in_word * bits & ((1 << bits) - 1)));
        values[i]           = pinned(row == 0 ? four : _mm256_blend_epi32(values[i], four, 1 << row));
    }
    if constexpr (row < 7) {
        blend_in_rows<row + 1>(values, codebook, first_row, indices_of);
    }
}

// `indices_of(row)` points to the eight indices of a sub-block, and each selects the magnitudes of four weights.
template <class Indices> LB_INLINE void look_up_fours(row_bits (&values)[8], const uint32_t * codebook, Indices indices_of) {
    by_eight_rows<8>(values, [&](int first_row, __m256i * to) __attribute__((always_inline)) { blend_in_rows(to, codebook, first_row, indices_of); });
}

// A sub-block has four entries, each for eight weights. `entry(row, i)` points to one.
template <class Entry> LB_INLINE void look_up_eights(row_bits (&values)[8], Entry entry) {
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        const auto pair = [&](int row) __attribute__((always_inline)) {
            return _mm_loadh_pi(__m128(_mm_loadl_epi64(reinterpret_cast<const __m128i *>(entry(row, i)))), reinterpret_cast<const __m64 *>(entry(row + 1, i)));
        };
        row_bits   pairs[2];
        by_eight_rows<2>(pairs, [&](int first_row, __m256i * to) __attribute__((always_inline)) {
            to[0] = __m256i(_mm256_set_m128(pair(first_row + 4), pair(first_row)));
            to[1] = __m256i(_mm256_set_m128(pair(first_row + 6), pair(first_row + 2)));
        });
        values[2 * i]     = pinned(row_bits(LB_MM(shuffle_ps)(row_floats(pairs[0]), row_floats(pairs[1]), 0x88)));
        values[2 * i + 1] = pinned(row_bits(LB_MM(shuffle_ps)(row_floats(pairs[0]), row_floats(pairs[1]), 0xdd)));
    }
}

// Bit i of a lane of `signs` makes its row's weight i negative.
LB_INLINE void apply_signs(row_bits signs, int zero, row_bits (&values)[8]) {
    LB_UNROLL
    for (int i = 0; i < 8; i++) {
        values[i] = with_signs(values[i], spread_byte(signs, i / 2), i % 2 ? int(0x80402010) : 0x08040201, zero);
    }
}

// Each byte holds seven sign bits. The eighth is a parity bit, which makes the number of set bits even.
LB_INLINE row_bits with_parity(row_bits sevens) {
    const row_bits is_odd = repeated(0x00808000, int(0x80000080), int(0x80000080), 0x00808000); // by nibble
    return sevens | LB_MM(shuffle_epi8)(is_odd, low_nibbles(sevens ^ LB_MM(srli_epi16)(sevens, 4)));
}

// IQ2_XXS and IQ3_XXS pack four fields of seven sign bits into a word, with the sub-block's scale in the top four bits.
LB_INLINE row_bits packed_signs(row_bits words) {
    const row_bits pairs = bits_of(words, 0x3fff) | bits_of(LB_MM(slli_epi32)(words, 2), 0x3fff0000);
    return pinned(with_parity(bits_of(pairs, 0x007f007f) | bits_of(LB_MM(slli_epi32)(pairs, 1), 0x7f007f00)));
}

// A scale is an odd number, and is stored as a nibble without its lowest bit.
LB_INLINE row_bits odd_scales(row_bits bytes, bool high) { return bits_of(move_bit(bytes, high ? 4 : 0, 1), 0x1e1e1e1e) | LB_MM(set1_epi8)(1); }

LB_INLINE row_bits packed_scale(row_bits words) {
    const row_bits scales = odd_scales(words, true);
    return pinned(unsigned_scale(&scales, 3));
}

// IQ2_XS and IQ2_S keep a sub-block's two scales in one byte.
template <class Format> class scale_bytes {
  public:
    LB_INLINE explicit scale_bytes(const row_group & rows) : unit(0.125f * halves_in(rows.word(0))) {
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            sets[i % 2][i / 2] = odd_scales(rows.word(offsetof(typename Format::block, scales) + 4 * (i / 2)), i % 2);
        }
    }

    LB_INLINE void give(int index, Format & to) const {
        to.integer_scales[0] = unsigned_scale(sets[0], index);
        to.integer_scales[1] = unsigned_scale(sets[1], index);
        to.unit              = unit;
    }

  private:
    row_floats unit;
    row_bits   sets[2][2];
};

struct iq2_xxs : format<GGML_TYPE_IQ2_XXS, block_iq2_xxs, QK_K> {
    static constexpr int zero = 43, largest = 43;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        const row_floats unit = 0.125f * halves_in(rows.word(0));
        row_bits         words[16]; // for each sub-block, a word of indices and a word of signs
        rows.words<16>(offsetof(block, qs), words);
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            iq2_xxs        out;
            const row_bits signs  = packed_signs(words[2 * index + 1]);
            out.integer_scales[0] = packed_scale(words[2 * index + 1]);
            out.unit              = unit;
            look_up_eights(out.values, [&](int row, int i) { return iq2xxs_grid + reinterpret_cast<const uint8_t *>(words + 2 * index)[4 * row + i]; });
            apply_signs(signs, zero, out.values);
            use(index, out);
        }
    }
};

// Each 16-bit word holds an index in its low nine bits, and seven sign bits above it.
struct iq2_xs : format<GGML_TYPE_IQ2_XS, block_iq2_xs, QK_K> {
    static constexpr int scale_sets = 2, zero = 43, largest = 43;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        const scale_bytes<iq2_xs> scales(rows);
        row_bits                  words[16];
        rows.words<16>(offsetof(block, qs), words);
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            iq2_xs         out;
            const row_bits sevens = LB_MM(packus_epi16)(LB_MM(srli_epi16)(words[2 * index], 9), LB_MM(srli_epi16)(words[2 * index + 1], 9));
            const row_bits signs  = pinned(with_parity(LB_MM(shuffle_epi8)(sevens, repeated(0x09080100, 0x0b0a0302, 0x0d0c0504, 0x0f0e0706))));
            look_up_eights(out.values, [&](int row, int i) { return iq2xs_grid + (rows.at<uint16_t>(row, offsetof(block, qs))[4 * index + i] & 0x1ff); });
            apply_signs(signs, zero, out.values);
            scales.give(index, out);
            use(index, out);
        }
    }
};

struct iq2_s : format<GGML_TYPE_IQ2_S, block_iq2_s, QK_K> {
    static constexpr int scale_sets = 2, zero = 43, largest = 43;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        // Each index has its top two bits in qh. A multiplication moves those of four indices to the same place.
        alignas(32) uint16_t indices[row_lanes][32];
        const uint16x16      to_top = {256, 64, 16, 4, 256, 64, 16, 4, 256, 64, 16, 4, 256, 64, 16, 4};
        LB_UNROLL
        for (int i = 0; i < 2 * row_lanes; i++) {
            const block * from  = rows.at<block>(i / 2, 0);
            const __m256i bytes = _mm256_shuffle_epi8(broadcast_word(from->qh + i % 2 * 4), _mm256_setr_epi64x(0, 0x0001000100010001, 0x0002000200020002, 0x0003000300030003));
            const __m256i top   = __m256i(((uint16x16(bytes) & 255) * to_top) & 0x300);
            _mm256_store_si256(reinterpret_cast<__m256i *>(indices) + i, top | _mm256_cvtepu8_epi16(load16(from->qs + i % 2 * 16)));
        }
        const scale_bytes<iq2_s> scales(rows);
        row_bits                 signs[8];
        rows.words<8>(offsetof(block, qs) + 32, signs);
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            iq2_s out;
            look_up_eights(out.values, [&](int row, int i) { return iq2s_grid + indices[row][4 * index + i]; });
            apply_signs(signs[index], zero, out.values);
            scales.give(index, out);
            use(index, out);
        }
    }
};

struct iq3_xxs : format<GGML_TYPE_IQ3_XXS, block_iq3_xxs, QK_K> {
    static constexpr int zero = 62, largest = 62;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        const row_floats unit = 0.25f * halves_in(rows.word(0));
        row_bits         words[8];
        rows.words<8>(offsetof(block, qs) + 64, words);
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            iq3_xxs        out;
            const row_bits signs  = packed_signs(words[index]);
            out.integer_scales[0] = packed_scale(words[index]);
            out.unit              = unit;
            look_up_fours(out.values, iq3xxs_grid, [&](int row) { return rows.at<uint8_t>(row, offsetof(block, qs) + 8 * index); });
            apply_signs(signs, zero, out.values);
            use(index, out);
        }
    }
};

struct iq3_s : format<GGML_TYPE_IQ3_S, block_iq3_s, QK_K> {
    static constexpr int zero = 15, largest = 15;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        // Each index has its ninth bit in qh.
        alignas(32) uint16_t indices[row_lanes][64];
        const uint16x16      own_bit = {1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
        for (int row = 0; row < row_lanes; row++) {
            const block * from = rows.at<block>(row, 0);
            LB_UNROLL
            for (int first = 0; first < 64; first += 16) {
                const __m256i ninth = __m256i(((load_value<uint16_t>(from->qh + first / 8) & own_bit) == own_bit) & 256);
                _mm256_store_si256(reinterpret_cast<__m256i *>(indices[row] + first), ninth | _mm256_cvtepu8_epi16(load16(from->qs + first)));
            }
        }
        const row_floats unit   = halves_in(rows.word(0));
        const row_bits   stored = rows.word(offsetof(block, scales)), scales[] = {odd_scales(stored, false), odd_scales(stored, true)};
        row_bits         signs[8];
        rows.words<8>(offsetof(block, signs), signs);
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            iq3_s out;
            out.integer_scales[0] = unsigned_scale(scales + index % 2, index / 2);
            out.unit              = unit;
            look_up_fours(out.values, iq3s_grid, [&](int row) { return indices[row] + 8 * index; });
            apply_signs(signs[index], zero, out.values);
            use(index, out);
        }
    }
};

} // namespace lb::kernels::LB_VARIANT
