// Vectors with a 32-bit lane for each row of a matrix, and the operations on them.
//
// They have eight lanes, or sixteen if the source file defines LB_SIXTEEN_ROWS. The matmuls are compiled once for each
// instruction set and width, so each source file also defines LB_VARIANT, which is the namespace of its copy.
#pragma once

#include "simd.h"

namespace lb::kernels::LB_VARIANT {

// LB_MM(name) is the intrinsic of this width.
#ifdef LB_SIXTEEN_ROWS
#define LB_MM(name) _mm512_##name
constexpr int row_lanes = 16;
#else
#define LB_MM(name) _mm256_##name
constexpr int row_lanes = 8;
#endif

template <class T> using row_vector = vector_of<T, 4 * row_lanes / sizeof(T)>;
using row_bits                      = row_vector<long long>;
using row_floats                    = row_vector<float>;

// Builds `count` vectors from 256-bit pieces. `fill(first_row, pieces)` writes the pieces of the eight rows from `first_row`.
template <int count, class Fill> LB_INLINE void by_eight_rows(row_bits * out, Fill fill) {
    __m256i narrow[row_lanes / lanes][count];
    LB_UNROLL
    for (int first_row = 0; first_row < row_lanes; first_row += lanes) {
        fill(first_row, narrow[first_row / lanes]);
    }
    LB_UNROLL
    for (int i = 0; i < count; i++) {
#ifdef LB_SIXTEEN_ROWS
        out[i] = _mm512_inserti64x4(_mm512_castsi256_si512(narrow[0][i]), narrow[1][i], 1);
#else
        out[i] = narrow[0][i];
#endif
    }
}

// The same four 32-bit words, repeated.
LB_INLINE row_bits repeated(int a, int b, int c, int d) {
#ifdef LB_SIXTEEN_ROWS
    return _mm512_set4_epi32(d, c, b, a);
#else
    return _mm256_setr_epi32(a, b, c, d, a, b, c, d);
#endif
}

// Transposes the words of four vectors, within each 128 bits.
LB_INLINE void transpose_fours(row_bits * v) {
    const row_bits a = LB_MM(unpacklo_epi32)(v[0], v[1]), b = LB_MM(unpacklo_epi32)(v[2], v[3]);
    const row_bits c = LB_MM(unpackhi_epi32)(v[0], v[1]), d = LB_MM(unpackhi_epi32)(v[2], v[3]);
    v[0] = LB_MM(unpacklo_epi64)(a, b);
    v[1] = LB_MM(unpackhi_epi64)(a, b);
    v[2] = LB_MM(unpacklo_epi64)(c, d);
    v[3] = LB_MM(unpackhi_epi64)(c, d);
}

// Converts the half-precision number in the low or the high half of each lane.
template <bool high = false> LB_INLINE row_floats halves_in(row_bits words) {
#ifdef LB_SIXTEEN_ROWS
    return _mm512_cvtph_ps(__m256i(__builtin_convertvector(row_vector<uint32_t>(words) >> (high ? 16 : 0), uint16x16)));
#else
    constexpr int shift  = high ? 0x02020202 : 0;
    const __m256i packed = _mm256_shuffle_epi8(words, repeated(0x05040100 + shift, 0x0d0c0908 + shift, 0, 0));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(2, 0, 2, 0))));
#endif
}

LB_INLINE row_bits bits_of(row_bits words, int mask) { return words & LB_MM(set1_epi32)(mask); }

// `zero` plus each magnitude, or minus it where the byte of `signs` has the one bit that `mask` selects.
LB_INLINE row_bits with_signs(row_bits magnitudes, row_bits signs, int mask, int zero) {
    const row_bits zeros = LB_MM(set1_epi8)(char(zero)), own = bits_of(signs, mask);
#ifdef LB_SIXTEEN_ROWS
    using bytes = row_vector<uint8_t>;
    return row_bits(bytes(own) != 0 ? bytes(zeros) - bytes(magnitudes) : bytes(zeros) + bytes(magnitudes));
#else
    return _mm256_add_epi8(_mm256_sign_epi8(magnitudes, _mm256_add_epi8(own, _mm256_set1_epi8(127))), zeros); // any bit makes 127 negative
#endif
}

// Shifts each lane so that its bit `from` becomes bit `to`.
LB_INLINE row_bits move_bit(row_bits words, int from, int to) {
    return row_bits(from > to ? row_vector<uint32_t>(words) >> (from - to) : row_vector<uint32_t>(words) << (to - from));
}

LB_INLINE row_bits low_nibbles(row_bits bytes) { return bits_of(bytes, 0x0f0f0f0f); }

LB_INLINE row_bits high_nibbles(row_bits bytes) { return low_nibbles(move_bit(bytes, 4, 0)); }

LB_INLINE row_bits nibbles(row_bits bytes, bool high) { return high ? high_nibbles(bytes) : low_nibbles(bytes); }

LB_INLINE row_floats as_floats(row_bits integers) { return __builtin_convertvector(row_vector<int32_t>(integers), row_floats); }

// Copies one byte of each lane to all four of its bytes.
LB_INLINE row_bits spread_byte(row_bits words, int index) {
    const int byte = 0x01010101 * index;
    return LB_MM(shuffle_epi8)(words, repeated(byte, byte + 0x04040404, byte + 0x08080808, byte + 0x0c0c0c0c));
}

// Extracts each row's byte `index` from `words`, zero-extended to `size` bytes (2 or 4) and repeated to fill the lane.
template <int size> LB_INLINE row_bits byte_at(const row_bits * words, int index) {
    // In a shuffle, an index of 0x80 or more gives a zero byte.
    const auto first = [](int lane) { return int(size == 2 ? 0x80008000 + 0x40004 * lane : 0x80808000 + 4 * lane); };
    return LB_MM(shuffle_epi8)(words[index / 4], repeated(first(0), first(1), first(2), first(3)) | LB_MM(set1_epi8)(char(index % 4)));
}

} // namespace lb::kernels::LB_VARIANT
