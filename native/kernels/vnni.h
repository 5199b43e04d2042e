// The arithmetic of VNNI, on vectors of any width.
#pragma once

#include "matmul.h"

namespace lb::kernels::LB_VARIANT {

#ifdef __AVXVNNI__
#define LB_VNNI_256(name) _mm256_##name##_avx_epi32
#else
#define LB_VNNI_256(name) _mm256_##name##_epi32
#endif

// A lane is one 32-bit accumulator, so bytes and 16-bit words need no widening or limiting.
template <class Format> struct integer_vnni : plain_dot {
    using term = uint32_t;
    static constexpr int tile = Format::scale_sets == 2 ? 5 : 6; // the instruction has a latency of 5 cycles, and two can start per cycle

    template <class Sum, class Bits> static LB_INLINE Sum multiply_add(Sum to, Bits weights, Bits activations) {
        constexpr bool has_bytes = sizeof(typename Format::value) == 1;
        if constexpr (sizeof(Sum) == 64) {
            return Sum(has_bytes ? _mm512_dpbusd_epi32(Bits(to), weights, activations) : _mm512_dpwssd_epi32(Bits(to), weights, activations));
        } else {
            return Sum(has_bytes ? LB_VNNI_256(dpbusd)(Bits(to), weights, activations) : LB_VNNI_256(dpwssd)(Bits(to), weights, activations));
        }
    }
};

template <class Format> struct vnni_dot : std::conditional_t<sizeof(typename Format::value) == 4, float_dot, integer_vnni<Format>> {};

} // namespace lb::kernels::LB_VARIANT
