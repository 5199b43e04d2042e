// An encoder's small ops: NORM, and the PAD and the cast to F16 of its keys and values.
//
// Upstream sums and casts one value at a time. It also interleaves rows between threads, so that cores keep writing next to
// each other. Here each thread takes one contiguous range of rows.
#include <cmath>

#include "kernels.h"
#include "simd.h"

namespace lb::kernels {
namespace {

// Adds up `term` of each vector of a row.
template <class Term> LB_INLINE float sum_of(const float * row, int64_t size, Term term) {
    __m256 even = {}, odd = {};
    for (int64_t i = 0; i < size; i += 2 * lanes) {
        even += term(load_floats(row + i));
        odd += term(load_floats(row + i + lanes));
    }
    return across(even + odd, [](__m256 a, __m256 b) { return a + b; })[0];
}

void normalize(const float * from, float * to, int64_t size, float epsilon) {
    const float mean     = sum_of(from, size, [](__m256 x) { return x; }) / float(size);
    const float variance = sum_of(from, size, [=](__m256 x) { return (x - mean) * (x - mean); }) / float(size);
    const float factor   = 1 / std::sqrt(variance + epsilon);
    for (int64_t i = 0; i < size; i += lanes) {
        _mm256_storeu_ps(to + i, (load_floats(from + i) - mean) * factor);
    }
}

void to_halves(const float * from, uint16_t * to, int64_t size) {
    for (int64_t i = 0; i < size; i += lanes) {
        _mm_storeu_si128(reinterpret_cast<__m128i *>(to + i), _mm256_cvtps_ph(load_floats(from + i), _MM_FROUND_TO_NEAREST_INT));
    }
}

struct row_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        const bool is_norm = op->op == GGML_OP_NORM && has_only(op, 1, {0}) && op->type == GGML_TYPE_F32;
        const bool is_pad  = op->op == GGML_OP_PAD && has_only(op, 1, {5}) && op->type == GGML_TYPE_F32; // zeros at the end of axis 2
        const bool is_cast = op->op == GGML_OP_CPY && has_only(op, 2, {}) && op->type == GGML_TYPE_F16 && ggml_are_same_shape(op, op->src[0]);
        return (is_norm || is_pad || is_cast) && op->src[0]->type == GGML_TYPE_F32 && op->src[0]->nb[0] == sizeof(float) &&
               ggml_is_contiguous(op) && op->ne[0] % (2 * lanes) == 0;
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        const int64_t size = op->ne[0], n_rows = ggml_nrows(op);
        for (int64_t row = n_rows * thread->ith / thread->nth, end = n_rows * (thread->ith + 1) / thread->nth; row < end; row++) {
            const int64_t i1 = row % op->ne[1], i2 = row / op->ne[1] % op->ne[2], i3 = row / op->ne[1] / op->ne[2];
            if (i2 >= op->src[0]->ne[2]) {
                std::fill_n(row_of<float>(op, i1, i2, i3), size, 0.0f);
                continue;
            }
            const float * from = row_of<float>(op->src[0], i1, i2, i3);
            if (op->op == GGML_OP_NORM) {
                normalize(from, row_of<float>(op, i1, i2, i3), size, load_value<float>(op->op_params));
            } else if (op->op == GGML_OP_CPY) {
                to_halves(from, row_of<uint16_t>(op, i1, i2, i3), size);
            } else {
                std::copy_n(from, size, row_of<float>(op, i1, i2, i3));
            }
        }
        return true;
    }
};

} // namespace

kernel & row_ops() { return singleton<row_kernel>(); }

} // namespace lb::kernels
