// How an op is split into items, which the threads take one after another.
//
// With several items for each thread, a slow core just takes fewer of them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lb::kernels {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// One matrix's share of a product, in which `matrices` are multiplied.
template <int panel_rows> struct product_split {
    static constexpr int few_columns = panel_rows > 16 ? 7 : 12; // up to here, transposing the weights into panels does not pay
    static constexpr int min_columns = 32;  // for which a panel is worth making again
    static constexpr int max_columns = 256; // their sums must fit the first cache

    int64_t rows, columns; // in an item
    int64_t row_blocks, items;

    constexpr product_split(int64_t n_rows, int64_t n_columns, int64_t matrices, int threads) : rows(), columns(), row_blocks(), items() {
        // With few columns, items must be long to keep the streams of weights going.
        const int64_t wanted = divide_up((n_columns <= few_columns ? 4 : 16) * threads, matrices);
        rows       = panel_rows * divide_up(n_rows, panel_rows * wanted);
        row_blocks = divide_up(n_rows, rows);
        // A narrow matrix is split by its columns too.
        const int64_t filling = std::min(divide_up(4 * threads, matrices * row_blocks), n_columns / min_columns);
        columns = divide_up(n_columns, std::max(filling, divide_up(n_columns, max_columns)));
        items   = row_blocks * divide_up(n_columns, columns);
    }
};

// An item of attention is a team of tokens, a block of KV heads and a share of the parts of their cells.
struct attention_split {
    int blocks, shares;

    // Neighbouring heads lie together in memory, so a block takes as many as it may, up to `fitting`.
    constexpr attention_split(int teams, int kv_heads, int fitting, int64_t parts, int threads) : blocks(), shares() {
        blocks = int(std::min<int64_t>(kv_heads, std::max(divide_up(kv_heads, fitting), divide_up(threads, teams))));
        const int64_t wanted = threads == 1 ? 1 : 4 * int64_t(threads) / (int64_t(teams) * blocks);
        shares = int(std::max<int64_t>(1, std::min(wanted, parts)));
    }
};

} // namespace lb::kernels
