#include "finite.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <vector>

#include "llama-io.h"
#include "llama-memory.h"

namespace {

using lb::range;

constexpr size_t values_at_once = 1 << 18; // large, because each copy from a GPU synchronizes with it

// Every kind of llama.cpp memory tells a state writer where its data is. This writer records the ranges and copies nothing.
struct range_list : llama_io_write_i {
    std::vector<range> ranges;

    void   write(const void *, size_t) override {}
    void   write_tensor(ggml_tensor * tensor, size_t offset, size_t size) override { ranges.push_back({tensor, offset, size}); }
    size_t n_bytes() override { return 0; }
};

bool comes_before(const range & a, const range & b) {
    return a.tensor != b.tensor ? std::less<>()(a.tensor, b.tensor) : a.offset < b.offset;
}

std::vector<range> ranges_of(llama_context * context, llama_seq_id seq, llama_state_seq_flags flags = 0) {
    range_list list;
    llama_get_memory(context)->state_write(list, seq, flags);
    std::sort(list.ranges.begin(), list.ranges.end(), comes_before);
    return std::move(list.ranges);
}

// The parts of `ranges` that lie in no `hole`. Both lists are sorted, and neither overlaps itself.
std::vector<range> without(const std::vector<range> & ranges, const std::vector<range> & holes) {
    std::vector<range> left;
    auto               hole = holes.begin();
    for (auto [tensor, start, size] : ranges) {
        const size_t end = start + size;
        for (; hole != holes.end() && comes_before(*hole, {tensor, end, 0}); ++hole) {
            if (hole->tensor != tensor) {
                continue;
            } else if (hole->offset > start) {
                left.push_back({tensor, start, hole->offset - start});
            }
            start = std::max(start, hole->offset + hole->size);
            if (start > end) {
                break; // it may reach the next range too
            }
        }
        if (start < end) {
            left.push_back({tensor, start, end - start});
        }
    }
    return left;
}

// Whether the range was finite. With `repair`, each block that was not is zeroed.
bool scan(const range & range, bool repair) {
    const ggml_type_traits & type   = *ggml_get_type_traits(range.tensor->type);
    const bool               is_f32 = range.tensor->type == GGML_TYPE_F32;
    if (!is_f32 && !type.to_float) {
        return true; // integers
    }
    // A state in F32 may use minus infinity as a mask of its own.
    const auto is_valid = [&](float value) { return std::isfinite(value) || (is_f32 && value == -INFINITY); };

    bool               finite = true;
    std::vector<char>  bytes;
    std::vector<float> values;
    for (size_t done = 0; done < range.size; done += bytes.size()) {
        bytes.resize(std::min(range.size - done, values_at_once / type.blck_size * type.type_size));
        const size_t n_blocks = bytes.size() / type.type_size;
        values.resize(n_blocks * type.blck_size);
        if (is_f32) {
            ggml_backend_tensor_get(range.tensor, values.data(), range.offset + done, bytes.size());
        } else {
            ggml_backend_tensor_get(range.tensor, bytes.data(), range.offset + done, bytes.size());
            type.to_float(bytes.data(), values.data(), int64_t(values.size()));
        }
        if (std::all_of(values.begin(), values.end(), is_valid)) {
            continue;
        }
        finite = false;
        if (!repair) {
            break;
        }
        ggml_backend_tensor_get(range.tensor, bytes.data(), range.offset + done, bytes.size());
        for (size_t block = 0; block < n_blocks; block++) {
            const float * first = &values[block * type.blck_size];
            if (!std::all_of(first, first + type.blck_size, is_valid)) {
                std::fill_n(&bytes[block * type.type_size], type.type_size, 0);
            }
        }
        ggml_backend_tensor_set(range.tensor, bytes.data(), range.offset + done, bytes.size());
    }
    return finite;
}

} // namespace

namespace lb {

// The partial state is the part that steps overwrite: a sliding window, or a recurrent state.
new_cells::new_cells(llama_context * context, llama_seq_id seq) :
    context(context),
    seq(seq),
    lasting(without(ranges_of(context, seq), ranges_of(context, seq, LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY))) {}

bool new_cells::are_finite() const {
    const auto ranges = without(ranges_of(context, seq), lasting);
    return std::all_of(ranges.begin(), ranges.end(), [](const range & range) { return scan(range, false); });
}

void zero_non_finite(llama_context * context) {
    // Whole tensors, since saved state leaves out the cells that a sliding window has passed.
    std::set<ggml_tensor *> tensors;
    for (const range & range : ranges_of(context, -1)) {
        tensors.insert(range.tensor->view_src ? range.tensor->view_src : range.tensor);
    }
    for (ggml_tensor * tensor : tensors) {
        scan({tensor, 0, ggml_nbytes(tensor)}, true);
    }
}

} // namespace lb
