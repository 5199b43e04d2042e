// Which cells of the KV cache some tokens see, in the order of their positions.
//
// Attention's sums follow this order, in windows and parts that begin at fixed positions. A cell that a token does
// not see adds an exact zero. So its output depends neither on where its cells lie nor on the other tokens of the step.
#pragma once

#include "annotations.h"
#include "attention_math.h"
#include "ggml-impl.h"
#include "kernels.h"

namespace lb::kernels {

constexpr uint16_t masked = 0xfc00; // minus infinity, as a half

struct operands {
    const ggml_tensor *op, *q, *k, *v, *mask, *sinks, *cell_lists;
    const int          key_size, value_size, kv_heads, group; // `group` query heads share a KV head
    const int          max_rows;                              // queries that a thread holds at once
    const int64_t      n_columns;                             // of the mask
    const int32_t *    positions;                             // of each cell, or null

    explicit operands(const ggml_tensor * op) :
        op(op), q(op->src[0]), k(op->src[1]), v(op->src[2]), mask(op->src[3]), sinks(op->src[4]), cell_lists(op->src[5]),
        key_size(int(k->ne[0])), value_size(int(v->ne[0])), kv_heads(int(k->ne[2])), group(int(q->ne[2] / kv_heads)),
        max_rows(std::max(96, group)), n_columns(cell_lists ? cell_lists->ne[0] : k->ne[1]), positions(positions_of(k)) {}

    const uint16_t * mask_row(int64_t token, int64_t slice) const { return row_of<uint16_t>(mask, token, 0, slice % mask->ne[3]); }

    // The cell that a column of the mask stands for. A list marks its padding with a negative one.
    int32_t cell_of(int64_t column, int64_t slice) const { return cell_lists ? row_of<int32_t>(cell_lists, slice)[column] : int32_t(column); }

    // A cell of K or V. Several slices may share one cache.
    const char * cell(const ggml_tensor * cache, int64_t index, int head, int64_t slice) const {
        return row_of<char>(cache, index, head, slice / (q->ne[3] / cache->ne[3]));
    }
};

// Neighbouring tokens of one sequence.
struct run_of_tokens {
    int slice, first, count;
    int prefix; // a cell that all runs with the same prefix see, or -1
};

// The cells that some token of a run sees, by position. The others are -1.
class cell_table {
  public:
    int       first_window = 0, end_window = 0;
    int32_t * columns = nullptr, * cells = nullptr; // from the first window on

    static size_t capacity(const operands & in) { return in.n_columns + 2 * window; }

    // `memory` and `scratch` each hold twice the capacity.
    void fill(const operands & in, const run_of_tokens & run, int32_t * memory, int32_t * scratch) {
        columns = memory, cells = memory + capacity(in);
        int32_t *found_columns = scratch, *found_cells = scratch + capacity(in);
        int      count = 0;
        for (int32_t column = 0; column < in.n_columns; column += 16) {
            for (uint32_t bits = seen(in, run, column); bits; bits &= bits - 1) {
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

    bool has(int index) const { return index >= first_window && index < end_window; }

    const int32_t * cells_in(int index) const { return cells + (index - first_window) * window; }

    const int32_t * columns_in(int index) const { return columns + (index - first_window) * window; }

  private:
    void clear(int32_t first, int64_t end) {
        first_window = first / window, end_window = int(divide_up(end, window));
        std::fill_n(columns, (end_window - first_window) * window, -1);
        std::fill_n(cells, (end_window - first_window) * window, -1);
    }

    // This fails where positions repeat, as those of some models' images do, or have wide gaps.
    bool sort_by_position(const operands & in, const int32_t * found_columns, const int32_t * found_cells, int count) {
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
        const int32_t   start = first_window * window;
        int32_t         were_free = -1;
        for (int i = 0; i < count; i++) {
            const int32_t at = positions[found_cells[i]] - start;
            were_free &= to_cells[at];
            to_columns[at] = found_columns[i], to_cells[at] = found_cells[i];
        }
        return were_free < 0;
    }

    // Which of the next 16 columns some token sees, a bit for each.
    static uint32_t seen(const operands & in, const run_of_tokens & tokens, int64_t column) {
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
