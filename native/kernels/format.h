// The common form that every weight type is decoded into, and the decoding steps that several types share.
//
// The matmul kernels use these words:
// - A group is the part of a row that is decoded in one call: 256 quantized weights, or 128 floats.
// - A sub-block is the eighth of a group whose activations share one scale.
// - A scale set is the part of a sub-block whose weights share one scale. A sub-block has one or two of them.
//
// Eight rows are decoded together, and each 32-bit lane of a vector belongs to one row, so no sum crosses lanes. The bytes
// are transposed into lanes while they are still packed, which takes far fewer shuffles than doing it afterwards.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "ggml.h"
#include "simd.h"

namespace lb::kernels {

// The same group of eight rows. Offsets are in bytes from the start of the group.
struct eight_rows {
    const char * starts[lanes];

    template <class T> LB_INLINE const T * at(int row, size_t offset) const { return reinterpret_cast<const T *>(starts[row] + offset); }

    // Each row's 32-bit word at this offset.
    LB_INLINE __m256i word(size_t offset) const {
        return diagonal([&](int row) __attribute__((always_inline)) { return broadcast_word(starts[row] + offset); });
    }

    // The same for `count` consecutive words, where `count` is a multiple of 4.
    template <int count> LB_INLINE void words(size_t offset, __m256i * out) const {
        LB_UNROLL
        for (int first = 0; first < count; first += 4) {
            LB_UNROLL
            for (int row = 0; row < 4; row++) {
                out[first + row] = load_halves(starts[row] + offset + 4 * first, starts[row + 4] + offset + 4 * first);
            }
            transpose_halves(out + first);
        }
    }
};

// One decoded sub-block of eight rows. A format overrides these defaults, and defines `decode(rows, use)`, which calls
// `use(index, sub_block)` for each sub-block of a group, in order.
//
// A weight is (value - zero) × scale + minimum. If a block is a whole group, its scales are small integers, and that
// result is then multiplied by the block's `unit`.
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
    static constexpr bool      has_minimums = false, has_unit = blocks == 1;
    static constexpr int       zero = 0, largest = 0; // the most that a byte can differ from `zero`
    // Whether an instruction set may trade a little of the activations' 8-bit precision for speed.
    static constexpr bool is_coarse = false;

    __m256i values[vectors];
    __m256  scales[2], minimums[2]; // one for each scale set
    __m256i integer_scales[2];      // with a unit, these replace `scales`. Both 16-bit halves of a lane hold the same number
    __m256  unit;
};

// Converts the half-precision number in the low or the high half of each lane.
template <bool high = false> LB_INLINE __m256 halves_in(__m256i words) {
    constexpr int shift  = high ? 0x02020202 : 0;
    const __m256i packed = _mm256_shuffle_epi8(words, twice(0x05040100 + shift, 0x0d0c0908 + shift, 0, 0));
    return _mm256_cvtph_ps(_mm256_castsi256_si128(_mm256_permute4x64_epi64(packed, _MM_SHUFFLE(2, 0, 2, 0))));
}

// Copies one byte of each lane to all four of its bytes.
LB_INLINE __m256i spread_byte(__m256i words, int index) {
    const int byte = 0x01010101 * index;
    return _mm256_shuffle_epi8(words, twice(byte, byte + 0x04040404, byte + 0x08080808, byte + 0x0c0c0c0c));
}

LB_INLINE __m256i bits_of(__m256i words, int mask) { return words & _mm256_set1_epi32(mask); }

// Shifts each lane so that its bit `from` becomes bit `to`.
LB_INLINE __m256i move_bit(__m256i words, int from, int to) { return __m256i(from > to ? uint32x8(words) >> (from - to) : uint32x8(words) << (to - from)); }

LB_INLINE __m256i nibbles(__m256i bytes, bool high) { return high ? high_nibbles(bytes) : low_nibbles(bytes); }

LB_INLINE __m256 as_floats(__m256i integers) { return _mm256_cvtepi32_ps(integers); }

// Each row's byte at this index of consecutive words. It is repeated at the start of every `size` bytes of its lane, and
// the other bytes are 0.
template <int size> LB_INLINE __m256i byte_at(const __m256i * words, int index) {
    // In a shuffle, an index of 0x80 or more gives a zero byte.
    const auto first = [](int lane) { return int(size == 2 ? 0x80008000 + 0x40004 * lane : 0x80808000 + 4 * lane); };
    return _mm256_shuffle_epi8(words[index / 4], twice(first(0), first(1), first(2), first(3)) | _mm256_set1_epi8(char(index % 4)));
}

LB_INLINE __m256i unsigned_scale(const __m256i * words, int index) { return byte_at<2>(words, index); }

LB_INLINE __m256i signed_scale(const __m256i * words, int index) { return _mm256_srai_epi16(spread_byte(words[index / 4], index % 4), 8); }

} // namespace lb::kernels
