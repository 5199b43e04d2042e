// How an op is split into work items, which the threads take one after another.
//
// With several items for each thread, a slow core just takes fewer of them.
#pragma once

#include <algorithm>
#include <cstdint>

namespace lb::kernels {

constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The split of one weight matrix, in a matmul that uses `matrices` of them (one for each active expert).
// Up to `few_columns`, it is faster to stream the weights than to pack wide panels.
template <int panel_rows, int few_columns_> struct matmul_split {
    static constexpr int few_columns = few_columns_;
    static constexpr int min_columns = 32;  // fewer do not justify packing the same panel again
    static constexpr int max_columns = 256; // their accumulators must fit in the L1 cache

    int64_t rows, columns; // in an item
    int64_t row_blocks, items;

    constexpr matmul_split(int64_t n_rows, int64_t n_columns, int64_t matrices, int threads) : rows(), columns(), row_blocks(), items() {
        // With few columns, an item must be long, so that its sequential reads reach full memory bandwidth.
        const int64_t wanted = divide_up((n_columns <= few_columns ? 4 : 16) * threads, matrices);
        rows       = panel_rows * divide_up(n_rows, panel_rows * wanted);
        row_blocks = divide_up(n_rows, rows);
        // A matrix with few rows is also split by columns.
        const int64_t filling = std::min(divide_up(4 * threads, matrices * row_blocks), n_columns / min_columns);
        columns = divide_up(n_columns, std::max(filling, divide_up(n_columns, max_columns)));
        items   = row_blocks * divide_up(n_columns, columns);
    }

    // With few columns, an item may be read as `panel_rows` / 2 streams, each with an odd number of rows. Moving every
    // other boundary by `panel_rows` / 2 rows makes an item divide exactly into such streams, so that no lane is idle.
    constexpr int64_t first_row(int64_t block) const { return block * rows + (columns <= few_columns && block % 2 && block < row_blocks ? panel_rows / 2 : 0); }
};

// A work item of attention is one run group, one block of KV heads, and one share of the partitions of their cells.
// attention_cells.h defines these words.
struct attention_split {
    int blocks, shares;

    // Adjacent heads are contiguous in memory, so a block takes as many as possible, up to `fitting`.
    constexpr attention_split(int run_groups, int kv_heads, int fitting, int64_t partitions, int threads) : blocks(), shares() {
        blocks = int(std::min<int64_t>(kv_heads, std::max(divide_up(kv_heads, fitting), divide_up(threads, run_groups))));
        const int64_t wanted = threads == 1 ? 1 : 4 * int64_t(threads) / (int64_t(run_groups) * blocks);
        shares = int(std::max<int64_t>(1, std::min(wanted, partitions)));
    }
};

} // namespace lb::kernels
