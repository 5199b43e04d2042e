// The K-quants. A block is one group. Sub-blocks share their bytes, so `packed` is transposed once for several of them.
#pragma once

#include "format.h"

namespace lb::kernels::LB_VARIANT {

// Q2_K, Q4_K and Q5_K have a half for the scales and another for the minimums. The first is the unit, and the second is
// divided by it. If the first is 0, the unit is 1 and the scales are cleared instead.
struct two_units {
    row_floats unit, of_minimums;
    row_bits   scale_mask;

    LB_INLINE explicit two_units(row_bits halves) {
        const row_floats first = halves_in(halves);
        scale_mask             = row_bits(first != 0);
        unit                   = first != 0 ? first : LB_MM(set1_ps)(1);
        of_minimums            = -halves_in<true>(halves) / unit;
    }

    LB_INLINE row_floats minimum(const row_bits * words, int index) const { return as_floats(byte_at<4>(words, index)) * of_minimums; }
};

// Each 16 weights have a scale in the low nibble of a byte, and a minimum in the high one.
struct q2_k : format<GGML_TYPE_Q2_K, block_q2_K, QK_K> {
    static constexpr int  scale_sets = 2, largest = 3;
    static constexpr bool has_minimums = true;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        const two_units units(rows.word(offsetof(block, qs) + sizeof(block::qs)));
        row_bits        scales[4], packed[8];
        rows.words<4>(offsetof(block, scales), scales);
        LB_UNROLL
        for (int index = 0; index < 8; index++) {
            if (index % 4 == 0) { // each byte has two bits for each of four sub-blocks
                rows.words<8>(offsetof(block, qs) + 8 * index, packed);
            }
            q2_k out;
            LB_UNROLL
            for (int i = 0; i < 8; i++) {
                out.values[i] = bits_of(move_bit(packed[i], 2 * (index % 4), 0), 0x03030303);
            }
            const row_bits low = low_nibbles(scales[index / 2]) & units.scale_mask, high = high_nibbles(scales[index / 2]);
            LB_UNROLL
            for (int set = 0; set < scale_sets; set++) {
                out.integer_scales[set] = unsigned_scale(&low, 2 * (index % 2) + set);
                out.minimums[set]       = units.minimum(&high, 2 * (index % 2) + set);
            }
            out.unit = units.unit;
            use(index, out);
        }
    }
};

struct q3_k : format<GGML_TYPE_Q3_K, block_q3_K, QK_K> {
    static constexpr int scale_sets = 2, zero = 4, largest = 4;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        // The scales are stored with an offset of 32: eight bytes of low nibbles, then four bytes with the top two bits.
        row_bits stored[4], scales[4], third_bits[8], low_bits[8], packed[2][8];
        rows.words<4>(offsetof(block, scales) - 4, stored); // starts early, so as not to read past the block
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            scales[i] = LB_MM(sub_epi8)(nibbles(stored[1 + i % 2], i / 2) | bits_of(move_bit(stored[3], 2 * i, 4), 0x30303030), LB_MM(set1_epi8)(32));
        }
        const row_floats unit = halves_in<true>(rows.word(offsetof(block, d) - 2));
        rows.words<8>(offsetof(block, hmask), third_bits);
        LB_UNROLL
        for (int index = 0; index < 8; index++) {
            if (index % 4 == 0) {
                rows.words<8>(offsetof(block, qs) + 8 * index, low_bits);
            }
            q3_k out;
            LB_UNROLL
            for (int i = 0; i < 8; i++) {
                // A byte of qs has two bits for each of four sub-blocks, and a byte of hmask has the third bit for all eight.
                // A table joins them into a byte that has a nibble for this sub-block and one for the next but one.
                if (index % 4 < 2) {
                    const row_bits table = index % 2 ? repeated(0x04040000, 0x04040000, 0x44444040, 0x44444040) : repeated(0x04000400, 0x44404440, 0x04000400, 0x44404440);
                    packed[index % 2][i] = bits_of(move_bit(low_bits[i], 2 * (index % 2), 0), 0x33333333) | LB_MM(shuffle_epi8)(table, nibbles(third_bits[i], index / 4));
                }
                out.values[i] = nibbles(packed[index % 2][i], index % 4 / 2);
            }
            out.integer_scales[0] = signed_scale(scales, 2 * index);
            out.integer_scales[1] = signed_scale(scales, 2 * index + 1);
            out.unit              = unit;
            use(index, out);
        }
    }
};

// Q4_K and Q5_K: each sub-block has a 6-bit scale and a 6-bit minimum, and shares its bytes with a neighbour.
template <ggml_type type_, class Block> struct with_minimums : format<type_, Block, QK_K> {
    static constexpr bool has_minimums = true, has_fifth_bit = type_ == GGML_TYPE_Q5_K;
    static constexpr int  largest = has_fifth_bit ? 31 : 15;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        // The header's words are: two halves; scales 0-3; minimums 0-3; the low nibbles of scales and minimums 4-7, whose
        // top two bits lie above the others' six.
        row_bits header[4], fifth_bits[8], packed[8];
        rows.words<4>(0, header);
        const two_units units(header[0]);
        const row_bits  high_scales = low_nibbles(header[3]) | bits_of(move_bit(header[1], 6, 4), 0x30303030);
        const row_bits  scales[]    = {bits_of(header[1], 0x3f3f3f3f) & units.scale_mask, high_scales & units.scale_mask};
        const row_bits  minimums[]  = {bits_of(header[2], 0x3f3f3f3f), high_nibbles(header[3]) | bits_of(move_bit(header[2], 6, 4), 0x30303030)};
        if constexpr (has_fifth_bit) { // each byte has one for every sub-block
            rows.words<8>(offsetof(Block, qh), fifth_bits);
        }
        LB_UNROLL
        for (int index = 0; index < 8; index++) {
            if (index % 2 == 0) {
                rows.words<8>(offsetof(Block, qs) + 16 * index, packed);
            }
            with_minimums out;
            LB_UNROLL
            for (int i = 0; i < 8; i++) {
                out.values[i] = nibbles(packed[i], index % 2);
                if constexpr (has_fifth_bit) {
                    out.values[i] |= bits_of(move_bit(fifth_bits[i], index, 4), 0x10101010);
                }
            }
            out.integer_scales[0] = unsigned_scale(scales, index);
            out.minimums[0]       = units.minimum(minimums, index);
            out.unit              = units.unit;
            use(index, out);
        }
    }
};

using q4_k = with_minimums<GGML_TYPE_Q4_K, block_q4_K>;
using q5_k = with_minimums<GGML_TYPE_Q5_K, block_q5_K>;

struct q6_k : format<GGML_TYPE_Q6_K, block_q6_K, QK_K> {
    static constexpr int scale_sets = 2, zero = 32, largest = 32;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        const row_floats unit = halves_in<true>(rows.word(offsetof(block, d) - 2));
        row_bits         scales[4], top_bits[8], packed[2][8];
        rows.words<4>(offsetof(block, scales), scales);
        LB_UNROLL
        for (int index = 0; index < 8; index++) {
            // In each half of the block, two sub-blocks share a byte of ql, and all four share a byte of qh.
            if (index % 4 == 0) {
                rows.words<8>(offsetof(block, qh) + 8 * index, top_bits);
            }
            if (index % 4 < 2) {
                rows.words<8>(offsetof(block, ql) + 64 * (index / 4) + 32 * (index % 2), packed[index % 2]);
            }
            q6_k out;
            LB_UNROLL
            for (int i = 0; i < 8; i++) {
                out.values[i] = nibbles(packed[index % 2][i], index % 4 / 2) | bits_of(move_bit(top_bits[i], 2 * (index % 4), 4), 0x30303030);
            }
            out.integer_scales[0] = signed_scale(scales, 2 * index);
            out.integer_scales[1] = signed_scale(scales, 2 * index + 1);
            out.unit              = unit;
            use(index, out);
        }
    }
};

} // namespace lb::kernels::LB_VARIANT
