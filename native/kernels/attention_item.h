// One thread's share of attention: some queries, against the cells that they see, a window at a time.
#pragma once

#include "attention_cells.h"

namespace lb::kernels {

constexpr int few_rows     = 6; // up to here, keys and values stay halves until they are multiplied
constexpr int part_windows = 8; // a part's softmax starts afresh, so that threads can share one query's cells
constexpr int max_team     = 32;

// Runs that begin with the same prefix. Where they all see the same cells, those are read once.
struct team {
    const run_of_tokens * runs;
    int                   n_runs, n_tokens;
};

// What a thread takes at a time. Of the parts of the team's cells, it has every `shares`th, from `share` on.
struct item {
    team members;
    int  first_head, n_heads, share, shares;
};

// The sums of an item's queries, by KV head, token and head of the group.
struct results {
    softmax * softmaxes;
    matrix    values;

    results(const operands & in, arena & memory) :
        softmaxes(memory.take<softmax>(in.max_rows)), values{memory.take<float>(in.max_rows * in.value_size), size_t(in.value_size)} {}
};

// A window of cells, and the runs of a team that see just those. A place with no cell repeats another's.
struct visible_cells {
    int     index = 0, count = 0; // of the window; and its places up to the last cell, in sixteens
    int     first_run = 0, end_run = 0, first_token = 0, end_token = 0;
    int32_t indices[window];
};

// Rows of a cache, by their place in a list of cells.
struct cache_rows {
    const char *    base;
    size_t          stride;
    const int32_t * indices;

    const uint16_t * operator[](int i) const { return reinterpret_cast<const uint16_t *>(base + indices[i] * stride); }
};

// Cells lie too far apart for the CPU to foresee them. So while a window is worked on, the next is fetched
// in the order of its bytes: as many of them as were just read.
class fetcher {
  public:
    fetcher(cache_rows cells, int count, int n_heads, const ggml_tensor * cache) :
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
class attender {
  public:
    // Each run of a team has a table, so long sequences have smaller teams.
    static int largest_team(const operands & in) {
        return int(std::clamp<int64_t>((1 << 19) / cell_table::capacity(in), 1, std::min<int64_t>(max_team, in.q->ne[1] * in.q->ne[3])));
    }

    attender(const operands & in, arena & memory) :
        in(in),
        queries{memory.take<float>(in.max_rows * in.key_size), size_t(in.key_size)},
        scores{memory.take<float>(in.max_rows * window), window},
        masks{memory.take<float>(in.max_rows * window), window},
        turned{memory.take<float>(in.key_size * window), window},
        converted{memory.take<float>(window * converted_stride(in)), converted_stride(in)},
        sums(in, memory),
        table_memory(memory.take<int32_t>((largest_team(in) + 1) * 2 * cell_table::capacity(in))) {}

    // Calls `take(part, sums)` for each of the item's parts in turn, counted from the team's first.
    template <class Take> void attend(const item & work, Take take) {
        fill_tables(work.members);
        const int n_rows = for_each_query(in, work, [&](int row, int slice, int token, int head) {
            const float * query = row_of<float>(in.q, token, head, slice);
            std::transform(query, query + in.key_size, queries[row], [scale = ggml_get_op_params_f32(in.op, 0)](float x) { return x * scale; });
        });
        visible_cells cells = after(work, {first_window - 1, 0, 0, work.members.n_runs, 0, 0, {}});
        while (cells.count > 0) {
            const int part = cells.index / part_windows;
            std::fill_n(sums.values[0], n_rows * in.value_size, 0.0f);
            std::fill_n(sums.softmaxes, n_rows, softmax());
            while (cells.count > 0 && cells.index / part_windows == part) {
                const visible_cells next = after(work, cells);
                add_window(work, cells, next);
                cells = next;
            }
            take(part - first_window / part_windows, sums);
        }
    }

    // Returns their number.
    template <class Visit> static int for_each_query(const operands & in, const item & work, Visit visit) {
        int row = 0;
        for (int kv_head = work.first_head; kv_head < work.first_head + work.n_heads; kv_head++) {
            for (const run_of_tokens * run = work.members.runs; run != work.members.runs + work.members.n_runs; run++) {
                for (int token = run->first; token < run->first + run->count; token++) {
                    for (int i = 0; i < in.group; i++) {
                        visit(row++, run->slice, token, kv_head * in.group + i);
                    }
                }
            }
        }
        return row;
    }

  private:
    const operands &      in;
    const matrix          queries, scores, masks, turned, converted;
    const results         sums;
    int32_t * const       table_memory;
    const run_of_tokens * tabled = nullptr; // the team that the tables are for
    cell_table            tables[max_team];
    int                   first_window = 0, end_window = 0;

    // Not a power of two, or a column would fall into a few sets of the CPU's cache.
    static size_t converted_stride(const operands & in) { return std::max(in.key_size, in.value_size) + 16; }

    void fill_tables(const team & members) {
        if (tabled == members.runs) {
            return;
        }
        tabled = members.runs, first_window = INT32_MAX, end_window = 0;
        for (int i = 0; i < members.n_runs; i++) {
            tables[i].fill(in, members.runs[i], table_memory + (i + 1) * 2 * cell_table::capacity(in), table_memory);
            first_window = std::min(first_window, tables[i].first_window);
            end_window   = std::max(end_window, tables[i].end_window);
        }
    }

    // The next runs' cells in the same window, or else the first runs' in the item's next window. None at the end.
    visible_cells after(const item & work, visible_cells at) const {
        const team & members = work.members;
        for (at.count = 0; at.count == 0;) {
            if (at.end_run == members.n_runs) {
                at.index++, at.end_run = at.end_token = 0;
                while (at.index / part_windows % work.shares != work.share) {
                    at.index = (at.index / part_windows + 1) * part_windows;
                }
                if (at.index >= end_window) {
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
                if (!std::equal(own, own + window, tables[at.end_run].cells_in(at.index))) {
                    break;
                }
                at.end_token += members.runs[at.end_run].count;
            }
            int end = window;
            while (end > 0 && own[end - 1] < 0) {
                end--;
            }
            std::replace_copy(own, own + window, at.indices, -1, int32_t(own[std::max(end, 1) - 1]));
            at.count = GGML_PAD(end, 16);
        }
        return at;
    }

    cache_rows rows(const ggml_tensor * cache, const item & work, int head, const visible_cells & cells) const {
        return {in.cell(cache, 0, head, work.members.runs->slice), cache->nb[1], cells.indices};
    }

    void add_window(const item & work, const visible_cells & cells, const visible_cells & next) const {
        read_masks(work.members, cells);
        fetcher   next_keys(rows(in.k, work, work.first_head, next), next.count, work.n_heads, in.k);
        fetcher   next_values(rows(in.v, work, work.first_head, next), next.count, work.n_heads, in.v);
        const int n_rows = (cells.end_token - cells.first_token) * in.group;
        for (int i = 0; i < work.n_heads; i++) {
            const int head = work.first_head + i, first = (i * work.members.n_tokens + cells.first_token) * in.group;
            score(queries.from(first), n_rows, rows(in.k, work, head, cells), cells.count, next_keys);
            for (int row = 0; row < n_rows; row++) {
                sums.softmaxes[first + row].weigh(scores[row], masks[row / in.group], cells.count, ggml_get_op_params_f32(in.op, 2), sums.values[first + row], in.value_size);
            }
            add_values(n_rows, rows(in.v, work, head, cells), cells.count, sums.values.from(first), next_values);
        }
    }

    void read_masks(const team & members, const visible_cells & cells) const {
        float * to = masks[0];
        for (int r = cells.first_run; r < cells.end_run; r++) {
            const run_of_tokens & run     = members.runs[r];
            const int32_t *       columns = tables[r].columns_in(cells.index);
            int32_t               differs = columns[0] < 0;
            for (int i = 0; i < window; i++) {
                differs |= columns[i] - columns[0] - i;
            }
            for (int token = run.first; token < run.first + run.count; token++, to += window) {
                const uint16_t * row = in.mask ? in.mask_row(token, run.slice) : nullptr;
                uint16_t         halves[window];
                for (int i = 0; (differs || !row) && i < cells.count; i++) {
                    halves[i] = columns[i] < 0 ? masked : row ? row[columns[i]] : 0;
                }
                to_floats(GGML_TYPE_F16, differs || !row ? halves : row + columns[0], to, cells.count);
            }
        }
    }

    __attribute__((noinline)) void score(matrix from, int n_rows, cache_rows keys, int count, fetcher & next) const {
        const half_matrix halves{reinterpret_cast<uint16_t *>(turned.data), window};
        const bool        stays_half = n_rows <= few_rows && in.k->type == GGML_TYPE_F16;
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            if (stays_half) {
                if (first % 16 == 0) {
                    turn_sixteen(keys, first, in.key_size, halves);
                }
            } else if (in.k->type == GGML_TYPE_F16) {
                turn_eight(keys, first, in.key_size, turned);
            } else {
                for (int i = first; i < first + lanes; i++) {
                    to_floats(in.k->type, keys[i], converted[i], in.key_size);
                }
                turn_eight(converted, first, in.key_size, turned);
            }
        }
        std::fill_n(scores[0], n_rows * window, 0.0f);
        if (stays_half) {
            chosen_products().with_halves(from, halves, n_rows, in.key_size, count, scores);
        } else {
            chosen_products().with_floats(from, turned, n_rows, in.key_size, count, scores);
        }
    }

    __attribute__((noinline)) void add_values(int n_rows, cache_rows values, int count, matrix to, fetcher & next) const {
        // Eight cells at a time, since they fall into the same sets of the CPU's cache.
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            if (n_rows <= few_rows && in.v->type == GGML_TYPE_F16) {
                const uint16_t * eight[lanes];
                for (int i = 0; i < lanes; i++) {
                    eight[i] = values[first + i];
                }
                add_product(scores.from(0, first), eight, n_rows, lanes, in.value_size, to);
                continue;
            }
            for (int i = first; i < first + lanes; i++) {
                to_floats(in.v->type, values[i], converted[i], in.value_size);
            }
        }
        if (n_rows > few_rows || in.v->type != GGML_TYPE_F16) {
            chosen_products().with_floats(scores, converted, n_rows, count, in.value_size, to);
        }
    }
};

} // namespace lb::kernels
