// The types with one scale for every 32 weights and no vector codebook: Q4_0 and its relatives, and IQ4.
#pragma once

#include "format.h"

namespace lb::kernels::LB_VARIANT {

// Unpacks a sub-block of 16 bytes. The low nibbles hold its first 16 weights.
LB_INLINE void unpack_nibbles(const row_group & rows, size_t offset, row_bits (&out)[8]) {
    rows.words<4>(offset, out);
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        out[i + 4] = high_nibbles(out[i]);
        out[i]     = low_nibbles(out[i]);
    }
}

// Replaces each nibble with its entry in `levels`, plus `zero`.
LB_INLINE void look_up(const int8_t * levels, int zero, row_bits (&bytes)[8]) {
    const auto     words = load_value<vector_of<int, 4>>(levels);
    const row_bits table = LB_MM(add_epi8)(repeated(words[0], words[1], words[2], words[3]), LB_MM(set1_epi8)(char(zero)));
    LB_UNROLL
    for (row_bits & vector : bytes) {
        vector = LB_MM(shuffle_epi8)(table, vector);
    }
}

// Bit i of a lane of `bits` is the fifth bit of its row's weight i.
LB_INLINE void add_fifth_bits(row_bits bits, row_bits (&bytes)[8]) {
    const auto fifth = [](row_bits from) { return LB_MM(min_epu8)(from & LB_MM(set1_epi32)(int(0x80402010)), LB_MM(set1_epi8)(16)); };
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        const row_bits spread = spread_byte(bits, i);
        bytes[2 * i] |= fifth(LB_MM(slli_epi16)(spread, 4));
        bytes[2 * i + 1] |= fifth(spread);
    }
}

// A type whose block is one sub-block. `Derived`'s constructor decodes the block at an offset.
template <class Derived, ggml_type type_, class Block> struct small_blocks : format<type_, Block, 32> {
    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
#pragma GCC unroll 1
        for (int index = 0; index < 8; index++) {
            use(index, Derived(rows, index * sizeof(Block)));
        }
    }
};

struct q4_0 : small_blocks<q4_0, GGML_TYPE_Q4_0, block_q4_0> {
    static constexpr int zero = 8, largest = 8;

    LB_INLINE q4_0(const row_group & rows, size_t start) {
        scales[0] = halves_in(rows.word(start));
        unpack_nibbles(rows, start + offsetof(block, qs), values);
    }
};

struct q5_0 : small_blocks<q5_0, GGML_TYPE_Q5_0, block_q5_0> {
    static constexpr int zero = 16, largest = 16;

    LB_INLINE q5_0(const row_group & rows, size_t start) {
        scales[0] = halves_in(rows.word(start));
        unpack_nibbles(rows, start + offsetof(block, qs), values);
        add_fifth_bits(rows.word(start + offsetof(block, qh)), values);
    }
};

// Its values are centred on zero, so that more of their products fit in a 16-bit accumulator.
struct q5_1 : small_blocks<q5_1, GGML_TYPE_Q5_1, block_q5_1> {
    static constexpr int  zero = 16, largest = 16;
    static constexpr bool has_minimums = true;

    LB_INLINE q5_1(const row_group & rows, size_t start) {
        const row_bits header = rows.word(start);
        scales[0]             = halves_in(header);
        minimums[0]           = fmadd(scales[0], LB_MM(set1_ps)(zero), halves_in<true>(header));
        unpack_nibbles(rows, start + offsetof(block, qs), values);
        add_fifth_bits(rows.word(start + offsetof(block, qh)), values);
    }
};

struct mxfp4 : small_blocks<mxfp4, GGML_TYPE_MXFP4, block_mxfp4> {
    static constexpr int zero = 12, largest = 12;

    LB_INLINE mxfp4(const row_group & rows, size_t start) {
        // The first byte e stands for 2 to the power e - 128. The two subnormal scales are taken as 0.
        const row_bits exponents = LB_MM(subs_epu8)(bits_of(rows.word(start), 255), LB_MM(set1_epi32)(1));
        scales[0]                = row_floats(LB_MM(slli_epi32)(exponents, 23));
        unpack_nibbles(rows, start + offsetof(block, qs), values);
        look_up(kvalues_mxfp4, zero, values);
    }
};

struct iq4_nl : small_blocks<iq4_nl, GGML_TYPE_IQ4_NL, block_iq4_nl> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    LB_INLINE iq4_nl(const row_group & rows, size_t start) {
        scales[0] = halves_in(rows.word(start));
        unpack_nibbles(rows, start + offsetof(block, qs), values);
        look_up(kvalues_iq4nl, zero, values);
    }
};

struct iq4_xs : format<GGML_TYPE_IQ4_XS, block_iq4_xs, QK_K> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    template <class Use> static LB_INLINE void decode(const row_group & rows, Use use) {
        // A sub-block's scale is stored with an offset of 32. Its low four bits are in scales_l, and its top two in
        // scales_h, which is the high half of the first word.
        const row_bits   first = rows.word(0), low = rows.word(offsetof(block, scales_l));
        const row_floats unit = halves_in(first);
        LB_UNROLL
        for (int index = 0; index < 8; index++) {
            const row_bits stored = bits_of(move_bit(low, 4 * index, 0), 0x0f) | bits_of(move_bit(first, 16 + 2 * index, 4), 0x30);
            iq4_xs         out;
            out.integer_scales[0] = LB_MM(sub_epi16)(unsigned_scale(&stored, 0), LB_MM(set1_epi16)(32));
            out.unit              = unit;
            unpack_nibbles(rows, offsetof(block, qs) + 16 * index, out.values);
            look_up(kvalues_iq4nl, zero, out.values);
            use(index, out);
        }
    }
};

struct q8_0 : small_blocks<q8_0, GGML_TYPE_Q8_0, block_q8_0> {
    static constexpr int zero = 128, largest = 128;

    LB_INLINE q8_0(const row_group & rows, size_t start) {
        scales[0] = halves_in(rows.word(start));
        rows.words<8>(start + offsetof(block, qs), values);
        LB_UNROLL
        for (row_bits & vector : values) {
            vector ^= LB_MM(set1_epi8)(char(zero));
        }
    }
};

struct coarse_q8_0 : q8_0 {
    static constexpr bool is_coarse = true;
};

} // namespace lb::kernels::LB_VARIANT
