// A group of weights from 16 rows, transposed so that each lane holds a row, for products with many tokens.
//
// Transposing costs about as much as two tokens. In return each load serves several products, and no lanes are summed.
#pragma once

#include "group.h"

namespace lb::kernels {

template <class Format, class Dot> class panel {
    using plan  = chaining<Format, Dot>;
    using row   = weights<Format, Dot>;
    using token = activations<Format, Dot>;
    using sum   = typename Dot::sum;
    // A run's lanes are added together too, if the sum has room.
    static constexpr int summed_lanes = plan::chain * Format::run_lanes <= Dot::capacity ? Format::run_lanes : 1;

  public:
    static constexpr int bands = 2, rows = bands * lanes;
    using row_sums             = __m256[bands];

    // `address_of` gives the group's first byte in a row.
    template <class Address> LB_INLINE explicit panel(Address address_of) {
        for (int band = 0; band < bands; band++) {
            row from[lanes];
            for (int i = 0; i < lanes; i++) {
                from[i] = row(address_of(band * lanes + i));
            }
            const auto take = [&](transposed & to, auto field) __attribute__((always_inline)) {
                __m256i square[lanes];
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    square[i] = __m256i(field(from[i]));
                }
                transpose(square);
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    to[i][band] = square[i];
                }
            };
            for (int i = 0; i < plan::vectors; i++) {
                take(values[i], [i](const row & one) { return one.values[i]; });
            }
            if constexpr (Format::has_run_scales) {
                scale[0][band] = diagonal([&](int i) { return __m256i(from[i].scale); });
                for (int set = 0; set < Format::sets; set++) {
                    take(run_scales[set], [set](const row & one) { return one.run_scales[set]; });
                }
            } else {
                take(scale, [](const row & one) { return one.scale; });
            }
            if constexpr (Format::has_minimums) {
                take(minimums, [](const row & one) { return one.minimums; });
            }
        }
    }

    // The same sums as a row's `add_product`, a lane at a time. The lanes before `first_lane` must add nothing.
    template <int n> __attribute__((noinline, flatten)) void add_products(const token * all, const int32_t * chosen, size_t first_lane, row_sums * sums) const {
        first_lane = Format::blocks > 1 ? first_lane : 0;
        const token * tokens[n];
        LB_UNROLL
        for (int t = 0; t < n; t++) {
            tokens[t] = all + chosen[t];
        }
        volatile __m256i totals[n][bands]; // volatile leaves the registers to the inner loop
        if constexpr (Format::has_run_scales) {
            for_each<n>([&](int t, int band) { totals[t][band] = _mm256_setzero_si256(); });
        }
#pragma GCC unroll 1
        for (size_t c = 0; c < plan::chains; c++) {
#pragma GCC unroll 1
            for (size_t lane = first_lane; lane < lanes; lane += summed_lanes) {
                sum products[n][bands];
                multiply_chain(c, lane, tokens, products);
                const transposed & scales       = Format::has_run_scales ? run_scales[plan::set_of(c)] : scale;
                const __m256i      own[bands] = {pinned(scales[lane][0]), pinned(scales[lane][1])};
                for_each<n>([&](int t, int band) {
                    if constexpr (Format::has_run_scales) {
                        totals[t][band] = _mm256_add_epi32(totals[t][band], Dot::scaled(products[t][band], own[band]));
                    } else {
                        add_scaled(Dot::total(products[t][band]), own[band], *tokens[t], lane, sums[t][band]);
                    }
                });
            }
        }
        if constexpr (Format::has_run_scales || Format::has_minimums) {
            __m256 held[n][bands];
            for_each<n>([&](int t, int band) {
                held[t][band] = sums[t][band];
                if constexpr (Format::has_run_scales) {
                    add_scaled(totals[t][band], scale[0][band], *tokens[t], 0, held[t][band]);
                }
            });
            if constexpr (Format::has_minimums) {
                add_minimums(tokens, held);
            }
            for_each<n>([&](int t, int band) { sums[t][band] = held[t][band]; });
        }
    }

  private:
    using transposed = __m256i[lanes][bands]; // one of a row's vectors, by its lane

    transposed values[plan::vectors], run_scales[Format::sets], minimums, scale;

    static LB_INLINE __m256i broadcast_lane(const void * vectors, size_t lane) { return broadcast_word(static_cast<const int32_t *>(vectors) + lane); }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * bands; i++) {
            visit(i / bands, i % bands);
        }
    }

    template <int n> LB_INLINE void add_minimums(const token * (&tokens)[n], __m256 (&sums)[n][bands]) const {
        LB_UNROLL
        for (size_t lane = 0; lane < lanes; lane++) {
            const __m256 from_rows[bands] = {pinned(__m256(minimums[lane][0])), pinned(__m256(minimums[lane][1]))};
            for_each<n>([&](int t, int band) {
                sums[t][band] = pinned(_mm256_fmadd_ps(from_rows[band], __m256(broadcast_lane(tokens[t]->sums, lane)), sums[t][band]));
            });
        }
    }

    template <int n> LB_INLINE void multiply_chain(size_t c, size_t lane, const token * (&tokens)[n], sum (&sums)[n][bands]) const {
        const size_t    first = c * plan::chain * lanes + lane; // in 32-bit words
        const __m256i * ours  = &values[0][0][0] + first * bands;
        LB_UNROLL
        for (int step = 0; step < plan::chain * summed_lanes; step++) {
            const int     word             = step / summed_lanes * lanes + step % summed_lanes;
            const __m256i from_rows[bands] = {pinned(ours[word * bands]), pinned(ours[word * bands + 1])};
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const __m256i from_token = broadcast_lane(tokens[t]->values, first + word);
                sum           start      = {};
                if (plan::has_starts && step == 0) {
                    start = sum(broadcast_lane(tokens[t]->starts, c * lanes + lane));
                }
                LB_UNROLL
                for (int band = 0; band < bands; band++) {
                    sums[t][band] = pinned(Dot::add_product(step == 0 ? start : sums[t][band], from_rows[band], from_token));
                }
            }
        }
    }

    static LB_INLINE void add_scaled(__m256i products, __m256i rows_scales, const token & from, size_t lane, __m256 & to) {
        to = _mm256_fmadd_ps(_mm256_cvtepi32_ps(products), __m256(rows_scales) * __m256(broadcast_lane(&from.scale, lane)), to);
    }
};

} // namespace lb::kernels
