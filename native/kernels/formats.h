// How each type of weights decodes. To add a type, write its format and put it in `formats`, at the end.
//
// A format's constructor decodes a group of one row's weights into vectors of unsigned bytes. A run is the weights
// that share a scale. A run is kept in the same lanes of several vectors, so that its products can be added before
// they are scaled. Activations are stored in the matching order, which `position` gives.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#define GGML_COMMON_IMPL_CPP
#include "ggml-common.h"
#include "ggml.h"
#include "simd.h"

namespace lb::kernels {

// A weight is (byte - zero) × run scale × scale + minimum. These are the defaults, which a format overrides.
template <ggml_type type_, class Block, int block_width, int width_ = 256> struct format {
    using block = Block;

    static constexpr ggml_type type    = type_;
    static constexpr int       width   = width_, blocks = width / block_width; // weights and blocks in a group
    static constexpr int       vectors = width / 32;
    static constexpr int       sets    = 1; // of consecutive vectors, each with runs of its own
    static constexpr int       run_lanes = 1;
    // With run scales, one `scale` serves the whole group. Without, each run has its own.
    static constexpr bool has_run_scales = blocks == 1;
    static constexpr bool has_minimums   = false;
    // Whether its weights are so coarse that activations may be rounded a little more than upstream does.
    static constexpr bool is_coarse = false;
    // A format also gives `zero`, and `largest`, the most that a byte can differ from it.

    // The place in the group of the first of a lane's four weights.
    static constexpr int position(int vector, int lane) { return 32 * lane + 4 * vector; }

    __m256i bytes[vectors];
    __m256i run_scales[2]; // of each set, in both 16-bit halves of a lane
    __m256  scale;
    __m256  minimums; // of each 32 weights, in the row's order
};

// Takes eight runs of 16 bytes, whose low nibbles are their first 16 weights, and gives each run a lane.
LB_INLINE void nibbles_by_lane(const uint8_t * first, size_t stride, __m256i * out) {
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        out[i] = _mm256_set_m128i(load16(first + (i + 4) * stride), load16(first + i * stride));
    }
    transpose_halves(out);
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        out[i + 4] = high_nibbles(out[i]);
        out[i]     = low_nibbles(out[i]);
    }
}

// Takes four runs of 32 bytes, and gives each run two lanes.
LB_INLINE void bytes_by_lane_pair(const void * first, size_t stride, __m256i * out) {
    const char * run = static_cast<const char *>(first);
    LB_UNROLL
    for (int half = 0; half < 2; half++, run += 16) {
        const __m256i even = _mm256_set_m128i(load16(run + 2 * stride), load16(run));
        const __m256i odd  = _mm256_set_m128i(load16(run + 3 * stride), load16(run + stride));
        out[2 * half]      = _mm256_unpacklo_epi64(even, odd);
        out[2 * half + 1]  = _mm256_unpackhi_epi64(even, odd);
    }
}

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

// Replaces nibbles by their levels, raised by `zero`.
LB_INLINE void look_up(const int8_t * levels, int zero, __m256i (&bytes)[8]) {
    const __m256i table = _mm256_add_epi8(_mm256_broadcastsi128_si256(load16(levels)), _mm256_set1_epi8(char(zero)));
    LB_UNROLL
    for (__m256i & vector : bytes) {
        vector = _mm256_shuffle_epi8(table, vector);
    }
}

// Bit i of a lane of `bits` is the fifth bit of its run's weight i.
LB_INLINE void add_fifth_bits(__m256i bits, __m256i (&bytes)[8]) {
    const auto fifth = [](__m256i from) { return _mm256_min_epu8(from & _mm256_set1_epi32(int(0x80402010)), _mm256_set1_epi8(16)); };
    LB_UNROLL
    for (int i = 0; i < 4; i++) {
        const int     byte   = 0x01010101 * i;
        const __m256i spread = _mm256_shuffle_epi8(bits, twice(byte, byte + 0x04040404, byte + 0x08080808, byte + 0x0c0c0c0c));
        bytes[2 * i] |= fifth(_mm256_slli_epi16(spread, 4));
        bytes[2 * i + 1] |= fifth(spread);
    }
}

struct q4_0 : format<GGML_TYPE_Q4_0, block_q4_0, QK4_0> {
    static constexpr int zero = 8, largest = 8;

    LB_INLINE explicit q4_0(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), bytes);
        scale = halves_in(word_of_each(from));
    }
};

struct q5_0 : format<GGML_TYPE_Q5_0, block_q5_0, QK5_0> {
    static constexpr int zero = 16, largest = 16;

    LB_INLINE explicit q5_0(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), bytes);
        add_fifth_bits(word_of_each(from, offsetof(block, qh)), bytes);
        scale = halves_in(word_of_each(from));
    }
};

// Its levels are counted from the middle, so that more of their products fit 16 bits.
struct q5_1 : format<GGML_TYPE_Q5_1, block_q5_1, QK5_1> {
    static constexpr int  zero = 16, largest = 16;
    static constexpr bool has_minimums = true;

    LB_INLINE explicit q5_1(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), bytes);
        add_fifth_bits(word_of_each(from, offsetof(block, qh)), bytes);
        const __m256i header = word_of_each(from);
        scale    = halves_in(header);
        minimums = _mm256_fmadd_ps(scale, _mm256_set1_ps(zero), halves_in<true>(header));
    }
};

struct mxfp4 : format<GGML_TYPE_MXFP4, block_mxfp4, QK_MXFP4> {
    static constexpr int zero = 12, largest = 12;

    LB_INLINE explicit mxfp4(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), bytes);
        look_up(kvalues_mxfp4, zero, bytes);
        // The first byte e stands for 2 to the power e - 128. The two subnormal scales are taken as 0.
        const __m256i exponents = _mm256_subs_epu8(word_of_each(from) & _mm256_set1_epi32(255), _mm256_set1_epi32(1));
        scale = __m256(_mm256_slli_epi32(exponents, 23));
    }
};

struct iq4_nl : format<GGML_TYPE_IQ4_NL, block_iq4_nl, QK4_NL> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    LB_INLINE explicit iq4_nl(const block * from) {
        nibbles_by_lane(from->qs, sizeof(block), bytes);
        look_up(kvalues_iq4nl, zero, bytes);
        scale = halves_in(word_of_each(from));
    }
};

struct iq4_xs : format<GGML_TYPE_IQ4_XS, block_iq4_xs, QK_K> {
    static constexpr int  zero = 127, largest = 127;
    static constexpr bool is_coarse = true;

    LB_INLINE explicit iq4_xs(const block * from) {
        nibbles_by_lane(from->qs, 16, bytes);
        look_up(kvalues_iq4nl, zero, bytes);
        // A run's scale is stored 32 too high, as a nibble of scales_l below two bits of scales_h.
        const __m256i header = broadcast_word(from);
        const __m256i low    = _mm256_srlv_epi32(broadcast_word(from->scales_l), _mm256_setr_epi32(0, 4, 8, 12, 16, 20, 24, 28));
        const __m256i high   = _mm256_srlv_epi32(header, _mm256_setr_epi32(12, 14, 16, 18, 20, 22, 24, 26));
        const __m256i stored = (low & _mm256_set1_epi32(0x0f)) | (high & _mm256_set1_epi32(0x30));
        run_scales[0] = _mm256_sub_epi16(stored | _mm256_slli_epi32(stored, 16), _mm256_set1_epi16(32));
        scale         = broadcast_half(from->d);
    }
};

// Q4_K and Q5_K: eight runs of 32 weights, each with a 6-bit scale and a 6-bit minimum.
template <ggml_type type_, class Block> struct with_minimums : format<type_, Block, QK_K> {
    static constexpr bool has_minimums = true, has_fifth_bit = type_ == GGML_TYPE_Q5_K;
    static constexpr int  zero = 0, largest = has_fifth_bit ? 31 : 15;
    static constexpr int  sets = 2, run_lanes = 2; // the even runs, and then the odd

    static constexpr int position(int vector, int lane) { return 64 * (lane / 2) + 32 * (vector / 4) + 8 * (vector % 4) + 4 * (lane % 2); }

    LB_INLINE explicit with_minimums(const Block * from) {
        __m256i * const bytes = this->bytes;
        bytes_by_lane_pair(from->qs, 32, bytes);
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            bytes[i + 4] = high_nibbles(bytes[i]);
            bytes[i]     = low_nibbles(bytes[i]);
            if constexpr (has_fifth_bit) { // bit r of qh is run r's fifth
                const __m256i all   = _mm256_set1_epi64x(load_value<int64_t>(from->qh + 8 * i));
                const __m256i bits  = _mm256_srlv_epi64(all, _mm256_setr_epi64x(0, 2, 4, 6));
                const __m256i fifth = _mm256_set1_epi8(16);
                bytes[i] |= _mm256_slli_epi16(bits, 4) & fifth;
                bytes[i + 4] |= _mm256_slli_epi16(bits, 3) & fifth;
            }
        }
        // The header's words are: two halves; scales 0-3; minimums 0-3; the low nibbles of scales and minimums
        // 4-7, whose top two bits lie above the others' six. They become scales 0-3, minimums 0-3, and the same for 4-7.
        const __m256i header = _mm256_broadcastsi128_si256(load16(from));
        const __m256i low    = _mm256_srlv_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(3, 3, 2, 1)), twice(0, 0, 0, 4));
        const __m256i top    = _mm256_srli_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(2, 1, 2, 1)), 2);
        const __m256i sixes  = (low & twice(0x3f3f3f3f, 0x3f3f3f3f, 0x0f0f0f0f, 0x0f0f0f0f)) | (top & twice(0, 0, 0x30303030, 0x30303030));
        // In a shuffle, an index of 0x80 gives a zero byte.
        const auto    spread    = [](int index) { return int64_t((0x8000 + index) * uint64_t(0x0001000100010001)); };
        const __m256i even_runs = _mm256_setr_epi64x(spread(0), spread(2), spread(8), spread(10));
        this->run_scales[0] = _mm256_shuffle_epi8(sixes, even_runs);
        this->run_scales[1] = _mm256_shuffle_epi8(sixes, even_runs | _mm256_set1_epi16(1));
        const __m256i to_words = _mm256_setr_epi32(4, 5, 6, 7, 12, 13, 14, 15) | _mm256_set1_epi32(int(0x80808000));
        const __m256  halves   = _mm256_cvtph_ps(_mm_set1_epi32(load_value<int32_t>(from)));
        this->minimums = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(sixes, to_words)) * -_mm256_movehdup_ps(halves);
        this->scale    = _mm256_moveldup_ps(halves);
    }
};

using q4_k = with_minimums<GGML_TYPE_Q4_K, block_q4_K>;
using q5_k = with_minimums<GGML_TYPE_Q5_K, block_q5_K>;

// Sixteen runs of 16 weights, each with an 8-bit scale.
struct q6_k : format<GGML_TYPE_Q6_K, block_q6_K, QK_K> {
    static constexpr int zero = 32, largest = 32;
    static constexpr int sets = 2; // from the low nibbles, and then from the high

    static constexpr int run_of(int set, int lane) { return 8 * (lane / 2 % 2) + 4 * set + 2 * (lane % 2) + lane / 4; }

    static constexpr int position(int vector, int lane) { return 16 * run_of(vector / 4, lane) + 4 * (vector % 4); }

    LB_INLINE explicit q6_k(const block * from) {
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            bytes[i] = load32(from->ql + 32 * i);
        }
        transpose_halves(bytes);
        // A byte of qh has the top two bits of four weights, which lie in two neighbouring lanes of both sets.
        const __m256i first = load32(from->qh), second = load32(from->qh + 32), top_bits = _mm256_set1_epi8(0x30);
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            const __m256i pairs = i < 2 ? _mm256_unpacklo_epi32(first, second) : _mm256_unpackhi_epi32(first, second);
            const __m256i tops  = i % 2 == 0 ? _mm256_unpacklo_epi32(pairs, pairs) : _mm256_unpackhi_epi32(pairs, pairs);
            const __m256i own   = _mm256_srlv_epi32(tops, twice(0, 2, 0, 2));
            bytes[i + 4] = high_nibbles(bytes[i]) | (own & top_bits);
            bytes[i]     = low_nibbles(bytes[i]) | (_mm256_slli_epi16(own, 4) & top_bits);
        }
        const __m256i stored = _mm256_broadcastsi128_si256(load16(from->scales));
        LB_UNROLL
        for (int set = 0; set < sets; set++) {
            const auto at   = [set](int lane) { return 0x01010101 * run_of(set, lane); };
            const auto runs = _mm256_setr_epi32(at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7));
            run_scales[set] = _mm256_srai_epi16(_mm256_shuffle_epi8(stored, runs), 8);
        }
        scale = broadcast_half(from->d);
    }
};

// Its groups are half as wide, since AVX2 needs twice the registers for them.
struct q8_0 : format<GGML_TYPE_Q8_0, block_q8_0, QK8_0, 128> {
    static constexpr int zero = 128, largest = 128, run_lanes = 2;

    static constexpr int position(int vector, int lane) { return 32 * (lane / 2) + 8 * vector + 4 * (lane % 2); }

    LB_INLINE explicit q8_0(const block * from) {
        bytes_by_lane_pair(from->qs, sizeof(block), bytes);
        LB_UNROLL
        for (__m256i & vector : bytes) {
            vector ^= _mm256_set1_epi8(char(zero));
        }
        const __m128i halves = _mm_cvtsi64_si128(int64_t(from[0].d | uint64_t(from[1].d) << 16 | uint64_t(from[2].d) << 32 | uint64_t(from[3].d) << 48));
        scale = _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves));
    }
};

template <class... Formats> struct format_list {
    // Calls `use` with a null pointer to the type's format. Returns false if it has none.
    template <class Use> static bool find(ggml_type type, Use use) {
        return ((type == Formats::type && (use(static_cast<Formats *>(nullptr)), true)) || ...);
    }
};

using formats = format_list<q4_0, q5_0, q5_1, q8_0, mxfp4, iq4_nl, iq4_xs, q4_k, q5_k, q6_k>;

} // namespace lb::kernels
