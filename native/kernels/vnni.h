// The arithmetic of VNNI, on vectors of any width.
#pragma once

#include "matmul.h"

namespace lb::kernels {
namespace {

#ifdef __AVXVNNI__
#define LB_VNNI_256(name) _mm256_##name##_avx_epi32
#else
#define LB_VNNI_256(name) _mm256_##name##_epi32
#endif

// A lane is one 32-bit accumulator, so bytes and 16-bit words need no widening or limiting.
template <class Format, int width> struct integer_vnni : plain_dot {
    using bits = vector_of<long long, width / 2>;
    using sum  = vector_of<uint32_t, width>;
    static constexpr int tile = Format::scale_sets == 2 ? 5 : 6; // the instruction has a latency of 5 cycles, and two can start per cycle

    static LB_INLINE sum multiply_add(sum to, bits weights, bits activations) {
        constexpr bool has_bytes = sizeof(typename Format::value) == 1;
        if constexpr (width == 16) {
            return sum(has_bytes ? _mm512_dpbusd_epi32(bits(to), weights, activations) : _mm512_dpwssd_epi32(bits(to), weights, activations));
        } else {
            return sum(has_bytes ? LB_VNNI_256(dpbusd)(bits(to), weights, activations) : LB_VNNI_256(dpwssd)(bits(to), weights, activations));
        }
    }
};

template <class Format, int width> using vnni = std::conditional_t<sizeof(typename Format::value) == 4, float_dot<width>, integer_vnni<Format, width>>;

} // namespace
} // namespace lb::kernels
