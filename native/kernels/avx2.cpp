// The matmuls in AVX2. Another instruction set needs a file like this one, and an entry in hook.cpp.
#define LB_VARIANT avx2
#include "float_matmul.h"
#include "matmul.h"

namespace lb::kernels {
namespace avx2 {

// For weights of few bits. A lane holds two 16-bit accumulators. They may wrap around, since only the final sum must fit.
template <class Format> struct byte_pair_dot : plain_dot {
    using term = uint16_t;
    using sum  = row_vector<term>;
    static constexpr int  capacity = 32767 / (2 * Format::largest * 127), tile = 4;
    static constexpr bool scales_totals = Format::has_unit;

    static LB_INLINE sum multiply_add(sum to, __m256i weights, __m256i activations) { return to + sum(_mm256_maddubs_epi16(weights, activations)); }

    static LB_INLINE int32x8 scaled_total(sum products, __m256i scale) { return int32x8(_mm256_madd_epi16(__m256i(products), scale)); }

    static LB_INLINE int32x8 total(sum products) { return scaled_total(products, _mm256_set1_epi16(1)); }
};

// For the IQ types, whose weights are large but have few levels. The activations are scaled down until the accumulators
// cannot overflow. For IQ4, that costs up to one bit of precision on ordinary data, and two at worst. IQ2 and IQ3 rarely
// need it.
template <class Format> struct limited_byte_pair_dot : byte_pair_dot<Format> {
    static constexpr int  capacity    = 4;
    static constexpr bool limits_sums = true;

    // The factor by which each lane's activations are too large, or 1 if they fit. Rounding may add 0.5 to each magnitude.
    static LB_INLINE __m256 excess(const __m256i (&activations)[2 * capacity]) {
        constexpr int pair_limit = 32767 / (Format::zero + Format::largest) - 1, chain_limit = 32767 / Format::largest - capacity;
        __m256i       pairs = _mm256_setzero_si256(), chains[2] = {pairs, pairs};
        for (int i = 0; i < 2 * capacity; i++) {
            const __m256i pair   = _mm256_maddubs_epi16(_mm256_abs_epi8(activations[i]), _mm256_set1_epi8(1));
            pairs                = _mm256_max_epi16(pairs, pair);
            chains[i / capacity] = _mm256_add_epi16(chains[i / capacity], pair);
        }
        const auto larger_half = [](__m256i sums) { return _mm256_cvtepi32_ps(_mm256_srli_epi32(_mm256_max_epi16(sums, _mm256_slli_epi32(sums, 16)), 16)); };
        const __m256 of_pairs  = (larger_half(pairs) + 1.0f) / float(pair_limit);
        const __m256 of_chains = (larger_half(_mm256_max_epi16(chains[0], chains[1])) + float(capacity)) / float(chain_limit);
        return _mm256_max_ps(_mm256_set1_ps(1), _mm256_max_ps(of_pairs, of_chains));
    }
};

struct word_dot : plain_dot {
    using term = uint32_t;
    using sum  = row_vector<term>;
    static constexpr int tile = 4;

    static LB_INLINE sum multiply_add(sum to, __m256i weights, __m256i activations) { return to + sum(_mm256_madd_epi16(weights, activations)); }
};

// For Q8_0. Both sides are widened to 16 bits, since two of their products would overflow.
struct widened_byte_dot : word_dot {
    static constexpr int  parts       = 2;
    static constexpr bool is_unsigned = false;
    static constexpr int  gain        = 256; // each weight is left in the high byte, which saves a shift

    static LB_INLINE __m256i weights(__m256i bytes, int part) {
        const __m256i centred = bytes ^ _mm256_set1_epi8(char(128));
        return part == 0 ? _mm256_slli_epi16(centred, 8) : bits_of(centred, int(0xff00ff00));
    }

    static LB_INLINE __m256i activations(__m256i bytes, int part) { return _mm256_srai_epi16(part == 0 ? _mm256_slli_epi16(bytes, 8) : bytes, 8); }
};

template <class Format> auto dot_for() {
    if constexpr (sizeof(typename Format::value) == 4) {
        return float_dot();
    } else if constexpr (sizeof(typename Format::value) == 2) {
        return word_dot();
    } else if constexpr (Format::largest == 128 && !Format::is_coarse) {
        return widened_byte_dot();
    } else {
        return std::conditional_t<(Format::largest > 32), limited_byte_pair_dot<Format>, byte_pair_dot<Format>>();
    }
}

template <class Format> struct avx2_dot : decltype(dot_for<Format>()) {};

} // namespace avx2

kernel & avx2_matmul() { return singleton<avx2::matmul_kernel<avx2::avx2_dot>>(); }

const float_matmuls avx2_float_matmuls = matmuls_of_size<8>;

bool has_matmul_for(const ggml_tensor * weights) { return avx2::formats::find(weights->type, [](auto *) {}); }

} // namespace lb::kernels
