// The MUL_MAT by which llama.cpp averages each sequence's tokens: its input has a row of weights for each sequence.
//
// In an ordinary matmul, the order of summation would depend on where the sequence is in the batch. This kernel always
// starts at the sequence's first token.
#include "kernels.h"
#include "simd.h"

namespace lb::kernels {
namespace {

struct mean_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        const auto is_matrix = [](const ggml_tensor * one) { return one->type == GGML_TYPE_F32 && ggml_is_contiguous(one) && ggml_is_matrix(one); };
        return op->op == GGML_OP_MUL_MAT && op->src[0]->op == GGML_OP_CONT && op->src[1]->flags & GGML_TENSOR_FLAG_INPUT &&
               has_only(op, 2, {}) && is_matrix(op) && is_matrix(op->src[0]) && is_matrix(op->src[1]);
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        const int64_t n_tokens = op->src[1]->ne[0], size = op->ne[0];
        for (int64_t sequence = thread->ith; sequence < op->ne[1]; sequence += thread->nth) {
            const float *weights = row_of<float>(op->src[1], sequence), *states = row_of<float>(op->src[0], 0);
            float *      sums    = row_of<float>(op, sequence);
            std::fill_n(sums, size, 0.0f);
            for (int64_t token = 0; token < n_tokens; token++) {
                for (int64_t i = 0; weights[token] != 0 && i < size; i++) {
                    sums[i] = __builtin_fmaf(states[i * n_tokens + token], weights[token], sums[i]);
                }
            }
        }
        return true;
    }
};

} // namespace

kernel & mean() { return singleton<mean_kernel>(); }

} // namespace lb::kernels
