// The common form that every weight type is decoded into, and the decoding steps that several types share.
//
// The matmul kernels use these words:
// - A block is ggml's unit of storage, such as `block_q4_K`. A group has one or more of them.
// - A group is the part of a row that is decoded in one call: 256 quantized weights, or 128 floats.
// - A sub-block is the eighth of a group whose activations share one scale.
// - A scale set is the part of a sub-block whose weights share one scale. A sub-block has one or two of them.
//
// Several rows are decoded together, and each 32-bit lane of a vector belongs to one row, so no sum crosses lanes. The bytes
// are transposed into lanes while they are still packed, which takes far fewer shuffles than doing it afterwards.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "ggml.h"
#include "row_vectors.h"

namespace lb::kernels::LB_VARIANT {

// The same group of as many rows as a vector has lanes. Offsets are in bytes from the start of the group.
struct row_group {
    const char * starts[row_lanes];

    template <class T> LB_INLINE const T * at(int row, size_t offset) const { return reinterpret_cast<const T *>(starts[row] + offset); }

    // Each row's 32-bit word at this offset.
    LB_INLINE row_bits word(size_t offset) const {
        row_bits out;
        by_eight_rows<1>(&out, [&](int first_row, __m256i * to) __attribute__((always_inline)) {
            *to = diagonal([&](int row) __attribute__((always_inline)) { return broadcast_word(starts[first_row + row] + offset); });
        });
        return out;
    }

    // The same for `count` consecutive words, where `count` is a multiple of 4.
    template <int count> LB_INLINE void words(size_t offset, row_bits * out) const {
        LB_UNROLL
        for (int first = 0; first < count; first += 4) {
            LB_UNROLL
            for (int row = 0; row < 4; row++) {
                by_eight_rows<1>(out + first + row, [&](int first_row, __m256i * to) __attribute__((always_inline)) {
                    *to = load_halves(starts[first_row + row] + offset + 4 * first, starts[first_row + row + 4] + offset + 4 * first);
                });
            }
            transpose_fours(out + first);
        }
    }
};

// One decoded sub-block of a `row_group`. A format overrides these defaults, and defines `decode(rows, use)`, which calls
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
    static constexpr int       vectors      = width * sizeof(Value) / 32;
    static constexpr int       scale_sets   = 1; // with 2, the last four vectors have scales of their own
    static constexpr bool      has_minimums = false, has_unit = blocks == 1;
    static constexpr int       zero = 0, largest = 0; // the byte that stands for 0, and the most that a byte can differ from it
    // Whether an instruction set may trade a little of the activations' 8-bit precision for speed.
    static constexpr bool is_coarse = false;

    row_bits   values[vectors];
    row_floats scales[2], minimums[2]; // one for each scale set
    row_bits   integer_scales[2]; // with a unit, these replace `scales`. Both 16-bit halves of a lane hold the same number
    row_floats unit;
};

LB_INLINE row_bits unsigned_scale(const row_bits * words, int index) { return byte_at<2>(words, index); }

LB_INLINE row_bits signed_scale(const row_bits * words, int index) { return LB_MM(srai_epi16)(spread_byte(words[index / 4], index % 4), 8); }

} // namespace lb::kernels::LB_VARIANT
