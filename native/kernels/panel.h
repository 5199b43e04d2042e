// A group of weights from 16 or 32 rows, transposed so that each lane holds a row, for products with many tokens.
//
// Transposing costs about as much as two tokens. In return each load serves several products, and no lanes are summed.
#pragma once

#include "group.h"

namespace lb::kernels {

// A band is the rows that fill one vector.
template <class Format, class Dot, class Band> class panel {
    using plan  = chaining<Format, Dot>;
    using row   = weights<Format, Dot>;
    using token = activations<Format, Dot>;
    using sum   = typename Band::sum;
    // A run's lanes are added together too, if the sum has room.
    static constexpr int summed_lanes = plan::chain * Format::run_lanes <= Dot::capacity ? Format::run_lanes : 1;
    static constexpr int band_rows    = sizeof(sum) / sizeof(float);

    using bytes = vector_of<long long, band_rows / 2>;
    // With 16 registers, volatile leaves them to the inner loop.
    using total = std::conditional_t<band_rows == lanes, volatile typename Band::total, typename Band::total>;

  public:
    static constexpr int bands = 2, rows = bands * band_rows;
    using floats               = vector_of<float, band_rows>;
    using row_sums             = floats[bands];

    // `address_of` gives the group's first byte in a row.
    template <class Address> LB_INLINE explicit panel(Address address_of) {
        for (int part = 0; part < rows / lanes; part++) {
            row from[lanes];
            for (int i = 0; i < lanes; i++) {
                from[i] = row(address_of(part * lanes + i));
            }
            const auto store = [&](bytes * to, __m256i eight_rows) __attribute__((always_inline)) {
                _mm256_store_si256(reinterpret_cast<__m256i *>(to) + part, eight_rows);
            };
            const auto take = [&](transposed & to, auto field) __attribute__((always_inline)) {
                __m256i square[lanes];
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    square[i] = __m256i(field(from[i]));
                }
                transpose(square);
                LB_UNROLL
                for (int i = 0; i < lanes; i++) {
                    store(to[i], square[i]);
                }
            };
            for (int i = 0; i < plan::vectors; i++) {
                take(values[i], [i](const row & one) { return one.values[i]; });
            }
            if constexpr (Format::has_run_scales) {
                store(scale[0], diagonal([&](int i) { return __m256i(from[i].scale); }));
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
        total totals[n][bands];
        if constexpr (Format::has_run_scales) {
            for_each<n>([&](int t, int band) { totals[t][band] = typename Band::total{}; });
        }
#pragma GCC unroll 1
        for (size_t c = 0; c < plan::chains; c++) {
#pragma GCC unroll 1
            for (size_t lane = first_lane; lane < lanes; lane += summed_lanes) {
                sum products[n][bands];
                multiply_chain(c, lane, tokens, products);
                const transposed & scales     = Format::has_run_scales ? run_scales[plan::set_of(c)] : scale;
                const bytes        own[bands] = {pinned(scales[lane][0]), pinned(scales[lane][1])};
                for_each<n>([&](int t, int band) {
                    if constexpr (Format::has_run_scales) {
                        totals[t][band] = totals[t][band] + Band::scaled(products[t][band], own[band]);
                    } else {
                        add_scaled(Band::unscaled(products[t][band]), own[band], *tokens[t], lane, sums[t][band]);
                    }
                });
            }
        }
        if constexpr (Format::has_run_scales || Format::has_minimums) {
            floats held[n][bands];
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
    using transposed = bytes[lanes][bands]; // one of a row's vectors, by its lane

    alignas(sizeof(bytes)) transposed values[plan::vectors], run_scales[Format::sets], minimums, scale;

    template <class To> static LB_INLINE To broadcast_lane(const void * vectors, size_t lane) {
        return To(vector_of<int32_t, band_rows>{} + load_value<int32_t>(static_cast<const int32_t *>(vectors) + lane));
    }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * bands; i++) {
            visit(i / bands, i % bands);
        }
    }

    template <int n> LB_INLINE void add_minimums(const token * (&tokens)[n], floats (&sums)[n][bands]) const {
        LB_UNROLL
        for (size_t lane = 0; lane < lanes; lane++) {
            const floats from_rows[bands] = {pinned(floats(minimums[lane][0])), pinned(floats(minimums[lane][1]))};
            for_each<n>([&](int t, int band) {
                sums[t][band] = pinned(from_rows[band] * broadcast_lane<floats>(tokens[t]->sums, lane) + sums[t][band]);
            });
        }
    }

    template <int n> LB_INLINE void multiply_chain(size_t c, size_t lane, const token * (&tokens)[n], sum (&sums)[n][bands]) const {
        const size_t  first = c * plan::chain * lanes + lane; // in 32-bit words
        const bytes * ours  = &values[0][0][0] + first * bands;
        LB_UNROLL
        for (int step = 0; step < plan::chain * summed_lanes; step++) {
            const int   word             = step / summed_lanes * lanes + step % summed_lanes;
            const bytes from_rows[bands] = {pinned(ours[word * bands]), pinned(ours[word * bands + 1])};
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const bytes from_token = broadcast_lane<bytes>(tokens[t]->values, first + word);
                sum         start      = {};
                if (plan::has_starts && step == 0) {
                    start = broadcast_lane<sum>(Format::run_lanes == 2 ? +tokens[t]->run_starts : +tokens[t]->starts, c * lanes + lane);
                }
                LB_UNROLL
                for (int band = 0; band < bands; band++) {
                    sums[t][band] = pinned(Band::add_product(step == 0 ? start : sums[t][band], from_rows[band], from_token));
                }
            }
        }
    }

    static LB_INLINE void add_scaled(typename Band::total products, bytes rows_scales, const token & from, size_t lane, floats & to) {
        to += __builtin_convertvector(products, floats) * (floats(rows_scales) * broadcast_lane<floats>(&from.scale, lane));
    }
};

} // namespace lb::kernels
