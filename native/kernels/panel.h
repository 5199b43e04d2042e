// Decoded weights, with a lane for each row, and their products with a few tokens at a time.
#pragma once

#include "group.h"

namespace lb::kernels::LB_VARIANT {

// One sub-block of `row_vectors` × `row_lanes` rows, in the form that `Dot` multiplies.
template <class Format, class Dot, int row_vectors> class decoded_sub_block {
    using plan  = accumulation_plan<Format, Dot>;
    using token = activations<Format, Dot>;
    using sum   = row_vector<typename Dot::term>;

  public:
    using row_sums = row_floats[row_vectors];

    // Sets one vector of rows.
    template <class Decoded> LB_INLINE void set(int v, const Decoded & from) {
        LB_UNROLL
        for (int i = 0; i < plan::vectors; i++) {
            values[i][v] = Dot::weights(from.values[i / Dot::parts], i % Dot::parts);
        }
        LB_UNROLL
        for (int set = 0; set < (plan::is_scaled ? Format::scale_sets : 0); set++) {
            if constexpr (Dot::scales_totals) {
                scales[set][v] = from.integer_scales[set];
            } else {
                scales[set][v] = row_bits(Format::has_unit ? as_floats(LB_MM(srai_epi32)(from.integer_scales[set], 16)) : from.scales[set]);
            }
            if constexpr (Format::has_minimums) {
                minimums[set][v] = from.minimums[set];
            }
        }
    }

    // Adds its partial sums to the accumulators of n tokens. `index` is its place in the group.
    template <int n> LB_INLINE void accumulate(size_t index, const token * const (&tokens)[n], row_sums * __restrict sums) const {
        // If the scales are applied to the integers, one total serves every scale set.
        constexpr int               chains_in_total          = Dot::scales_totals ? plan::chains : plan::chains_in_set;
        decltype(Dot::total(sum())) totals[n][row_vectors]   = {};
        row_floats                  partials[n][row_vectors] = {};
        LB_UNROLL
        for (int c = 0; c < plan::chains; c++) {
            const int set = c / plan::chains_in_set;
            sum       products[n][row_vectors];
            multiply_chain(c, index, tokens, products);
            for_each<n>([&](int t, int v) __attribute__((always_inline)) {
                const auto total = total_of(products[t][v], set, v);
                totals[t][v]     = c % chains_in_total == 0 ? total : totals[t][v] + total;
                if ((c + 1) % chains_in_total == 0) {
                    const row_floats converted = __builtin_convertvector(totals[t][v], row_floats);
                    if constexpr (Dot::scales_totals || !plan::is_scaled) {
                        partials[t][v] = converted;
                    } else {
                        partials[t][v] = set == 0 ? converted * row_floats(scales[set][v]) : fmadd(converted, row_floats(scales[set][v]), partials[t][v]);
                    }
                }
                if (c == plan::chains - 1) {
                    sums[t][v] = add_partial(sums[t][v], partials[t][v], *tokens[t], index, v);
                }
            });
        }
    }

  private:
    alignas(sizeof(row_bits)) row_bits values[plan::vectors][row_vectors], scales[Format::scale_sets][row_vectors];
    row_floats minimums[Format::scale_sets][row_vectors];

    template <class To> static LB_INLINE To broadcast_lane(const void * vectors, size_t lane) {
        return To(row_vector<int32_t>{} + load_value<int32_t>(static_cast<const int32_t *>(vectors) + lane));
    }

    LB_INLINE auto total_of(sum products, int set, int v) const {
        if constexpr (Dot::scales_totals) {
            return Dot::scaled_total(products, scales[set][v]);
        } else {
            return Dot::total(products);
        }
    }

    LB_INLINE row_floats add_partial(row_floats to, row_floats partial, const token & from, size_t index, int v) const {
        LB_UNROLL
        for (int set = 0; set < (Format::has_minimums ? Format::scale_sets : 0); set++) {
            partial = fmadd(minimums[set][v], broadcast_lane<row_floats>(from.sums + set, index), partial);
        }
        return plan::is_scaled ? fmadd(partial, broadcast_lane<row_floats>(&from.scale, index), to) : to + partial;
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
            row_bits     from_rows[row_vectors];
            LB_UNROLL
            for (int v = 0; v < row_vectors; v++) {
                from_rows[v] = pinned(values[vector][v]);
            }
            LB_UNROLL
            for (int t = 0; t < n; t++) {
                const row_bits from_token = broadcast_lane<row_bits>(tokens[t]->values + vector, index);
                sum            start      = {};
                if (plan::has_starts && step == 0) {
                    start = broadcast_lane<sum>(tokens[t]->starts + c, index);
                }
                LB_UNROLL
                for (int v = 0; v < row_vectors; v++) {
                    sums[t][v] = pinned(Dot::multiply_add(step == 0 ? start : sums[t][v], from_rows[v], from_token));
                }
            }
        }
    }
};

// A whole group of decoded weights, which is kept in the L1 cache while every token is multiplied with it.
template <class Format, class Dot, int row_vectors> class panel {
    using token     = activations<Format, Dot>;
    using sub_block = decoded_sub_block<Format, Dot, row_vectors>;

  public:
    static constexpr int rows = row_vectors * row_lanes;
    using row_sums            = typename sub_block::row_sums;

    // Sets one vector of rows. This and `accumulate` call `meanwhile` with the index of each sub-block, to spread out prefetches.
    template <class Meanwhile> LB_INLINE void decode(int v, const row_group & from, Meanwhile meanwhile) {
        Format::decode(from, [&](int index, const auto & decoded) __attribute__((always_inline)) {
            meanwhile(index);
            sub_blocks[index].set(v, decoded);
            if (Format::has_unit && index == 0) {
                units[v] = decoded.unit;
            }
        });
    }

    // Adds the partial sums of the sub-blocks, starting at `first_sub_block`, to the accumulators of n tokens.
    template <int n, class Meanwhile>
    __attribute__((noinline, flatten)) void accumulate(const token * all, const int32_t * chosen, size_t first_sub_block, row_sums * __restrict sums, Meanwhile meanwhile) const {
        const token * tokens[n];
        LB_UNROLL
        for (int t = 0; t < n; t++) {
            tokens[t] = all + chosen[t];
        }
        // With a unit, this group's sums before they are multiplied by it. Otherwise a copy of `sums` that can stay in registers.
        row_sums local[n] = {};
        LB_UNROLL
        for (int i = 0; i < (Format::has_unit ? 0 : n * row_vectors); i++) {
            local[i / row_vectors][i % row_vectors] = sums[i / row_vectors][i % row_vectors];
        }
#pragma GCC unroll 1
        for (size_t index = first_sub_block; index < lanes; index++) {
            if constexpr (!token::has_bytes) { // these activations are too large to stay in the L2 cache
                prefetch(reinterpret_cast<uintptr_t>(tokens[n - 1] + 1) + index * (n * sizeof(token) / lanes), n * sizeof(token) / lanes);
            }
            meanwhile(index);
            sub_blocks[index].accumulate(index, tokens, local);
        }
        LB_UNROLL
        for (int i = 0; i < n * row_vectors; i++) {
            const int t = i / row_vectors, v = i % row_vectors;
            sums[t][v] = Format::has_unit ? fmadd(local[t][v], units[v], sums[t][v]) : local[t][v];
        }
    }

  private:
    sub_block sub_blocks[lanes];
    alignas(sub_block) row_sums units;
};

} // namespace lb::kernels::LB_VARIANT
