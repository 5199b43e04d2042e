// One thread's share of attention: some queries, against the cells that they see, a window at a time.
#pragma once

#include "attention_math.h"
#include "ggml-impl.h"
#include "kernels.h"

namespace lb::kernels {

constexpr uint16_t masked   = 0xfc00; // minus infinity, as a half
constexpr int      few_rows = 4;      // up to here, keys and values are multiplied as they are read

struct operands {
    const ggml_tensor *op, *q, *k, *v, *mask, *sinks, *cell_lists;
    const int          key_size, value_size, kv_heads, group; // `group` query heads share a KV head
    const int          max_rows;                              // queries that a thread holds at once
    const int64_t      n_columns;                             // of the mask

    explicit operands(const ggml_tensor * op) :
        op(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), mask(op->src[3]), sinks(op->src[4]), cell_lists(op->src[5]),
        key_size(int(k->ne[0])), value_size(int(v->ne[0])), kv_heads(int(k->ne[2])), group(int(q->ne[2] / kv_heads)),
        max_rows(std::max(96, group)), n_columns(cell_lists ? cell_lists->ne[0] : k->ne[1]) {}

    const uint16_t * mask_row(int64_t token, int64_t slice) const { return row_of<uint16_t>(mask, token, 0, slice % mask->ne[3]); }

    // A cell of K or V. Several slices may share one cache.
    const char * cell(const ggml_tensor * cache, int64_t index, int head, int64_t slice) const {
        return row_of<char>(cache, index, head, slice / (q->ne[3] / cache->ne[3]));
    }
};

struct run_of_tokens {
    int slice, first, count;
};

// What a thread takes at a time. Of the windows of the mask's columns, it has every `parts`th, from `part` on.
struct item {
    run_of_tokens tokens;
    int           first_head, n_heads, part, parts;
};

// The sums of an item's queries, by KV head, token and head of the group.
struct results {
    softmax * softmaxes;
    matrix    values;

    results(const operands & in, arena & memory) :
        softmaxes(memory.take<softmax>(in.max_rows)), values{memory.take<float>(in.max_rows * in.value_size), size_t(in.value_size)} {}
};

// Up to a window of cells that some token of a run sees. The last is repeated to fill a vector.
struct visible_cells {
    int     count = 0;
    int32_t columns[window], indices[window];

    int padded() const { return GGML_PAD(count, lanes); }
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
    attender(const operands & in, arena & memory) :
        in(in),
        queries{memory.take<float>(in.max_rows * in.key_size), size_t(in.key_size)},
        scores{memory.take<float>(in.max_rows * window), window},
        masks{memory.take<float>(in.max_rows * window), window},
        turned{memory.take<float>(in.key_size * window), window},
        converted{memory.take<float>(window * converted_stride(in)), converted_stride(in)} {}

    void attend(const item & work, const results & out) const {
        const int n_rows = work.tokens.count * in.group;
        for_each_query(in, work, [&](int row, int token, int head) {
            const float * query = row_of<float>(in.q, token, head, work.tokens.slice);
            std::transform(query, query + in.key_size, queries[row], [scale = ggml_get_op_params_f32(in.op, 0)](float x) { return x * scale; });
            std::fill_n(out.values[row], in.value_size, 0.0f);
            out.softmaxes[row] = softmax();
        });
        int64_t       column = work.part * window;
        visible_cells cells  = gather(work, column);
        while (cells.count > 0) {
            const visible_cells next = gather(work, column);
            read_masks(work.tokens, cells);
            fetcher next_keys(rows(in.k, work, work.first_head, next), next.count, work.n_heads, in.k);
            fetcher next_values(rows(in.v, work, work.first_head, next), next.count, work.n_heads, in.v);
            for (int i = 0; i < work.n_heads; i++) {
                const int head = work.first_head + i;
                score(queries.from(i * n_rows), n_rows, rows(in.k, work, head, cells), cells.padded(), next_keys);
                for (int row = 0; row < n_rows; row++) {
                    out.softmaxes[i * n_rows + row].weigh(scores[row], masks[row / in.group], cells.padded(), ggml_get_op_params_f32(in.op, 2),
                                                          out.values[i * n_rows + row], in.value_size);
                }
                add_values(n_rows, rows(in.v, work, head, cells), cells.count, out.values.from(i * n_rows), next_values);
            }
            cells = next;
        }
    }

    template <class Visit> static void for_each_query(const operands & in, const item & work, Visit visit) {
        int row = 0;
        for (int kv_head = work.first_head; kv_head < work.first_head + work.n_heads; kv_head++) {
            for (int token = work.tokens.first; token < work.tokens.first + work.tokens.count; token++) {
                for (int i = 0; i < in.group; i++) {
                    visit(row++, token, kv_head * in.group + i);
                }
            }
        }
    }

  private:
    const operands & in;
    const matrix     queries, scores, masks, turned, converted;

    // Not a power of two, or a column would fall into a few sets of the CPU's cache.
    static size_t converted_stride(const operands & in) { return std::max(in.key_size, in.value_size) + 16; }

    cache_rows rows(const ggml_tensor * cache, const item & work, int head, const visible_cells & cells) const {
        return {in.cell(cache, 0, head, work.tokens.slice), cache->nb[1], cells.indices};
    }

    // Which of up to 16 columns some token sees, a bit for each.
    uint32_t seen(const run_of_tokens & tokens, int64_t column, int count) const {
        if (!in.mask) {
            return (1u << count) - 1;
        }
        uint32_t bits = 0;
        for (int token = tokens.first + tokens.count - 1; token >= tokens.first && bits != 0xffff; token--) {
            const uint16_t * row = in.mask_row(token, tokens.slice) + column;
            if (count == 16) {
                const __m256i hidden = _mm256_cmpeq_epi16(load32(row), _mm256_set1_epi16(int16_t(masked)));
                bits |= 0xffff ^ _mm_movemask_epi8(_mm_packs_epi16(_mm256_castsi256_si128(hidden), _mm256_extracti128_si256(hidden, 1)));
            }
            for (int i = 0; count < 16 && i < count; i++) {
                bits |= row[i] == masked ? 0 : 1u << i;
            }
        }
        return bits;
    }

    // Collects the next cells from `column` on, and moves it past them.
    visible_cells gather(const item & work, int64_t & column) const {
        const int32_t * list = in.cell_lists ? row_of<int32_t>(in.cell_lists, work.tokens.slice) : nullptr;
        visible_cells   cells;
        while (column < in.n_columns && cells.count <= window - 16) {
            for (uint32_t bits = seen(work.tokens, column, int(std::min<int64_t>(16, in.n_columns - column))); bits; bits &= bits - 1) {
                const int32_t at = int32_t(column) + __builtin_ctz(bits), index = list ? list[at] : at;
                if (index >= 0) {
                    cells.columns[cells.count]   = at;
                    cells.indices[cells.count++] = index;
                }
            }
            column += 16;
            if (column % window == 0) {
                column += (work.parts - 1) * window;
            }
        }
        std::fill(cells.indices + cells.count, cells.indices + window, cells.count ? cells.indices[cells.count - 1] : 0);
        return cells;
    }

    void read_masks(const run_of_tokens & tokens, const visible_cells & cells) const {
        const bool is_dense = cells.columns[cells.count - 1] - cells.columns[0] + 1 == cells.padded() && cells.count == cells.padded();
        for (int token = 0; token < tokens.count; token++) {
            const uint16_t * row = in.mask ? in.mask_row(tokens.first + token, tokens.slice) : nullptr;
            if (row && is_dense) {
                to_floats(GGML_TYPE_F16, row + cells.columns[0], masks[token], cells.count);
                continue;
            }
            for (int i = 0; i < cells.padded(); i++) {
                masks[token][i] = i >= cells.count ? -INFINITY : row ? _cvtsh_ss(row[cells.columns[i]]) : 0;
            }
        }
    }

    __attribute__((noinline)) void score(matrix from, int n_rows, cache_rows keys, int count, fetcher & next) const {
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            const auto use = [&](auto source) {
                if (n_rows <= few_rows) {
                    score_eight(from, n_rows, source, first, in.key_size, scores);
                } else {
                    turn_eight(source, first, in.key_size, turned);
                }
            };
            if (in.k->type == GGML_TYPE_F16) {
                use(keys);
            } else {
                for (int i = first; i < first + lanes; i++) {
                    to_floats(in.k->type, keys[i], converted[i], in.key_size);
                }
                use(converted);
            }
        }
        if (n_rows > few_rows) {
            std::fill_n(scores[0], n_rows * window, 0.0f);
            chosen_float_product(from, turned, n_rows, in.key_size, count, scores);
        }
    }

    __attribute__((noinline)) void add_values(int n_rows, cache_rows values, int count, matrix sums, fetcher & next) const {
        // Eight cells at a time, since they fall into the same sets of the CPU's cache.
        for (int first = 0; first < count; first += lanes) {
            next.advance();
            if (n_rows <= few_rows && in.v->type == GGML_TYPE_F16) {
                const uint16_t * eight[lanes];
                for (int i = 0; i < lanes; i++) {
                    eight[i] = values[first + i];
                }
                add_product(scores.from(0, first), eight, n_rows, lanes, in.value_size, sums);
                continue;
            }
            for (int i = first; i < first + lanes; i++) {
                to_floats(in.v->type, values[i], converted[i], in.value_size);
            }
        }
        if (n_rows > few_rows || in.v->type != GGML_TYPE_F16) {
            chosen_float_product(scores, converted, n_rows, count, in.value_size, sums);
        }
    }
};

} // namespace lb::kernels
