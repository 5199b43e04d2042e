// Decoded weights, with a lane for each row, and their products with a few tokens at a time.
#pragma once

#include "group.h"

namespace lb::kernels {

// One sub-block of `row_vectors` vectors of rows, in the form that `PanelDot` multiplies.
template <class Format, class Dot, class PanelDot, int row_vectors> class decoded_sub_block {
    using plan  = accumulation_plan<Format, Dot>;
    using token = activations<Format, Dot>;
    using sum   = typename PanelDot::sum;
    static constexpr int vector_rows = sizeof(sum) / sizeof(float);

    using bytes = vector_of<long long, vector_rows / 2>;

  public:
    static constexpr int rows = row_vectors * vector_rows;
    using floats              = vector_of<float, vector_rows>;
    using row_sums            = floats[row_vectors];

    // Sets the eight rows that start at 8 × `part`.
    template <class Decoded> LB_INLINE void set(int part, const Decoded & from) {
        const auto store = [=](bytes * to, auto vector) __attribute__((always_inline)) { reinterpret_cast<__m256i *>(to)[part] = __m256i(vector); };
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) {
            store(values[i], Dot::weights(from.values[i / Dot::parts], i % Dot::parts));
        }
        LB_UNROLL
        for (int set = 0; set < (plan::is_scaled ? Format::scale_sets : 0); set++) {
            if constexpr (PanelDot::scales_totals) {
                store(scales[set], from.integer_scales[set]);
            } else {
                store(scales[set], Format::has_unit ? as_floats(_mm256_srai_epi32(from.integer_scales[set], 16)) : from.scales[set]);
            }
            if constexpr (Format::has_minimums) {
                store(minimums[set], from.minimums[set]);
            }
        }
    }

    // Adds its partial sums to the accumulators of n tokens. `index` is its place in the group.
    template <int n> LB_INLINE void accumulate(size_t index, const token * const (&tokens)[n], row_sums * __restrict sums) const {
        // If the scales are applied to the integers, one total serves every scale set.
        constexpr int chains_in_total = PanelDot::scales_totals ? plan::chains : plan::chains_in_set;
        decltype(PanelDot::total(sum())) totals[n][row_vectors] = {};
        floats                           partials[n][row_vectors] = {};
        LB_UNROLL
        for (int c = 0; c < plan::chains; c++) {
            const int set = c / plan::chains_in_set;
            sum       products[n][row_vectors];
            multiply_chain(c, index, tokens, products);
            for_each<n>([&](int t, int v) __attribute__((always_inline)) {
                const auto total = total_of(products[t][v], set, v);
                totals[t][v]     = c % chains_in_total == 0 ? total : totals[t][v] + total;
                if ((c + 1) % chains_in_total == 0) {
                    const floats converted = __builtin_convertvector(totals[t][v], floats);
                    if constexpr (PanelDot::scales_totals || !plan::is_scaled) {
                        partials[t][v] = converted;
                    } else {
                        partials[t][v] = set == 0 ? converted * floats(scales[set][v]) : fmadd(converted, floats(scales[set][v]), partials[t][v]);
                    }
                }
                if (c == plan::chains - 1) {
                    sums[t][v] = add_partial(sums[t][v], partials[t][v], *tokens[t], index, v);
                }
            });
        }
    }

  private:
    alignas(sizeof(bytes)) bytes values[plan::vectors][row_vectors], scales[Format::scale_sets][row_vectors], minimums[Format::scale_sets][row_vectors];

    template <class To> static LB_INLINE To broadcast_lane(const void * vectors, size_t lane) {
        return To(vector_of<int32_t, vector_rows>{} + load_value<int32_t>(static_cast<const int32_t *>(vectors) + lane));
    }

    LB_INLINE auto total_of(sum products, int set, int v) const {
        if constexpr (PanelDot::scales_totals) {
            return PanelDot::scaled_total(products, scales[set][v]);
        } else {
            return PanelDot::total(products);
        }
    }

    LB_INLINE floats add_partial(floats to, floats partial, const token & from, size_t index, int v) const {
        LB_UNROLL
        for (int set = 0; set < (Format::has_minimums ? Format::scale_sets : 0); set++) {
            partial = fmadd(floats(minimums[set][v]), broadcast_lane<floats>(from.sums + set, index), partial);
        }
        return plan::is_scaled ? fmadd(partial, broadcast_lane<floats>(&from.scale, index), to) : to + partial;
    }

    template <int n, class Visit> static LB_INLINE void for_each(Visit visit) {
        LB_UNROLL
        for (int i = 0; i < n * row_vectors; i++) {
            visit(i / row_vectors, i % row_vectors);
        }
    }

    template <int n> LB_INLINE void multiply_chain(size_t c, size_t index, const token * const (&tokens)[n], sum (&sums)[n][row_vectors]) const {
        LB_UNROLL
        for (int step = 0; step < plan::chain; step++) {
            const size_t vector = c * plan::chain + step;
            bytes        from_rows[row_vectors];
            LB_UNROLL
            for (int v = 0; v < row_vectors; v++) {
                from_rows[v] = pinned(values[vector][v]);
            }
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const bytes from_token = broadcast_lane<bytes>(tokens[t]->values + vector, index);
                sum         start      = {};
                if (plan::has_starts && step == 0) {
                    start = broadcast_lane<sum>(tokens[t]->starts + c, index);
                }
                LB_UNROLL
                for (int v = 0; v < row_vectors; v++) {
                    sums[t][v] = pinned(PanelDot::multiply_add(step == 0 ? start : sums[t][v], from_rows[v], from_token));
                }
            }
        }
    }
};

// A whole group of decoded weights, which is kept in the L1 cache while every token is multiplied with it.
template <class Format, class Dot, class PanelDot, int row_vectors> class panel {
    using token     = activations<Format, Dot>;
    using sub_block = decoded_sub_block<Format, Dot, PanelDot, row_vectors>;

  public:
    static constexpr int rows = sub_block::rows;
    using row_sums            = typename sub_block::row_sums;

    // Sets the eight rows that start at 8 × `part`. It calls `meanwhile` with the index of each sub-block.
    template <class Meanwhile> LB_INLINE void decode(int part, const eight_rows & from, Meanwhile meanwhile) {
        Format::decode(from, [&](int index, const auto & decoded) __attribute__((always_inline)) {
            meanwhile(index);
            sub_blocks[index].set(part, decoded);
            if (Format::has_unit && index == 0) {
                reinterpret_cast<__m256 *>(units)[part] = decoded.unit;
            }
        });
    }

    // Adds the partial sums of the sub-blocks, starting at `first_sub_block`, to the accumulators of n tokens.
    template <int n> __attribute__((noinline, flatten)) void accumulate(const token * all, const int32_t * chosen, size_t first_sub_block, row_sums * __restrict sums) const {
        const token * tokens[n];
        LB_UNROLL
        for (int t = 0; t < n; t++) {
            tokens[t] = all + chosen[t];
        }
        row_sums of_group[n] = {};
#pragma GCC unroll 1
        for (size_t index = first_sub_block; index < lanes; index++) {
            if constexpr (!token::has_bytes) { // these activations are too large to stay in the L2 cache
                prefetch(reinterpret_cast<uintptr_t>(tokens[n - 1] + 1) + index * (n * sizeof(token) / lanes), n * sizeof(token) / lanes);
            }
            sub_blocks[index].accumulate(index, tokens, Format::has_unit ? of_group : sums);
        }
        LB_UNROLL
        for (int i = 0; i < (Format::has_unit ? n * row_vectors : 0); i++) {
            const int t = i / row_vectors, v = i % row_vectors;
            sums[t][v]  = fmadd(of_group[t][v], units[v], sums[t][v]);
        }
    }

  private:
    sub_block sub_blocks[lanes];
    alignas(sub_block) row_sums units;
};

} // namespace lb::kernels
