// The types of weights that matmul.cpp multiplies.
//
// A format's constructor unpacks a group of weights from one row into registers, and `add_product`
// multiplies them with a token's activations. Activations are rounded to 8 bits over the same spans as
// upstream's, so that the results differ only in the order of their float sums.
//
// Weights that share a scale are moved into the same lanes of several vectors. Their products can then be
// added before they are scaled, which saves over a third of the multiplications. Activations are stored
// in the matching order. `summed_vectors` and `summed_lanes` say how many may be added so without overflow.
#pragma once

#define GGML_COMMON_DECL_CPP
#include "ggml-common.h"
#include "simd.h"

namespace lb::kernels {

// Takes four runs of 32 bytes. Each vector gets 8 bytes of each run, in the runs' order.
LB_INLINE void interleave(const void * first, size_t stride, __m256i * out) {
    const char * run = static_cast<const char *>(first);
    LB_UNROLL
    for (int half = 0; half < 2; half++, run += 16) {
        const __m256i even = _mm256_set_m128i(load16(run + 2 * stride), load16(run));
        const __m256i odd  = _mm256_set_m128i(load16(run + 3 * stride), load16(run + stride));
        out[2 * half]      = _mm256_unpacklo_epi64(even, odd);
        out[2 * half + 1]  = _mm256_unpackhi_epi64(even, odd);
    }
}

// Rounds values to bytes of at most 127 either way. Returns their scale, which is not finite if a value is not.
template <int count> LB_INLINE float round_to_bytes(const float * values, int8_t * bytes) {
    // As integers, magnitudes keep their order and NaN is the largest.
    const auto larger = [](__m256 a, __m256 b) { return __m256(_mm256_max_epi32(__m256i(a), __m256i(b))); };
    __m256 magnitudes = _mm256_setzero_ps();
    for (int i = 0; i < count; i += lanes) {
        magnitudes = larger(magnitudes, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), load_floats(values + i)));
    }
    const float  largest = _mm256_cvtss_f32(across(magnitudes, larger));
    const __m256 factor  = _mm256_set1_ps(largest > 1e-36f ? 127 / largest : 0);
    for (int i = 0; i < count; i += 32) {
        const auto    rounded = [&](int at) { return _mm256_cvtps_epi32(load_floats(values + i + at) * factor); };
        const __m256i packed  = _mm256_packs_epi16(_mm256_packs_epi32(rounded(0), rounded(8)), _mm256_packs_epi32(rounded(16), rounded(24)));
        _mm256_storeu_si256(reinterpret_cast<__m256i *>(bytes + i),
                            _mm256_permutevar8x32_epi32(packed, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)));
    }
    return largest / 127;
}

// The sums of each 4 neighbouring bytes.
LB_INLINE __m256i sum_fours(const int8_t * bytes) {
    return _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), load32(bytes)), _mm256_set1_epi16(1));
}

// Multiplies unsigned weights with signed activations, adds the vectors in 16 bits, and then scales them.
template <int count> LB_INLINE __m256i scaled_products(const __m256i * weights, const __m256i * activations, __m256i scales) {
    __m256i sum = _mm256_maddubs_epi16(weights[0], activations[0]);
    LB_UNROLL
    for (int i = 1; i < count; i++) {
        sum = _mm256_add_epi16(sum, _mm256_maddubs_epi16(weights[i], activations[i]));
    }
    return _mm256_madd_epi16(sum, scales);
}

// A shuffle that fills each quarter of a vector with one 16-bit pattern of byte indices.
LB_INLINE __m256i quarters(uint64_t a, uint64_t b, uint64_t c, uint64_t d) {
    constexpr uint64_t four_times = 0x0001000100010001;
    return _mm256_setr_epi64x(a * four_times, b * four_times, c * four_times, d * four_times);
}

// Q4_K and Q5_K: eight runs of 32 weights, each with a 6-bit scale and a 6-bit minimum.
template <class Block> struct with_minimums {
    using block = Block;
    static constexpr bool has_fifth_bit = sizeof(block) == sizeof(block_q5_K);
    static constexpr int  width = 256, blocks = 1, summed_vectors = 4, summed_lanes = has_fifth_bit ? 1 : 2;

    struct activations {
        __m256i bytes[8]; // the even runs, interleaved, and then the odd
        __m256  sums;     // of each run, scaled
        __m256  scale;

        void fill(const float * values) {
            int8_t plain[width];
            scale = _mm256_set1_ps(round_to_bytes<width>(values, plain));
            interleave(plain, 64, bytes);
            interleave(plain + 32, 64, bytes + 4);
            __m256 runs[lanes];
            for (int i = 0; i < lanes; i++) {
                runs[i] = _mm256_cvtepi32_ps(sum_fours(plain + 32 * i));
            }
            sums = sum_each(runs) * scale;
        }
    };

    __m256i weights[8], scales[2];
    __m256  offsets, scale;

    with_minimums() = default;
    LB_INLINE explicit with_minimums(const block * from) {
        interleave(from->qs, 32, weights);
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            weights[i + 4] = high_nibbles(weights[i]);
            weights[i]     = low_nibbles(weights[i]);
            if constexpr (has_fifth_bit) { // bit r of qh is run r's fifth
                const __m256i all   = _mm256_broadcastq_epi64(load16(from->qh + 8 * i));
                const __m256i bits  = _mm256_srlv_epi64(all, _mm256_setr_epi64x(0, 2, 4, 6));
                const __m256i fifth = _mm256_set1_epi8(16);
                weights[i] |= _mm256_slli_epi16(bits, 4) & fifth;
                weights[i + 4] |= _mm256_slli_epi16(bits, 3) & fifth;
            }
        }
        // The header's words are: two halves; scales 0-3; minimums 0-3; the low nibbles of scales and minimums
        // 4-7, whose top two bits lie above the others' six. They become scales 0-3, minimums 0-3, and the same for 4-7.
        const __m256i header = _mm256_broadcastsi128_si256(load16(from));
        const auto    twice  = [](int a, int b, int c, int d) { return _mm256_setr_epi32(a, b, c, d, a, b, c, d); };
        const __m256i low    = _mm256_srlv_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(3, 3, 2, 1)), twice(0, 0, 0, 4));
        const __m256i top    = _mm256_srli_epi32(_mm256_shuffle_epi32(header, _MM_SHUFFLE(2, 1, 2, 1)), 2);
        const __m256i sixes  = (low & twice(0x3f3f3f3f, 0x3f3f3f3f, 0x0f0f0f0f, 0x0f0f0f0f)) | (top & twice(0, 0, 0x30303030, 0x30303030));
        // An index of 0x80 gives a zero byte.
        scales[0] = _mm256_shuffle_epi8(sixes, quarters(0x8000, 0x8002, 0x8008, 0x800a));
        scales[1] = _mm256_shuffle_epi8(sixes, quarters(0x8001, 0x8003, 0x8009, 0x800b));
        const __m256i to_words = _mm256_setr_epi32(4, 5, 6, 7, 12, 13, 14, 15) | _mm256_set1_epi32(int(0x80808000));
        const __m256  halves   = _mm256_cvtph_ps(_mm_castps_si128(_mm_broadcast_ss(reinterpret_cast<const float *>(from))));
        offsets = _mm256_cvtepi32_ps(_mm256_shuffle_epi8(sixes, to_words)) * _mm256_movehdup_ps(halves);
        scale   = _mm256_moveldup_ps(halves);
    }

    LB_INLINE __m256 add_product(const activations & token, __m256 sum) const {
        const __m256i products = _mm256_add_epi32(scaled_products<4>(weights, token.bytes, scales[0]),
                                                  scaled_products<4>(weights + 4, token.bytes + 4, scales[1]));
        return _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scale * token.scale, _mm256_fnmadd_ps(offsets, token.sums, sum));
    }
};

// Q6_K: sixteen runs of 16 weights, each with an 8-bit scale. A weight is stored 32 too high.
struct q6_k {
    using block = block_q6_K;
    static constexpr int width = 256, blocks = 1, summed_vectors = 2, summed_lanes = 1;

    // Takes 32 bytes from each half of a block. Each of two vectors gets 8 bytes of each of their four runs.
    static LB_INLINE __m256i pair(const void * first, size_t stride, int which) {
        const __m256i a = load32(first), b = load32(static_cast<const char *>(first) + stride);
        return which == 0 ? _mm256_unpacklo_epi64(a, b) : _mm256_unpackhi_epi64(a, b);
    }

    struct activations {
        __m256i bytes[8];
        __m256i sums; // of each run, in 16 bits: the even runs, and then the odd
        __m256  scale;

        void fill(const float * values) {
            int8_t plain[width];
            scale = _mm256_set1_ps(round_to_bytes<width>(values, plain));
            for (int i = 0; i < 8; i++) {
                bytes[i] = pair(plain + 32 * (i / 2), 128, i % 2);
            }
            const auto eight_runs = [](const int8_t * at) {
                return _mm256_hadd_epi32(_mm256_hadd_epi32(sum_fours(at), sum_fours(at + 32)),
                                         _mm256_hadd_epi32(sum_fours(at + 64), sum_fours(at + 96)));
            };
            sums = _mm256_packs_epi32(eight_runs(plain), eight_runs(plain + 128));
        }
    };

    __m256i weights[8], scales[4], offsets;
    __m256  scale;

    q6_k() = default;
    LB_INLINE explicit q6_k(const block * from) {
        const __m256i top_bits = _mm256_set1_epi8(0x30);
        LB_UNROLL
        for (int i = 0; i < 2; i++) {
            const __m256i first = pair(from->ql, 64, i), second = pair(from->ql + 32, 64, i), top = pair(from->qh, 32, i);
            weights[i]     = low_nibbles(first) | (_mm256_slli_epi16(top, 4) & top_bits);
            weights[i + 2] = low_nibbles(second) | (_mm256_slli_epi16(top, 2) & top_bits);
            weights[i + 4] = high_nibbles(first) | (top & top_bits);
            weights[i + 6] = high_nibbles(second) | (_mm256_srli_epi16(top, 2) & top_bits);
        }
        const __m128i even_then_odd = _mm_setr_epi8(0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15);
        const __m256i words         = _mm256_cvtepi8_epi16(_mm_shuffle_epi8(load16(from->scales), even_then_odd));
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            const int word = 0x0100 + 0x0202 * i, in_second_half = word + 0x0808;
            scales[i]      = _mm256_shuffle_epi8(words, quarters(word, in_second_half, word, in_second_half));
        }
        offsets = _mm256_slli_epi16(words, 5);
        scale      = broadcast_half(from->d);
    }

    LB_INLINE __m256 add_product(const activations & token, __m256 sum) const {
        __m256i products = scaled_products<2>(weights, token.bytes, scales[0]);
        LB_UNROLL
        for (int i = 1; i < 4; i++) {
            products = _mm256_add_epi32(products, scaled_products<2>(weights + 2 * i, token.bytes + 2 * i, scales[i]));
        }
        products = _mm256_sub_epi32(products, _mm256_madd_epi16(offsets, token.sums));
        return _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scale * token.scale, sum);
    }
};

// Q8_0, four blocks of 32 at a time. Both sides are widened to 16 bits, since AVX2 cannot multiply signed bytes.
struct q8_0 {
    using block = block_q8_0;
    static constexpr int width = 128, blocks = 4, summed_vectors = 8, summed_lanes = 2;

    static LB_INLINE void widen(const void * first, size_t stride, __m256i * words) {
        interleave(first, stride, words);
        LB_UNROLL
        for (int i = 0; i < 4; i++) {
            words[i + 4] = _mm256_srai_epi16(words[i], 8);
            words[i]     = _mm256_srai_epi16(_mm256_slli_epi16(words[i], 8), 8);
        }
    }

    static LB_INLINE __m256 spread(uint16_t a, uint16_t b, uint16_t c, uint16_t d) {
        const __m128i halves = _mm_cvtsi64_si128(int64_t(a | uint64_t(b) << 16 | uint64_t(c) << 32 | uint64_t(d) << 48));
        return _mm256_cvtph_ps(_mm_unpacklo_epi16(halves, halves));
    }

    struct activations {
        __m256i bytes[8]; // widened
        __m256  scale;

        void fill(const float * values) {
            int8_t   plain[width];
            uint16_t halves[blocks];
            for (int i = 0; i < blocks; i++) {
                halves[i] = _cvtss_sh(round_to_bytes<32>(values + 32 * i, plain + 32 * i), 0);
            }
            widen(plain, 32, bytes);
            scale = spread(halves[0], halves[1], halves[2], halves[3]);
        }
    };

    __m256i weights[8];
    __m256  scale;

    q8_0() = default;
    LB_INLINE explicit q8_0(const block * from) {
        widen(from->qs, sizeof(block), weights);
        scale = spread(from[0].d, from[1].d, from[2].d, from[3].d);
    }

    LB_INLINE __m256 add_product(const activations & token, __m256 sum) const {
        __m256i products = _mm256_madd_epi16(weights[0], token.bytes[0]);
        LB_UNROLL
        for (int i = 1; i < 8; i++) {
            products = _mm256_add_epi32(products, _mm256_madd_epi16(weights[i], token.bytes[i]));
        }
        return _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), scale * token.scale, sum);
    }
};

} // namespace lb::kernels
