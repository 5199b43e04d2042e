// Short names for the AVX2 idioms that the kernels share.
#pragma once

#include <immintrin.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <type_traits>

// Arrays of vectors stay in registers only if their loops are unrolled and their functions inlined.
#define LB_INLINE inline __attribute__((always_inline))
#define LB_UNROLL _Pragma("GCC unroll 24")

namespace lb::kernels {

constexpr int lanes = 8; // floats in a vector

template <class T, int count> struct vector_type {
    typedef T type __attribute__((vector_size(count * sizeof(T))));
};
template <class T, int count> using vector_of = typename vector_type<T, count>::type;

using uint16x16 = vector_of<uint16_t, 16>;
using int32x8   = vector_of<int32_t, 8>;

LB_INLINE __m128i load16(const void * bytes) { return _mm_loadu_si128(static_cast<const __m128i *>(bytes)); }

LB_INLINE __m256i load32(const void * bytes) { return _mm256_loadu_si256(static_cast<const __m256i *>(bytes)); }

// Loads 16 bytes from each of two addresses.
LB_INLINE __m256i load_halves(const void * low, const void * high) { return _mm256_set_m128i(load16(high), load16(low)); }

LB_INLINE __m256 load_floats(const float * values) { return _mm256_loadu_ps(values); }

LB_INLINE __m256 load_floats(const uint16_t * halves) { return _mm256_cvtph_ps(load16(halves)); }

LB_INLINE __m256 broadcast_half(uint16_t half) { return _mm256_cvtph_ps(_mm_set1_epi16(int16_t(half))); }

template <class T> LB_INLINE T load_value(const void * bytes) {
    T value;
    std::memcpy(&value, bytes, sizeof(value));
    return value;
}

LB_INLINE __m256i broadcast_word(const void * bytes) { return _mm256_set1_epi32(load_value<int32_t>(bytes)); }

// Forces a value into a register, and keeps its order relative to other pinned values. Otherwise the compiler reorders long
// sums until it runs out of registers, or reloads a value for each use.
template <class Vector> LB_INLINE Vector pinned(Vector value) {
    __asm__ volatile("" : "+v"(value));
    return value;
}

// Lane i of the result is lane i of pick(i).
template <class Pick> LB_INLINE __m256i diagonal(Pick pick) {
    const auto pair = [&](int i) __attribute__((always_inline)) { return _mm256_blend_epi32(pick(i), pick(i + 1), 0xaa); };
    return _mm256_blend_epi32(_mm256_blend_epi32(pair(0), pair(2), 0xcc), _mm256_blend_epi32(pair(4), pair(6), 0xcc), 0xf0);
}

// Applies `combine` across the lanes, and leaves the result in each of them.
template <class Combine> LB_INLINE __m256 across(__m256 v, Combine combine) {
    v = combine(v, _mm256_permute2f128_ps(v, v, 1));
    v = combine(v, _mm256_shuffle_ps(v, v, _MM_SHUFFLE(1, 0, 3, 2)));
    return combine(v, _mm256_shuffle_ps(v, v, _MM_SHUFFLE(2, 3, 0, 1)));
}

// Lane i of the result combines the lanes of v[i].
template <class Combine> LB_INLINE __m256 combine_each(const __m256 (&v)[lanes], Combine combine) {
    const auto pairs = [=](__m256 a, __m256 b) { return combine(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b)); };
    const auto fours = [=](__m256 a, __m256 b) { return combine(_mm256_shuffle_ps(a, b, 0x44), _mm256_shuffle_ps(a, b, 0xee)); };
    const __m256 first  = fours(pairs(v[0], v[1]), pairs(v[2], v[3]));
    const __m256 second = fours(pairs(v[4], v[5]), pairs(v[6], v[7]));
    return combine(_mm256_blend_ps(first, second, 0xf0), _mm256_permute2f128_ps(first, second, 0x21));
}

LB_INLINE __m256 sum_each(const __m256 (&v)[lanes]) { return combine_each(v, [](__m256 a, __m256 b) { return a + b; }); }

// a × b + c, with one rounding. Left to itself, a compiler might fuse these in one loop and not in another.
LB_INLINE __m256 fmadd(__m256 a, __m256 b, __m256 c) { return _mm256_fmadd_ps(a, b, c); }

#ifdef __AVX512F__
LB_INLINE __m512 fmadd(__m512 a, __m512 b, __m512 c) { return _mm512_fmadd_ps(a, b, c); }
#endif

// The factor that scales each range to `largest`. It is 0 for a range that is nearly 0 or is NaN.
LB_INLINE __m256 factor_for(__m256 ranges, float largest) { return _mm256_and_ps(largest / ranges, _mm256_cmp_ps(ranges, _mm256_set1_ps(1e-33f), _CMP_GT_OQ)); }

// Transposes the four words of each half of four vectors.
LB_INLINE void transpose_halves(__m256i * v) {
    const __m256i a = _mm256_unpacklo_epi32(v[0], v[1]), b = _mm256_unpacklo_epi32(v[2], v[3]);
    const __m256i c = _mm256_unpackhi_epi32(v[0], v[1]), d = _mm256_unpackhi_epi32(v[2], v[3]);
    v[0] = _mm256_unpacklo_epi64(a, b);
    v[1] = _mm256_unpackhi_epi64(a, b);
    v[2] = _mm256_unpacklo_epi64(c, d);
    v[3] = _mm256_unpackhi_epi64(c, d);
}

template <class Vector> LB_INLINE void transpose(Vector (&v)[lanes]) {
    __m256i fours[lanes];
    LB_UNROLL
    for (int i = 0; i < lanes; i++) {
        fours[i] = __m256i(v[i]);
    }
    transpose_halves(fours);
    transpose_halves(fours + 4);
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        v[i]     = Vector(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x20));
        v[i + 4] = Vector(_mm256_permute2x128_si256(fours[i], fours[i + 4], 0x31));
    }
}

// Calls `use` with min(number, most) as a compile-time constant. The number is at least 1.
template <int most, class Use> LB_INLINE void with_constant(int number, Use use) {
    if constexpr (most > 1) {
        if (number < most) {
            return with_constant<most - 1>(number, use);
        }
    }
    use(std::integral_constant<int, most>());
}

// Prefetches the cache lines of these bytes. The address need not be valid.
template <auto hint = _MM_HINT_T0> LB_INLINE void prefetch(uintptr_t address, size_t bytes) {
    for (size_t i = 0; i < bytes; i += 64) {
        _mm_prefetch(reinterpret_cast<const char *>(address + i), hint);
    }
}

} // namespace lb::kernels
