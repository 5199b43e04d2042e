// A group of weights and a group of activations, as an instruction set multiplies them.
//
// Every output is the same sum, whichever loop computes it: run after run along the row, the run's term times the
// scale of its activations is added with one rounding. So an output does not depend on the other tokens of a step.
//
// `Dot` is the instruction set's arithmetic for one format. `plain_dot` explains its members.
#pragma once

#include <algorithm>

#include "formats.h"

namespace lb::kernels {

// The defaults of a `Dot`. It adds the type `sum`, and `add_product(sum, weights, activations)`.
struct plain_dot {
    static constexpr int  parts       = 1;     // vectors that one of a format's becomes
    static constexpr int  capacity    = 16;    // vectors whose products fit one sum
    static constexpr bool is_unsigned = true;  // whether `weights` leaves the format's zero in
    static constexpr bool limits_sums = false; // whether it has `excess`

    static LB_INLINE __m256i weights(__m256i values, int /* part */) { return values; }

    static LB_INLINE __m256i activations(__m256i values, int /* part */) { return values; }

    // Each lane's sum, as a signed integer of 32 bits.
    template <class Sum> static LB_INLINE auto total(Sum sum) { return vector_of<int32_t, sizeof(Sum) / 4>(sum); }
};

// A chain is the vectors whose products fit one sum.
template <class Format, class Dot> struct chaining {
    static constexpr bool has_bytes = sizeof(typename Format::value) == 1, is_scaled = sizeof(typename Format::value) < 4;
    static constexpr int  vectors = Format::vectors * Dot::parts;
    static constexpr int  chain   = std::min(vectors / Format::sets, Dot::capacity);
    static constexpr int  chains  = vectors / chain, chains_in_set = chains / Format::sets;
    // A chain's sum starts at minus `zero` times its activations, to make up for the weights being unsigned.
    static constexpr bool has_starts = Dot::is_unsigned && Format::zero != 0;
    static_assert(chain * chains_in_set * Format::sets == vectors);

    // Adds one set's share to a run's term. `activations` is the sum of the set's rounded activations.
    template <class Floats, class Total> static LB_INLINE Floats add_set(int set, Floats term, Total total, Floats scale, Floats minimum, Floats activations) {
        const Floats products = __builtin_convertvector(total, Floats);
        if constexpr (Format::has_minimums) {
            return fused(products, scale, set == 0 ? minimum * activations : fused(minimum, activations, term));
        }
        return !is_scaled ? products : set == 0 ? products * scale : fused(products, scale, term);
    }

    template <class Floats> static LB_INLINE Floats add_term(Floats sum, Floats term, Floats scale) { return is_scaled ? fused(term, scale, sum) : sum + term; }
};

// As integers, magnitudes keep their order and NaN is the largest.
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

// One token's activations for a group, in the order of the format's values. Each run has a scale of its own,
// so that an outlier costs only its own run precision.
template <class Format, class Dot> struct activations : chaining<Format, Dot> {
    using plan = chaining<Format, Dot>;

    __m256i           values[plan::vectors];
    typename Dot::sum starts[plan::has_starts ? plan::chains : 0];
    __m256            sums[Format::has_minimums ? Format::sets : 0];
    __m256            scale;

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
        for (int run = 0; run < lanes; run++) {
            magnitudes[run] = largest_of<4>(from + 32 * run);
        }
        __m256 ranges = combine_each(magnitudes, larger);
        round(from, ranges);
        if constexpr (Dot::limits_sums) {
            const __m256 excess = Dot::excess(values);
            if (_mm256_movemask_ps(__m256(excess > 1))) {
                // The largest value, which often outweighs the rest, still becomes a whole number.
                ranges *= 127.0f / _mm256_floor_ps(127.0f / excess);
                round(from, ranges);
            }
        }
        scale = ranges / 127;
        for (int c = 0; plan::has_starts && c < plan::chains; c++) {
            starts[c] = -chain_times(c, Format::zero);
        }
        if constexpr (Format::has_minimums) {
            for (int set = 0; set < Format::sets; set++) {
                int32x8 total = {};
                for (int c = 0; c < plan::chains_in_set; c++) {
                    total += Dot::total(chain_times(set * plan::chains_in_set + c, 1));
                }
                sums[set] = __builtin_convertvector(total, __m256);
            }
        }
    }

    // Rounds each run to bytes, so that its range becomes 127.
    LB_INLINE void round(const float * from, __m256 ranges) {
        const __m256 factors = factor_for(ranges, 127);
        __m256i      bytes[lanes];
        LB_UNROLL
        for (int run = 0; run < lanes; run++) {
            const auto rounded = [&](int i) { return _mm256_cvtps_epi32(load_floats(from + 32 * run + lanes * i) * factors[run]); };
            bytes[run]         = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(1)), _mm256_packs_epi32(rounded(2), rounded(3)));
        }
        transpose(bytes);
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) { // packing has put the even words of a run before the odd
            const int vector = i / Dot::parts;
            values[i]        = Dot::activations(bytes[vector / 2 + vector % 2 * 4], i % Dot::parts);
        }
    }

    LB_INLINE typename Dot::sum chain_times(int c, int factor) const {
        typename Dot::sum sum = {};
        for (int i = c * plan::chain; i < (c + 1) * plan::chain; i++) {
            sum = Dot::add_product(sum, _mm256_set1_epi8(char(factor)), values[i]);
        }
        return sum;
    }
};

// One row's weights for a group.
template <class Format, class Dot> struct weights : chaining<Format, Dot> {
    using plan = chaining<Format, Dot>;

    __m256i values[plan::vectors];
    __m256  scales[Format::sets], minimums[Format::sets];

    weights() = default;

    LB_INLINE explicit weights(const char * from) {
        const Format decoded(reinterpret_cast<const typename Format::block *>(from));
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) {
            values[i] = Dot::weights(decoded.values[i / Dot::parts], i % Dot::parts);
        }
        LB_UNROLL
        for (int set = 0; set < Format::sets; set++) {
            scales[set]   = plan::is_scaled ? decoded.scales[set] : __m256{};
            minimums[set] = Format::has_minimums ? decoded.minimums[set] : __m256{};
        }
    }

    // The term of each run.
    LB_INLINE __m256 terms(const activations<Format, Dot> & token) const {
        __m256 term = {};
        LB_UNROLL
        for (int set = 0; set < Format::sets; set++) {
            const int first = set * plan::chains_in_set;
            auto      total = chain_total(first, token);
            LB_UNROLL
            for (int c = 1; c < plan::chains_in_set; c++) {
                total += chain_total(first + c, token);
            }
            term = plan::add_set(set, term, total, scales[set], minimums[set], Format::has_minimums ? token.sums[set] : term);
        }
        return term;
    }

  private:
    LB_INLINE auto chain_total(int c, const activations<Format, Dot> & token) const {
        typename Dot::sum products = {};
        if constexpr (plan::has_starts) {
            products = token.starts[c];
        }
        LB_UNROLL
        for (int i = c * plan::chain; i < (c + 1) * plan::chain; i++) {
            products = Dot::add_product(products, values[i], token.values[i]);
        }
        return Dot::total(products);
    }
};

// The `Dot` of floats, on vectors of any width.
template <int width> struct float_dot : plain_dot {
    using sum = vector_of<float, width>;
    static constexpr int tile = 6; // tokens that a panel multiplies at once, as timed

    template <class Bits> static LB_INLINE sum add_product(sum to, Bits weights, Bits activations) { return fused(sum(weights), sum(activations), to); }

    static LB_INLINE sum total(sum products) { return products; }
};

} // namespace lb::kernels
