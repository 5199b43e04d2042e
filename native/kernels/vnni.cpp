// The products with the 256-bit dot product of AVX-VNNI or AVX-512 VNNI. avx2.cpp explains the members.
#include "matmul.h"

namespace lb::kernels {
namespace {

// A lane holds one sum of 32 bits, so every format is multiplied as it is.
template <class Format> struct vnni_dot {
    using sum = uint32x8;

    static constexpr int  parts = 1, capacity = 1 << 14;
    static constexpr int  tile        = 6; // a product takes 5 cycles, and two can start in each
    static constexpr bool is_unsigned = true, limits_sums = false;

    static LB_INLINE __m256i weights(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i activations(__m256i bytes, int /* part */) { return bytes; }

    static LB_INLINE __m256i run_scales(__m256i pairs) { return _mm256_srai_epi32(pairs, 16); }

    static LB_INLINE sum add_product(sum to, __m256i weights, __m256i activations) {
#ifdef __AVXVNNI__
        return sum(_mm256_dpbusd_avx_epi32(__m256i(to), weights, activations));
#else
        return sum(_mm256_dpbusd_epi32(__m256i(to), weights, activations));
#endif
    }

    static LB_INLINE __m256i scaled(sum products, __m256i run_scales) { return _mm256_mullo_epi32(__m256i(products), run_scales); }

    static LB_INLINE __m256i total(sum products) { return __m256i(products); }
};

} // namespace

kernel & vnni_matmul() { return only<matmul<vnni_dot>>(); }

} // namespace lb::kernels
