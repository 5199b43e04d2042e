// The arithmetic of VNNI, on vectors of any width. avx2.cpp explains the members.
#pragma once

#include "matmul.h"

namespace lb::kernels {
namespace {

// A lane holds one sum of 32 bits, so every format is multiplied as it is.
template <int width> struct vnni {
    using bytes = vector_of<long long, width / 2>;
    using sum   = vector_of<uint32_t, width>;
    using total = vector_of<float, width>; // scaling a float takes one instruction less than scaling an integer

    static constexpr int  parts = 1, capacity = 1 << 14;
    static constexpr int  tile        = 6; // a product takes 5 cycles, and two can start in each
    static constexpr bool is_unsigned = true, limits_sums = false;

    static LB_INLINE __m256i weights(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i activations(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i run_scales(__m256i pairs) { return __m256i(_mm256_cvtepi32_ps(_mm256_srai_epi32(pairs, 16))); }

    static LB_INLINE sum add_product(sum to, bytes weights, bytes activations) {
        if constexpr (width == 16) {
            return sum(_mm512_dpbusd_epi32(bytes(to), weights, activations));
        } else {
#ifdef __AVXVNNI__
            return sum(_mm256_dpbusd_avx_epi32(bytes(to), weights, activations));
#else
            return sum(_mm256_dpbusd_epi32(bytes(to), weights, activations));
#endif
        }
    }

    static LB_INLINE total scaled(sum products, bytes run_scales) { return unscaled(products) * total(run_scales); }

    static LB_INLINE total unscaled(sum products) { return __builtin_convertvector(vector_of<int32_t, width>(products), total); }
};

} // namespace
} // namespace lb::kernels
