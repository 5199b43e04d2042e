// The common form that every weight type is decoded into, and the decoding steps that several types share.
//
// The matmul kernels use these words:
// - A group is the part of one row that a format's constructor decodes into vectors: 256 quantized weights, or 128 floats.
// - A sub-block is the eighth of a group whose activations share one scale. Each 32-bit lane of the vectors belongs to one
//   sub-block, so a sub-block's dot product accumulates within its lane.
// - A scale set is the part of a sub-block whose weights share one scale. A sub-block has one or two of them.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "ggml.h"
#include "simd.h"

namespace lb::kernels {

// A weight is (value - zero) × scale + minimum. These are the defaults, which a format overrides.
//
// A value is an unsigned byte, a signed 16-bit word or a float. With bytes, a sub-block is 32 consecutive weights, and
// vector i holds its four weights that start at 4 × i.
template <ggml_type type_, class Block, int block_width, class Value = uint8_t> struct format {
    using block = Block;
    using value = Value;

    static constexpr ggml_type type  = type_;
    static constexpr int       width = sizeof(Value) == 1 ? 256 : 128, blocks = width / block_width; // weights and blocks in a group
    static constexpr int       vectors = width * sizeof(Value) / 32;
    static constexpr int       scale_sets = 1; // with 2, the last four vectors have scales of their own
    static constexpr bool      has_minimums = false;
    static constexpr int       zero = 0, largest = 0; // the most that a byte can differ from `zero`
    // Whether an instruction set may trade a little of the activations' 8-bit precision for speed.
    static constexpr bool is_coarse = false;

    __m256i values[vectors];
    __m256  scales[2], minimums[2]; // one for each scale set
};

// Loads 16 bytes from each of two addresses.
LB_INLINE __m256i load_halves(const void * low, const void * high) { return _mm256_set_m128i(load16(high), load16(low)); }

// The 32-bit word at this offset of each of eight blocks.
template <class Block> LB_INLINE __m256i word_of_each(const Block * blocks, size_t offset = 0) {
    return diagonal([=](int i) __attribute__((always_inline)) { return broadcast_word(reinterpret_cast<const char *>(blocks + i) + offset); });
}

// Converts the half-precision number in the low or the high half of each lane.
template <bool high = false> LB_INLINE __m256 halves_in(__m256i words) {
    constexpr int shift  = high ? 0x02020202 : 0;
    const __m256i packed = _mm256_shuffle_epi8(words, twice(0x05040100 + shift, 0x0d0c0908 + shift, 0, 0));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(2, 0, 2, 0))));
}

// Eight unsigned bytes, one for each lane.
LB_INLINE __m256i byte_for_each(const void * bytes) { return _mm256_cvtepu8_epi32(_mm_loadl_epi64(static_cast<const __m128i *>(bytes))); }

// Lane i gets `word` shifted right by i × `step` bits.
template <int step> LB_INLINE __m256i fields_of(const void * word) {
    return _mm256_srlv_epi32(broadcast_word(word), _mm256_setr_epi32(0, step, 2 * step, 3 * step, 4 * step, 5 * step, 6 * step, 7 * step));
}

// Copies one byte of each lane to all four of its bytes.
LB_INLINE __m256i spread_byte(__m256i words, int index) {
    const int byte = 0x01010101 * index;
    return _mm256_shuffle_epi8(words, twice(byte, byte + 0x04040404, byte + 0x08080808, byte + 0x0c0c0c0c));
}

LB_INLINE __m256i bits_of(__m256i words, int mask) { return words & _mm256_set1_epi32(mask); }

LB_INLINE __m256 as_floats(__m256i integers) { return _mm256_cvtepi32_ps(integers); }

} // namespace lb::kernels
