// MUL_MAT and MUL_MAT_ID, on quantized weights as they lie in the file.
//
// A column is one token's input to one matrix. A plain product is treated as one with a single expert.
#include <cstring>
#include <numeric>

#include "kernels.h"
#include "panel.h"

namespace lb::kernels {
namespace {

constexpr int few_columns = 12;  // up to here, turning the weights into panels does not pay
constexpr int max_columns = 256; // for one panel: their sums must fit the first cache
constexpr int look_ahead  = 512; // bytes

struct column {
    const float * input;
    float *       output;
};

template <class Format> class product {
    using activations = typename Format::activations;
    using block       = typename Format::block;
    static constexpr size_t group_bytes = Format::blocks * sizeof(block);

  public:
    product(const ggml_tensor * op, arena & memory) :
        op(op),
        weights(op->src[0]),
        inputs(op->src[1]),
        ids(op->src[2]),
        n_experts(weights->ne[2]),
        n_groups(divide_up(weights->ne[0], Format::width)),
        whole_groups(weights->ne[0] / Format::width),
        capacity(ggml_nrows(op)),
        starts(memory.take<int64_t>(n_experts + 2)),
        columns(memory.take<column>(capacity)),
        rounded(memory.take<activations>(capacity * n_groups)) {}

    void run(const ggml_compute_params & thread) const {
        if (ids) {
            if (thread.ith == 0) {
                sort_by_expert();
            }
            ggml_barrier(thread.threadpool);
        }
        round_inputs(thread);
        start_items(thread);
        // Items come in order, so a thread only walks forward through the experts.
        const int64_t n_rows = weights->ne[1];
        const int64_t step   = rows_for_item(thread.nth);
        const int64_t items  = divide_up(n_rows, step);
        int64_t       item   = thread.ith;
        for (int64_t expert = 0, first_item = 0; expert < n_experts; expert++) {
            if (start(expert) == start(expert + 1)) {
                continue;
            }
            for (; item < first_item + items; item = next_item(thread)) {
                const int64_t row = (item - first_item) * step;
                multiply_rows(expert, row, std::min(n_rows, row + step));
            }
            first_item += items;
        }
    }

  private:
    const ggml_tensor *op, *weights, *inputs, *ids;
    const int64_t      n_experts, n_groups, whole_groups, capacity;
    int64_t * const     starts;  // with ids: each expert's first column
    column * const      columns; // with ids
    activations * const rounded; // by group, and then by column

    int64_t start(int64_t expert) const { return ids ? starts[expert] : expert * capacity; }

    const float * input_at(int64_t i) const {
        const int64_t n1 = inputs->ne[1], n2 = inputs->ne[2];
        return ids ? columns[i].input : row_of<float>(inputs, i % n1, i / n1 % n2, i / n1 / n2);
    }

    float * output_at(int64_t i) const { return ids ? columns[i].output : row_of<float>(op, i); }

    void sort_by_expert() const {
        const auto for_each_choice = [&](auto visit) {
            for (int64_t token = 0; token < ids->ne[1]; token++) {
                for (int64_t slot = 0; slot < ids->ne[0]; slot++) {
                    const int32_t expert = row_of<int32_t>(ids, token)[slot];
                    GGML_ASSERT(expert >= -1 && expert < n_experts);
                    visit(expert, column{row_of<float>(inputs, slot % inputs->ne[1], token), row_of<float>(op, slot, token)});
                }
            }
        };
        // A counting sort. starts[e + 1] is expert e's cursor, and so ends up as the start of the next.
        std::fill_n(starts, n_experts + 2, 0);
        for_each_choice([&](int32_t expert, column) { starts[expert + 2] += expert >= 0 ? 1 : 0; });
        std::partial_sum(starts, starts + n_experts + 2, starts);
        for_each_choice([&](int32_t expert, column chosen) {
            if (expert >= 0) {
                columns[starts[expert + 1]++] = chosen;
            } else { // the slot is unused
                std::fill_n(chosen.output, op->ne[0], 0.0f);
            }
        });
    }

    void round_inputs(const ggml_compute_params & thread) const {
        const int64_t total = start(n_experts) * n_groups;
        for (int64_t i = total * thread.ith / thread.nth; i < total * (thread.ith + 1) / thread.nth; i++) {
            const int64_t index = i / n_groups, group = i % n_groups;
            const float * values = input_at(index) + group * Format::width;
            const int64_t left   = weights->ne[0] - group * Format::width;
            float         padded[Format::width];
            if (left < Format::width) {
                std::fill(std::copy_n(values, left, padded), std::end(padded), 0.0f);
            }
            rounded[group * capacity + index].fill(left < Format::width ? padded : values);
        }
    }

    // Long enough to keep the streams of weights going, and short enough for the threads to end together.
    int64_t rows_for_item(int threads) const {
        const int64_t busy_experts = std::min(n_experts, capacity);
        const int64_t for_thread   = capacity <= few_columns * busy_experts ? 4 : 16;
        return GGML_PAD(divide_up(weights->ne[1], divide_up(for_thread * threads, busy_experts)), panel<Format>::rows);
    }

    void multiply_rows(int64_t expert, int64_t first_row, int64_t end_row) const {
        const int64_t first = start(expert), end = start(expert + 1);
        if (end - first <= few_columns) {
            return with_constant<few_columns>(int(end - first), [&](auto n) { multiply_few<n>(expert, first_row, end_row, first); });
        }
        const int64_t step = GGML_PAD(divide_up(end - first, divide_up(end - first, max_columns)), panel<Format>::tile);
        for (int64_t column = first; column < end; column += step) {
            for (int64_t row = first_row; row < end_row; row += panel<Format>::rows) {
                multiply_many(expert, row, int(std::min<int64_t>(panel<Format>::rows, end_row - row)), column, int(std::min(step, end - column)));
            }
        }
    }

    // A row's last group may be short, and nothing past the tensor may be read.
    LB_INLINE Format unpack(const char * row, int64_t group) const {
        const char * from = row + group * group_bytes;
        if (Format::blocks > 1 && group == whole_groups) {
            block padded[Format::blocks];
            for (int i = 0; i < Format::blocks; i++) {
                padded[i] = i * sizeof(block) < weights->nb[1] % group_bytes ? reinterpret_cast<const block *>(from)[i] : block{};
            }
            return Format(padded);
        }
        return Format(reinterpret_cast<const block *>(from));
    }

    // Memory sets the pace here, and a core reads fastest from several places that lie far apart.
    // So the rows are divided into streams, which advance together.
    template <int n> __attribute__((noinline)) void multiply_few(int64_t expert, int64_t first_row, int64_t end_row, int64_t first_column) const {
        const int64_t length = divide_up(end_row - first_row, lanes);
        const size_t  apart  = length * weights->nb[1];
        for (int64_t row = first_row; row < first_row + length; row++) {
            const int           streams = int(divide_up(end_row - row, length));
            const char *        data    = row_of<char>(weights, row, expert);
            const activations * tokens  = rounded + first_column;
            __m256              sums[n][lanes];
            LB_UNROLL
            for (int i = 0; i < n * lanes; i++) {
                sums[i / lanes][i % lanes] = _mm256_setzero_ps();
            }
            for (int64_t group = 0; group < n_groups; group++, tokens += capacity) {
                for (int stream = 0; stream < streams; stream++) {
                    prefetch(reinterpret_cast<uintptr_t>(data) + stream * apart + group * group_bytes + look_ahead, group_bytes);
                    const Format unpacked = unpack(data + stream * apart, group);
                    LB_UNROLL
                    for (int i = 0; i < n; i++) {
                        sums[i][stream] = unpacked.add_product(tokens[i], sums[i][stream]);
                    }
                }
            }
            for (int i = 0; i < n; i++) {
                const __m256 results = sum_each(sums[i]);
                float *      output  = output_at(first_column + i) + row;
                for (int stream = 0; stream < streams; stream++) {
                    output[stream * length] = results[stream];
                }
            }
        }
    }

    void multiply_many(int64_t expert, int64_t first_row, int n_rows, int64_t first_column, int n_columns) const {
        using panel = kernels::panel<Format>;
        typename panel::row_sums sums[max_columns];
        std::memset(sums, 0, n_columns * sizeof(sums[0]));
        const char *        data   = row_of<char>(weights, first_row, expert);
        const size_t        stride = weights->nb[1];
        const activations * tokens = rounded + first_column;
        for (int64_t group = 0; group < n_groups; group++, tokens += capacity) {
            const panel turned([&](int row) __attribute__((always_inline)) {
                // The same place in the next panel, since the CPU cannot follow so many rows at once.
                prefetch<_MM_HINT_T1>(reinterpret_cast<uintptr_t>(data) + (row + panel::rows) * stride + group * group_bytes, group_bytes);
                return unpack(data + std::min(row, n_rows - 1) * stride, group);
            });
            for (int i = 0; i < n_columns; i += panel::tile) {
                with_constant<panel::tile>(n_columns - i, [&](auto n) { turned.template add_products<n>(tokens + i, sums + i); });
            }
        }
        for (int i = 0; i < n_columns; i++) {
            float * output = output_at(first_column + i) + first_row;
            if (n_rows == panel::rows) {
                std::memcpy(output, sums[i], sizeof(sums[i]));
            } else {
                std::memcpy(output, sums[i], n_rows * sizeof(float));
            }
        }
    }
};

// Calls `use` with the product in the weights' format.
template <class Use> void with_product(const ggml_tensor * op, arena & memory, Use use) {
    switch (op->src[0]->type) {
        case GGML_TYPE_Q4_K: return use(product<with_minimums<block_q4_K>>(op, memory));
        case GGML_TYPE_Q5_K: return use(product<with_minimums<block_q5_K>>(op, memory));
        case GGML_TYPE_Q6_K: return use(product<q6_k>(op, memory));
        default: return use(product<q8_0>(op, memory));
    }
}

struct matmul_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        const bool has_experts = op->op == GGML_OP_MUL_MAT_ID;
        if (op->op != GGML_OP_MUL_MAT && !has_experts) {
            return false;
        }
        const ggml_tensor *weights = op->src[0], *inputs = op->src[1], *ids = op->src[2];
        // Parameters 0 and 3 are wishes for precision, which upstream's CPU kernels do not read either.
        return multiplies(weights->type) && has_only(op, has_experts ? 3 : 2, {0, 3}) && !weights->extra &&
               !ggml_is_empty(weights) && weights->nb[1] == ggml_row_size(weights->type, weights->ne[0]) &&
               weights->nb[0] == ggml_type_size(weights->type) && weights->ne[3] == 1 &&
               inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) &&
               op->type == GGML_TYPE_F32 && ggml_is_contiguous(op) &&
               (has_experts ? ids->type == GGML_TYPE_I32 && ids->nb[0] == sizeof(int32_t) : weights->ne[2] == 1);
    }

    bool work_size(int /* threads */, const ggml_tensor * op, size_t & size) override {
        arena memory;
        with_product(op, memory, [](const auto &) {});
        size = memory.size();
        return true;
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        arena memory(thread->wdata);
        with_product(op, memory, [&](const auto & product) { product.run(*thread); });
        return true;
    }
};

} // namespace

bool multiplies(ggml_type type) {
    return type == GGML_TYPE_Q4_K || type == GGML_TYPE_Q5_K || type == GGML_TYPE_Q6_K || type == GGML_TYPE_Q8_0;
}

kernel & matmul = *new matmul_kernel; // never destroyed, since threads may still compute at exit

} // namespace lb::kernels
