// A group of weights from 16 rows, turned so that each lane holds a row, for products with many tokens.
//
// Turning costs about as much as two tokens. In return each load serves several products, and no lanes are summed.
#pragma once

#include "formats.h"

namespace lb::kernels {

template <class Format> class panel {
    using activations = typename Format::activations;
    static constexpr bool is_q8_0 = std::is_same_v<Format, q8_0>, is_q6_k = std::is_same_v<Format, q6_k>;
    static constexpr int  n_sets  = 8 / Format::summed_vectors;

  public:
    static constexpr int bands = 2, rows = bands * lanes;
    static constexpr int tile  = 4; // tokens whose sums fit the registers
    using row_sums             = __m256[bands];

    // `unpack` gives the Format of a row.
    template <class Unpack> LB_INLINE explicit panel(Unpack unpack) {
        for (int band = 0; band < bands; band++) {
            Format from[lanes];
            for (int i = 0; i < lanes; i++) {
                from[i] = unpack(band * lanes + i);
            }
            const auto turn = [&](turned & to, auto field) __attribute__((always_inline)) {
                __m256 square[lanes];
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    square[i] = __m256(field(from[i]));
                }
                transpose(square);
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    to[i][band] = __m256i(square[i]);
                }
            };
            for (int i = 0; i < 8; i++) {
                turn(weights[i], [i](const Format & row) { return row.weights[i]; });
            }
            turn(scale, [](const Format & row) { return row.scale; });
            if constexpr (!is_q8_0) {
                for (int i = 0; i < n_sets; i++) {
                    turn(scales[i], [i](const Format & row) { return row.scales[i]; });
                }
                turn(offsets, [](const Format & row) { return row.offsets; });
            }
        }
    }

    // The same sums as the format's `add_product`, a lane at a time.
    template <int n> __attribute__((noinline, flatten)) void add_products(const activations * tokens, row_sums * sums) const {
        volatile __m256i totals[n][bands]; // volatile leaves the registers to the inner loop
        if constexpr (!is_q8_0) {
            subtract_offsets<n>(tokens, totals, sums);
        }
        for (size_t set = 0; set < n_sets; set++) {
            const __m256i * ours   = weights[set * Format::summed_vectors][0];
            const float *   theirs = reinterpret_cast<const float *>(tokens->bytes + set * Format::summed_vectors);
#pragma GCC unroll 1
            for (size_t lane = 0; lane < lanes; lane += Format::summed_lanes) {
                __m256i products[n][bands];
                multiply_run<n>(ours + lane * bands, theirs + lane, products);
                for_each<n>([&](int t, int band) {
                    if constexpr (is_q8_0) {
                        add_scaled(products[t][band], tokens[t], lane, band, sums[t][band]);
                    } else {
                        totals[t][band] = _mm256_add_epi32(totals[t][band], _mm256_madd_epi16(products[t][band], scales[set][lane][band]));
                    }
                });
            }
        }
        if constexpr (!is_q8_0) {
            for_each<n>([&](int t, int band) { add_scaled(totals[t][band], tokens[t], 0, band, sums[t][band]); });
        }
    }

  private:
    using turned = __m256i[lanes][bands]; // one of a format's vectors, by its lane

    turned weights[8], scales[n_sets], offsets, scale;

    template <class Vector> static LB_INLINE __m256i broadcast_lane(const Vector & vector, size_t lane) {
        return __m256i(_mm256_broadcast_ss(reinterpret_cast<const float *>(&vector) + lane));
    }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * bands; i++) {
            visit(i / bands, i % bands);
        }
    }

    // Q6_K's offsets are integers, and go into the totals. The minimums are floats, and go into the sums.
    template <int n> LB_INLINE void subtract_offsets(const activations * tokens, volatile __m256i (&totals)[n][bands], row_sums * sums) const {
        __m256i rest[n][bands];
        for_each<n>([&](int t, int band) { rest[t][band] = is_q6_k ? _mm256_setzero_si256() : __m256i(sums[t][band]); });
#pragma GCC unroll 1
        for (size_t lane = 0; lane < lanes; lane++) {
            for_each<n>([&](int t, int band) {
                const __m256i ours = offsets[lane][band], theirs = broadcast_lane(tokens[t].sums, lane);
                rest[t][band] = is_q6_k ? _mm256_sub_epi32(rest[t][band], _mm256_madd_epi16(ours, theirs))
                                        : __m256i(_mm256_fnmadd_ps(__m256(ours), __m256(theirs), __m256(rest[t][band])));
            });
        }
        for_each<n>([&](int t, int band) {
            totals[t][band] = is_q6_k ? rest[t][band] : _mm256_setzero_si256();
            if (!is_q6_k) {
                sums[t][band] = __m256(rest[t][band]);
            }
        });
    }

    // Adds up the products of weights that share a scale. `theirs` is the first token's, in words of 32 bits.
    template <int n> static LB_INLINE void multiply_run(const __m256i * ours, const float * theirs, __m256i (&sums)[n][bands]) {
        constexpr int steps = Format::summed_vectors * Format::summed_lanes;
        LB_UNROLL
        for (int step = 0; step < steps; step++) {
            const int     word = step / Format::summed_lanes * lanes + step % Format::summed_lanes;
            const __m256i from_rows[bands] = {ours[word * bands], ours[word * bands + 1]};
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const __m256i from_token = __m256i(_mm256_broadcast_ss(theirs + t * sizeof(activations) / sizeof(float) + word));
                LB_UNROLL
                for (int band = 0; band < bands; band++) {
                    const __m256i next = is_q8_0 ? _mm256_madd_epi16(from_rows[band], from_token) : _mm256_maddubs_epi16(from_rows[band], from_token);
                    __m256i       sum  = step == 0 ? next : is_q8_0 ? _mm256_add_epi32(sums[t][band], next) : _mm256_add_epi16(sums[t][band], next);
                    __asm__ volatile("" : "+x"(sum)); // or the compiler reorders the additions, and runs out of registers
                    sums[t][band] = sum;
                }
            }
        }
    }

    LB_INLINE void add_scaled(__m256i products, const activations & token, size_t lane, int band, __m256 & sum) const {
        sum = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), __m256(scale[lane][band]) * __m256(broadcast_lane(token.scale, lane)), sum);
    }
};

} // namespace lb::kernels
