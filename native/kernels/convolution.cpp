// SSM_CONV, the short convolution ahead of a delta net or a Mamba layer.
//
// The input has a row for each channel, and the output has a row for each token. So the kernel computes along the tokens,
// in squares of 8 × 8 that it then transposes.
#include "kernels.h"
#include "simd.h"

namespace lb::kernels {
namespace {

constexpr int item_channels = 64;

LB_INLINE void convolve_square(const ggml_tensor * op, int64_t sequence, int64_t channel, int64_t token) {
    const ggml_tensor *inputs = op->src[0], *filters = op->src[1];
    __m256             square[lanes] = {};
    for (int64_t tap = filters->ne[0] - 1; tap >= 0; tap--) {
        LB_UNROLL
        for (int i = 0; i < lanes; i++) {
            const __m256 weight = _mm256_set1_ps(row_of<float>(filters, channel + i)[tap]);
            square[i]           = fmadd(load_floats(row_of<float>(inputs, channel + i, sequence) + token + tap), weight, square[i]);
        }
    }
    transpose(square);
    LB_UNROLL
    for (int i = 0; i < lanes; i++) {
        _mm256_storeu_ps(row_of<float>(op, token + i, sequence) + channel, square[i]);
    }
}

// The same sums in the same order, for fewer tokens than fill a square.
void convolve_few(const ggml_tensor * op, int64_t sequence, int64_t first_channel, int64_t end_channel) {
    const ggml_tensor *inputs = op->src[0], *filters = op->src[1];
    const int64_t      taps = filters->ne[0], length = inputs->ne[0];
    for (int64_t token = 0; token < op->ne[1]; token++) {
        const float *from = row_of<float>(inputs, first_channel, sequence) + token, *weights = row_of<float>(filters, first_channel);
        float *      to = row_of<float>(op, token, sequence);
        for (int64_t channel = first_channel; channel < end_channel; channel++, from += length, weights += taps) {
            float sum = 0;
            for (int64_t tap = taps - 1; tap >= 0; tap--) {
                sum = __builtin_fmaf(from[tap], weights[tap], sum);
            }
            to[channel] = sum;
        }
    }
}

struct convolution_kernel : kernel {
    bool accepts(const ggml_tensor * op) const override {
        const auto is_plain = [](const ggml_tensor * tensor) { return tensor->type == GGML_TYPE_F32 && ggml_is_contiguous(tensor); };
        return op->op == GGML_OP_SSM_CONV && has_only(op, 2, {}) && is_plain(op) && is_plain(op->src[0]) && is_plain(op->src[1]) &&
               op->ne[0] % lanes == 0 && !ggml_is_empty(op);
    }

    bool compute_forward(ggml_compute_params * thread, ggml_tensor * op) override {
        const int64_t channels = op->ne[0], tokens = op->ne[1], blocks = divide_up(channels, item_channels);
        if (tokens < lanes) {
            for (int64_t sequence = 0; sequence < op->ne[2]; sequence++) {
                convolve_few(op, sequence, channels * thread->ith / thread->nth, channels * (thread->ith + 1) / thread->nth);
            }
            return true;
        }
        start_items(*thread);
        for (int64_t item = thread->ith; item < blocks * op->ne[2]; item = next_item(*thread)) {
            const int64_t first = item % blocks * item_channels, end = std::min(channels, first + item_channels);
            for (int64_t token = 0; token < tokens; token += lanes) {
                for (int64_t channel = first; channel < end; channel += lanes) {
                    convolve_square(op, item / blocks, channel, std::min(token, tokens - lanes)); // the last squares overlap
                }
            }
        }
        return true;
    }
};

} // namespace

kernel & convolution() { return singleton<convolution_kernel>(); }

} // namespace lb::kernels
