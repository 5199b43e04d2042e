// One `row_group` times a few tokens, as in decoding. Every output is summed in the same order as in a large batch.
#pragma once

#include "panel.h"

namespace lb::kernels::LB_VARIANT {

template <class Format, class Dot, int most> class few_tokens {
    using token = activations<Format, Dot>;
    static constexpr int tile = 8;

  public:
    using row_sums = row_floats[1];

    // Adds the products with the n tokens, at most `most`, that `chosen` selects from `all`. `fetch(row)` prefetches later
    // weights of one row. Those calls are spread out, or the prefetches would fill the CPU's queue.
    template <bool is_one, class Fetch> static LB_INLINE void add_group(const row_group & rows, const token * all, const int32_t * chosen, int n, row_sums * sums, Fetch fetch) {
        if constexpr (!token::is_scaled) {
            // Floats are too large to transpose for so few tokens, so their partial sums are transposed instead.
            __m256        partials[is_one ? 1 : most][row_lanes];
            const token * tokens[is_one ? 1 : most];
            for (int i = 0; i < n; i++) {
                tokens[i] = all + chosen[i];
            }
            for (int i = 0; i + 1 < n; i += 2) {
                for (int half = 0; half < row_lanes; half += lanes / 2) {
                    float_partials<2>(rows.starts + half, tokens + i, partials + i, half, i == 0, fetch);
                }
            }
            for (int first = 0; n % 2 && first < row_lanes; first += lanes) {
                float_partials<1>(rows.starts + first, tokens + n - 1, partials + n - 1, first, n == 1, fetch);
            }
            for (int i = 0; i < n; i++) {
                row_floats sum = sums[i][0];
                deal_lanes([&](int row) { return partials[i][row]; }, [&](int, row_bits partial) { sum += row_floats(partial); });
                sums[i][0] = sum;
            }
        } else if constexpr (is_one) { // each sub-block is multiplied while it is still in registers
            const token * const tokens[] = {all + chosen[0]};
            row_sums            of_group = {};
            Format::decode(rows, [&](int index, const auto & decoded) __attribute__((always_inline)) {
                LB_UNROLL
                for (int i = 0; i < row_lanes / lanes; i++) {
                    fetch(index * (row_lanes / lanes) + i);
                }
                decoded_sub_block<Format, Dot, 1> weights;
                weights.set(0, decoded);
                weights.accumulate(index, tokens, Format::has_unit ? &of_group : sums);
                if (Format::has_unit && index == lanes - 1) {
                    sums[0][0] = fmadd(of_group[0], decoded.unit, sums[0][0]);
                }
            });
        } else {
            panel<Format, Dot, 1> weights;
            weights.decode(0, rows, fetch);
            for (int i = 0; i < n; i += tile) {
                const auto fetch_rest = [=](int index) __attribute__((always_inline)) { // decoding has fetched only eight rows
                    if (row_lanes > lanes && i == 0) {
                        fetch(lanes + index);
                    }
                };
                with_constant<tile>(n - i, [&](auto count) { weights.template accumulate<count>(all, chosen + i, 0, sums + i, fetch_rest); });
            }
        }
    }

  private:
    // Each partial sum is one long dependency chain, so eight of them are interleaved to hide the FMA latency.
    template <int n, class Fetch>
    static LB_INLINE void float_partials(const char * const * rows, const token * const * tokens, __m256 (*partials)[row_lanes], int first_row, bool fetches, Fetch fetch) {
        constexpr int at_once = lanes / n, fetch_every = Format::vectors / at_once;
        __m256        chains[n][at_once] = {};
        LB_UNROLL
        for (int i = 0; i < Format::vectors; i++) {
            if (i % fetch_every == 0 && fetches) {
                fetch(first_row + i / fetch_every);
            }
            const __m256 from_tokens[] = {pinned(__m256(tokens[0]->values[i])), n > 1 ? pinned(__m256(tokens[n - 1]->values[i])) : __m256{}};
            LB_UNROLL
            for (int row = 0; row < at_once; row++) {
                const __m256 from_row = pinned(Format::vector(rows[row], i));
                LB_UNROLL
                for (int t = 0; t < n; t++) {
                    chains[t][row] = pinned(fmadd(from_row, from_tokens[t], chains[t][row]));
                }
            }
        }
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            partials[i / at_once][first_row + i % at_once] = chains[i / at_once][i % at_once];
        }
    }
};

} // namespace lb::kernels::LB_VARIANT
