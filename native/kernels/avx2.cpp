// The products in AVX2. Another instruction set needs a file like this one, and an entry in hook.cpp.
#include "float_product.h"
#include "matmul.h"

namespace lb::kernels {
namespace {

// For small weights. A lane holds two sums of 16 bits. They may wrap around on the way, since only the end must fit.
template <class Format> struct byte_pairs {
    using sum   = uint16x16;
    using total = int32x8; // of scaled sums

    static constexpr int  parts       = 1;                                    // vectors that one of bytes becomes
    static constexpr int  capacity    = 32767 / (2 * Format::largest * 127);  // vectors whose products fit one sum
    static constexpr int  tile        = Format::has_run_scales ? 6 : 4;       // tokens that a panel multiplies at once, as timed
    static constexpr bool is_unsigned = true;                                 // whether `weights` leaves the format's zero in
    static constexpr bool limits_sums = false;                                // whether it has `excess`

    static LB_INLINE __m256i weights(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i activations(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i run_scales(__m256i pairs) { return pairs; }

    static LB_INLINE sum add_product(sum to, __m256i weights, __m256i activations) { return to + sum(_mm256_maddubs_epi16(weights, activations)); }

    // These two give each lane's sum in 32 bits.
    static LB_INLINE total scaled(sum products, __m256i run_scales) { return total(_mm256_madd_epi16(__m256i(products), run_scales)); }

    static LB_INLINE total unscaled(sum products) { return scaled(products, _mm256_set1_epi16(1)); }
};

// For weights that fill a byte but have only 16 levels. The activations are scaled down until their sums cannot
// overflow. That costs them up to a bit on ordinary data and two at worst, which is little beside the weights' own error.
template <class Format> struct limited_byte_pairs : byte_pairs<Format> {
    static constexpr int  capacity    = 4;
    static constexpr bool limits_sums = true;

    // By how much each lane's activations are too large, or 1. Each rounding may add a half to a magnitude.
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

// For Q8_0. Both sides are widened to 16 bits, since two of their products would overflow.
template <class Format> struct words {
    static_assert(Format::zero == 128);
    using sum   = uint32x8;
    using total = int32x8;

    static constexpr int  parts = 2, capacity = 1 << 15, tile = 4;
    static constexpr bool is_unsigned = false, limits_sums = false;

    static LB_INLINE __m256i weights(__m256i bytes, int part) { return activations(bytes ^ _mm256_set1_epi8(char(128)), part); }

    static LB_INLINE __m256i activations(__m256i bytes, int part) { return _mm256_srai_epi16(part == 0 ? _mm256_slli_epi16(bytes, 8) : bytes, 8); }

    static LB_INLINE sum add_product(sum to, __m256i weights, __m256i activations) { return to + sum(_mm256_madd_epi16(weights, activations)); }

    static LB_INLINE total unscaled(sum products) { return total(products); }
};

template <class Format>
using avx2_dot = std::conditional_t<Format::largest <= 32, byte_pairs<Format>, std::conditional_t<Format::is_coarse, limited_byte_pairs<Format>, words<Format>>>;

} // namespace

kernel & avx2_matmul() { return only<matmul<avx2_dot>>(); }

void avx2_float_product(matrix a, matrix b, int n_rows, int depth, int width, matrix c) { add_product(a, b, n_rows, depth, width, c); }

bool multiplies(const ggml_tensor * weights) {
    bool has_whole_group = false;
    formats::find(weights->type, [&](auto * format) { has_whole_group = weights->ne[0] >= std::remove_pointer_t<decltype(format)>::width; });
    return has_whole_group;
}

} // namespace lb::kernels
