// A packed panel: one group of weights from each of 16 or 32 rows, transposed so that each lane holds one row. Matmuls with
// many tokens use it.
//
// Packing costs about as much as multiplying two tokens. In return, each load serves several tokens, and no horizontal sums
// are needed.
#pragma once

#include "group.h"

namespace lb::kernels {

// A panel is `row_vectors` vectors tall, and each vector holds `vector_rows` rows.
template <class Format, class Dot, class PanelDot> class panel {
    using plan  = accumulation_plan<Format, Dot>;
    using row   = weights<Format, Dot>;
    using token = activations<Format, Dot>;
    using sum   = typename PanelDot::sum;
    static constexpr int vector_rows = sizeof(sum) / sizeof(float);

    using bytes = vector_of<long long, vector_rows / 2>;

  public:
    static constexpr int row_vectors = 2, rows = row_vectors * vector_rows;
    using floats                     = vector_of<float, vector_rows>;
    using row_sums                   = floats[row_vectors];

    // `address_of(row)` returns the address of the group in that row.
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
            for (int set = 0; plan::is_scaled && set < Format::scale_sets; set++) {
                take(scales[set], [set](const row & one) { return one.scales[set]; });
                if constexpr (Format::has_minimums) {
                    take(minimums[set], [set](const row & one) { return one.minimums[set]; });
                }
            }
        }
    }

    // Adds the partial sums of the sub-blocks, starting at `first_sub_block`, to the accumulators of n tokens.
    template <int n> __attribute__((noinline, flatten)) void accumulate(const token * all, const int32_t * chosen, size_t first_sub_block, row_sums * __restrict sums) const {
        const token * tokens[n];
        LB_UNROLL
        for (int t = 0; t < n; t++) {
            tokens[t] = all + chosen[t];
        }
#pragma GCC unroll 1
        for (size_t sub_block = first_sub_block; sub_block < lanes; sub_block++) {
            if constexpr (!plan::has_bytes) { // these activations are too large to stay in the L2 cache
                prefetch(reinterpret_cast<uintptr_t>(tokens[n - 1] + 1) + sub_block * (n * sizeof(token) / lanes), n * sizeof(token) / lanes);
            }
            floats partials[n][row_vectors] = {};
            LB_UNROLL
            for (int set = 0; set < Format::scale_sets; set++) {
                decltype(PanelDot::total(sum())) totals[n][row_vectors] = {};
                LB_UNROLL
                for (int c = 0; c < plan::chains_in_set; c++) {
                    sum products[n][row_vectors];
                    multiply_chain(set * plan::chains_in_set + c, sub_block, tokens, products);
                    for_each<n>([&](int t, int v) {
                        totals[t][v] = c == 0 ? PanelDot::total(products[t][v]) : totals[t][v] + PanelDot::total(products[t][v]);
                    });
                }
                for_each<n>([&](int t, int v) {
                    const floats activations = Format::has_minimums ? broadcast_lane<floats>(tokens[t]->sums + set, sub_block) : floats{};
                    partials[t][v] = plan::add_scale_set(set, partials[t][v], totals[t][v], floats(scales[set][sub_block][v]), floats(minimums[set][sub_block][v]), activations);
                    if (set == Format::scale_sets - 1) {
                        sums[t][v] = plan::add_partial(sums[t][v], partials[t][v], broadcast_lane<floats>(&tokens[t]->scale, sub_block));
                    }
                });
            }
        }
    }

  private:
    using transposed = bytes[lanes][row_vectors]; // one decoded vector of every row, indexed by its lane

    alignas(sizeof(bytes)) transposed values[plan::vectors], scales[Format::scale_sets], minimums[Format::scale_sets];

    template <class To> static LB_INLINE To broadcast_lane(const void * vectors, size_t lane) {
        return To(vector_of<int32_t, vector_rows>{} + load_value<int32_t>(static_cast<const int32_t *>(vectors) + lane));
    }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * row_vectors; i++) {
            visit(i / row_vectors, i % row_vectors);
        }
    }

    template <int n> LB_INLINE void multiply_chain(size_t c, size_t lane, const token * (&tokens)[n], sum (&sums)[n][row_vectors]) const {
        const size_t  first = c * plan::chain * lanes + lane; // in 32-bit words
        const bytes * ours  = &values[0][0][0] + first * row_vectors;
        LB_UNROLL
        for (int step = 0; step < plan::chain; step++) {
            const int   word                   = step * lanes;
            const bytes from_rows[row_vectors] = {pinned(ours[word * row_vectors]), pinned(ours[word * row_vectors + 1])};
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const bytes from_token = broadcast_lane<bytes>(tokens[t]->values, first + word);
                sum         start      = {};
                if (plan::has_starts && step == 0) {
                    start = broadcast_lane<sum>(tokens[t]->starts, c * lanes + lane);
                }
                LB_UNROLL
                for (int v = 0; v < row_vectors; v++) {
                    sums[t][v] = pinned(PanelDot::multiply_add(step == 0 ? start : sums[t][v], from_rows[v], from_token));
                }
            }
        }
    }
};

} // namespace lb::kernels
