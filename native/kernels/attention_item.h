// One work item of attention: some queries against the cells that they can see, one tile at a time.
#pragma once

#include "attention_cells.h"

namespace lb::kernels {

constexpr int few_rows        = 6; // up to this many queries, keys and values stay F16 until they are multiplied
constexpr int partition_tiles = 8; // each partition has its own softmax, so that threads can share one query's cells
constexpr int max_group_runs  = 32;

// Runs that begin with the same prefix. A tile in which they all see the same cells is read only once.
struct run_group {
    const token_run * runs;
    int               n_runs, n_tokens;
};

// The work that a thread takes at a time. It covers partitions `share`, `share` + `shares`, and so on.
struct attention_item {
    run_group members;
    int       first_head, n_heads, share, shares;
};

// The accumulators of an item's queries, indexed by KV head, token, and query head within that KV head.
struct attention_sums {
    online_softmax * softmaxes;
    matrix           values;

    attention_sums(const attention_operands & in, arena & memory) :
        softmaxes(memory.take<online_softmax>(in.max_rows)), values{memory.take<float>(in.max_rows * in.value_size), size_t(in.value_size)} {}
};

// A tile of cells, and the runs of a group that see exactly those cells. An empty position repeats another cell, and is
// masked.
struct visible_cells {
    int     index = 0, count = 0; // the tile's index, and its length up to the last cell, padded to a multiple of 16
    int     first_run = 0, end_run = 0, first_token = 0, end_token = 0;
    int32_t indices[tile_cells];
};

// The rows of K or V, indexed through a list of cells.
struct cache_rows {
    const char *    base;
    size_t          stride;
    const int32_t * indices;

    const uint16_t * operator[](int i) const { return reinterpret_cast<const uint16_t *>(base + indices[i] * stride); }
};

// Cells are too far apart for the hardware prefetcher. So while one tile is computed, this prefetches the next in memory
// order, at the rate at which the current one is read.
class cell_prefetcher {
  public:
    cell_prefetcher(cache_rows cells, int count, int n_heads, const ggml_tensor * cache) :
        cells(cells), count(count), n_heads(n_heads), head_bytes(ggml_row_size(cache->type, cache->ne[0])), head_stride(cache->nb[2]) {}

    LB_INLINE void advance() {
        for (int i = 0; i < lanes && cell < count; i++) {
            prefetch<_MM_HINT_T1>(reinterpret_cast<uintptr_t>(cells[cell]) + head * head_stride, head_bytes);
            head = head + 1 == n_heads ? 0 : head + 1;
            cell += head == 0 ? 1 : 0;
        }
    }

  private:
    const cache_rows cells;
    const int        count, n_heads;
    const size_t     head_bytes, head_stride;
    int              cell = 0, head = 0;
};

// One thread's scratch memory, and its work on an item.
class attention_worker {
  public:
    // Each run of a group needs a cell table, so groups are smaller when sequences are long.
    static int max_runs_for(const attention_operands & in) {
        return int(std::clamp<int64_t>((1 << 19) / cell_table::capacity(in), 1, std::min<int64_t>(max_group_runs, in.q->ne[1] * in.q->ne[3])));
    }

    attention_worker(const attention_operands & in, arena & memory) :
        in(in),
        queries{memory.take<float>(in.max_rows * in.key_size), size_t(in.key_size)},
        scores{memory.take<float>(in.max_rows * tile_cells), tile_cells},
        masks{memory.take<float>(in.max_rows * tile_cells), tile_cells},
        keys_t{memory.take<float>(in.key_size * tile_cells), tile_cells},
        converted{memory.take<float>(tile_cells * converted_stride(in)), converted_stride(in)},
        sums(in, memory),
        table_memory(memory.take<int32_t>((max_runs_for(in) + 1) * 2 * cell_table::capacity(in))) {}

    // Calls `take(partition, sums)` for each of the item's partitions in order. The index is relative to the group's first
    // partition.
    template <class Take> void attend(const attention_item & work, Take take) {
        fill_tables(work.members);
        const int n_rows = for_each_query(in, work, [&](int row, int slice, int token, int head) {
            const float * query = row_of<float>(in.q, token, head, slice);
            std::transform(query, query + in.key_size, queries[row], [scale = ggml_get_op_params_f32(in.op, 0)](float x) { return x * scale; });
        });
        visible_cells cells = next_cells(work, {first_tile - 1, 0, 0, work.members.n_runs, 0, 0, {}});
        while (cells.count > 0) {
            const int partition = cells.index / partition_tiles;
            std::fill_n(sums.values[0], n_rows * in.value_size, 0.0f);
            std::fill_n(sums.softmaxes, n_rows, online_softmax());
            while (cells.count > 0 && cells.index / partition_tiles == partition) {
                const visible_cells next = next_cells(work, cells);
                add_tile_of_cells(work, cells, next);
                cells = next;
            }
            take(partition - first_tile / partition_tiles, sums);
        }
    }

    // Calls `visit(row, slice, token, head)` for each query of the item, and returns the number of queries.
    template <class Visit> static int for_each_query(const attention_operands & in, const attention_item & work, Visit visit) {
        int row = 0;
        for (int kv_head = work.first_head; kv_head < work.first_head + work.n_heads; kv_head++) {
            for (const token_run * run = work.members.runs; run != work.members.runs + work.members.n_runs; run++) {
                for (int token = run->first; token < run->first + run->count; token++) {
                    for (int i = 0; i < in.gqa_ratio; i++) {
                        visit(row++, run->slice, token, kv_head * in.gqa_ratio + i);
                    }
                }
            }
        }
        return row;
    }

  private:
    const attention_operands & in;
    const matrix               queries, scores, masks, keys_t, converted;
    const attention_sums       sums;
    int32_t * const            table_memory;
    const token_run *          tables_owner = nullptr; // the run group that the tables describe
    cell_table                 tables[max_group_runs];
    int                        first_tile = 0, end_tile = 0;

    // The stride is not a power of two, because a column would then map to only a few sets of the CPU cache.
    static size_t converted_stride(const attention_operands & in) { return std::max(in.key_size, in.value_size) + 16; }

    void fill_tables(const run_group & members) {
        if (tables_owner == members.runs) {
            return;
        }
        tables_owner = members.runs, first_tile = INT32_MAX, end_tile = 0;
        for (int i = 0; i < members.n_runs; i++) {
            tables[i].fill(in, members.runs[i], table_memory + (i + 1) * 2 * cell_table::capacity(in), table_memory);
            first_tile = std::min(first_tile, tables[i].first_tile);
            end_tile   = std::max(end_tile, tables[i].end_tile);
        }
    }

    // Returns the cells of the next runs in the same tile, or else those of the first runs in the item's next tile. At the
    // end, `count` is 0.
    visible_cells next_cells(const attention_item & work, visible_cells at) const {
        const run_group & members = work.members;
        for (at.count = 0; at.count == 0;) {
            if (at.end_run == members.n_runs) {
                at.index++, at.end_run = at.end_token = 0;
                while (at.index / partition_tiles % work.shares != work.share) {
                    at.index = (at.index / partition_tiles + 1) * partition_tiles;
                }
                if (at.index >= end_tile) {
                    break;
                }
            }
            at.first_run = at.end_run++, at.first_token = at.end_token;
            at.end_token += members.runs[at.first_run].count;
            if (!tables[at.first_run].has(at.index)) {
                continue;
            }
            const int32_t * own = tables[at.first_run].cells_in(at.index);
            for (; at.end_run < members.n_runs && tables[at.end_run].has(at.index); at.end_run++) {
                if (!std::equal(own, own + tile_cells, tables[at.end_run].cells_in(at.index))) {
                    break;
                }
                at.end_token += members.runs[at.end_run].count;
            }
            int end = tile_cells;
            while (end > 0 && own[end - 1] < 0) {
                end--;
            }
            std::replace_copy(own, own + tile_cells, at.indices, -1, int32_t(own[std::max(end, 1) - 1]));
            at.count = GGML_PAD(end, 16);
        }
        return at;
    }

    cache_rows rows(const ggml_tensor * cache, const attention_item & work, int head, const visible_cells & cells) const {
        return {in.cell(cache, 0, head, work.members.runs->slice), cache->nb[1], cells.indices};
    }

    void add_tile_of_cells(const attention_item & work, const visible_cells & cells, const visible_cells & next) const {
        read_masks(work.members, cells);
        cell_prefetcher next_keys(rows(in.k, work, work.first_head, next), next.count, work.n_heads, in.k);
        cell_prefetcher next_values(rows(in.v, work, work.first_head, next), next.count, work.n_heads, in.v);
        const int       n_rows = (cells.end_token - cells.first_token) * in.gqa_ratio;
        for (int i = 0; i < work.n_heads; i++) {
            const int head = work.first_head + i, first = (i * work.members.n_tokens + cells.first_token) * in.gqa_ratio;
            score(queries.from(first), n_rows, rows(in.k, work, head, cells), cells.count, next_keys);
            for (int row = 0; row < n_rows; row++) {
                sums.softmaxes[first + row].weigh(scores[row], masks[row / in.gqa_ratio], cells.count, ggml_get_op_params_f32(in.op, 2), sums.values[first + row], in.value_size);
            }
            add_values(n_rows, rows(in.v, work, head, cells), cells.count, sums.values.from(first), next_values);
        }
    }

    void read_masks(const run_group & members, const visible_cells & cells) const {
        float * to = masks[0];
        for (int r = cells.first_run; r < cells.end_run; r++) {
            const token_run & run     = members.runs[r];
            const int32_t *   columns = tables[r].columns_in(cells.index);
            int32_t           differs = columns[0] < 0;
            for (int i = 0; i < tile_cells; i++) {
                differs |= columns[i] - columns[0] - i;
            }
            for (int token = run.first; token < run.first + run.count; token++, to += tile_cells) {
                const uint16_t * row = in.mask ? in.mask_row(token, run.slice) : nullptr;
                uint16_t         halves[tile_cells];
                for (int i = 0; (differs || !row) && i < cells.count; i++) {
                    halves[i] = columns[i] < 0 ? masked : row ? row[columns[i]] : 0;
                }
                to_floats(GGML_TYPE_F16, differs || !row ? halves : row + columns[0], to, cells.count);
            }
        }
    }

    __attribute__((noinline)) void score(matrix from, int n_rows, cache_rows keys, int count, cell_prefetcher & next) const {
        const half_matrix halves{reinterpret_cast<uint16_t *>(keys_t.data), tile_cells};
        const bool        stays_half = n_rows <= few_rows && in.k->type == GGML_TYPE_F16;
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            if (stays_half) {
                if (first % 16 == 0) {
                    transpose_sixteen_keys(keys, first, in.key_size, halves);
                }
            } else if (in.k->type == GGML_TYPE_F16) {
                transpose_eight_keys(keys, first, in.key_size, keys_t);
            } else {
                for (int i = first; i < first + lanes; i++) {
                    to_floats(in.k->type, keys[i], converted[i], in.key_size);
                }
                transpose_eight_keys(converted, first, in.key_size, keys_t);
            }
        }
        std::fill_n(scores[0], n_rows * tile_cells, 0.0f);
        if (stays_half) {
            chosen_matmuls().with_halves(from, halves, n_rows, in.key_size, count, scores);
        } else {
            chosen_matmuls().with_floats(from, keys_t, n_rows, in.key_size, count, scores);
        }
    }

    __attribute__((noinline)) void add_values(int n_rows, cache_rows values, int count, matrix to, cell_prefetcher & next) const {
        // Only eight cells are read at a time, because they map to the same sets of the CPU cache.
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            if (n_rows <= few_rows && in.v->type == GGML_TYPE_F16) {
                const uint16_t * eight[lanes];
                for (int i = 0; i < lanes; i++) {
                    eight[i] = values[first + i];
                }
                add_matmul(scores.from(0, first), eight, n_rows, lanes, in.value_size, to);
                continue;
            }
            for (int i = first; i < first + lanes; i++) {
                to_floats(in.v->type, values[i], converted[i], in.value_size);
            }
        }
        if (n_rows > few_rows || in.v->type != GGML_TYPE_F16) {
            chosen_matmuls().with_floats(scores, converted, n_rows, count, in.value_size, to);
        }
    }
};

} // namespace lb::kernels
