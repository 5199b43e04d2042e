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
    static constexpr int band_rows = sizeof(sum) / sizeof(float);

    using bytes = vector_of<long long, band_rows / 2>;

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
            for (int set = 0; plan::is_scaled && set < Format::sets; set++) {
                take(scales[set], [set](const row & one) { return one.scales[set]; });
                if constexpr (Format::has_minimums) {
                    take(minimums[set], [set](const row & one) { return one.minimums[set]; });
                }
            }
        }
    }

    // Adds the terms of the runs from `first_run` on to the sums of n tokens.
    template <int n> __attribute__((noinline, flatten)) void add_products(const token * all, const int32_t * chosen, size_t first_run, row_sums * __restrict sums) const {
        const token * tokens[n];
        LB_UNROLL
        for (int t = 0; t < n; t++) {
            tokens[t] = all + chosen[t];
        }
#pragma GCC unroll 1
        for (size_t run = first_run; run < lanes; run++) {
            if constexpr (!plan::has_bytes) { // these activations are too large to stay in the second cache
                prefetch(reinterpret_cast<uintptr_t>(tokens[n - 1] + 1) + run * (n * sizeof(token) / lanes), n * sizeof(token) / lanes);
            }
            floats terms[n][bands] = {};
            LB_UNROLL
            for (int set = 0; set < Format::sets; set++) {
                decltype(Band::total(sum())) totals[n][bands] = {};
                LB_UNROLL
                for (int c = 0; c < plan::chains_in_set; c++) {
                    sum products[n][bands];
                    multiply_chain(set * plan::chains_in_set + c, run, tokens, products);
                    for_each<n>([&](int t, int band) {
                        totals[t][band] = c == 0 ? Band::total(products[t][band]) : totals[t][band] + Band::total(products[t][band]);
                    });
                }
                for_each<n>([&](int t, int band) {
                    const floats activations = Format::has_minimums ? broadcast_lane<floats>(tokens[t]->sums + set, run) : floats{};
                    terms[t][band] = plan::add_set(set, terms[t][band], totals[t][band], floats(scales[set][run][band]), floats(minimums[set][run][band]), activations);
                    if (set == Format::sets - 1) {
                        sums[t][band] = plan::add_term(sums[t][band], terms[t][band], broadcast_lane<floats>(&tokens[t]->scale, run));
                    }
                });
            }
        }
    }

  private:
    using transposed = bytes[lanes][bands]; // one of a row's vectors, by its lane

    alignas(sizeof(bytes)) transposed values[plan::vectors], scales[Format::sets], minimums[Format::sets];

    template <class To> static LB_INLINE To broadcast_lane(const void * vectors, size_t lane) {
        return To(vector_of<int32_t, band_rows>{} + load_value<int32_t>(static_cast<const int32_t *>(vectors) + lane));
    }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * bands; i++) {
            visit(i / bands, i % bands);
        }
    }

    template <int n> LB_INLINE void multiply_chain(size_t c, size_t lane, const token * (&tokens)[n], sum (&sums)[n][bands]) const {
        const size_t  first = c * plan::chain * lanes + lane; // in 32-bit words
        const bytes * ours  = &values[0][0][0] + first * bands;
        LB_UNROLL
        for (int step = 0; step < plan::chain; step++) {
            const int   word             = step * lanes;
            const bytes from_rows[bands] = {pinned(ours[word * bands]), pinned(ours[word * bands + 1])};
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const bytes from_token = broadcast_lane<bytes>(tokens[t]->values, first + word);
                sum         start      = {};
                if (plan::has_starts && step == 0) {
                    start = broadcast_lane<sum>(tokens[t]->starts, c * lanes + lane);
                }
                LB_UNROLL
                for (int band = 0; band < bands; band++) {
                    sums[t][band] = pinned(Band::add_product(step == 0 ? start : sums[t][band], from_rows[band], from_token));
                }
            }
        }
    }
};

} // namespace lb::kernels
