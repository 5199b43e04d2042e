// Our own CPU kernels for x86. hook.cpp offers each op to them first, and upstream's kernels get the ops that they decline.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "split.h"
#include "traits.h"

namespace lb::kernels {

// Every thread of the pool calls a kernel's `compute_forward`.
struct kernel : ggml::cpu::tensor_traits {
    // Whether the kernel implements this op exactly. The answer must not depend on any tensor's data.
    virtual bool accepts(const ggml_tensor * op) const = 0;

    bool work_size(int /* threads */, const ggml_tensor *, size_t & size) override {
        size = 0;
        return true;
    }
};

kernel & avx2_matmul();
kernel & vnni_matmul();
kernel & avx512_matmul();
kernel & avx512_narrow_matmul();
kernel & attention();
kernel & delta_net();
kernel & convolution();
kernel & activation();
kernel & mean();
kernel & row_ops();

// The instance is never destroyed, because threads may still be computing when the process exits.
template <class Kernel> kernel & singleton() {
    static kernel * const instance = new Kernel;
    return *instance;
}

// Whether our matmul supports this type of weights, which then needs no repacking.
bool has_matmul_for(const ggml_tensor * weights);

// Most cores read memory fastest as several streams that are far apart. AMD's Zen 5 is faster with a single sequential
// stream.
bool reads_best_in_order();

// Whether the op uses only these operands and parameters. If upstream adds another later, the kernel must decline the op.
inline bool has_only(const ggml_tensor * op, int n_operands, std::initializer_list<int> parameters) {
    for (int i = 0; i < int(GGML_MAX_OP_PARAMS / sizeof(int32_t)); i++) {
        if (op->op_params[i] != 0 && std::find(parameters.begin(), parameters.end(), i) == parameters.end()) {
            return false;
        }
    }
    return std::all_of(op->src + n_operands, op->src + GGML_MAX_SRC, [](const ggml_tensor * operand) { return !operand; });
}

template <class T> T * row_of(const ggml_tensor * tensor, int64_t i1, int64_t i2 = 0, int64_t i3 = 0) {
    return reinterpret_cast<T *>(static_cast<char *>(tensor->data) + i1 * tensor->nb[1] + i2 * tensor->nb[2] + i3 * tensor->nb[3]);
}

// Divides ggml's work buffer into aligned arrays. Without a buffer it only adds up their sizes.
class arena {
  public:
    explicit arena(void * buffer = nullptr) : start(GGML_PAD(reinterpret_cast<uintptr_t>(buffer), line)) {}

    template <class T> T * take(size_t count) {
        const uintptr_t address = start + used;
        used += GGML_PAD(count * sizeof(T), line);
        return reinterpret_cast<T *>(address);
    }

    size_t size() const { return used + line; }

  private:
    static constexpr size_t line = 64;
    uintptr_t               start;
    size_t                  used = 0;
};

// A barrier that starts the distribution of work items. Each thread takes item `ith` first, and gets the rest from
// `next_item`.
inline void start_items(const ggml_compute_params & thread) {
    if (thread.ith == 0) {
        ggml_threadpool_chunk_set(thread.threadpool, thread.nth);
    }
    ggml_barrier(thread.threadpool);
}

inline int64_t next_item(const ggml_compute_params & thread) { return ggml_threadpool_chunk_add(thread.threadpool, 1); }

} // namespace lb::kernels
