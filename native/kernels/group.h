// A group of weights and a group of activations, as an instruction set multiplies them.
//
// `Dot` is the instruction set's arithmetic for one format. avx2.cpp explains its members.
#pragma once

#include <algorithm>

#include "formats.h"

namespace lb::kernels {

// A chain is the vectors whose products are added before they are scaled.
template <class Format, class Dot> struct chaining {
    static constexpr int vectors = Format::vectors * Dot::parts;
    static constexpr int chain   = std::min(vectors / Format::sets, Dot::capacity);
    static constexpr int chains  = vectors / chain;
    // A chain's sum starts at minus `zero` times its activations, to make up for the weights being unsigned.
    static constexpr bool has_starts = Dot::is_unsigned && Format::zero != 0;
    static_assert(chain * chains == vectors && chains % Format::sets == 0);

    static constexpr int set_of(int chain_index) { return chain_index / (chains / Format::sets); }
};

// The largest magnitude. It is not finite if a value is not.
template <int count> LB_INLINE float largest_of(const float * values) {
    // As integers, magnitudes keep their order and NaN is the largest.
    const auto larger     = [](__m256 a, __m256 b) { return __m256(_mm256_max_epi32(__m256i(a), __m256i(b))); };
    __m256     magnitudes = _mm256_setzero_ps();
    for (int i = 0; i < count; i += lanes) {
        magnitudes = larger(magnitudes, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load_floats(values + i)));
    }
    return _mm256_cvtss_f32(across(magnitudes, larger));
}

// Rounds 32 values to bytes, so that `range` becomes 127.
LB_INLINE __m256i round_to_bytes(const float * values, float range) {
    const __m256  factor  = _mm256_set1_ps(range > 1e-36f ? 127 / range : 0);
    const auto    rounded = [&](int at) { return _mm256_cvtps_epi32(load_floats(values + at) * factor); };
    const __m256i packed  = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(8)), _mm256_packs_epi32(rounded(16), rounded(24)));
    return _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
}

// One token's activations for a group. They are rounded to 8 bits over the same spans as upstream's, so that
// the results differ only in the order of their float sums, unless `Dot` limits their sums.
template <class Format, class Dot> struct activations : chaining<Format, Dot> {
    using plan = chaining<Format, Dot>;
    static constexpr int runs = Format::width / 32;

    __m256i values[plan::vectors];
    typename Dot::sum starts[plan::has_starts ? plan::chains : 0];
    // The same for a panel, which reads only a run's first lane. In a row's lanes these would cancel only as floats.
    typename Dot::sum run_starts[plan::has_starts && Format::run_lanes == 2 ? plan::chains : 0];
    __m256  sums[Format::has_minimums ? 1 : 0]; // of each 32 values
    __m256  scale;

    void fill(const float * from) {
        float ranges[runs];
        for (int i = 0; i < runs; i++) {
            ranges[i] = !Format::has_run_scales ? largest_of<32>(from + 32 * i) : i == 0 ? largest_of<Format::width>(from) : ranges[0];
        }
        __m256i plain[runs];
        round(from, ranges, plain);
        if constexpr (Dot::limits_sums) {
            static_assert(runs == lanes);
            __m256 excess = Dot::excess(values);
            if (Format::has_run_scales) {
                excess = across(excess, [](__m256 a, __m256 b) { return _mm256_max_ps(a, b); });
            }
            // The largest value, which often outweighs the rest, still becomes a whole number.
            _mm256_storeu_ps(ranges, load_floats(ranges) * (127.0f / _mm256_floor_ps(127.0f / excess)));
            round(from, ranges, plain);
        }
        for (int lane = 0; lane < lanes; lane++) {
            scale[lane] = ranges[lane * runs / lanes] / 127;
        }
        if (!Format::has_run_scales) { // upstream keeps these as halves
            scale = _mm256_cvtph_ps(_mm256_cvtps_ph(scale, 0));
        }
        if constexpr (plan::has_starts) {
            fill_starts();
        }
        if constexpr (Format::has_minimums) {
            __m256 fours[lanes];
            for (int i = 0; i < lanes; i++) {
                fours[i] = _mm256_cvtepi32_ps(_mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), plain[i]), _mm256_set1_epi16(1)));
            }
            sums[0] = sum_each(fours) * scale;
        }
    }

  private:
    LB_INLINE void round(const float * from, const float * ranges, __m256i * plain) {
        for (int i = 0; i < runs; i++) {
            plain[i] = round_to_bytes(from + 32 * i, ranges[i]);
        }
        LB_UNROLL
        for (int i = 0; i < Format::vectors; i++) {
            const __m256i ordered = diagonal([&](int lane) __attribute__((always_inline)) {
                return broadcast_word(reinterpret_cast<const char *>(plain) + Format::position(i, lane));
            });
            for (int part = 0; part < Dot::parts; part++) {
                values[i * Dot::parts + part] = Dot::activations(ordered, part);
            }
        }
    }

    LB_INLINE void fill_starts() {
        for (int c = 0; c < plan::chains; c++) {
            typename Dot::sum sum = {};
            for (int i = 0; i < plan::chain; i++) {
                sum = Dot::add_product(sum, _mm256_set1_epi8(char(Format::zero)), values[c * plan::chain + i]);
            }
            if constexpr (Format::run_lanes == 2) {
                static_assert(Dot::capacity >= 2 * plan::chain);
                run_starts[c] = -uint32x8{sum[0] + sum[1], 0, sum[2] + sum[3], 0, sum[4] + sum[5], 0, sum[6] + sum[7], 0};
            }
            starts[c] = -sum;
        }
    }
};

// One row's weights for a group.
template <class Format, class Dot> struct weights : chaining<Format, Dot> {
    using plan = chaining<Format, Dot>;

    __m256i values[plan::vectors], run_scales[Format::sets];
    __m256  scale, minimums;

    weights() = default;

    LB_INLINE explicit weights(const char * from) {
        const Format decoded(reinterpret_cast<const typename Format::block *>(from));
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) {
            values[i] = Dot::weights(decoded.bytes[i / Dot::parts], i % Dot::parts);
        }
        if constexpr (Format::has_run_scales) {
            for (int set = 0; set < Format::sets; set++) {
                run_scales[set] = Dot::run_scales(decoded.run_scales[set]);
            }
        }
        if constexpr (Format::has_minimums) {
            minimums = decoded.minimums;
        }
        scale = decoded.scale;
    }

    // The product is the sum of the lanes.
    LB_INLINE __m256 add_product(const activations<Format, Dot> & token, __m256 sum) const {
        typename Dot::total total;
        LB_UNROLL
        for (int c = 0; c < plan::chains; c++) {
            typename Dot::sum products = {};
            if constexpr (plan::has_starts) {
                products = token.starts[c];
            }
            LB_UNROLL
            for (int i = c * plan::chain; i < (c + 1) * plan::chain; i++) {
                products = Dot::add_product(products, values[i], token.values[i]);
            }
            typename Dot::total chain;
            if constexpr (Format::has_run_scales) {
                chain = Dot::scaled(products, run_scales[plan::set_of(c)]);
            } else {
                chain = Dot::unscaled(products);
            }
            total = c == 0 ? chain : total + chain;
        }
        if constexpr (Format::has_minimums) {
            sum = _mm256_fmadd_ps(minimums, token.sums[0], sum);
        }
        return _mm256_fmadd_ps(__builtin_convertvector(total, __m256), scale * token.scale, sum);
    }
};

} // namespace lb::kernels
