// Finds the cells of the KV cache that some tokens can see, in the order of their positions.
//
// The attention kernel uses these words:
// - A run is consecutive tokens of one sequence in the batch.
// - A run group is one or more runs that share a prefix, and are computed together so that its cells are read once.
// - A tile is the cells at 64 consecutive positions, whose scores are computed at once.
// - A partition is 8 tiles with a softmax of their own. Partitions are merged at the end, as in flash decoding.
// - A slice is an index along the tensors' fourth dimension, which llama.cpp calls a stream.
//
// Sums follow the order of positions, and tiles and partitions begin at fixed positions. A masked cell adds exactly zero.
// So a token's output depends neither on where its cells are in the cache, nor on the other tokens in the batch.
#pragma once

#include <functional>
#include <numeric>

#include "annotations.h"
#include "attention_math.h"
#include "ggml-impl.h"
#include "kernels.h"

namespace lb::kernels {

constexpr uint16_t masked = 0xfc00; // minus infinity, as a half

struct attention_operands {
    const ggml_tensor *op, *q, *k, *v, *mask, *sinks, *cell_lists;
    const int          key_size, value_size, kv_heads, gqa_ratio; // the last is query heads per KV head
    const int          max_rows;                                  // queries that a thread holds at once
    const int64_t      n_columns;                                 // of the mask
    const int32_t *    positions;                                 // of each cell, or null

    explicit attention_operands(const ggml_tensor * op) :
        op(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), mask(op->src[3]), sinks(op->src[4]), cell_lists(op->src[5]),
        key_size(int(k->ne[0])), value_size(int(v->ne[0])), kv_heads(int(k->ne[2])), gqa_ratio(int(q->ne[2] / kv_heads)),
        max_rows(std::max(96, gqa_ratio)), n_columns(cell_lists ? cell_lists->ne[0] : k->ne[1]), positions(positions_of(k)) {}

    const uint16_t * mask_row(int64_t token, int64_t slice) const { return row_of<uint16_t>(mask, token, 0, slice % mask->ne[3]); }

    // The cell that a column of the mask refers to. A negative entry in a list of cells is padding.
    int32_t cell_of(int64_t column, int64_t slice) const { return cell_lists ? row_of<int32_t>(cell_lists, slice)[column] : int32_t(column); }

    // A cell of K or V. Several slices may share one cache.
    const char * cell(const ggml_tensor * cache, int64_t index, int head, int64_t slice) const {
        return row_of<char>(cache, index, head, slice / (q->ne[3] / cache->ne[3]));
    }
};

// Consecutive tokens of one sequence.
struct token_run {
    int slice, first, count;
    int prefix; // a cell that all runs with the same prefix see, or -1
};

// The cells that any token of a run can see, indexed by position. Other positions hold -1.
class cell_table {
  public:
    int       first_tile = 0, end_tile = 0;
    int32_t * columns = nullptr, * cells = nullptr; // both start at the first tile

    static size_t capacity(const attention_operands & in) { return in.n_columns + 2 * tile_cells; }

    // `memory` and `scratch` each hold twice the capacity.
    void fill(const attention_operands & in, const token_run & run, int32_t * memory, int32_t * scratch) {
        columns = memory, cells = memory + capacity(in);
        int32_t *found_columns = scratch, *found_cells = scratch + capacity(in);
        int      count = 0;
        for (int32_t column = 0; column < in.n_columns; column += 16) {
            uint32_t bits = seen(in, run, column);
            if (bits == 0xffff && take_sixteen(in, column, run.slice, found_columns + count, found_cells + count)) {
                count += 16, bits = 0;
            }
            for (; bits; bits &= bits - 1) {
                found_columns[count] = column + __builtin_ctz(bits);
                found_cells[count]   = in.cell_of(found_columns[count], run.slice);
                count += found_cells[count] >= 0 ? 1 : 0;
            }
        }
        if (!in.positions || count == 0 || !sort_by_position(in, found_columns, found_cells, count)) {
            clear(0, count);
            std::copy_n(found_columns, count, columns);
            std::copy_n(found_cells, count, cells);
        }
    }

    bool has(int index) const { return index >= first_tile && index < end_tile; }

    const int32_t * cells_in(int index) const { return cells + (index - first_tile) * tile_cells; }

    const int32_t * columns_in(int index) const { return columns + (index - first_tile) * tile_cells; }

  private:
    void clear(int32_t first, int64_t end) {
        first_tile = first / tile_cells, end_tile = int(divide_up(end, tile_cells));
        std::fill_n(columns, (end_tile - first_tile) * tile_cells, -1);
        std::fill_n(cells, (end_tile - first_tile) * tile_cells, -1);
    }

    // The usual case, which the compiler vectorizes. Returns false if any of the columns is padding.
    static bool take_sixteen(const attention_operands & in, int32_t first, int slice, int32_t * __restrict to_columns, int32_t * __restrict to_cells) {
        std::iota(to_columns, to_columns + 16, first);
        std::memcpy(to_cells, in.cell_lists ? row_of<int32_t>(in.cell_lists, slice) + first : to_columns, 16 * sizeof(int32_t));
        return std::accumulate(to_cells, to_cells + 16, 0, std::bit_or<>()) >= 0;
    }

    // Returns false if positions repeat, as they do in some models' images, or have wide gaps.
    bool sort_by_position(const attention_operands & in, const int32_t * found_columns, const int32_t * found_cells, int count) {
        const int32_t * const positions = in.positions;
        int32_t               lowest = INT32_MAX, highest = 0;
        for (int i = 0; i < count; i++) {
            lowest  = std::min(lowest, positions[found_cells[i]]);
            highest = std::max(highest, positions[found_cells[i]]);
        }
        if (lowest < 0 || highest - lowest >= in.n_columns) {
            return false;
        }
        clear(lowest, int64_t(highest) + 1);
        int32_t * const to_columns = columns, * const to_cells = cells;
        const int32_t   start = first_tile * tile_cells;
        int32_t         were_free = -1;
        for (int i = 0; i < count; i++) {
            const int32_t at = positions[found_cells[i]] - start;
            were_free &= to_cells[at];
            to_columns[at] = found_columns[i], to_cells[at] = found_cells[i];
        }
        return were_free < 0;
    }

    // Returns a bit for each of the next 16 columns, which is set if any of the tokens can see it.
    static uint32_t seen(const attention_operands & in, const token_run & tokens, int64_t column) {
        const int count = int(std::min<int64_t>(16, in.n_columns - column));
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
};

} // namespace lb::kernels
