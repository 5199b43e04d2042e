// TANH, with which Gemma caps its logits, and the GELU of encoders. Upstream computes both a value at a time.
#include <cstring>

#include "attention_math.h"
#include "kernels.h"

namespace lb::kernels {
namespace {

LB_INLINE __m256 activated(ggml_unary_op kind, __m256 x) {
    if (kind == GGML_UNARY_OP_TANH) {
        return soft_cap(x, 1);
    }
    // GELU by its tanh form, as upstream has it: x times the sigmoid of a cubic.
    const __m256 power = exponential(_mm256_min_ps(_mm256_set1_ps(60), x * (1.59576912f + 0.0713548163f * x * x)));
    return _mm256_max_ps(_mm256_set1_ps(-10), x) * (power / (power + 1)); // 0 for -inf too
}

struct activation_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        const bool known = op->op == GGML_OP_UNARY && (ggml_get_unary_op(op) == GGML_UNARY_OP_TANH || ggml_get_unary_op(op) == GGML_UNARY_OP_GELU);
        return known && has_only(op, 1, {0}) && op->type == GGML_TYPE_F32 &&
               op->src[0]->type == GGML_TYPE_F32 && ggml_is_contiguous(op) && ggml_is_contiguous(op->src[0]);
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        const auto    kind  = ggml_get_unary_op(op);
        const float * from  = row_of<float>(op->src[0], 0);
        float *       to    = row_of<float>(op, 0);
        const int64_t total = ggml_nelements(op), share = lanes * divide_up(total, lanes * thread->nth);
        const int64_t end   = std::min(total, share * (thread->ith + 1));
        for (int64_t i = share * thread->ith; i < end; i += lanes) {
            const __m256i within = _mm256_cmpgt_epi32(_mm256_set1_epi32(int(std::min<int64_t>(lanes, end - i))), _mm256_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7));
            const __m256  result = activated(kind, _mm256_maskload_ps(from + i, within));
            if (end - i >= lanes) {
                _mm256_storeu_ps(to + i, result);
            } else {
                std::memcpy(to + i, &result, (end - i) * sizeof(float));
            }
        }
        return true;
    }
};

} // namespace

kernel & activation() { return singleton<activation_kernel>(); }

} // namespace lb::kernels
