// MUL_MAT and MUL_MAT_ID for any weight format and instruction set. The weights are read in the file's layout, with no
// repacking. format.h defines groups and sub-blocks, and group.h defines partial sums.
//
// A column is one token's input to one matrix. MUL_MAT is treated as MUL_MAT_ID with a single expert.
#pragma once

#include <cstring>
#include <numeric>

#include "annotations.h"
#include "few_tokens.h"
#include "kernels.h"

namespace lb::kernels::LB_VARIANT {

template <class Format, class Dot> class matmul_op {
    using token = activations<Format, Dot>;
    using panel = LB_VARIANT::panel<Format, Dot, 2>;
    using split = matmul_split<panel::rows, row_lanes == 16 && token::has_bytes ? 32 : 12>;
    static constexpr size_t group_bytes = Format::blocks * sizeof(typename Format::block);
    static constexpr int    look_ahead  = 320; // bytes

  public:
    matmul_op(const ggml_tensor * op, arena & memory) :
        op(op),
        matrices(op->src[0]),
        inputs(op->src[1]),
        ids(op->src[2]),
        n_experts(matrices->ne[2]),
        n_inputs(ggml_nrows(inputs)),
        n_groups(divide_up(matrices->ne[0], Format::width)),
        overlap(n_groups * Format::width - matrices->ne[0]),
        is_narrow(matrices->ne[0] < Format::width),
        starts(memory.take<int64_t>(n_experts + 2)),
        sources(memory.take<int32_t>(ggml_nrows(op))),
        outputs(memory.take<float *>(ggml_nrows(op))),
        quantized(memory.take<token>(n_inputs * n_groups)) {}

    void run(const ggml_compute_params & thread) const {
        if (thread.ith == 0) {
            ids ? sort_by_expert() : list_columns();
        }
        quantize_inputs(thread);
        start_items(thread);
        int64_t busy_experts = 0;
        for (int64_t expert = 0; expert < n_experts; expert++) {
            busy_experts += starts[expert] < starts[expert + 1] ? 1 : 0;
        }
        // Items come in order, so a thread only walks forward through the experts.
        int64_t item = thread.ith;
        for (int64_t expert = 0, first_item = 0; expert < n_experts; expert++) {
            const int64_t first = starts[expert], end = starts[expert + 1], n_rows = matrices->ne[1];
            if (first == end) {
                continue;
            }
            const split share(n_rows, end - first, busy_experts, thread.nth);
            for (; item < first_item + share.items; item = next_item(thread)) {
                const int64_t block = (item - first_item) % share.row_blocks, column = (item - first_item) / share.row_blocks * share.columns + first;
                if (const int64_t row = share.first_row(block); row < n_rows) {
                    multiply(expert, row, std::min(n_rows, share.first_row(block + 1)), column, int(std::min(share.columns, end - column)));
                }
            }
            first_item += share.items;
        }
    }

  private:
    const ggml_tensor *op, *matrices, *inputs, *ids;
    const int64_t      n_experts, n_inputs, n_groups;
    // The last group is aligned to the end of the row, so it may overlap the previous one. The activations are 0 in the
    // overlap.
    const int64_t   overlap;
    const bool      is_narrow;
    int64_t * const starts;  // each expert's first column
    int32_t * const sources; // each column's input, which several experts may share
    float ** const  outputs;
    token * const   quantized; // by group, and then by input

    int64_t overlap_of(int64_t group) const { return Format::blocks > 1 && group == n_groups - 1 ? overlap : 0; }

    size_t offset_of(int64_t group) const { return group == 0 ? 0 : group * group_bytes - overlap_of(group) * group_bytes / Format::width; }

    // A row that is shorter than a group is copied to the end of a zero-filled one.
    struct alignas(4) padding {
        char bytes[group_bytes];
    };

    LB_INLINE const char * whole_group(const char * data, padding & spare) const {
        if (Format::blocks > 1 && __builtin_expect(is_narrow, false)) {
            copy_narrow(data, spare);
            return spare.bytes;
        }
        return data;
    }

    __attribute__((noinline, cold)) void copy_narrow(const char * data, padding & to) const {
        std::memcpy(to.bytes + group_bytes - matrices->nb[1], data, matrices->nb[1]);
    }

    void list_columns() const {
        starts[0] = 0;
        starts[1] = n_inputs;
        for (int32_t i = 0; i < n_inputs; i++) {
            sources[i] = i;
            outputs[i] = row_of<float>(op, i);
        }
    }

    void sort_by_expert() const {
        const auto for_each_choice = [&](auto visit) {
            for (int64_t position = 0; position < ids->ne[1]; position++) {
                for (int64_t slot = 0; slot < ids->ne[0]; slot++) {
                    const int32_t expert = row_of<int32_t>(ids, position)[slot];
                    GGML_ASSERT(expert >= -1 && expert < n_experts);
                    visit(expert, position, slot);
                }
            }
        };
        // A counting sort. starts[e + 1] is the cursor of expert e, so it ends up as the next expert's start.
        std::fill_n(starts, n_experts + 2, 0);
        for_each_choice([&](int32_t expert, int64_t, int64_t) { starts[expert + 2] += expert >= 0 ? 1 : 0; });
        std::partial_sum(starts, starts + n_experts + 2, starts);
        for_each_choice([&](int32_t expert, int64_t position, int64_t slot) {
            float * output = row_of<float>(op, slot, position);
            if (expert >= 0) {
                const int64_t column = starts[expert + 1]++;
                sources[column]      = int32_t(position * inputs->ne[1] + slot % inputs->ne[1]);
                outputs[column]      = output;
            } else { // the slot is unused
                std::fill_n(output, op->ne[0], 0.0f);
            }
        });
    }

    void quantize_inputs(const ggml_compute_params & thread) const {
        const int64_t total = n_inputs * n_groups, n1 = inputs->ne[1], n2 = inputs->ne[2];
        for (int64_t i = total * thread.ith / thread.nth, end = total * (thread.ith + 1) / thread.nth; i < end;) {
            const int64_t input  = i / n_groups;
            const float * values = row_of<float>(inputs, input % n1, input / n1 % n2, input / n1 / n2);
            for (int64_t group = i % n_groups; group < n_groups && i < end; group++, i++) {
                const float * from = values + group * Format::width;
                float         padded[Format::width];
                if (const int64_t zeros = overlap_of(group)) {
                    std::copy_n(from, Format::width - zeros, std::fill_n(padded, zeros, 0.0f));
                    from = padded;
                }
                quantized[group * n_inputs + input].fill(from);
            }
        }
    }

    void multiply(int64_t expert, int64_t first_row, int64_t end_row, int64_t first_column, int n_columns) const {
        if (n_columns <= split::few_columns) {
            const auto few = n_columns == 1 ? &matmul_op::multiply_few<true> : &matmul_op::multiply_few<false>;
            return (this->*few)(expert, first_row, end_row, first_column, n_columns);
        }
        for (int64_t row = first_row; row < end_row; row += panel::rows) {
            multiply_many(expert, row, int(std::min<int64_t>(panel::rows, end_row - row)), first_column, n_columns);
        }
    }

    // For a few tokens, as in generation, where memory bandwidth is the limit. It multiplies one vector of rows at a time.
    // If the CPU reads best in order, those rows are adjacent. Otherwise each lane streams its own range of rows.
    template <bool is_one> __attribute__((noinline)) void multiply_few(int64_t expert, int64_t first_row, int64_t end_row, int64_t first_column, int n_columns) const {
        const int    n = is_one ? 1 : n_columns;
        const size_t stride = matrices->nb[1];
        // Streams that are far apart get an odd number of rows, so that they map to different sets of the CPU cache.
        const bool    is_in_order = reads_best_in_order() && (token::is_scaled || !is_one); // for one token, floats are always faster as streams
        const int64_t apart = is_in_order ? 1 : divide_up(end_row - first_row, row_lanes) | 1;
        const int64_t step = is_in_order ? row_lanes : 1, end = is_in_order ? end_row : first_row + apart;
        const size_t  fetches_apart = is_in_order ? group_bytes : apart * stride;
        padding       spare[row_lanes] = {};
        for (int64_t row = first_row; row < end; row += step) {
            const int    streams = int(std::min<int64_t>(row_lanes, divide_up(end_row - row, apart)));
            const char * first   = row_of<char>(matrices, row, expert);
            row_floats   sums[is_one ? 1 : split::few_columns][1] = {};
            size_t       from_first[row_lanes];
            for (int stream = 0; stream < row_lanes; stream++) {
                from_first[stream] = std::min(stream, streams - 1) * apart * stride;
            }
            for (int64_t group = 0; group < n_groups; group++) {
                const char *    data  = first + offset_of(group);
                const uintptr_t ahead = is_in_order ? uintptr_t(first) + row_lanes * (stride + offset_of(group)) : uintptr_t(data) + look_ahead;
                const auto      fetch = [=](int stream) __attribute__((always_inline)) { prefetch(ahead + stream * fetches_apart, group_bytes); };
                row_group       rows;
                LB_UNROLL
                for (int stream = 0; stream < row_lanes; stream++) {
                    rows.starts[stream] = whole_group(data + from_first[stream], spare[stream]);
                }
                few_tokens<Format, Dot, split::few_columns>::template add_group<is_one>(rows, quantized + group * n_inputs, sources + first_column, n, sums, fetch);
            }
            for (int i = 0; i < n; i++) {
                float * output = outputs[first_column + i] + row;
                for (int stream = 0; stream < streams; stream++) {
                    output[stream * apart] = sums[i][0][stream];
                }
            }
        }
    }

    __attribute__((noinline)) void multiply_many(int64_t expert, int64_t first_row, int n_rows, int64_t first_column, int n_columns) const {
        typename panel::row_sums sums[split::max_columns];
        const size_t stride = matrices->nb[1];
        padding      spare[row_lanes] = {};
        for (int64_t group = 0; group < n_groups; group++) {
            const char * data = row_of<char>(matrices, first_row, expert) + offset_of(group);
            panel        decoded;
#pragma GCC unroll 1
            for (int part = 0; part < panel::rows / row_lanes; part++) {
                row_group rows;
                LB_UNROLL
                for (int i = 0; i < row_lanes; i++) {
                    rows.starts[i] = whole_group(data + std::min(part * row_lanes + i, n_rows - 1) * stride, spare[i]);
                }
                decoded.decode(part, rows, [](int) {});
            }
            int          fetched         = 0;
            const size_t first_sub_block = token::has_bytes ? overlap_of(group) / 32 : 0; // the earlier ones are all overlap
            for (int i = 0; i < n_columns; i += Dot::tile) {
                // Prefetch the same group of the next panel, since the hardware prefetcher cannot track this many rows.
                // The prefetches are spread over the tiles, because issuing them all at once would stall the CPU.
                for (; fetched < panel::rows && fetched * n_columns < (i + Dot::tile) * panel::rows; fetched++) {
                    prefetch<_MM_HINT_T1>(reinterpret_cast<uintptr_t>(data) + (panel::rows + fetched) * stride, group_bytes);
                }
                with_constant<Dot::tile>(n_columns - i, [&](auto n) {
                    // The outputs are far apart in memory. Writing them between tiles hides most of their cache misses.
                    float * const * const to      = outputs + first_column + i;
                    const bool            is_last = group == n_groups - 1;
                    for (int t = 0; t < n; t++) {
                        if (group == 0) {
                            std::memset(sums[i + t], 0, sizeof(sums[0]));
                        }
                        if (is_last) {
                            prefetch(reinterpret_cast<uintptr_t>(to[t] + first_row), sizeof(sums[0]));
                        }
                    }
                    // With 16 lanes, decoding the next group would stall on the L2 cache, so the last tile prefetches it into L1.
                    const auto fetch_next = [=, next = reinterpret_cast<uintptr_t>(data) + group_bytes + 63, is_last_tile = i + n >= n_columns](int index) __attribute__((always_inline)) {
                        for (int row = 0; row_lanes == 16 && is_last_tile && row < 4; row++) {
                            prefetch(next + (4 * index + row) * stride, group_bytes);
                        }
                    };
                    decoded.template accumulate<n>(quantized + group * n_inputs, sources + first_column + i, first_sub_block, sums + i, fetch_next);
                    for (int t = 0; is_last && t < n; t++) {
                        if (n_rows == panel::rows) {
                            std::memcpy(to[t] + first_row, sums[i + t], sizeof(sums[0]));
                        } else {
                            std::memcpy(to[t] + first_row, sums[i + t], n_rows * sizeof(float));
                        }
                    }
                });
            }
        }
    }
};

// `Dot` is an instruction set's arithmetic for each format.
template <template <class> class Dot> class matmul_kernel : public kernel {
  public:
    bool accepts(const ggml_tensor * op) const override {
        const bool has_experts = op->op == GGML_OP_MUL_MAT_ID;
        if (op->op != GGML_OP_MUL_MAT && !has_experts) {
            return false;
        }
        const ggml_tensor *matrices = op->src[0], *inputs = op->src[1], *ids = op->src[2];
        // Parameters 0 and 3 are precision hints, which upstream's CPU kernels also ignore.
        return has_matmul_for(matrices) && has_only(op, has_experts ? 3 : 2, {0, 3}) && !matrices->extra &&
               !ggml_is_empty(matrices) && matrices->nb[1] == ggml_row_size(matrices->type, matrices->ne[0]) &&
               matrices->nb[0] == ggml_type_size(matrices->type) && matrices->ne[3] == 1 &&
               inputs->type == GGML_TYPE_F32 && inputs->nb[0] == sizeof(float) &&
               op->type == GGML_TYPE_F32 && ggml_is_contiguous(op) &&
               (has_experts ? ids->type == GGML_TYPE_I32 && ids->nb[0] == sizeof(int32_t) : matrices->ne[2] == 1);
    }

    bool work_size(int /* threads */, const ggml_tensor * op, size_t & size) override {
        arena memory;
        with_matmul_op(op, memory, [](const auto &) {});
        size = memory.size();
        return true;
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        arena memory(thread->wdata);
        with_matmul_op(op, memory, [&](const auto & work) { work.run(*thread); });
        return true;
    }

  private:
    template <class Use> static void with_matmul_op(const ggml_tensor * op, arena & memory, Use use) {
        const auto with_format = [&](auto * format) {
            using Format = std::remove_pointer_t<decltype(format)>;
            use(matmul_op<Format, Dot<Format>>(op, memory));
        };
        const ggml_tensor * matrices = op->src[0];
        if (!is_encoder_weights(matrices) || !encoder_formats::find(matrices->type, with_format)) {
            formats::find(matrices->type, with_format);
        }
    }
};

} // namespace lb::kernels::LB_VARIANT
