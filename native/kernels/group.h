// A group of activations, and the order in which its products with the weights are added.
// format.h defines groups, sub-blocks and scale sets.
// - A partial sum is the dot product of one sub-block, before the scale of its activations is applied.
// - A chain is a series of vectors whose products fit in one integer accumulator without overflow.
//
// Every loop computes an output in the same order. It goes along the row, and adds each partial sum times its activations'
// scale with a single rounding. If the format has a unit, each group is added up separately and then multiplied by it. So
// an output does not depend on the other tokens in the batch.
//
// `Dot` is the instruction set's arithmetic for one format. `plain_dot` explains its members.
#pragma once

#include <algorithm>

#include "formats.h"

namespace lb::kernels::LB_VARIANT {

// The defaults of a `Dot`. Each `Dot` also defines `term`, which is the type of an accumulator's elements,
// `multiply_add(accumulator, weights, activations)`, and `tile`, which is the number of tokens that a panel multiplies at once.
struct plain_dot {
    static constexpr int  parts         = 1;     // how many vectors each decoded vector expands to
    static constexpr int  capacity      = 16;    // the longest chain
    static constexpr int  gain          = 1;     // the factor by which `weights` enlarges the values
    static constexpr bool is_unsigned   = true;  // whether `weights` keeps the format's zero point
    static constexpr bool limits_sums   = false; // whether it has `excess`
    static constexpr bool scales_totals = false; // whether it has `scaled_total`, which also applies an integer scale

    static LB_INLINE row_bits weights(row_bits values, int /* part */) { return values; }

    static LB_INLINE __m256i activations(__m256i values, int /* part */) { return values; }

    // Converts the accumulator to one signed 32-bit integer for each lane.
    template <class Sum> static LB_INLINE auto total(Sum sum) { return vector_of<int32_t, sizeof(Sum) / 4>(sum); }
};

// How a group's vectors are divided into chains, and how the chains are added up.
template <class Format, class Dot> struct accumulation_plan {
    static constexpr bool has_bytes = sizeof(typename Format::value) == 1, is_scaled = sizeof(typename Format::value) < 4;
    static constexpr int  vectors = Format::vectors * Dot::parts;
    static constexpr int  chain   = std::min(vectors / Format::scale_sets, Dot::capacity);
    static constexpr int  chains  = vectors / chain, chains_in_set = chains / Format::scale_sets;
    // A chain's accumulator starts at -`zero` × the sum of its activations, which cancels the zero point of unsigned
    // weights.
    static constexpr bool has_starts = Dot::is_unsigned && Format::zero != 0;
    static_assert(chain * chains_in_set * Format::scale_sets == vectors);
};

// Compares magnitudes as integers, which keeps their order and makes NaN the largest.
LB_INLINE __m256 larger(__m256 a, __m256 b) { return __m256(_mm256_max_epi32(__m256i(a), __m256i(b))); }

// The largest magnitude in each lane of some vectors. It is not finite if a value is not.
template <int vectors> LB_INLINE __m256 largest_of(const float * values) {
    __m256 magnitudes = _mm256_setzero_ps();
    LB_UNROLL
    for (int i = 0; i < vectors; i++) {
        magnitudes = larger(magnitudes, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load_floats(values + lanes * i)));
    }
    return magnitudes;
}

// One token's quantized activations for a group, with a lane for each sub-block. Each sub-block has its own scale, so an
// outlier reduces the precision of only that sub-block.
template <class Format, class Dot> struct activations : accumulation_plan<Format, Dot> {
    using plan = accumulation_plan<Format, Dot>;
    using sum  = vector_of<typename Dot::term, 32 / sizeof(typename Dot::term)>;

    __m256i values[plan::vectors];
    sum     starts[plan::has_starts ? plan::chains : 0];
    __m256  sums[Format::has_minimums ? Format::scale_sets : 0];
    __m256  scale;

    void fill(const float * from) {
        if constexpr (plan::has_bytes) {
            fill_bytes(from);
        } else if constexpr (plan::is_scaled) {
            scale = round_to_words([=](int i) { return load_floats(from + lanes * i); }, largest_of<16>(from), values);
        } else {
            std::memcpy(values, from, sizeof(values));
        }
    }

  private:
    LB_INLINE void fill_bytes(const float * from) {
        __m256 magnitudes[lanes];
        LB_UNROLL
        for (int sub_block = 0; sub_block < lanes; sub_block++) {
            magnitudes[sub_block] = largest_of<4>(from + 32 * sub_block);
        }
        __m256 ranges = combine_each(magnitudes, larger);
        round(from, ranges);
        if constexpr (Dot::limits_sums) {
            const __m256 excess = Dot::excess(values);
            if (_mm256_movemask_ps(__m256(excess > 1))) {
                // The new range still maps the largest value, which often dominates the sum, to an exact integer.
                ranges *= 127.0f / _mm256_floor_ps(127.0f / excess);
                round(from, ranges);
            }
        }
        scale = ranges / (127 * Dot::gain);
        for (int c = 0; plan::has_starts && c < plan::chains; c++) {
            starts[c] = -chain_times(c, Format::zero);
        }
        if constexpr (Format::has_minimums) {
            for (int set = 0; set < Format::scale_sets; set++) {
                int32x8 total = {};
                for (int c = 0; c < plan::chains_in_set; c++) {
                    total += Dot::total(chain_times(set * plan::chains_in_set + c, 1));
                }
                sums[set] = __builtin_convertvector(total, __m256);
            }
        }
    }

    // Quantizes each sub-block to bytes, so that its range maps to 127.
    LB_INLINE void round(const float * from, __m256 ranges) {
        const __m256 factors = factor_for(ranges, 127);
        __m256i      bytes[lanes];
        LB_UNROLL
        for (int sub_block = 0; sub_block < lanes; sub_block++) {
            const auto rounded = [&](int i) { return _mm256_cvtps_epi32(load_floats(from + 32 * sub_block + lanes * i) * factors[sub_block]); };
            bytes[sub_block]   = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)), _mm256_packs_epi32(rounded(2), rounded(3)));
        }
        transpose(bytes);
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) { // packing has put a sub-block's even words before its odd ones
            const int vector = i / Dot::parts;
            values[i]        = Dot::activations(bytes[vector / 2 + vector % 2 * 4], i % Dot::parts);
        }
    }

    LB_INLINE sum chain_times(int c, int factor) const {
        sum total = {};
        for (int i = c * plan::chain; i < (c + 1) * plan::chain; i++) {
            total = Dot::multiply_add(total, _mm256_set1_epi8(char(factor)), values[i]);
        }
        return total;
    }
};

struct float_dot : plain_dot {
    using term = float;
    static constexpr int tile = 6; // the fastest when measured

    static LB_INLINE row_floats multiply_add(row_floats to, row_bits weights, row_bits activations) { return fmadd(row_floats(weights), row_floats(activations), to); }

    static LB_INLINE row_floats total(row_floats products) { return products; }
};

} // namespace lb::kernels::LB_VARIANT
